"""The JSON files of a data folder, which are checked as they are read: they may be a stranger's."""

from pathlib import Path
from typing import Self

import pydantic

from ..common.files import Unreadable, damaged, read_json, write_json

VERSION = 1


class Stored(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(frozen=True, defer_build=True)

    @classmethod
    def read(cls, path: Path, delete: Path | None = None) -> Self:
        """`delete` is what the user must delete if the file is damaged; by default, its folder."""
        try:
            return cls.model_validate(read_json(path, VERSION))
        except (Unreadable, pydantic.ValidationError):
            raise damaged(path, delete) from None

    def write(self, path: Path) -> None:
        write_json(path, self.model_dump(), VERSION)
