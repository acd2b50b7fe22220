"""Where each choice of an expert sits in the buffer of R rows that the experts work on.

Each expert's rows are padded to a multiple of TILE, so a tile belongs to one expert. R is the most
that any routing can need, so no count goes to the host and no token is dropped.
"""

from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..memory import TILE


class Plan(NamedTuple):
    row_of_choice: Tensor  # [T, K]
    choice_of_row: Tensor  # [R], as token · K + k; -1 on padding
    padding: Tensor  # [R − T·K], the rows that hold no choice
    expert_of_tile: Tensor  # [R / TILE]
    bounds: Tensor  # [E + 1], each expert's first row, then the end of the rows in use

    @property
    def top_k(self) -> int:
        return self.row_of_choice.shape[1]


def whole_tiles(rows: int) -> int:
    return (rows + TILE - 1) // TILE * TILE


def make_plan(experts: Tensor, count: int) -> Plan:
    """The plan for the choices [T, K] among `count` experts. Each expert's rows keep the tokens' order."""
    arange, choices = partial(torch.arange, device=experts.device), experts.numel()
    rows = whole_tiles(choices) + count * TILE
    # Choices are ranked in groups: one long sum for each expert would leave most processors idle.
    groups = F.pad(experts.flatten(), (0, -choices % TILE), value=-1).view(-1, TILE)
    chosen = groups == arange(count)[:, None, None]
    in_group = chosen.sum(2)
    taken = in_group.sum(1)
    bounds = F.pad(((taken + TILE - 1) // TILE * TILE).cumsum(0), (1, 0))
    first = bounds[:-1, None] + in_group.cumsum(1) - in_group
    row = (chosen * (first[:, :, None] + chosen.cumsum(2, dtype=torch.int32) - 1)).sum(0).flatten()[:choices]
    choice_of_row = row.new_full((rows,), -1, dtype=torch.int32).scatter(0, row, arange(choices).int())
    spare, spare_before = arange(rows - choices), bounds[:-1] - taken.cumsum(0) + taken
    padding = spare + (taken * (spare[:, None] >= spare_before)).sum(1)
    expert_of_tile = (arange(0, rows, TILE)[:, None] >= bounds[1:-1]).sum(1)
    return Plan(row.view_as(experts), choice_of_row, padding, expert_of_tile.int(), bounds.int())
