"""Kernels that write a matmul's operand themselves, against FP8 rounding done in plain PyTorch."""

import pytest
import torch
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st
from moemix.model.kernels import heads, norms, rows
from moemix.model.kernels.matmul import Gpu
from moemix.model.kernels.plan import make_plan
from moemix.model.ops import Heads

pytestmark = pytest.mark.usefixtures("interpreted")
few = settings(max_examples=6, suppress_health_check=[HealthCheck.function_scoped_fixture])
GPU = Gpu(9, 1)


def assert_is_fp8_of(operand, values):
    """`values` fill the first rows, and zeros the rest of the last tile."""
    scale = (values.abs().amax(1, keepdim=True) / 448).log2().ceil().exp2()
    expected = (values / scale).nan_to_num().to(rows.FP8).float() * scale
    found = operand.data.float() * operand.scale[:, None]
    assert len(found) == -(-len(values) // 128) * 128
    assert torch.equal(found[: len(values)], expected) and not found[len(values) :].any()


def uneven(*shape):
    return torch.randn(shape) * (4 * torch.randn(*shape[:-1], 1)).exp()


@few
@given(st.integers(1, 9), st.sampled_from([16, 48, 128]))
def test_the_norm_and_its_gradient(tokens, width):
    torch.manual_seed(0)
    (x, dnormed, carried), gain = uneven(3, tokens, width), torch.randn(width)
    assert_is_fp8_of(norms.norm(x, gain, fp8=True)[1], norms.norm(x, gain)[1].data)
    low = rows.empty_rows(tokens, width, x, True)
    assert_is_fp8_of(low, norms.norm_backward(GPU, x, gain, dnormed, carried, low)[0])


@pytest.mark.parametrize(("queries", "keys"), [(3, 3), (4, 1)])
def test_the_heads_gradient_whichever_of_q_k_and_v_is_largest(queries, keys):
    torch.manual_seed(0)
    angles, (q_gain, k_gain) = torch.randn(1, 3, 1, 8), torch.randn(2, 16)
    layout, qkv = Heads(queries, keys, angles.cos(), angles.sin()), torch.randn(3, (queries + 2 * keys) * 16)
    douts = [torch.randn(part.shape) for part in layout.split(qkv)]
    for token, dout in enumerate(douts):
        dout[0, token, -1] *= 100
    low, exact = (
        heads.norm_rotate_backward(GPU, qkv, q_gain, k_gain, layout, douts, fp8)[0] for fp8 in (True, False)
    )
    assert_is_fp8_of(low, exact.data)
    by_head = [dout.transpose(1, 2).contiguous().transpose(1, 2) for dout in douts]  # as attention may give
    found, _ = heads.norm_rotate_backward(GPU, qkv, q_gain, k_gain, layout, by_head, False)
    assert torch.equal(found.data, exact.data)


@few
@given(st.integers(1, 20), st.integers(1, 3))
@example(128, 2)
def test_a_token_reaches_each_of_its_rows_and_the_rest_are_zero(tokens, top_k):
    torch.manual_seed(0)
    x, plan = uneven(tokens, 48), make_plan(torch.rand(tokens, top_k).argsort(1), 3)
    expected = torch.where(plan.choice_of_row[:, None] >= 0, x[plan.choice_of_row // top_k], 0)
    assert_is_fp8_of(rows.cast(x, True, plan), expected)
