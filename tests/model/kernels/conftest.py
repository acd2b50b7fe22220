"""Ways to run the fast path without a GPU: in Triton's interpreter, or on meta tensors."""

import functools
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from moemix.model.weight import Weight
from torch.nn.attention.flex_attention import create_mask, flex_attention

triton = pytest.importorskip("triton")

import triton.language as tl  # noqa: E402
from moemix.model.kernels import ops as kernel_ops  # noqa: E402
from triton.backends.compiler import GPUTarget  # noqa: E402
from triton.runtime import interpreter  # noqa: E402
from triton.runtime.jit import JITFunction  # noqa: E402

TYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp8e4nv": torch.float8_e4m3fn}


@pytest.fixture
def visible():
    """[B, 1, S, S]: what FlexAttention's kernel reads. It skips unlisted blocks, and masks no whole one."""

    def visible(mask):
        length = mask.seq_lengths[0]

        def listed(counts, indices):
            used = torch.arange(indices.shape[-1]) < counts[..., None]
            blocks = torch.zeros_like(used).scatter(-1, indices.long(), used)
            return blocks.repeat_interleave(128, -1).repeat_interleave(128, -2)[..., :length, :length]

        whole = listed(mask.full_kv_num_blocks, mask.full_kv_indices)
        partly = listed(mask.kv_num_blocks, mask.kv_indices)
        assert not (whole & partly).any()
        return whole | partly & create_mask(mask.mask_mod, len(whole), 1, length, length, "cpu")

    return visible


@pytest.fixture
def weight_of():
    def weight_of(ops, master):
        weight = Weight(ops, *master.shape)
        weight.master.data.copy_(master)
        weight.refresh()
        return weight

    return weight_of


def convert(data, source, target, rounding=None):
    bits = torch.from_numpy(np.ascontiguousarray(data).reshape(-1).view(np.uint8).copy())
    values = bits.view(TYPES[source.name]).to(TYPES[target.name])
    return values.view(torch.uint8).numpy().view(f"uint{target.primitive_bitwidth}").reshape(data.shape)


def dot(builder, a, b, acc, *_):
    a, b = (torch.from_numpy(convert(x.data, x.dtype.scalar, tl.float32).view(np.float32)) for x in (a, b))
    return interpreter.TensorHandle((a @ b).numpy() + acc.data, acc.dtype.scalar)


def descriptor_add(builder, kind, descriptor, value, indices):
    before = builder.create_descriptor_load(descriptor, indices, None, None)
    builder.create_descriptor_store(descriptor, builder.create_fadd(before, value), indices)


@pytest.fixture
def interpreted(monkeypatch, visible, nan_buffers):
    """Run kernels on the CPU, with NaN wherever a GPU would leave a value undefined.

    The interpreter's own rounding to bf16 and FP8, and its products of them, are wrong: torch's replace them.
    """
    builder, load = interpreter.InterpreterBuilder, interpreter.InterpreterBuilder.create_masked_load
    version, patch_tensor = functools.cache(interpreter.InterpretedFunction), interpreter._patch_lang_tensor

    def load_or_nan(self, pointers, mask, other, *args, **kwargs):
        kind = pointers.get_element_ty()
        if other is None and kind.name in TYPES and pointers.data.size > 1:  # a lone 0 arrives as None
            nans = convert(np.full(pointers.data.shape, np.nan, np.float32), tl.float32, kind)
            other = interpreter.TensorHandle(nans.view(interpreter._get_np_dtype(kind)), kind)
        return load(self, pointers, mask, other, *args, **kwargs)

    def with_index(tensor, scope):  # triton 3.6's own fails under numpy 2.4
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: self.handle.data.item())

    def flex(q, k, v, block_mask, enable_gqa, kernel_options):  # its backward pass does not run on the CPU
        return F.scaled_dot_product_attention(q, k, v, visible(block_mask), enable_gqa=enable_gqa)

    monkeypatch.setattr(
        JITFunction, "run", lambda self, *args, **kwargs: version(self.fn).run(*args, **kwargs)
    )
    monkeypatch.setattr(JITFunction, "__call__", lambda self, *a, **k: version(self.fn).rewrite()(*a, **k))
    monkeypatch.setattr(interpreter, "_patch_lang_tensor", with_index)
    monkeypatch.setattr(interpreter, "_convert_float", convert)
    monkeypatch.setattr(builder, "create_dot", dot)
    monkeypatch.setattr(builder, "create_masked_load", load_or_nan)
    monkeypatch.setattr(builder, "create_descriptor_reduce", descriptor_add, raising=False)
    monkeypatch.setattr(
        kernel_ops, "_compiled", lambda function: flex if function is flex_attention else function
    )
    for name in ("product", "add_product"):  # out_dtype is for CUDA alone
        monkeypatch.delattr(kernel_ops.TritonOps, name)
    library = interpreter._patch_lang(tl.sigmoid.fn)  # for the functions of tl that are kernels themselves
    with np.errstate(all="ignore"):
        yield
    library.restore()


@pytest.fixture
def on_meta(monkeypatch):
    """Run the fast path on tensors that have no values. Returns the list of launches."""
    launches = []

    def attention(q, k, v, *args, **kwargs):  # stores what the GPU's kernels store
        return torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(q, k, v)[0]

    monkeypatch.setattr(JITFunction, "run", lambda *args, **kwargs: launches.append(args[0].__name__))
    # torch 2.11 cannot take addmm's out_dtype on meta tensors.
    monkeypatch.setattr(kernel_ops.TritonOps, "add_product", lambda *_: None)
    monkeypatch.setattr(F, "scaled_dot_product_attention", attention)
    monkeypatch.setattr(
        kernel_ops, "_compiled", lambda function: attention if function is flex_attention else function
    )
    return launches


@pytest.fixture
def compiled_for(request, monkeypatch):
    """As `on_meta`, and each launch compiles for the given capability. Returns the compiled kernels."""
    run = JITFunction.run
    request.getfixturevalue("on_meta")

    def compiled_for(capability):
        kernels = set()
        driver = SimpleNamespace(
            get_current_target=lambda: GPUTarget("cuda", capability, 32),
            get_current_device=lambda: -capability,  # keeps these apart from a real device's kernels
            get_current_stream=lambda _: 0,
        )
        monkeypatch.setattr(triton.runtime.driver, "_active", driver)
        monkeypatch.setattr(JITFunction, "run", lambda *a, **k: kernels.add(run(*a, **k | {"warmup": True})))
        return kernels

    return compiled_for
