import json
import multiprocessing
import os
import socket
from unittest.mock import patch

import pytest
from moemix.common.errors import UserError, reported_errors
from moemix.launch.runs import find_run
from moemix.launch.study import load_study
from moemix.launch.training import train_run
from moemix.train.feed import MixtureFeed
from torch.distributed import TCPStore


class Trained:
    def __init__(self, study_file, overrides, arm=None):
        self.study = load_study(study_file, overrides)
        self.run = find_run(self.study, arm)
        self.folder = self.run.folder

    def train(self):
        train_run(self.study, self.run)
        return self

    def metrics(self, name):
        return [json.loads(line)[name] for line in (self.folder / "metrics.jsonl").read_text().splitlines()]

    def checkpoints(self):
        return sorted(path.name for path in (self.folder / "checkpoints").iterdir())

    def outcome(self):
        """All of a run that must repeat bit for bit."""
        files = sorted((self.folder / "checkpoints/step-00000012").iterdir())
        logged = [self.metrics(name) for name in ("step", "loss", "balance_loss", "grad_norm")]
        return logged, [path.read_bytes() for path in (*files, self.folder / "ledger.json")]


@pytest.fixture
def run_of(small_study):
    return lambda *overrides, arm=None: Trained(small_study, overrides, arm)


@pytest.fixture
def unreadable():
    """Within it, reading the sample at this position fails."""

    def at(position, rows=MixtureFeed.rows):
        def read(feed, first, count):
            if first <= position < first + count:
                raise UserError("a damaged shard")
            return rows(feed, first, count)

        return patch.object(MixtureFeed, "rows", read)

    return at


def _on_ranks(count, work):
    """Fork the ranks and host their store, as torchrun's agent does, and return their exit statuses."""
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]

    def rank_main(rank):
        os.environ.update(
            TORCHELASTIC_RUN_ID="test", MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port),
            TORCHELASTIC_USE_AGENT_STORE="True", GLOO_SOCKET_IFNAME="lo",
            WORLD_SIZE=str(count), RANK=str(rank),
        )  # fmt: skip
        with reported_errors():
            work()

    ranks = [multiprocessing.get_context("fork").Process(target=rank_main, args=(n,)) for n in range(count)]
    for rank in ranks:
        rank.start()
    # After the forks, as it starts a thread.
    store = TCPStore("127.0.0.1", port, is_master=True, master_listen_fd=listener.detach())
    for rank in ranks:
        rank.join(120)
        rank.kill()
    del store
    return [rank.exitcode for rank in ranks]


@pytest.fixture
def on_ranks():
    return _on_ranks
