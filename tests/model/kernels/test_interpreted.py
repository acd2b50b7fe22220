"""The fast path's values, from Triton's interpreter, against the reference."""

import pytest
import torch
import triton
from moemix.model.inputs import Warmup
from moemix.model.kernels import heads, loss, matmul, norms, rows
from moemix.model.kernels.ops import TritonOps
from moemix.model.kernels.plan import Plan, make_plan, whole_tiles
from moemix.model.ops import Heads, Ops
from moemix.model.weight import Weight
from torch.testing import assert_close
from triton.runtime import interpreter

pytestmark = pytest.mark.usefixtures("interpreted")

TOLERANCE = {"fp32": 1e-5, "bf16": 0.02, "fp8": 0.25}
# No width is a power of two or fills its last tile.
ODD = {"layers": 1, "hidden": 144, "heads": 3, "head_size": 32, "experts": 3, "expert_width": 80}
NOISE_ALONE = Warmup(0, 1, 0.01, 0)  # so that rounding changes no token's experts


@pytest.mark.parametrize(
    ("precision", "major", "changes"),
    [
        ("fp32", 9, {"experts": 4, "top_k": 3, "head_size": 128, "heads": 6, "kv_heads": 3}),
        ("fp32", 8, {"experts": 0, "layers": 2, "head_size": 64, "document_mask": False, "recompute": True}),
        ("bf16", 8, {"balance_scope": "sequence"}),
        ("fp8", 9, {"recompute": True}),
        ("fp8", 9, {"experts": 0}),
    ],
)
def test_gradients_are_the_references(build, batch, step, errors, precision, major, changes):
    settings, inputs = ODD | {"init_std": 0.05} | changes, batch(2, 19, padding=4)
    expected = step(build(**settings), inputs, 1, NOISE_ALONE)
    found = step(build(ops=TritonOps(precision, major, 2), **settings), inputs, 1, NOISE_ALONE)
    assert torch.equal(found[1].counts, expected[1].counts)
    assert found[0].item() == pytest.approx(expected[0].item(), rel=TOLERANCE[precision] / 10)
    assert max(errors(found[2], expected[2]).values()) < TOLERANCE[precision]


@pytest.mark.parametrize(
    ("precision", "major", "tolerance"), [("fp32", 9, 1e-5), ("fp32", 8, 1e-5), ("fp8", 9, 0.1)]
)
def test_experts_with_0_1_127_and_129_tokens_add_to_their_gradients(
    weight_of, errors, precision, major, tolerance
):
    torch.manual_seed(0)
    experts = torch.repeat_interleave(torch.tensor([127, 0, 1, 129]))[torch.randperm(257), None]
    x, dy = torch.randn(2, 257, 272).bfloat16()
    gates, masters = 0.5 + torch.rand(257, 1), (torch.randn(4, 288, 272) / 16, torch.randn(4, 272, 144) / 16)

    def run(ops):
        up, down = (weight_of(ops, master) for master in masters)
        for weight in (up, down):
            weight.gradient().fill_(0.25)
        leaves = [x.to(ops.dtype, copy=True).requires_grad_(), gates.clone().requires_grad_()]
        y = ops.add_experts(torch.zeros_like(leaves[0]), leaves[0], experts, leaves[1], up, down)
        y.backward(dy.to(ops.dtype))
        found = {"y": y.detach(), "dx": leaves[0].grad, "dgates": leaves[1].grad}
        for name, weight in {"up": up, "down": down}.items():
            assert (weight.master.grad[1] == 0.25).all()
            found |= {(name, expert): weight.master.grad[expert] - 0.25 for expert in (0, 2, 3)}
        return found

    assert max(errors(run(TritonOps(precision, major, 3)), run(Ops())).values()) < tolerance


def test_a_crowded_experts_gradient_survives_hoppers_short_fp8_accumulator(monkeypatch):
    """It keeps 13 bits of mantissa after each 32 products, and cuts off the rest (arXiv 2411.10958)."""

    def dot(_, a, b, acc, *__):
        a, b = (torch.from_numpy(x.data.copy()).view(rows.FP8).float() for x in (a, b))
        total = torch.from_numpy(acc.data)
        for left, right in zip(a.split(32, 1), b.split(32), strict=True):
            total = ((total + left @ right).view(torch.int32) & -1024).view(torch.float32)
        return interpreter.TensorHandle(total.numpy(), acc.dtype.scalar)

    monkeypatch.setattr(interpreter.InterpreterBuilder, "create_dot", dot)
    monkeypatch.setattr(matmul, "transpose", lambda x: rows.Rows(x.data.T.contiguous(), x.scale.max()))
    torch.manual_seed(0)
    count, ops = 32_768, TritonOps("fp8", 9, 2)
    dy, x = (rows.Rows(each.to(rows.FP8), torch.ones(count)) for each in torch.randn(2, count, 128) + 0.3)
    weight = Weight(ops, 1, 128, 128)
    matmul.add_gradient(ops.gpu, weight, dy, x, make_plan(torch.zeros(count, 1, dtype=torch.long), 1))
    exact = dy.data.double().T @ x.data.double()
    assert (weight.gradient()[0] - exact).norm() / exact.norm() < 0.005


@pytest.mark.parametrize("precision", ["bf16", "fp8"])
def test_the_split_into_micro_batches_changes_little(build, batch, step, errors, precision):
    model = build(ops=TritonOps(precision, 9, 2), layers=1, experts=2)
    whole, split = (step(model, batch(2, 16), parts, NOISE_ALONE)[2] for parts in (1, 2))
    assert max(errors(split, whole).values()) < 1e-4


def test_inference_takes_each_rows_own_positions(build, batch):
    inputs, positions = batch(2, 3), torch.tensor([[0, 1, 9], [40, 45, 46]])
    with torch.no_grad():
        found, expected = (
            model.logits(model.hidden(inputs.tokens, inputs.documents * 0, positions)[0])
            for model in (build(ops=ops, layers=1, experts=2) for ops in (TritonOps("fp32", 9, 2), Ops()))
        )
    assert_close(found, expected)


def test_near_ties_are_decided_in_fp32(build):
    router = build(ops=TritonOps("bf16", 9, 2)).routers()[0]
    router.weight.master.data[:] = 1.2345 + torch.arange(8)[:, None] * 2.0**-22
    router.weight.refresh()
    assert router(torch.eye(64, dtype=torch.bfloat16)[:1], None, None)[1].experts.tolist() == [[7, 6]]


def test_copies_are_remade_in_place_and_stand_in_for_the_masters(build, batch, step):
    model, inputs = build(ops=TritonOps("fp8", 9, 2), layers=1, experts=1, top_k=1), batch(1, 4)
    weights = [module for module in model.modules() if isinstance(module, Weight) and module.has_copies]
    places = [buffer.data_ptr() for buffer in model.buffers()]
    for weight in weights:
        weight.master.data *= 3
    model.refresh()
    assert places == [buffer.data_ptr() for buffer in model.buffers()]
    up = model.blocks[0].up
    assert_close(up.low.float() * up.scale, up.master[0], rtol=1 / 16, atol=1e-5)
    assert torch.equal(up.turned.float(), up.low.float().T)
    for weight in weights:
        weight.master.data.fill_(torch.nan)
    assert all(gradient.isfinite().all() for gradient in step(model, inputs)[2].values())


def test_cross_entropy_over_several_blocks_of_an_odd_vocabulary():
    logits, targets = torch.randn(3, 40_064) * 5, torch.tensor([40_000, -100, 0])
    losses, gradient = loss.cross_entropy(logits.clone(), targets, 40_001)
    assert_close((losses, gradient[:, :40_001]), Ops().cross_entropy(logits[:, :40_001], targets, 40_001))
    assert not gradient[:, 40_001:].any()


@pytest.mark.parametrize("vocab", [3, 128, 16_383, 16_384, 16_385, 32_768, 40_001])
@pytest.mark.parametrize("shift", [0, -90, 90])
def test_cross_entropy_at_the_edges_of_its_blocks(vocab, shift):
    torch.manual_seed(0)
    logits = torch.zeros(4, whole_tiles(vocab))
    logits[:, :vocab] = torch.randn(4, vocab) * 5 + shift
    targets = torch.tensor([vocab - 1, -100, 0, logits[3, :vocab].argmax()])
    exact = logits[:, :vocab].double().requires_grad_()
    expected = torch.nn.functional.cross_entropy(exact, targets, reduction="none")
    expected.sum().backward()
    losses, gradient = loss.cross_entropy(logits, targets, vocab)
    assert_close(losses, expected.detach().float(), atol=2e-5 if shift else 1e-5, rtol=1e-6)
    assert_close(gradient[:, :vocab], exact.grad.float())
    assert not gradient[:, vocab:].any() and not gradient[1].any()


def test_offsets_past_2_to_the_31(monkeypatch):
    """Each kernel's program for the last token alone, on buffers whose other pages are never touched."""
    torch.use_deterministic_algorithms(False)
    builder, run = interpreter.interpreter_builder, triton.JITFunction.run

    def last_program(kernel, *args, grid, **kwargs):
        strides = "backward" in kernel.__name__  # then the first program steps from token 0 to the last
        place = {"grid_idx": (0 if strides else grid[0] - 1, 0, 0), "grid_dim": (count - 1, 1, 1)}
        monkeypatch.setattr(builder, "set_grid_idx", lambda *_: vars(builder).update(place))
        return run(kernel, *args, grid=(1,), **kwargs)

    monkeypatch.setattr(triton.JITFunction, "run", last_program)
    count, width = 2**20 + 128, 2048
    x = torch.empty(count, width, dtype=torch.bfloat16)
    x[-1], every = 2, torch.arange(count)
    plan = Plan(every[:, None], every.int(), every[:0], None, None)
    assert (rows.cast(x, False, plan).data[-1] == 2).all()
    assert (rows.combine(x, plan, count, x)[-1] == 4).all()
    assert (rows.swiglu(x, None, None, False).data[-1] == 4 * torch.tensor(2.0).sigmoid().bfloat16()).all()
    assert (norms.norm(x, torch.ones(width), x)[1].data[-1] == 1).all()
    ones = torch.ones(128)
    unturned = Heads(14, 1, torch.ones(1, 1, 1, 64), torch.zeros(1, 1, 1, 64))
    assert (heads.norm_rotate(x, ones, ones, unturned)[0][-1] == 1).all()
    gpu, douts = matmul.Gpu(9, 1), [x.new_empty(part.shape) for part in unturned.split(x)]
    assert (norms.norm_backward(gpu, x, torch.ones(width), x, x)[0][-1] == 2).all()
    douts[2][-1] = 3
    assert (
        heads.norm_rotate_backward(gpu, x, ones, ones, unturned, douts, False)[0].data[-1, -128:] == 3
    ).all()
    low = rows.cast(x, True)
    low.scale[:-1] = low.scale[-1]
    assert rows.transpose(low).data[-1, -1].item() == 256
    assert loss.cross_entropy(x, every * 0, width)[0][-1].exp().item() == pytest.approx(width, rel=1e-4)
