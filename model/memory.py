"""What training holds in memory, calculated from the model's shape. Imports no torch."""

from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from .config import ModelConfig

TILE = 128  # the fast path pads each expert's rows to a multiple of this


class Memory(NamedTuple):
    """Bytes on one device. The peak is 4·masters (with gradients and AdamW) + copies + `activations`."""

    masters: int  # the fp32 weights
    copies: int  # their low-precision copies
    per_pass: int  # at the peak of a pass, whatever its size
    per_token: int  # at the peak of a pass, for each token of the micro-batch

    def activations(self, tokens: int) -> int:
        return self.per_pass + tokens * self.per_token


def head_rows(vocab: int) -> int:
    """How many tokens' logits exist at once on a GPU: a power of two, for at most 2^29 logits."""
    return min(8192, 2**29 >> (vocab - 1).bit_length())


def stored_per_token(config: "ModelConfig", precision: str, kernels: str) -> int:
    """What one block keeps for its backward pass."""
    hidden, width, size = config.hidden, config.active_width, 4 if precision == "fp32" else 2
    queries, rotated = config.heads * config.head_size, (config.heads + config.kv_heads) * config.head_size
    rows = config.top_k if config.experts else 1
    routing = 16 * config.experts + 32 * config.top_k if config.experts else 0
    if kernels == "reference":
        stored = 8 * (2 * hidden + rotated) + size * (2 * hidden + 4 * queries + 4 * width) + routing
        return stored + (size * (width + 2 * rows * hidden - hidden) + 4 * hidden) * bool(config.experts)
    stored = 2 * (2 * hidden + config.qkv_width + rotated + queries + 2 * width) + 4 * config.heads + routing
    if precision == "fp8":  # each matmul's input, and the router's in bf16
        return stored + hidden + queries + rows * hidden + 4 * (2 + rows) + 2 * hidden * bool(config.experts)
    return stored + 2 * 2 * hidden


def estimate(
    config: "ModelConfig", vocab: int, seq_len: int, precision: str, kernels: str, recompute: bool
) -> Memory:
    size = 4 if precision == "fp32" else 2
    parameters, head = config.parameter_count(vocab), vocab * config.hidden
    block = stored_per_token(config, precision, kernels)
    # One block's gradients of the experts' rows, and their casts.
    working = size * (4 * config.active_width + 2 * config.top_k * config.hidden)
    per_token = config.layers * (size * config.hidden if recompute else block)
    per_token += block * recompute + working
    logit = 2 if kernels == "triton" else 4 if precision == "fp32" else 8
    per_pass = 4 * head + max(4 * head, head_rows(vocab) * vocab * logit)  # beside the head's gradient
    copies = 0 if precision == "fp32" else 2 * (parameters - head)  # FP8 keeps two layouts of one byte
    if kernels == "triton":
        padding = 4 * config.expert_width + config.hidden * (precision == "fp8")
        per_pass += (1 if recompute else config.layers) * config.experts * TILE * padding
    else:  # a gradient is made whole before it is added, and the mask is dense
        per_pass += 8 * config.experts * config.expert_width * config.hidden
        per_token += (1 + size) * seq_len * config.document_mask
    return Memory(4 * parameters, copies, per_pass, per_token)
