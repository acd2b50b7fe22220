"""Whether stored pairs reproduce."""

from collections import Counter
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from ...common.cache import work_folder
from ...common.errors import UserError
from ...common.files import refuse_overwrite
from ...common.progress import progress
from ...common.records import Record, check_output, find_files, read_records, refuse_empty, write_records
from ...common.sandbox import Sandbox
from ...common.values import same_value
from .functions import call, read_function
from .pairs import HASH_SEEDS, cached_runs

REPRODUCED = "reproduced"


def verify(source: str | Path, out: str | Path, workers: int | None = None) -> Counter[str]:
    """Copy records with `refcode`, `funcname` and `ios` to `out`, and return the count of each result.

    Each gains `verdicts`, a boolean for each pair, and `reasons`, which says why one is false.
    """
    files, out = find_files(source), Path(out)
    refuse_overwrite(files, [out])
    check_output(out)
    refuse_empty(files, source)
    pairs = sum(len(_function(record)["ios"]) for record in read_records(source))  # bad input stops us here
    counts: Counter[str] = Counter()

    def records(sandbox: Sandbox, runs: Path) -> Iterator[dict[str, Any]]:
        check = partial(_results, sandbox)
        with progress("verify", "pairs", pairs) as advance:
            for record, results in cached_runs(runs, sandbox.workers, check, _function, read_records(source)):
                counts.update(status for status, _ in results)
                advance(len(results))
                yield record.fields | {
                    "verdicts": [status == REPRODUCED for status, _ in results],
                    "reasons": [reason for _, reason in results],
                }

    # `build` has not used this seed.
    with work_folder(out) as work, Sandbox(workers=workers, hash_seed=HASH_SEEDS) as sandbox:
        write_records(out, records(sandbox, work / "runs.sqlite"))
    return counts


def _results(sandbox: Sandbox, record: Record) -> list[tuple[str, str]]:
    function = _function(record)
    return [_result(function, pair, sandbox) for pair in function["ios"]]


def _function(record: Record) -> dict[str, Any]:
    function = read_function(record)
    if function["ios"] is None:
        raise UserError(f"{record.place}: needs `ios`, the pairs to check; its fields are {record.names()}")
    return function


def _result(function: dict[str, Any], pair: dict[str, Any], sandbox: Sandbox) -> tuple[str, str]:
    outcome = sandbox.run(call(function, pair["input"]))
    if not outcome.ok:
        reason = f"{outcome.status}: {outcome.error}"
        return reason if outcome.status == "missing package" else outcome.status, reason
    return (REPRODUCED, "") if same_value(outcome.value, pair["output"]) else ("another output",) * 2
