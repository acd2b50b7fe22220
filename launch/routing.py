"""Run the routing probe through a study's finished runs."""

from contextlib import suppress
from pathlib import Path

from ..common.files import Unreadable, digest, read_json, write_json
from ..common.pages import save_figure
from ..common.progress import note, progress
from ..eval.probe import Probe
from ..eval.report.figures import histograms
from ..eval.routing import Routes, summarise
from .plan import StudyData
from .runs import Run, load_run_model, run_record, run_state, study_runs
from .study import Study

VERSION = 1
SUMMARY, PICTURE, CHOICES = "routing.json", "routing.png", "routing.npz"
PROBE_TOKENS = (4096, 65536)  # of each domain; between these, a thousandth of the budget


def study_probe(study: Study, data: StudyData) -> Probe:
    budget = study.train.steps * study.train.step_tokens
    pools = {name: pool for name, pool in sorted(data.corpus.held_out.items()) if pool.tokens > 1}
    return Probe(pools, min(max(budget // 1000, PROBE_TOKENS[0]), PROBE_TOKENS[1]), study.train.seq_len)


def _key(study: Study, data: StudyData, run: Run) -> str:
    return digest([run_record(study, data, run).identity, study_probe(study, data).identity()])


def run_routes(study: Study, data: StudyData, run: Run) -> Routes | None:
    """A finished run's choices on the probe, if its files are whole and up to date."""
    with suppress(Unreadable):
        current = read_json(run.folder / SUMMARY, VERSION)["key"] == _key(study, data, run)
        if current and (run.folder / PICTURE).exists():
            return Routes.load(run.folder / CHOICES)
    return None


def analyse_routing(study: Study, data: StudyData) -> list[Path]:
    """Write routing.json and routing.png for each finished run with experts, and return the former."""
    probe = study_probe(study, data)
    routed = [run for run in study_runs(study) if study.model_configs[run.model].experts]
    if not routed or not probe.pools:
        note(f"No routing to analyse: {'no domain has held-out text' if routed else 'the model is dense'}")
        return []
    for run in routed:
        run_record(study, data, run).refuse_if_stale()
    runs = [run for run in routed if run_state(study, data, run) == "finished"]
    if len(runs) < len(routed):
        note(f"routing: {len(routed) - len(runs)} of {len(routed)} runs are not finished, and are left out")
    left = [run for run in runs if not run_routes(study, data, run)]
    with progress("routing", "runs", len(left)) as advance:
        for run in left:
            routes = probe.routes(load_run_model(run, study.train.steps, study.train.device))
            (run.folder / SUMMARY).unlink(missing_ok=True)  # written last, it vouches for the other two
            routes.save(run.folder / CHOICES)
            save_figure(histograms(routes, run.label), run.folder / PICTURE)
            write_json(run.folder / SUMMARY, {"key": _key(study, data, run), **summarise(routes)}, VERSION)
            advance(1, run.label)
    return [run.folder / SUMMARY for run in runs]
