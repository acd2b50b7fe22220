import pytest
import torch
import torch.nn.functional as F
from moemix.model.config import ModelConfig
from moemix.model.inputs import Inputs, Warmup
from moemix.model.network import Transformer
from moemix.model.ops import Ops
from moemix.model.stats import summarise
from torch.testing import assert_close

WARMUP = Warmup(seed=3, step=5, alpha=0.5, first_token=0)
LOUD = {"balance_loss": 1.0, "z_loss": 0.1}  # so that an error in these shows in the gradients


@pytest.mark.parametrize("changes", [{}, {"balance_scope": "sequence"}, {"experts": 0}])
@pytest.mark.parametrize("parts", [2, 4])
def test_the_split_into_micro_batches_changes_nothing(build, batch, step, errors, changes, parts):
    model, inputs = build(**LOUD, **changes), batch(padding=7)
    loss, totals, gradients = step(model, inputs, 1, WARMUP)
    split_loss, split_totals, split_gradients = step(model, inputs, parts, WARMUP)
    assert_close(split_loss, loss)
    assert_close(split_totals, totals, rtol=1e-5, atol=1e-5)
    assert max(errors(split_gradients, gradients).values()) < 1e-5


@pytest.mark.parametrize("changes", [{}, {"balance_scope": "sequence"}, {"document_mask": False}])
def test_padding_has_no_part_in_losses_or_statistics(build, batch, step, errors, changes):
    model, inputs = build(**LOUD, **changes), batch()
    padded = Inputs(
        F.pad(inputs.tokens, (0, 9), value=5),
        F.pad(inputs.targets, (0, 9), value=-100),
        F.pad(inputs.documents, (0, 9), value=-1),
        inputs.domains,
    )
    expected, found = step(model, inputs), step(model, padded)
    assert_close(found[:2], expected[:2], rtol=1e-5, atol=1e-5)
    assert max(errors(found[2], expected[2]).values()) < 1e-5


def test_recomputation_in_warm_up_changes_no_bit(build, batch, step):
    expected, found = (step(build(recompute=on), batch(), 2, WARMUP) for on in (False, True))
    assert_close(found, expected, rtol=0, atol=0)
    assert found[1].counts.sum((1, 2)).tolist() == [2 * 4 * 24] * 2


def test_evaluation_in_warm_up_has_no_noise_and_changes_no_later_bit(build, batch, step):
    def train(evaluate):
        model, inputs = build(), batch()
        optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
        for number in (1, 2, 3):
            model.end_step(step(model, inputs, 1, Warmup(0, number, number / 10, 0))[1])
            optimizer.step()
            if evaluate:
                _, routes = model.hidden(inputs.tokens, inputs.documents)
                quiet = step(model, inputs)[1].counts.sum(1)
                assert [
                    route.experts.flatten().bincount(minlength=8).tolist() for route in routes
                ] == quiet.tolist()
        return model.state_dict()

    assert_close(train(evaluate=True), train(evaluate=False), rtol=0, atol=0)


def test_unwritten_memory_reaches_no_result(build, batch, step, request):
    expected = step(build(experts=32), batch(1, 5))
    request.getfixturevalue("nan_buffers")
    assert (expected[1].counts.sum(1) == 0).any()
    assert_close(step(build(experts=32), batch(1, 5)), expected, rtol=0, atol=0)


def test_a_packed_document_is_read_as_if_alone(build, batch):
    model, tokens = build(), batch(1, 30).tokens
    packed, _ = model.hidden(tokens, torch.tensor([[0] * 11 + [1] * 19]))
    assert_close(packed, torch.cat([model.hidden(part)[0] for part in tokens.split([11, 19], 1)], 1))
    assert not torch.allclose(packed, model.hidden(tokens)[0], atol=1e-2)


@pytest.mark.parametrize("masked", [True, False])
def test_the_loss_by_domain_is_the_cross_entropy_of_the_logits(build, batch, step, masked):
    model, inputs = build(5000, document_mask=masked), batch(4, 150, 5000)  # several chunks of the head
    loss, totals, gradients = step(model, inputs)
    logits = model.logits(model.hidden(inputs.tokens, inputs.documents if masked else None)[0])
    figures = summarise(totals, ["a", "b", "c"])
    for name, rows in {"loss/a": [0, 3], "loss/c": [2], "loss": [0, 1, 2, 3]}.items():
        expected = F.cross_entropy(logits[rows].flatten(0, 1), inputs.targets[rows].flatten())
        assert figures[name] == pytest.approx(expected.item())
    assert loss.item() == pytest.approx(figures["loss"] + figures["balance_loss"] + figures["z_loss"])
    assert_close(gradients["head.master"], torch.autograd.grad(expected, model.head.master)[0])


@torch.no_grad()
def test_logits_of_any_number_of_rows_take_few_shapes(build, monkeypatch):
    model, shapes = build(), set()
    hidden = torch.randn(300, model.config.hidden)
    monkeypatch.setattr(model.ops, "product", lambda a, b: shapes.add(len(a)) or Ops().product(a, b))
    for rows in [*range(257), 300]:
        assert_close(model.logits(hidden[:rows]), hidden[:rows] @ model.head.master.T)
    assert len(shapes) <= 10


def test_a_caller_can_keep_a_cache_of_keys_and_values(build, batch):
    model, tokens, cache = build(), batch(2, 6).tokens, {}

    def attend(layer, q, k, v):
        cache[layer] = [*cache.get(layer, []), (k, v)]
        keys, values = (torch.cat(parts, 2) for parts in zip(*cache[layer], strict=True))
        return F.scaled_dot_product_attention(q, keys, values, enable_gqa=True)

    steps = [model.hidden(tokens[:, [at]], None, torch.full((2, 1), at), attend)[0] for at in range(6)]
    assert_close(torch.cat(steps, 1), model.hidden(tokens)[0])


def test_initial_weights_depend_on_the_seed_alone():
    def weights(seed, vocab=5000, **changes):
        model = Transformer(ModelConfig(**changes), vocab, Ops())
        torch.seed()
        model.initialize(seed)
        return model.state_dict()

    with torch.random.fork_rng([]):
        first, dense = weights(0), weights(0, 3000, experts=0)
        assert_close(weights(0), first, rtol=0, atol=0)
        assert not torch.equal(weights(1)["head.master"], first["head.master"])
    assert torch.equal(dense["head.master"], first["head.master"][:3000])
    rows = torch.cat([first["embedding.master"], first["head.master"], *first["blocks.0.up.master"]])
    assert len(rows.unique(dim=0)) == len(rows)
    assert rows.std().item() == pytest.approx(0.02, rel=0.01)


@pytest.mark.parametrize("recompute", [False, True])
def test_a_blocks_gradients_are_whole_when_its_inputs_is(build, batch, step, recompute):
    model, early = build(recompute=recompute), {}

    def watch(block, arguments):
        arguments[0].register_hook(lambda _: early.update({p: p.grad.clone() for p in block.parameters()}))

    for block in model.blocks:
        block.register_forward_pre_hook(watch)
    step(model, batch(), 1, WARMUP)
    assert all(torch.equal(early[parameter], parameter.grad) for parameter in model.blocks.parameters())
