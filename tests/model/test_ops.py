from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from hypothesis import example, given
from hypothesis import strategies as st
from moemix.common.errors import UserError
from moemix.model.config import ModelConfig
from moemix.model.ops import Ops, choose_ops, matmul
from moemix.model.weight import Weight
from torch.testing import assert_close

GPUS = {"T4": 7, "A100": 8, "H100": 9}


@given(st.lists(st.integers(0, 200), min_size=1, max_size=6).filter(sum))
@example([0, 1, 127, 129, 0])
def test_experts_equal_a_sum_over_all_of_them(counts):
    torch.manual_seed(0)
    ops, tokens = Ops(), sum(counts)
    up, down = Weight(ops, len(counts), 64, 16), Weight(ops, len(counts), 16, 32)
    x, gates = torch.randn(tokens, 16, requires_grad=True), torch.rand(tokens, 1, requires_grad=True)
    leaves = [x, gates, *(torch.nn.init.normal_(weight.master, std=0.1) for weight in (up, down))]
    experts = torch.repeat_interleave(torch.tensor(counts))[torch.randperm(tokens), None]

    gate, value = torch.einsum("td,efd->tef", x, up.master).chunk(2, -1)
    weights = F.one_hot(experts[:, 0], len(counts)) * gates
    expected = torch.einsum("tef,edf->td", F.silu(gate) * value * weights[:, :, None], down.master)
    stream, dy = torch.randn(2, tokens, 16)
    found = ops.add_experts(stream, x, experts, gates, up, down)
    assert_close(found, stream + expected)
    assert_close(torch.autograd.grad(found, leaves, dy), torch.autograd.grad(expected, leaves, dy))


@given(st.integers(1, 40), st.integers(1, 40), st.integers(1, 40), st.booleans(), st.booleans())
def test_matmul_takes_any_layout(m, k, n, turn_a, turn_b):
    a, b = torch.arange(m * k).view(m, k) % 7.0, torch.arange(k * n).view(k, n) % 5.0
    a, b = a.T.contiguous().T if turn_a else a, b.T.contiguous().T if turn_b else b
    assert torch.equal(matmul(a, b), a @ b)


def test_cross_entropy_holds_at_extreme_logits():
    logits = torch.tensor([[500.0, -500, 0], [1e4, 1e4 + 1, 1e4], [1, 2, 3]], requires_grad=True)
    targets = torch.tensor([1, 0, -100])
    expected = F.cross_entropy(logits, targets, reduction="none")
    found = Ops().cross_entropy(logits.detach().clone(), targets, 3)
    assert_close(found, (expected, *torch.autograd.grad(expected.sum(), logits)))


@pytest.fixture
def choose(monkeypatch):
    def choose(name, precision, kernels):
        found = SimpleNamespace(name=name, major=GPUS.get(name), multi_processor_count=100)
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: found)
        return choose_ops("cuda" if name in GPUS else name, precision, kernels, ModelConfig())

    return choose


@pytest.mark.parametrize(
    ("asked", "description"),
    [
        (("cpu", "auto", "auto"), "plain PyTorch in fp32$"),
        (("cpu", "bf16", "auto"), "plain PyTorch in bf16$"),
        (("H100", "auto", "auto"), "Triton kernels in bf16, FlexAttention$"),
        (("H100", "fp8", "auto"), "Triton kernels in fp8, Flex"),
        (("H100", "fp32", "auto"), "plain PyTorch in fp32 (no Triton"),
        (("H100", "auto", "reference"), "plain PyTorch in bf16"),
        (("A100", "auto", "auto"), "Triton kernels in bf16 (without TMA or FP8"),
        (
            ("T4", "auto", "auto"),
            "plain PyTorch in fp32 (no Triton kernels: they need an NVIDIA GPU from Ampere",
        ),
    ],
)
def test_each_device_gets_its_best_path_and_says_which(choose, asked, description):
    assert f"{choose(*asked).description}$".startswith(description)


@pytest.mark.parametrize(
    ("asked", "cause"),
    [
        (("cpu", "fp8", "auto"), "not the CPU"),
        (("cpu", "auto", "triton"), "not the CPU"),
        (("A100", "fp8", "auto"), "Hopper.*not A100"),
        (("T4", "bf16", "auto"), "Ampere.*not T4"),
        (("H100", "fp8", "reference"), "kernels is set to reference"),
        (("H100", "fp32", "triton"), "precision is fp32"),
    ],
)
def test_a_request_that_cannot_be_met_is_refused(choose, asked, cause):
    with pytest.raises(UserError, match=cause):
        choose(*asked)
