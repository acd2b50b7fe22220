"""From raw code or unified functions to a folder of CodeI/O and CodeI/O++ sets."""

from contextlib import ExitStack
from pathlib import Path

from ...common.errors import UserError, require
from ...common.files import PARTIAL, expand_home, locked, publish, refuse_overwrite, remove, write_json
from ...common.llm import LLM, Estimate
from ...common.progress import note
from ...common.records import find_files
from ...common.sandbox import Sandbox
from .pairs import HASH_SEEDS
from .stages import VERSION, BuildSettings, Estimated, Row, Stages

SETS = ("functions", "prompts", "held_out", "held_out_direct", "direct", "codeio", "codeio_plus")
OUTPUTS = (*(f"{name}.jsonl" for name in SETS), "counts.json")


def build(source: str | Path, out: str | Path, settings: BuildSettings, workers: int | None = None) -> Row:
    """Write the sets into the folder `out`, and return what counts.json holds."""
    return _run(source, Path(out), settings, workers, send=True)


def estimate(
    source: str | Path, out: str | Path, settings: BuildSettings, workers: int | None = None
) -> Estimate:
    """What the next stage that needs the server would cost. Sends nothing, and changes no output."""
    try:
        _run(source, Path(out), settings, workers, send=False)
    except Estimated as found:
        return found.args[0]
    return Estimate()


def describe(counts: Row) -> str:
    """What each stage kept and dropped."""
    lines = []
    for stage, kept in counts["kept"].items():
        lines.append(f"{stage}: {kept:,}")
        for label in ("verdicts", "dropped"):
            if found := counts[label].get(stage):
                lines.append(f"  {label}: " + "; ".join(f"{n:,} {reason}" for reason, n in found.items()))
    return "\n".join(lines)


def _refuse_empty(counts: Row, source: str | Path, out: Path) -> None:
    kept = counts["kept"]
    answered = [kept[name] for name in ("codeio", "codeio_plus") if name in kept]
    if not kept["functions"] or (kept["prompts"] and answered and not any(answered)):
        lacking = "response" if kept["functions"] else "function"
        raise UserError(f"{source}: gave no usable {lacking}, so no set in {out} changed\n{describe(counts)}")


def _run(source: str | Path, out: Path, settings: BuildSettings, workers: int | None, send: bool) -> Row:
    if settings.llm:
        require("codeio", "openai")
    files = find_files(source)
    runs, replies = out / "cache" / "runs.sqlite", out / "cache" / "replies.sqlite"
    outputs = [out / name for name in OUTPUTS if (out / name).exists()]
    if runs.exists() and expand_home(source).resolve() in out.resolve().parents:  # as in `build .`
        ours = {path.resolve() for path in (*outputs, *runs.parent.iterdir())}
        files = [file for file in files if file.resolve() not in ours] or files
    refuse_overwrite(files, outputs)
    if outputs and not runs.exists():
        raise UserError(f"{outputs[0]}: is in the way, and `codeio build` did not write it")
    with locked(out), ExitStack() as stack:
        work = out / f"{PARTIAL}build"
        stack.callback(remove, work)
        sandboxes = [stack.enter_context(Sandbox(workers=workers, hash_seed=n)) for n in range(HASH_SEEDS)]
        llm = stack.enter_context(LLM(settings.llm, replies)) if settings.llm else None
        counts = Stages(settings, work, runs, sandboxes, llm, send).run(files)
        if llm and any(llm.tokens.values()):
            note("the server counted {:,} prompt and {:,} reply tokens".format(*llm.tokens.values()))
        if send:
            _refuse_empty(counts, source, out)
            write_json(work / "counts.json", counts, VERSION)
            for path in reversed(outputs):  # all, so that sets of two builds never lie side by side
                remove(path)
            for name in OUTPUTS:
                if (work / name).exists():
                    publish(work / name, out / name)
    return counts
