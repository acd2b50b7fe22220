import torch
from hypothesis import example, given
from hypothesis import strategies as st
from moemix.model.kernels.plan import make_plan


@given(st.lists(st.integers(0, 300), min_size=1, max_size=32).filter(sum))
@example([70_000, 0])
@example([1] * 32)
def test_every_choice_has_its_own_row_in_a_tile_of_its_expert(counts):
    order = torch.randperm(sum(counts), generator=torch.Generator().manual_seed(0))
    experts = torch.repeat_interleave(torch.tensor(counts))[order, None]
    plan = make_plan(experts, len(counts))
    assert torch.equal(plan.choice_of_row[plan.row_of_choice[:, 0]], torch.arange(len(experts)))
    assert (plan.choice_of_row >= 0).sum() == len(experts)
    assert torch.equal(plan.padding, (plan.choice_of_row < 0).nonzero()[:, 0])
    assert torch.equal(plan.expert_of_tile[plan.row_of_choice // 128], experts)
    assert plan.bounds.diff().tolist() == [-(-count // 128) * 128 for count in counts]
    assert (
        len(plan.choice_of_row) == len(make_plan(experts * 0, len(counts)).choice_of_row) >= plan.bounds[-1]
    )
