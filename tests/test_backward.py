"""A backward pass ends at the lowest weight that trains, and loses no gradient by it."""

import copy

import peft
import pytest
import tiny
import torch
import transformers
from capped import QUIET
from counting import Operations, counted

import autofit
from autofit.errors import AutofitError, KnobHadNoEffect
from autofit.hf.arguments import CHECKPOINTING_FIELD
from autofit.spec.knobs import Candidate
from autofit.spec.workload import Workload
from autofit.techniques.lisa import LisaCallback
from autofit.trainers.supervised import SupervisedBuilder
from autofit.trainers.user_run import equip_users_trainer

LAYERS, TOKENS = 8, 16
ROWS = tiny.token_rows([TOKENS] * 4)
MODES = ["non-reentrant", "reentrant"]
slow = pytest.mark.slow


def adapted(layers=(6, 7)):
    config = peft.LoraConfig(target_modules=["q_proj", "v_proj"], layers_to_transform=list(layers))
    config.init_lora_weights = False
    return peft.get_peft_model(tiny.model(num_hidden_layers=LAYERS), config)


def trainer_of(model, folder, mode="none", rows=ROWS, steps=2, kind=transformers.Trainer, callbacks=(), **fields):
    if mode != "none":
        fields |= {CHECKPOINTING_FIELD: True, f"{CHECKPOINTING_FIELD}_kwargs": {"use_reentrant": mode == "reentrant"}}
    fields = QUIET | {"optim": "sgd", "learning_rate": 0.1, "per_device_train_batch_size": 1} | fields
    args = transformers.TrainingArguments(folder, use_cpu=True, max_steps=steps, **fields)
    return kind(copy.deepcopy(model), args, train_dataset=rows, callbacks=list(callbacks))


def builder_of(**knobs):
    workload = Workload(model="tiny", seq=TOKENS, effective_batch=1)
    candidate = Candidate(micro_batch=1, accumulation=1, **knobs)
    return SupervisedBuilder(workload=workload, candidate=candidate, device="cpu", layers=LAYERS)


def tuned(trainer, **knobs):
    equip_users_trainer(builder_of(**knobs), trainer)
    return trainer


def products(trainer):
    return counted(trainer, Operations()).multiplications


def assert_same_training(start, plain, trimmed):
    first, wanted, found = (
        torch.nn.utils.parameters_to_vector(each.parameters()) for each in (start, plain.model, trimmed.model)
    )
    assert (found - wanted).norm() < 1e-4 * (wanted - first).norm()


def layer_forward():
    """The multiplications in the linear maps and the adapters of one tiny layer, by arithmetic."""
    frozen = 64 * (64 + 32 + 32 + 64) + 3 * 64 * 128
    adapters = 8 * (64 + 64) + 8 * (64 + 32)
    return TOKENS * (frozen + adapters)


@pytest.mark.parametrize("mode", [pytest.param("non-reentrant", marks=slow), "reentrant"])
def test_adapters_on_the_top_two_layers_cost_only_those_layers_second_pass(tmp_path, mode):
    model = adapted()
    plain = trainer_of(model, tmp_path)
    floor = products(plain)
    trimmed = tuned(trainer_of(model, tmp_path, mode))
    extra = products(trimmed) - floor
    lowest_input_gradient = TOKENS * 64 * (64 + 32 + 32 + 8 + 8) if mode == "reentrant" else 0
    assert 0 < extra <= 2 * layer_forward() + lowest_input_gradient
    assert_same_training(model, plain, trimmed)


@slow
def test_the_hook_that_outlives_checkpointing_costs_nothing(tmp_path):
    model = adapted()
    floor = products(trainer_of(model, tmp_path))
    model.enable_input_require_grads()
    model.enable_input_require_grads()
    assert products(trainer_of(model, tmp_path)) > 1.4 * floor
    trimmed = tuned(trainer_of(model, tmp_path))
    assert products(trimmed) == floor
    assert trimmed.model.get_input_embeddings()(torch.tensor([1])).requires_grad  # Outside a pass, it is as it was.


def with_images(*trained):
    model = tiny.model("gemma3", "AutoModelForImageTextToText")
    torch.nn.init.normal_(model.model.multi_modal_projector.mm_input_projection_weight)
    for name, weight in model.named_parameters():
        weight.requires_grad_(any(part in name for part in trained))
    ids = [3, 5, 5, 5, 5, 4, *range(10, 20)]
    row = {"input_ids": ids, "token_type_ids": [int(each == 5) for each in ids], "labels": ids}
    return model, [row | {"pixel_values": torch.randn(3, 16, 16)}] * 2


@slow
@pytest.mark.parametrize("mode", MODES)
def test_a_frozen_tower_runs_once_and_forward_only(tmp_path, mode):
    model, rows = with_images("language_model", "projector")
    plain = trainer_of(model, tmp_path, rows=rows)
    floor = products(plain)
    trimmed = tuned(trainer_of(model, tmp_path, mode, rows))
    text_layers = 3 * TOKENS * (64 * (64 + 32 + 32 + 64) + 3 * 64 * 128)
    assert products(trimmed) == floor + text_layers
    assert_same_training(model, plain, trimmed)


@slow
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("trained", ["projector", "encoder.layers.1.", "embed_tokens", "language_model.norm"])
def test_whatever_trains_below_or_above_frozen_layers_gets_its_gradient(tmp_path, mode, trained):
    model, rows = with_images(trained)
    plain, trimmed = trainer_of(model, tmp_path, rows=rows), tuned(trainer_of(model, tmp_path, mode, rows))
    plain.train(), trimmed.train()
    assert_same_training(model, plain, trimmed)


@slow
def test_a_batch_that_reaches_nothing_that_trains_is_no_error(tmp_path):
    model, _ = with_images("projector")
    rows = [row | {"token_type_ids": [0] * TOKENS} for row in ROWS]
    stock = trainer_of(model, tmp_path, "non-reentrant", rows).train()
    assert tuned(trainer_of(model, tmp_path, "non-reentrant", rows)).train().training_loss == stock.training_loss


@slow
@pytest.mark.parametrize("mode", MODES)
def test_a_prompt_that_trains_gets_its_gradient(tmp_path, mode):
    model = peft.get_peft_model(tiny.model(), peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3))
    plain, trimmed = trainer_of(model, tmp_path), tuned(trainer_of(model, tmp_path, mode))
    plain.train(), trimmed.train()
    assert_same_training(model, plain, trimmed)


@slow
@pytest.mark.parametrize("mode", MODES)
def test_backward_follows_lisas_draws(tmp_path, mode):
    def lisa():
        callback = LisaCallback(layers=2, interval=1)
        callback.draw = lambda step, *_: [[0, 3], [5, 7], [1, 2]][step]
        return [callback]

    model = adapted(range(LAYERS))
    plain = trainer_of(model, tmp_path, steps=3, callbacks=lisa())
    trimmed = tuned(trainer_of(model, tmp_path, mode, steps=3, callbacks=lisa()))
    extra = products(trimmed) - products(plain)
    assert 2 * layer_forward() < extra < 3.3 * layer_forward()  # Layers 5, 6 and 7 run again.
    assert_same_training(model, plain, trimmed)


@slow
@pytest.mark.parametrize("mode", MODES)
def test_a_layer_that_a_callback_thaws_gets_its_gradient(tmp_path, mode):
    class Thaw(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, model, optimizer, **_):
            if state.global_step == 1:
                weight = model.get_base_model().model.layers[2].mlp.up_proj.weight.requires_grad_()
                optimizer.param_groups[0]["params"].append(weight)

    model = adapted()
    plain, trimmed = trainer_of(model, tmp_path, callbacks=[Thaw]), trainer_of(model, tmp_path, mode, callbacks=[Thaw])
    plain.train(), tuned(trimmed).train()
    assert_same_training(model, plain, trimmed)


class Adversarial(transformers.Trainer):
    """Takes the gradient of the frozen embeddings' output, as FGSM does."""

    def compute_loss(self, model, inputs, **_):
        embedded = model.get_input_embeddings()(inputs["input_ids"])
        (gradient,) = torch.autograd.grad(model(inputs_embeds=embedded, labels=inputs["labels"]).loss, embedded)
        return model(inputs_embeds=embedded + 0.01 * gradient.sign(), labels=inputs["labels"]).loss


@slow
def test_a_users_own_step_keeps_the_gradient_of_the_embeddings_output(tmp_path):
    model = adapted()
    plain, own = (trainer_of(model, tmp_path, "non-reentrant", kind=Adversarial) for _ in range(2))
    with pytest.warns(UserWarning, match="not checked with Adversarial.compute_loss"):
        tuned(own, backward="trimmed")
    plain.train(), own.train()
    assert_same_training(model, plain, own)


@slow
def test_a_hook_that_is_added_after_tuning_still_sees_a_frozen_layers_gradient(tmp_path):
    trainer = tuned(trainer_of(adapted(), tmp_path, "non-reentrant", steps=1), backward="trimmed")
    seen = []
    trainer.model.get_base_model().model.layers[1].register_full_backward_hook(lambda *_: seen.append(True))
    with pytest.warns(UserWarning, match="hook of yours"):
        trainer.train()
    assert seen


@slow
def test_a_trial_is_trimmed_only_if_its_candidate_says_so(tmp_path):
    """Any other trial also answers for bare arguments, which cannot carry the saving."""
    model = adapted()
    stock, trial = (trainer_of(model, tmp_path, "non-reentrant") for _ in range(2))
    builder_of().equip(trial)
    assert products(trial) == products(stock)


@slow
def test_a_trial_that_was_not_trimmed_is_caught(tmp_path):
    trainer = trainer_of(adapted(), tmp_path)
    trainer.model.enable_input_require_grads()
    watching = next(each for each in builder_of().audited_appliers() if type(each).__name__ == "Backward")
    with pytest.raises(KnobHadNoEffect, match="trimmed"), watching.watch(builder_of(backward="trimmed"), trainer.model):
        trainer.model(torch.tensor([[1, 2]]))


@slow
@pytest.mark.parametrize("mode", MODES)
def test_tuning_measures_a_trimmed_backward_and_never_hands_it_to_arguments(tmp_path, monkeypatch, mode):
    monkeypatch.chdir(tmp_path)
    model = adapted()
    rows = tiny.token_rows([256] * 4)
    plain, trainer = (trainer_of(model, tmp_path, each, rows, optim="adamw_torch") for each in ("none", mode))
    trainer.model.enable_input_require_grads()  # As TRL does. The trials' copy of the model has that hook too.
    pins = {"checkpointing": mode, "checkpoint_layers": 4, "recompute": "layer", "loss": "standard"}
    result = autofit.tune_trainer(trainer, **pins, lora_forward="stock", batching="fixed", backward="trimmed")
    assert result.best.candidate.backward == "trimmed"
    assert products(trainer) < 1.2 * products(plain)
    assert_same_training(model, plain, trainer)
    with pytest.raises(AutofitError, match="cannot say backward=trimmed"):
        result.apply(trainer.args)
