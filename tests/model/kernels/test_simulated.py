"""The benchmarks' plain imitation of the kernels' rounding, against the kernels in Triton's interpreter."""

import runpy
from pathlib import Path

import pytest
import torch
from moemix.model.kernels.ops import TritonOps

SimulatedOps = runpy.run_path(Path(__file__).parents[3] / "benchmarks/simulated.py")["SimulatedOps"]


@pytest.mark.parametrize("precision", ["bf16", "fp8"])
def test_experts_round_alike_on_rows_of_very_different_sizes(interpreted, weight_of, errors, precision):
    torch.manual_seed(0)
    experts, gates = torch.rand(40, 3).topk(2).indices, 0.5 + torch.rand(40, 2)
    x, dy = (torch.randn(2, 40, 64) * (3 * torch.randn(2, 40, 1)).exp()).bfloat16()
    masters = torch.randn(3, 96, 64) / 16, torch.randn(3, 64, 48) / 16

    def run(ops):
        up, down = (weight_of(ops, master) for master in masters)
        leaves = {"x": x.clone().requires_grad_(), "gates": gates.clone().requires_grad_()}
        y = ops.add_experts(torch.zeros_like(x), leaves["x"], experts, leaves["gates"], up, down)
        y.backward(dy)
        leaves |= {"up": up.master, "down": down.master}
        return {"y": y.detach()} | {name: leaf.grad for name, leaf in leaves.items()}

    assert max(errors(run(SimulatedOps(precision)), run(TritonOps(precision, 9, 2))).values()) < 1e-4


@pytest.mark.parametrize("precision", ["bf16", "fp8"])
def test_a_projection_rounds_alike(interpreted, weight_of, errors, precision):
    torch.manual_seed(0)
    (x, attended, dy), master = torch.randn(3, 20, 64).bfloat16(), torch.randn(64, 64) / 8

    def run(ops):
        weight, leaf = weight_of(ops, master), attended.clone().requires_grad_()
        y, _ = ops.leave_attention(x, leaf, weight, torch.ones(64))
        y.backward(dy)
        return {"y": y.detach(), "attended": leaf.grad, "weight": weight.master.grad}

    assert max(errors(run(SimulatedOps(precision)), run(TritonOps(precision, 9, 2))).values()) < 1e-4
