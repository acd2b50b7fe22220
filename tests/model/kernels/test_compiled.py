"""The fast path at full size, on tensors without values: it compiles, and never waits for the device."""

import re
import subprocess
from collections import Counter

import pytest
import torch
import triton
from moemix.model.config import ModelConfig
from moemix.model.inputs import Inputs, StepSize, Warmup
from moemix.model.kernels.loss import cross_entropy
from moemix.model.kernels.ops import TritonOps
from moemix.model.kernels.plan import make_plan, whole_tiles
from moemix.model.network import Transformer
from moemix.model.ops import Ops
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

SHARED_BYTES = {86: 101_376, 90: 232_448, 100: 232_448, 120: 101_376}
TENSOR_CORES = {86: "HMMA", 90: "[HQ]GMMA", 100: "UTC[HQ]MMA", 120: "[HQ]MMA"}
KERNELS = {"_norm", "_norm_backward", "_norm_rotate", "_norm_rotate_backward", "_cross_entropy"}
KERNELS |= {"_cast", "_swiglu", "_combine", "_matmul", "_expert_gradient"}
FROM_TRITON_3_7 = pytest.mark.skipif(
    triton.__version__.startswith("3.6."), reason="its TMA has a call to the driver, which takes stack"
)


def inspected(kernel, tmp_path, tool, option):
    (tmp_path / "cubin").write_bytes(kernel.asm["cubin"])
    command = [getattr(triton.knobs.nvidia, tool).path, option, tmp_path / "cubin"]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def meta_step(ops, vocab=50257, rows=4, length=4096, recompute=False, **changes):
    with torch.device("meta"):
        model = Transformer(ModelConfig(**{"layers": 1, **changes}), vocab, ops, recompute)
        tokens = torch.zeros(rows, length, dtype=torch.long)
        inputs = Inputs(tokens, tokens, tokens.int(), tokens[:, 0])

    def run():
        loss, totals = model.loss(inputs, StepSize(9, 9, 9), 3, Warmup(0, 1, 0.5, 0))
        loss.backward()
        model.end_step(totals)
        model.refresh()

    return run


@pytest.mark.parametrize(
    ("capability", "precision", "changes"),
    [
        (90, "fp8", {"preset": "paper-32e"}),
        (90, "bf16", {"preset": "proxy", "hidden": 768, "heads": 12, "head_size": 64, "top_k": 3}),
        (86, "bf16", {"preset": "paper-16e"}),
        (100, "fp8", {"preset": "paper-16e"}),
        pytest.param(120, "bf16", {"preset": "paper-16e"}, marks=FROM_TRITON_3_7),
    ],
)
def test_every_kernel_compiles_and_fits(compiled_for, tmp_path, capability, precision, changes):
    kernels = compiled_for(capability)
    meta_step(TritonOps(precision, capability // 10, 132), **changes)()
    assert {kernel.name for kernel in kernels} == KERNELS | (
        {"_transpose", "_cast_weight"} if precision == "fp8" else set()
    )
    for kernel in kernels:
        usage = inspected(kernel, tmp_path, "cuobjdump", "-res-usage")
        assert " STACK:0 " in usage, f"{kernel.name} spills registers"
        side_by_side = 2 if (kernel.name, precision) == ("_expert_gradient", "fp8") else 1
        assert side_by_side * kernel.metadata.shared <= SHARED_BYTES[capability]
        if kernel.name in ("_matmul", "_expert_gradient"):
            ptx, operands = kernel.asm["ptx"], {"fp8": "e4m3", "bf16": "bf16"}[precision]
            if capability != 100:  # whose instruction takes the operands' type in a register
                assert re.search(
                    rf"{'wgmma.mma_async' if capability == 90 else 'mma.sync'}\S*{operands}", ptx
                )
            assert ("cp.async.bulk.tensor" if capability >= 90 else "cp.async.cg") in ptx, kernel.name
            code = inspected(kernel, tmp_path, "nvdisasm", "-c")
            cores = re.findall(rf"\b{TENSOR_CORES[capability]}\b", code)
            assert cores and all(("Q" in name) == (precision == "fp8") for name in cores), kernel.name
            assert ("UTMALDG" if capability >= 90 else "LDGSTS") in code, kernel.name
            assert not re.search(r"LDG\.E\S*\.128", code), f"{kernel.name} waits for an operand"
            assert not re.search(r"MEMBAR\S*GPU", code), f"{kernel.name} fences the whole GPU"
    vectorised = {kernel.name for kernel in kernels if re.search(r"ld\.global\S*\.v[24]", kernel.asm["ptx"])}
    assert vectorised >= KERNELS - {"_matmul", "_expert_gradient"}


@pytest.mark.parametrize("vocab", [4096, 16_001])
def test_cross_entropy_needs_fewer_instructions_than_its_memory_has_time_for(compiled_for, tmp_path, vocab):
    """An H100 issues about 10 of a thread's instructions for each byte that it moves; half may be used."""
    kernels, stride = compiled_for(90), whole_tiles(vocab)
    logits = torch.empty(8, stride, dtype=torch.bfloat16, device="meta")
    cross_entropy(logits, torch.empty(8, dtype=torch.long, device="meta"), vocab)
    (kernel,) = kernels
    code = inspected(kernel, tmp_path, "nvdisasm", "-c")  # a row is one block, so nothing loops
    instructions = len(re.findall(r"/\*[0-9a-f]{4}\*/", code)) * 32 * kernel.metadata.num_warps
    assert 1 < instructions / (2 * logits[0].nbytes) < 5


class OnDeviceAlone(TorchDispatchMode):
    """Meta tensors raise if the host reads a value. This also refuses a tensor that comes from the host."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        tensors = [x for x in tree_leaves((args, kwargs, result)) if isinstance(x, torch.Tensor)]
        assert all(x.is_meta or not x.numel() for x in tensors), function
        return result


@pytest.mark.parametrize(
    ("precision", "changes"),
    [("fp8", {"recompute": True}), ("bf16", {"balance_scope": "sequence"}), ("fp8", {"experts": 0})],
)
def test_a_step_needs_no_host(on_meta, precision, changes):
    run = meta_step(TritonOps(precision, 9, 132), length=300, **changes)
    with OnDeviceAlone():
        run()
        with pytest.raises(RuntimeError):
            torch.ones(1, device="meta").item()
    assert "_matmul" in on_meta


@pytest.mark.parametrize(("precision", "experts"), [("fp8", 8), ("bf16", 8), ("fp8", 0)])
def test_recomputation_ends_before_the_down_projection(on_meta, precision, experts):
    def launches(recompute):
        run = meta_step(TritonOps(precision, 9, 132), length=300, recompute=recompute, experts=experts)
        on_meta.clear()
        run()
        return Counter(on_meta)

    again = launches(True) - launches(False)
    assert again["_norm"] == 2 and again["_swiglu"] == again["_combine"] == 0


def test_routing_compiles_whole_and_once(build, batch, step):
    """As separate operations, or compiled again for each layer or step, routing would cost far more."""
    graphs = []

    class Traced(Ops):
        def fused(self, function):
            return torch.compile(function, fullgraph=True, backend=backend)

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    torch.compiler.reset()
    model, plain = build(ops=Traced(), recompute=True), build()
    for number in (1, 2, 3):
        warmup = Warmup(0, number, number / 4, 0)
        torch.testing.assert_close(step(model, batch(), 2, warmup), step(plain, batch(), 2, warmup))
    Traced().fused(make_plan)(torch.zeros(5, 2, dtype=torch.long), 8)
    assert len(graphs) == 3  # the noise, the route and the plan
    torch.compiler.reset()


def test_many_shapes_all_stay_compiled():
    def count_if_compiled(x):
        return x + torch.compiler.is_compiling()

    with torch._dynamo.config.patch(recompile_limit=8), torch.compiler.set_stance(force_backend="eager"):
        fused = TritonOps("bf16", 9, 132).fused(count_if_compiled)
        assert [fused(torch.zeros([1] * axes)).item() for axes in range(12)] == [1] * 12


def test_short_sequences_keep_off_the_decoding_kernel():
    """On a GPU it has no block size for 64 tokens of four heads that share their keys."""
    options = []

    def backend(graph, inputs):
        (call,) = (node for node in graph.graph.nodes if node.target is torch.ops.higher_order.flex_attention)
        options.append(call.args[6])
        return lambda *_: [q]

    q, k, v = (torch.zeros(2, heads, 64, 16) for heads in (4, 1, 1))
    with torch.compiler.set_stance(force_backend=backend):
        TritonOps("bf16", 9, 132).attention(torch.zeros(2, 64, dtype=torch.int32))(0, q, k, v)
    torch.compiler.reset()
    assert [chosen["BACKEND"] for chosen in options] == ["TRITON"]
