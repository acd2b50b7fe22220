from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from moemix.common.errors import UserError
from moemix.model.config import ModelConfig
from moemix.model.network import Transformer
from moemix.model.ops import Ops
from moemix.train.checkpoints import Checkpoint
from moemix.train.megatron.weights import block_name, blocks_of_span, initial, reader
from moemix.train.slices import open_slices, snapshot

CONFIG = ModelConfig(layers=1, hidden=16, heads=4, kv_heads=2, head_size=16, experts=2, expert_width=16)
VOCABULARY = 21


def blocks_of(expected, cut, axis):
    """The first weights in Megatron's layout, each cut in two, and with a padded vocabulary."""
    source, blocks = initial(CONFIG, VOCABULARY, 7), {}
    for name, tensor in expected.state_dict(keep_vars=True).items():
        whole = torch.empty(32, 16) if len(tensor) == VOCABULARY else tensor.detach().clone()
        offset, along = [0] * whole.ndim, axis % whole.ndim
        for block in whole.tensor_split([cut], along):
            if tensor.requires_grad:
                source(f"model/{name}", offset, block)
            blocks[block_name(f"model/{name}", offset, block.shape)] = block
            offset[along] += block.shape[along]
    return blocks


def read_back(blocks, folder):
    model, files = Transformer(CONFIG, VOCABULARY, Ops()), snapshot(blocks, 0)(folder)
    with open_slices(Checkpoint(Path(folder), 1, {}, {files[0].name: 0})) as slices:
        read = reader(slices, CONFIG, VOCABULARY)
        for name, tensor in model.state_dict().items():
            read(f"model/{name}", tensor)
    return model


@pytest.fixture(scope="module")
def expected():
    model = Transformer(CONFIG, VOCABULARY, Ops())
    model.initialize(7)
    return model


@given(cut=st.integers(1, 30), axis=st.integers(0, 2))
def test_weights_come_back_however_they_were_cut(expected, tmp_path_factory, cut, axis):
    model = read_back(blocks_of(expected, cut, axis), tmp_path_factory.getbasetemp())
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("label", "message"),
    [("model/norm[0:4]", r"holds model/norm\[0:4\]"), ("model/other[0:3]", "holds model/other"),
     ("model/norm[40:43]", "lacks values of model/norm")],
)  # fmt: skip
def test_blocks_of_another_model_are_refused(expected, tmp_path, label, message):
    blocks = blocks_of(expected, 3, 0)
    blocks[label] = blocks.pop("model/norm[0:3]")
    with pytest.raises(UserError, match=message):
        read_back(blocks, tmp_path)


@given(shape=st.lists(st.integers(1, 5), min_size=1, max_size=3), data=st.data())
def test_the_blocks_of_a_span_hold_its_values_in_order(shape, data):
    whole = torch.arange(torch.Size(shape).numel()).view(shape)
    start, stop = (data.draw(st.integers(0, whole.numel())) for _ in range(2))
    blocks = [
        whole[tuple(slice(at, at + size) for at, size in zip(*block, strict=True))]
        for block in blocks_of_span(shape, start, stop)
    ]
    assert [value for block in blocks for value in block.flatten().tolist()] == list(range(start, stop))
    assert len(blocks) < 2 * len(shape)
