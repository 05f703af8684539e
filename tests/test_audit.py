"""A trial notices when a knob did nothing. Each test breaks a real model the way that users' were broken."""

import tempfile

import pytest
import tiny
from transformers import Trainer

from autofit.errors import KnobHadNoEffect
from autofit.spec.knobs.candidate import Candidate
from autofit.spec.workload import Workload
from autofit.trainers.random_rows import RandomRows
from autofit.trainers.supervised import SupervisedBuilder
from autofit.worker.trial.audit import auditing

WORKLOAD = Workload(model="tiny", seq=16, task="causal-lm", config=tiny.config())
LORA = Candidate(method="lora", adapter_dtype="fp32", checkpointing="reentrant", checkpoint_layers="all")


def audited(claimed, *, built=None, reentrant=True, tamper=lambda model: None):
    def builder(candidate):
        return SupervisedBuilder(workload=WORKLOAD, candidate=candidate, device="cpu", layers=3)

    model = builder(built or claimed).model("random").train()
    enable = getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable
    enable({"use_reentrant": reentrant})
    tamper(model)
    trainer = Trainer(model=model, args=builder(built or claimed).arguments(output_dir=tempfile.gettempdir()))
    with auditing(builder(claimed), trainer):
        model(**{key: value[None] for key, value in RandomRows(WORKLOAD, model.config, 1)[0].items()}).loss.backward()
    trainer.create_optimizer().step()
    for check in builder(claimed).audited_appliers():
        check.verify_step(builder(claimed), trainer)


def test_a_model_that_is_built_as_claimed_passes():
    audited(LORA)
    audited(LORA.with_knobs(loss="chunked", lora_forward="lean", mlp="tiled"))


def test_checkpointing_outside_train_mode_is_caught():
    with pytest.raises(KnobHadNoEffect, match="0 layers were recomputed, not 3"):
        audited(LORA, tamper=lambda model: model.eval())


def test_the_other_reentrant_mode_is_caught():
    with pytest.raises(KnobHadNoEffect, match="not as reentrant"):
        audited(LORA, reentrant=False)


@pytest.mark.filterwarnings("ignore:None of the inputs")
def test_adapters_that_get_no_gradient_are_caught():
    def lose_the_input_hook(model):
        model.disable_input_require_grads()
        model.get_output_embeddings().requires_grad_(True)

    with pytest.raises(KnobHadNoEffect, match="42 of 42 trainable tensors got no gradient"):
        audited(LORA, tamper=lose_the_input_hook)


@pytest.mark.parametrize(
    ("claim", "complaint"),
    [
        ({"autocast": "bf16"}, "autocast"),
        ({"dtype": "bf16"}, "not bf16"),
        ({"adapter_dtype": "bf16"}, "adapters"),
        ({"attention": "eager"}, "attention"),
        ({"loss": "chunked"}, "full logits"),
        ({"lora_forward": "lean"}, "before its frozen weight"),
        ({"mlp": "tiled"}, "whole rows"),
        ({"recompute": "pointwise"}, "3 layers were recomputed, not 0"),
        ({"recompute": "except-attention"}, "nothing to act on"),
        ({"method": "qlora"}, "not quantized"),
        ({"method": "lisa-lora", "lisa_layers": 2}, "LISA trained 3"),
        ({"kernels": "liger"}, "Liger"),
        ({"offload": True}, "offload"),
        ({"optim": "adamw_bnb_8bit"}, "adamw_bnb_8bit"),
        ({"optim": "adamw_torch"}, "adamw_torch"),
    ],
)
def test_a_knob_that_was_not_applied_is_caught(claim, complaint):
    with pytest.raises(KnobHadNoEffect, match=complaint):
        audited(LORA.with_knobs(**claim), built=LORA)
