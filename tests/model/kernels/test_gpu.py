"""The fast path on a real GPU, against the reference in fp32."""

import pytest
import torch
from moemix.model.config import ModelConfig
from moemix.model.inputs import StepSize, Warmup
from moemix.model.ops import choose_ops
from moemix.model.weight import Weight

pytestmark = pytest.mark.gpu

TOLERANCE = {"bf16": 0.03, "fp8": 0.2}
VOCAB = 50_257
NOISE_ALONE = Warmup(0, 1, 1e-4, 0)  # so that rounding changes next to no token's experts
SHAPES = {
    "tiny": {},
    "proxy": {"preset": "proxy", "experts": 32, "balance_scope": "sequence"},
    "paper": {"preset": "paper-16e", "document_mask": False},
    "dense": {"preset": "paper-dense", "hidden": 1536, "heads": 12, "recompute": True},
    "top-4": {"preset": "proxy", "hidden": 768, "heads": 12, "head_size": 64, "top_k": 4, "recompute": True},
}


@pytest.fixture(params=TOLERANCE)
def ops(request):
    major = torch.cuda.get_device_capability()[0]
    if major < {"bf16": 8, "fp8": 9}[request.param]:
        pytest.skip(f"this GPU lacks {request.param}")
    torch.compiler.reset()  # or the many shapes would pass the limit on recompiling
    return choose_ops("cuda", request.param, "triton", ModelConfig())


@pytest.fixture
def on_gpu(build):
    return lambda ops, **changes: build(VOCAB, ops, device="cuda", layers=2, init_std=0.02, **changes)


@pytest.mark.parametrize("shape", SHAPES)
def test_gradients_are_near_the_references(on_gpu, batch, step, errors, ops, shape):
    inputs = batch(4, 1000, VOCAB, padding=300, device="cuda")
    loss, _, gradients = step(on_gpu(None, **SHAPES[shape]), inputs, 1, NOISE_ALONE)
    found = step(on_gpu(ops, **SHAPES[shape]), inputs, 2, NOISE_ALONE)
    assert found[0].item() == pytest.approx(loss.item(), rel=2e-3)
    distances = errors(found[2], gradients)
    # 1.5 times what the rounding alone gives at the widest shape. A head's gain is a sum that cancels.
    limit, gain_limit = {"bf16": (0.032, 0.045), "fp8": (0.33, 0.48)}[ops.precision]
    for name, distance in distances.items():
        assert distance < (gain_limit if name.endswith(("q_norm", "k_norm")) else limit), distances


def test_training_takes_short_and_changing_shapes(on_gpu, batch, step, ops):
    fast, plain = on_gpu(ops, preset="proxy"), on_gpu(None, preset="proxy")
    for rows, length in [(4, 64), (3, 333), (1, 100)]:
        inputs = batch(rows, length, VOCAB, device="cuda")
        found, expected = (step(model, inputs, 1, NOISE_ALONE)[0].item() for model in (fast, plain))
        assert found == pytest.approx(expected, rel=1e-2)


def test_the_split_into_micro_batches_changes_little(on_gpu, batch, step, errors, ops):
    model, inputs = on_gpu(ops, preset="proxy"), batch(4, 1024, VOCAB, device="cuda")
    whole, split = (step(model, inputs, parts, NOISE_ALONE)[2] for parts in (1, 4))
    assert max(errors(split, whole).values()) < TOLERANCE[ops.precision] / 2


def test_one_expert_takes_70_000_tokens_and_the_others_none(on_gpu, batch, step, ops):
    model = on_gpu(ops, preset="proxy", top_k=1)
    for router in model.routers():
        router.weight.master.data.zero_()
    model.refresh()
    _, totals, gradients = step(model, batch(70, 1000, VOCAB, device="cuda"))
    assert totals.counts.sum(1).tolist() == [[70_000] + [0] * 15] * 2
    assert all(gradient.isfinite().all() for gradient in gradients.values())
    assert gradients["blocks.0.up.master"].flatten(1).any(1).tolist() == [True] + [False] * 15


def test_an_experts_gradient_over_65_536_rows_loses_little_in_the_sum(ops):
    """Hopper adds FP8 products with fewer bits than fp32 has. The operands here are exact in FP8."""
    from moemix.model.kernels import matmul, plan, rows

    torch.manual_seed(0)
    dy, x = torch.randint(-7, 9, (2, 65_536, 256), device="cuda").bfloat16()  # a mean that is not zero
    with torch.device("cuda"):
        weight, placed = Weight(ops, 1, 256, 256), plan.make_plan(torch.zeros(len(x), 1, dtype=torch.long), 1)
    matmul.add_gradient(ops.gpu, weight, *(rows.cast(each, ops.fp8, placed) for each in (dy, x)), placed)
    exact = dy.double().T @ x.double()
    assert (weight.gradient()[0] - exact).norm() / exact.norm() < 0.02


@pytest.mark.parametrize("length", [1, 77, 300])
def test_inference_is_near_the_reference(on_gpu, batch, ops, length):
    inputs = batch(3, length, VOCAB, device="cuda")
    with torch.no_grad():
        found, expected = (
            model.logits(model.hidden(inputs.tokens, inputs.documents)[0])
            for model in (on_gpu(ops, experts=2), on_gpu(None, experts=2))
        )
    assert (found - expected).norm() / expected.norm() < TOLERANCE[ops.precision]


def test_a_step_never_waits_for_the_gpu(on_gpu, batch, ops):
    model, inputs = on_gpu(ops, preset="proxy"), batch(2, 1024, VOCAB, device="cuda")
    try:
        for mode in ("default", "error"):  # the first pass compiles
            torch.cuda.set_sync_debug_mode(mode)
            loss, totals = model.loss(inputs, StepSize(2048, 2048, 2), 3, NOISE_ALONE)
            loss.backward()
            model.end_step(totals)
            model.refresh()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert loss.isfinite()


def test_weights_and_noise_are_the_cpus(build, batch, step):
    cpu, gpu = build(), build(device="cuda")
    torch.testing.assert_close(gpu.state_dict(), cpu.state_dict(), check_device=False)
    counts = step(gpu, batch(device="cuda"), 1, NOISE_ALONE)[1].counts
    assert torch.equal(counts.cpu(), step(cpu, batch(), 1, NOISE_ALONE)[1].counts)
