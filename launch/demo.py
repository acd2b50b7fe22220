"""The demo's corpus: real text that Python and moemix's dependencies have brought to this machine."""

import ast
import sysconfig
from collections.abc import Iterable, Iterator
from importlib.metadata import distribution, distributions
from pathlib import Path
from pydoc_data.topics import topics

from ..common.errors import UserError
from ..common.files import write_text
from ..common.progress import note
from ..common.records import write_records

CONFIG = Path(__file__).parent / "configs" / "demo.yaml"
DOMAIN_CHARACTERS = 3_000_000
DOCUMENT_CHARACTERS = range(200, 3000)


def write_demo(folder: Path) -> Path:
    """Write what is missing of the demo's corpus and study file, and return the file's path."""
    study, config = folder / "study.yaml", CONFIG.read_bytes()
    if not study.exists():
        write_text(study, config.decode())
    elif config.splitlines()[0] not in study.read_bytes():
        raise UserError(f"{study}: is not the demo's; choose another --out, or run `moemix study` on it")
    domains = {
        "code": _library_source,
        "math": _maths_docstrings,
        "code_nl": _readmes,
        "prose": topics.values,
    }
    for name, texts in domains.items():
        if not (path := folder / "corpus" / f"{name}.jsonl").exists():
            note(f"gathering {path}")
            write_records(path, _documents(texts()))
    return study


def _library_source() -> Iterator[str]:
    for path in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")):
        if not path.name.startswith("_sysconfigdata"):
            yield path.read_text(encoding="utf-8")


def _maths_docstrings() -> Iterator[str]:
    documented = ast.Module | ast.ClassDef | ast.FunctionDef
    for package in ("mpmath", "sympy"):  # torch depends on both
        for path in sorted(Path(str(distribution(package).locate_file(package))).rglob("*.py")):
            if "tests" not in path.parts and b">>>" in (source := path.read_bytes()):
                nodes = (node for node in ast.walk(ast.parse(source)) if isinstance(node, documented))
                yield from filter(None, map(ast.get_docstring, nodes))


def _readmes() -> list[str]:
    return sorted(str(package.metadata.json.get("description", "")) for package in distributions())


def _documents(texts: Iterable[str]) -> Iterator[dict[str, str]]:
    """Texts cut at blank lines into distinct pieces, so that a small domain has many to hold out."""
    seen: set[str] = set()
    room = DOMAIN_CHARACTERS
    for text in texts:
        pieces = [""]
        for paragraph in text.split("\n\n"):
            if len(pieces[-1]) + len(paragraph) + 2 >= DOCUMENT_CHARACTERS.stop:
                pieces.append("")
            pieces[-1] += paragraph + "\n\n"
        for piece in pieces:
            if len(piece) in DOCUMENT_CHARACTERS and piece not in seen:
                seen.add(piece)
                room -= len(piece)
                yield {"text": piece}
        if room < 0:
            return
