"""Whether a lower precision trains as well: the held-out loss of a study's baseline, paired by seed.

    python benchmarks/precision_quality.py STUDY.yaml [key=value ...] [--precisions fp8 bf16] [--simulate]

Runs go to OUT/_precision/ (or OUT/_simulated/), and are resumed or reused. The study's tasks are left out.
With --simulate, a CPU trains with the kernels' rounding.
"""

import argparse

import numpy as np
from moemix.common.errors import UserError, reported_errors
from moemix.launch import training
from moemix.launch.evaluation import evaluate_run
from moemix.launch.plan import prepare_study
from moemix.launch.runs import find_run
from moemix.launch.study import Study, load_study
from moemix.train import data_parallel
from moemix.train.world import join_world
from scipy import stats
from simulated import SimulatedOps


def held_out_bits(study: Study, seed: int) -> float:
    run = find_run(study, seed=seed)
    training.train_run(study, run)
    domains = [one for one in evaluate_run(study, prepare_study(study), run) if one.kind == "domain"]
    return sum(one.bits.sum() for one in domains) / sum(one.bytes.sum() for one in domains)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("study")
    parser.add_argument("overrides", nargs="*")
    parser.add_argument(
        "--precisions", nargs=2, choices=["fp8", "bf16", "fp32"], default=["fp8", "bf16"],
        help="the one that is tried, and its reference",
    )  # fmt: skip
    parser.add_argument("--simulate", action="store_true")
    arguments = parser.parse_intermixed_args()
    if arguments.simulate:
        if set(arguments.precisions) != {"fp8", "bf16"}:
            parser.error("--simulate imitates the kernels, which have only fp8 and bf16")
        training.choose_ops = data_parallel.choose_ops = lambda device, precision, *_: SimulatedOps(precision)
    given = load_study(arguments.study, arguments.overrides)
    if len(given.seeds) < 2:
        raise UserError(f"{arguments.study}: an interval needs two or more seeds")
    losses, folder = [], given.out / ("_simulated" if arguments.simulate else "_precision")
    shared = [*arguments.overrides, f"data={given.data_folder}", "eval.tasks=[]", "primary=[]"]
    studies = {
        name: load_study(arguments.study, [*shared, f"out={folder / name}", f"train.precision={name}"])
        for name in arguments.precisions
    }
    if len(studies) < 2:
        parser.error("--precisions: name two that differ")
    with join_world(given.train.device) as world:
        for study in studies.values():
            if not training.checked_data(study, [find_run(study)], world).corpus.held_out:
                raise UserError(f"{arguments.study}: holds out no text to compare by; raise held_out.share")
    for precision, study in studies.items():
        losses.append(np.array([held_out_bits(study, seed) for seed in study.seeds]))
        print(f"{precision}: {losses[-1].round(4)} bits per byte", flush=True)
    changes = losses[0] / losses[1] - 1
    low, high = stats.ttest_1samp(changes, 0).confidence_interval()
    tried, reference = arguments.precisions
    print(f"{tried} against {reference}: {changes.mean():+.2%}, 95% interval [{low:+.2%}, {high:+.2%}]")


if __name__ == "__main__":
    with reported_errors():
        main()
