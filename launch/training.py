"""Train a study's runs."""

import warnings
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain
from pathlib import Path

from ..common.files import write_json
from ..common.progress import note
from ..data_mix.ledger import LEDGER_VERSION
from ..model.ops import choose_ops
from ..train.checkpoints import Checkpoint
from ..train.data_parallel import DataParallelEngine
from ..train.engine import Engine
from ..train.feed import MixtureFeed
from ..train.loop import Job, train
from ..train.megatron.plan import make_plan
from ..train.memory import fit_to_memory
from ..train.monitor import Diverged
from ..train.world import World, join_world
from .evaluation import check_tasks
from .gpus import claim_free_gpus, spread
from .plan import StudyData, plan_study, prepare_study
from .retraining import before_steps
from .runs import Run, last_step, run_mixture, run_record, study_runs, trunk_of
from .study import Study

SMALLEST_VOCABULARY = 256


def train_run(study: Study, run: Run) -> None:
    """Train or resume one run, and first its trunk if need be. Under torchrun, all ranks share the work."""
    with join_world(study.train.device) as world:
        train(make_job(study, checked_data(study, [run], world), run, world), world)


def train_study(study: Study, choose: Callable[[StudyData], list[Run]]) -> StudyData | None:
    """Train the chosen runs, past any that diverge. Only the leader gets the data back."""
    gpus = [] if study.train.device == "cpu" else claim_free_gpus()
    with join_world(study.train.device) as world:
        world.once(lambda: len(check_tasks(study)))  # not the items, which would be sent to every rank
        data = checked_data(study, study_runs(study), world)
        runs = world.once(lambda: choose(data))
        if len(gpus) > 1:
            spread(partial(_train_alone, study), runs, gpus)
        else:
            _train_in_turn(study, data, runs, world)
    return data if world.leader else None


def _train_in_turn(study: Study, data: StudyData, runs: list[Run], world: World) -> None:
    unchecked = _run_folders(study)
    for run in runs:
        try:
            train(make_job(study, data, run, world, unchecked), world)
        except Diverged as divergence:
            note(str(divergence))


def _train_alone(study: Study, run: Run) -> None:
    with join_world(study.train.device) as world:
        _train_in_turn(study, prepare_study(study), [run], world)


def checked_data(study: Study, runs: list[Run], world: World) -> StudyData:
    """The leader checks the models, prepares the data and checks the plan. Then every rank opens it."""

    def prepare() -> None:
        # Refuse what cannot train here before hours of tokenizing, when the vocabulary is still unknown.
        for model in dict.fromkeys(run.model for run in runs if not run.folder.exists()):
            config, settings = study.model_configs[model], study.train
            if study.engine.name == "megatron":
                make_plan(config, settings, study.engine, world)
            else:
                ops = choose_ops(world.device, settings.precision, settings.kernels, config)
                fit_to_memory(config, SMALLEST_VOCABULARY, ops, settings, world)
        plan_study(study, prepare_study(study))

    world.once(prepare)
    return prepare_study(study)


def make_engine(study: Study, run: Run, vocab_size: int, world: World) -> Engine:
    config, settings = study.model_configs[run.model], study.train
    common = config, vocab_size, len(study.domains), settings, run.seed, world
    if study.engine.name == "builtin":
        return DataParallelEngine(*common)
    plan = make_plan(config, settings, study.engine, world)
    with warnings.catch_warnings(action="ignore"):  # a page about optional packages, from every rank
        from ..train.megatron.engine import MegatronEngine

    return MegatronEngine(*common, plan)


def _run_folders(study: Study) -> Iterator[Path]:
    for run in study_runs(study, trunks=True) + study_runs(study):
        yield run.folder


def make_job(
    study: Study, data: StudyData, run: Run, world: World, unchecked: Iterator[Path] | None = None
) -> Job:
    """Jobs that share `unchecked` read each run's precision once between them."""
    unchecked = unchecked or _run_folders(study)
    mixture, replicas = run_mixture(data, run), None
    if study.engine.name == "megatron":
        replicas = make_plan(study.model_configs[run.model], study.train, study.engine, world).replicas
    trunk = trunk_of(study, run)

    def train_trunk() -> Checkpoint:
        return train(make_job(study, data, trunk, world, unchecked), world, wait=True, retry=False)

    return Job(
        label=run.label,
        record=run_record(study, data, run),
        settings=study.train,
        feed=MixtureFeed(mixture),
        make_engine=partial(make_engine, study, run, data.corpus.vocab_size, world),
        until=last_step(study, run),
        write_ledger=lambda samples: write_json(
            run.ledger,
            mixture.account([samples.get(pool.name, 0) for pool in mixture.pools]),
            LEDGER_VERSION,
        ),
        before_steps=partial(before_steps, study, data, run),
        trunk=train_trunk if study.branch_step and run != trunk else None,
        compared=chain([trunk.folder], unchecked),
        replicas=replicas,
    )
