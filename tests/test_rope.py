"""A part of a batch gets the rotary frequencies that the whole batch would have had."""

import copy

import pytest
import tiny
import torch

from autofit.techniques.rope import positions_reaching

LONG_ROPE = {"rope_type": "longrope", "original_max_position_embeddings": 16, "factor": 4.0}
LONG_ROPE |= {"short_factor": [1.0] * 8, "long_factor": [4.0] * 8}
SWITCHING = {
    "longrope": {"rope_parameters": LONG_ROPE, "max_position_embeddings": 64},
    "dynamic": {"rope_parameters": {"rope_type": "dynamic", "factor": 4.0}, "max_position_embeddings": 16},
}


def switching_model(rope):
    return tiny.model(initializer_range=0.2, **copy.deepcopy(SWITCHING[rope]))


@pytest.mark.parametrize("rope", SWITCHING)
def test_short_rows_get_the_rope_of_the_wide_batch_only_inside_the_block(rope):
    model = switching_model(rope)
    ids = torch.randint(5, 300, (2, 40))
    alone = model(ids[:, :10]).logits
    in_wide_batch = copy.deepcopy(model)(ids).logits[:, :10]
    assert not torch.allclose(alone, in_wide_batch, atol=1e-2)
    with positions_reaching(model, 40), positions_reaching(model, 12):
        torch.testing.assert_close(model(ids[:, :10]).logits, in_wide_batch, atol=1e-4, rtol=0)
    torch.testing.assert_close(model(ids[:, :10]).logits, alone)
