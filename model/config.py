"""A model's shape and routing settings, and what follows from them. Imports no torch."""

from typing import Any, ClassVar, Literal, Self

from pydantic import Field, model_validator

from ..common.settings import Settings, suggest
from .memory import Memory, estimate

NORM_EPS = 1e-6

_SHAPE = ("layers", "hidden", "heads", "kv_heads", "head_size", "experts", "expert_width")
PRESETS = {
    "tiny": (2, 64, 2, 1, 32, 8, 96),
    "proxy": (20, 512, 4, 1, 128, 16, 384),
    "paper-16e": (20, 2048, 16, 4, 128, 16, 1408),
    "paper-32e": (20, 2048, 16, 4, 128, 32, 1408),
    "paper-dense": (20, 2048, 16, 4, 128, 0, 1408),
}


def preset_named(typed: object) -> str:
    """The preset's name as PRESETS spells it, if it has it. None is the default preset."""
    return "tiny" if typed is None else str(typed).lower()


class ModelConfig(Settings):
    """A preset, and any changes to it."""

    shorthand: ClassVar[str | None] = "preset"

    preset: str = "tiny"
    layers: int = Field(default=0, gt=0, le=1024)  # the preset fills in the shape
    hidden: int = Field(default=0, gt=0, le=16384, multiple_of=16)
    heads: int = Field(default=0, gt=0, le=256)
    kv_heads: int = Field(default=0, gt=0)
    head_size: int = 0
    experts: int = Field(default=0, ge=0, le=1024)  # 0 is a dense model of the same active size
    expert_width: int = Field(default=0, gt=0, le=32768, multiple_of=16)
    top_k: int = Field(default=2, gt=0, le=32)
    document_mask: bool = True
    rope_theta: float = Field(default=10_000.0, gt=1)
    init_std: float = Field(default=0.02, gt=0)
    balance_loss: float = Field(default=0.015, ge=0)
    balance_scope: Literal["global", "sequence"] = "global"
    z_loss: float = Field(default=1e-4, ge=0)

    @classmethod
    def expand(cls, values: dict[str, Any]) -> dict[str, Any]:
        name = preset_named(values.get("preset"))
        if name not in PRESETS:
            raise ValueError(f"unknown preset {name!r}; {suggest(name, PRESETS)}")
        return dict(zip(_SHAPE, PRESETS[name], strict=True)) | values | {"preset": name}

    @model_validator(mode="after")
    def _check_shape(self) -> Self:
        if self.head_size not in (16, 32, 64, 128):
            raise ValueError(f"head_size should be 16, 32, 64 or 128, not {self.head_size}")
        if self.heads % self.kv_heads:
            raise ValueError(f"heads ({self.heads}) should be a multiple of kv_heads ({self.kv_heads})")
        if 0 < self.experts < self.top_k:
            raise ValueError(
                f"top_k ({self.top_k}) is more than experts ({self.experts}); for dense, set experts: 0"
            )
        return self

    @property
    def active_width(self) -> int:
        """The feed-forward width that one token passes through: all of it, in a dense model."""
        return self.top_k * self.expert_width

    @property
    def qkv_width(self) -> int:
        return (self.heads + 2 * self.kv_heads) * self.head_size

    def _block_matrices(self, active: bool) -> int:
        """Parameters of one block's attention and feed-forward matrices."""
        width = self.active_width if active or not self.experts else self.experts * self.expert_width
        return self.hidden * (self.qkv_width + self.heads * self.head_size + 3 * width)

    def parameter_count(self, vocab: int, active: bool = False) -> int:
        """All parameters, or with `active` all but the experts that a token is not sent to."""
        small = self.hidden * (2 + self.experts) + 2 * self.head_size
        return self.layers * (self._block_matrices(active) + small) + (2 * vocab + 1) * self.hidden

    def flops_per_token(self, vocab: int, seq_len: int) -> int:
        """Matmul FLOPs, forward and backward, with attention counted as causal over the whole sequence."""
        attention = self.heads * self.head_size * seq_len
        block = self._block_matrices(active=True) + self.experts * self.hidden + attention
        return 6 * (self.layers * block + vocab * self.hidden)

    def memory(self, vocab: int, seq_len: int, precision: str, kernels: str, recompute: bool) -> Memory:
        """What training needs, given the `precision` and `kernels` of the chosen operations."""
        return estimate(self, vocab, seq_len, precision, kernels, recompute)
