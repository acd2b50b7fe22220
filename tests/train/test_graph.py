"""A replayed step against an eager one: on a GPU, and on the CPU with a stand-in for the capture."""

from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import pytest
import torch
from moemix.model.config import ModelConfig
from moemix.model.inputs import NOT_SCORED, Inputs, StepSize
from moemix.train.data_parallel import DataParallelEngine
from moemix.train.engine import Step
from moemix.train.graph import StepGraph
from moemix.train.settings import TrainSettings
from moemix.train.world import World
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

VOCAB, ROWS, LENGTH, STEPS = 300, 4, 32, 12


class Recording(TorchDispatchMode):
    """As a CUDA graph does, it repeats operations with the numbers and buffers that they first had."""

    def __init__(self):
        super().__init__()
        self.calls, self.replays = [], 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        assert torch.Tag.data_dependent_output not in operation.tags, operation
        result = operation(*args, **kwargs or {})
        self.calls.append((operation, args, kwargs or {}, result))
        return result

    @torch.no_grad()
    def replay(self):
        self.replays += 1
        if self.replays == 1:  # this capture did compute its own step
            return
        for operation, args, kwargs, result in self.calls:
            if not operation.is_view:
                for old, new in zip(*map(tree_leaves, (result, operation(*args, **kwargs))), strict=True):
                    if old is not None and old is not new:
                        old.copy_(new)


@pytest.fixture
def captures(monkeypatch):
    made = []

    @contextmanager
    def capture(graph, stream, capture_error_mode):
        made.append(graph)
        with graph:
            yield

    stream = SimpleNamespace(wait_stream=lambda _: None)
    stand_ins = {"CUDAGraph": Recording, "graph": capture, "stream": nullcontext}
    stand_ins |= {"Stream": lambda _: stream, "current_stream": lambda: stream}
    for name, stand_in in stand_ins.items():
        monkeypatch.setattr(torch.cuda, name, stand_in)
    return made


def engine(device, model, **changes):
    settings = TrainSettings(tokens=6400, seq_len=LENGTH, batch_size=ROWS, lr=1, micro_batch=2, **changes)
    return DataParallelEngine(ModelConfig(**model), VOCAB, 2, settings, 0, World(torch.device(device)))


def train(engine):
    """Each step's results, and the weights at the end. Whatever can differ between steps does."""
    results = []
    for number in range(1, STEPS + 1):
        tokens = torch.randint(VOCAB, (ROWS, LENGTH + 1), generator=torch.Generator().manual_seed(number))
        targets = tokens[:, 1:].masked_fill(torch.arange(LENGTH) < number, NOT_SCORED)
        inputs = Inputs(tokens[:, :-1], targets, (tokens[:, :-1] < 30).cumsum(1).int(), tokens[:, 0] % 2)
        size = StepSize(ROWS * (LENGTH - number), ROWS * LENGTH, ROWS)
        totals, norm = engine.step(Step(number, inputs, 0, size, number / 2**13, min(number / 8, 1.0)))
        results.append([value.clone() for value in (*totals, norm)])
    return results, engine.model.state_dict()


@pytest.mark.parametrize(("model", "recompute"), [({}, False), ({"balance_scope": "sequence"}, True)])
def test_nothing_that_changes_between_steps_is_frozen(captures, model, recompute):
    eager, replayed = (engine("cpu", model, recompute=recompute) for _ in range(2))
    replayed.graph = StepGraph(replayed._step, torch.device("cpu"))
    torch.testing.assert_close(train(replayed), train(eager), rtol=1e-4, atol=1e-5)
    assert [graph.replays for graph in captures] == [5, 3]  # during the routing warm-up, and after it


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["bf16", "fp8"])
@pytest.mark.parametrize("model", [{}, {"experts": 0, "document_mask": False}])
def test_on_a_gpu_a_graph_trains_as_eager_steps_do(precision, model):
    if torch.cuda.get_device_capability()[0] < {"bf16": 8, "fp8": 9}[precision]:
        pytest.skip(f"this GPU lacks {precision}")
    eager, replayed = (engine("cuda", model, precision=precision, cuda_graph=on) for on in (False, True))
    assert replayed.graph and not eager.graph
    for found, expected in zip(train(replayed)[0], train(eager)[0], strict=True):
        torch.testing.assert_close((found[:3], found[-1]), (expected[:3], expected[-1]), rtol=0.02, atol=0)
