"""What autofit expects an optimizer's state to weigh, against the state that Trainer's own optimizer holds."""

import pytest
import torch
from bitsandbytes.optim import GlobalOptimManager
from transformers import Trainer, TrainingArguments

from autofit.spec.knobs.optimizer import optimizer_named

pytestmark = pytest.mark.filterwarnings("ignore:Paged optimizers")
ADAM = ["adamw_torch", "adamw_torch_fused", "adamw_bnb_8bit", "adamw_8bit", "paged_adamw_8bit", "paged_adamw_32bit"]
OTHERS = ["sgd", "adafactor", "adagrad", "rmsprop", "rmsprop_bnb", "rmsprop_bnb_8bit", "rmsprop_bnb_32bit"]
OTHERS += ["lion_8bit", "lion_32bit", "paged_lion_32bit", "ademamix", "paged_ademamix_8bit"]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["fp32", "bf16"])
@pytest.mark.parametrize("name", ADAM + OTHERS)
def test_the_state_weighs_what_is_expected(name, dtype, tmp_path):
    GlobalOptimManager.get_instance().initialize()  # An earlier Trainer may have left an override for embeddings.
    layer = torch.nn.Linear(512, 512, bias=False, dtype=dtype)
    kind, options = Trainer.get_optimizer_cls_and_kwargs(TrainingArguments(tmp_path, use_cpu=True, optim=name))
    real = kind(layer.parameters(), **options)
    layer(torch.ones(1, 512, dtype=dtype)).sum().backward()
    real.step()
    held = sum(value.nbytes for value in real.state[layer.weight].values() if torch.is_tensor(value))

    expected = optimizer_named(name)
    # The slack is for the scales of 8-bit blocks, and for Adafactor's row and column.
    assert expected.states * expected.entry_bytes(dtype.itemsize) == pytest.approx(held / 512**2, abs=0.07)
    assert expected.is_bitsandbytes == kind.__module__.startswith("bitsandbytes")
    assert expected.is_paged == options.get("is_paged", False)
