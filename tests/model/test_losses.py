import pytest
import torch
import torch.nn.functional as F
from moemix.model.losses import language_loss
from moemix.model.ops import Ops
from moemix.model.weight import Weight
from torch.testing import assert_close


class SmallChunks(Ops):
    def head_rows(self, head):
        return 7


def head_of(ops, has_copies=False):
    torch.manual_seed(0)
    head = Weight(ops, 11, 16, role="head")
    torch.nn.init.normal_(head.master)
    head.has_copies = has_copies
    return head


@pytest.mark.parametrize("has_copies", [False, True])
@pytest.mark.parametrize("tokens", [0, 7, 20])
def test_the_chunked_loss_adds_its_scaled_gradient_to_the_heads(tokens, has_copies):
    head = head_of(SmallChunks(), has_copies)
    x, targets = torch.randn(tokens, 16, requires_grad=True), torch.randint(11, (tokens,))
    expected = F.cross_entropy(x @ head.master.T, targets, reduction="sum")
    dx, dmaster = torch.autograd.grad(expected / 3, (x, head.master))
    head.gradient().fill_(0.25)
    found = language_loss(head.ops, x, head, targets)[0]
    assert (head.master.grad == 0.25).all()
    (found / 3).backward()
    assert_close((found, x.grad, head.master.grad), (expected, dx, dmaster + 0.25))


def test_the_scale_is_not_rounded_to_bf16():
    """That would tilt the language loss against the router's, by up to 0.4%."""
    head = head_of(Ops("bf16"))
    x, targets = torch.randn(200, 16).bfloat16().requires_grad_(), torch.randint(11, (200,))
    plain, scaled = (
        torch.autograd.grad(language_loss(head.ops, x, head, targets)[0] * scale, x)[0]
        for scale in (1, 1.0035)
    )
    assert torch.equal(scaled, (plain.float() * 1.0035).bfloat16()) and not torch.equal(scaled, plain)
