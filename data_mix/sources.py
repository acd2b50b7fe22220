"""Where a domain's documents come from, and how many are held out."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, ValidationInfo, model_validator

from ..common.files import expand_home
from ..common.formats import COMPRESSED, RECORD_SUFFIXES
from ..common.settings import Count, Name, Settings, settings_folder

HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
HUB_OPTIONS = ("subset", "split", "revision")
FILE_ENDINGS = (*RECORD_SUFFIXES, *COMPRESSED, ".txt", ".md", ".bin", ".idx")


def locate(source: str, info: ValidationInfo) -> str:
    """An absolute path or glob, or else a Hub name: `owner/name`, where no folder `owner` is near."""
    folder = settings_folder(info)
    if not source.strip() or "://" in source:
        raise ValueError(f"{source!r} is not a file, folder, glob or Hub name (owner/name)")
    on_hub = HUB_NAME.fullmatch(source) and not source.lower().endswith(FILE_ENDINGS)
    if on_hub and not (folder / source).parent.exists():
        return source
    return str((folder / expand_home(source)).absolute())


Location = Annotated[str, AfterValidator(locate)]


class SourceOptions(Settings):
    shorthand = "source"
    text_field: str | None = None
    group_field: str | None = None  # documents that share its value are held out together
    max_tokens: Count | None = None
    subset: str | None = None
    split: str | None = None
    revision: str | None = None


class Source(SourceOptions):
    """A file, folder, glob, Hub dataset or Megatron prefix."""

    source: Location
    weight: float | None = Field(None, ge=0)  # within its domain; by default, in proportion to tokens

    @property
    def kind(self) -> Literal["files", "hub", "megatron"]:
        path = Path(self.source)
        if not path.is_absolute():
            return "hub"
        # Megatron keeps its sample indexes in a folder that is named like the prefix.
        indexed = not path.is_file() and Path(f"{path}.idx").exists()
        return "megatron" if indexed or path.suffix in (".bin", ".idx") else "files"

    @model_validator(mode="after")
    def _options_fit(self) -> Self:
        unfit = {"hub": (), "files": HUB_OPTIONS, "megatron": (*HUB_OPTIONS, "text_field", "group_field")}
        for option in unfit[self.kind]:
            if getattr(self, option) is not None:
                what = "Megatron data" if self.kind == "megatron" else "local files"
                raise ValueError(f"{option} does not apply to {what}")
        return self


class Domain(SourceOptions):
    """A weight, with one source or several named ones, which inherit the options given here."""

    weight: float = Field(ge=0)
    source: Location | None = None
    sources: dict[Name, Source] | None = None

    @model_validator(mode="after")
    def _has_sources(self) -> Self:
        if bool(self.source) == bool(self.sources):
            raise ValueError("give either `source` or `sources`")
        if self.sources:
            weights = [source.weight for source in self.sources.values()]
            if None in weights and any(weight is not None for weight in weights):
                raise ValueError("give a weight to all of its sources or to none")
            if None not in weights and not any(weights):
                raise ValueError("its sources all have weight 0")
            for option in ("max_tokens", *HUB_OPTIONS):
                if getattr(self, option) is not None:
                    raise ValueError(f"set {option} on each of its sources")
        for source in self.named_sources("").values():
            source._options_fit()  # type: ignore[operator]
        return self

    def named_sources(self, domain: str) -> dict[str, Source]:
        """Each source by the name of its pool, in sorted order: `math`, or `math/books` if nested."""
        own: dict[str, Any] = self.model_dump(exclude={"weight", "sources"}, exclude_none=True)
        if not self.sources:
            return {domain: Source.model_construct(**own)}
        return {
            f"{domain}/{name}": Source.model_construct(**own | source.model_dump(exclude_none=True))
            for name, source in sorted(self.sources.items())
        }


class HeldOut(Settings):
    """Each domain holds out about `share` of its documents, up to `tokens`."""

    shorthand = "tokens"
    share: float = Field(0.1, ge=0, le=0.5)
    tokens: Count = 100_000
