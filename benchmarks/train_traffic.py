"""The bytes that each kernel of a GPU training step must move, counted on any machine.

    python benchmarks/train_traffic.py reference|proxy fp8|bf16

The real engine takes one step on tensors without values, and each operand of each launch counts once
(twice if it is changed in place). Buffers count whole, with their padding. Left out are attention,
the compiled routing, and matmuls, but for the router's that adds into a gradient in place.
"""

import argparse
from collections import Counter
from unittest.mock import patch

import torch
import torch.nn.functional as F
from moemix.model.config import ModelConfig
from moemix.model.inputs import Inputs, StepSize
from moemix.model.kernels import ops as kernel_ops
from moemix.model.network import Transformer
from moemix.train.data_parallel import ShardedEngine
from moemix.train.engine import Step
from moemix.train.memory import Fit
from moemix.train.settings import TrainSettings
from moemix.train.world import World
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from train_step import SHAPES
from triton.runtime.jit import JITFunction

BYTES_PER_S = 3.0e12  # of a plain copy on an H100
MATMULS = {"mm", "addmm", "_scaled_mm", "_matmul", "_expert_gradient"}
CHANGED_IN_PLACE = {"_cross_entropy": ["logits"], "_fused_adamw_": [0, 1, 2, 3]}


def size(values):
    return sum(x.numel() * x.element_size() for x in tree_leaves(values) if isinstance(x, torch.Tensor))


class Traffic(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.bytes, self.launches, self.routing, self.routing_nodes = Counter(), Counter(), False, set()

    def count(self, name, moved):
        node = torch._C._current_autograd_node()
        routing = self.routing or (node and node._sequence_nr() in self.routing_nodes)
        if not (routing or name in MATMULS or "attention" in name):
            self.bytes[name] += moved
            self.launches[name] += 1

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result, name = operation(*args, **kwargs or {}), operation.overloadpacket.__name__
        if not (operation.is_view or "empty" in name or "view" in name):
            read = args[1:] if name in ("copy_", "zero_", "fill_", "embedding") or "zeros" in name else args
            written = [args[at] for at in CHANGED_IN_PLACE.get(name, [])]
            self.count(name, size((read, result, written)))
        return result

    def launch(self, kernel, *args, **kwargs):
        named = dict(zip(kernel.arg_names, args, strict=False)) | kwargs
        written = [named[each] for each in CHANGED_IN_PLACE.get(kernel.__name__, [])]
        self.count(kernel.__name__, size((named, written)))

    def uncounted(self, function):
        def run(*args):
            self.routing, first = True, torch.autograd._get_sequence_nr()
            result = function(*args)
            self.routing_nodes |= set(range(first, torch.autograd._get_sequence_nr()))
            self.routing = False
            return result

        return run


def count_step(shape, precision):
    preset, vocab, length, rows, micro_batch, _ = SHAPES[shape]
    settings = TrainSettings(tokens=rows * length, seq_len=length, batch_size=rows, lr=1e-4)
    traffic, ops = Traffic(), kernel_ops.TritonOps(precision, 9, 132)
    attention = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
    with (
        torch.device("meta"),
        patch.object(JITFunction, "run", lambda *args, **kwargs: traffic.launch(*args, **kwargs)),
        patch.object(F, "scaled_dot_product_attention", lambda q, k, v, **_: attention(q, k, v)[0]),
        patch.object(ops, "add_product", lambda *_: None),  # which torch 2.11 cannot take without values
        patch.object(kernel_ops, "_compiled", traffic.uncounted),
    ):
        model = Transformer(ModelConfig(preset=preset, document_mask=False), vocab, ops)
        engine = ShardedEngine(model, Fit(micro_batch, False), 1, settings, 0, World(torch.device("meta")))
        tokens = torch.zeros(rows, length, dtype=torch.long)
        inputs = Inputs(tokens, tokens, tokens.int(), tokens[:, 0])
        with traffic:
            engine.step(Step(1, inputs, 0, StepSize(1, 1, 1), 1e-4, 1.0))
    return traffic


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("shape", choices=["reference", "proxy"])
    parser.add_argument("precision", choices=["fp8", "bf16"])
    traffic = count_step(**vars(parser.parse_args()))
    rows = [(name, traffic.launches[name], moved) for name, moved in traffic.bytes.most_common(20)]
    print(f"{'':28}{'launches':>9}{'GB':>9}{'ms at 3 TB/s':>14}")
    for name, launches, moved in [*rows, ("all", traffic.launches.total(), traffic.bytes.total())]:
        print(f"{name:28}{launches:9,}{moved / 1e9:9,.1f}{moved / BYTES_PER_S * 1e3:14.1f}")


if __name__ == "__main__":
    main()
