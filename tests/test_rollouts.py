"""A tuned GRPO or RLOO step is TRL's own: its weights, its logs and its calls of the reward functions."""

import numpy as np
import peft
import pytest
import rollouts
import tiny
import torch
import transformers
import trl
from rollouts import SHARED, build, fixed_completions, outcome, tuned

import autofit
from autofit.errors import BadInput
from autofit.records.trial import RolloutSizes

LOSSES = ("dapo", "grpo", "bnpo", "dr_grpo", "cispo", "sapo", "luspo", "vespo")
slow = pytest.mark.slow


def assert_alike(ours, theirs):
    (weights, logs), (their_weights, their_logs) = ours, theirs
    np.testing.assert_allclose(weights, their_weights, atol=2e-6, rtol=1e-4)
    assert len(logs) == len(their_logs)
    for entry, their_entry in zip(logs, their_logs, strict=True):
        assert entry == pytest.approx(their_entry, rel=1e-3, abs=2e-5)


def assert_trains_as_trl(new_trainer, **knobs):
    with fixed_completions():
        plain = new_trainer()
        start = torch.cat([weight.detach().flatten() for weight in plain.model.state_dict().values()]).numpy()
        theirs = outcome(plain)
        trainer = tuned(new_trainer(), **knobs)
        assert_alike(outcome(trainer), theirs)
    assert np.abs(theirs[0] - start).max() > 2e-4, "the steps must move the weights by far more than the tolerance"
    assert trainer.reward_funcs[0].asked == plain.reward_funcs[0].asked
    return trainer


def each_loss():
    quick = {("GRPO", "dapo", 0.0), ("GRPO", "bnpo", 0.1), ("RLOO", None, 0.0)}
    for name, loss in [*(("GRPO", loss) for loss in LOSSES), ("RLOO", None)]:
        for beta in (0.0, 0.1):
            yield pytest.param(name, loss, beta, marks=() if (name, loss, beta) in quick else slow)


@pytest.mark.parametrize(("name", "loss", "beta"), list(each_loss()))
def test_ten_steps_end_at_trls_weights_and_logs(name, loss, beta):
    # Each generation serves two steps, so that ratios are not all 1.
    fields = {"beta": beta, "num_iterations": 2} | ({"loss_type": loss} if loss else {})
    trainer = assert_trains_as_trl(lambda: build(name, **fields), **SHARED)
    assert trainer.splitter.distinct.seen.shared > trainer.splitter.distinct.seen.distinct / 2


class OwnLoss(trl.GRPOTrainer):
    def compute_loss(self, model, inputs, **keywords):
        return super().compute_loss(model, inputs, **keywords) * inputs["advantages"].abs().max()


def lora():
    return {"peft_config": peft.LoraConfig(r=4, target_modules="all-linear")}


INSIDE = {"batching": "flat", "share_prefixes": True}
CASES = {
    "the user's split": (lambda: build(), {}),
    "smaller passes": (lambda: build(), {"micro_batch": 1}),
    "larger passes": (lambda: build("RLOO"), {"micro_batch": 8}),
    "sorted": (lambda: build(), {"batching": "sorted", "micro_tokens": 80}),
    "two generations a step": (lambda: build(steps_per_generation=1), SHARED),
    "a generation for three steps": (lambda: build(steps_per_generation=6), SHARED),
    "steps that straddle generations": (lambda: build(steps_per_generation=3), SHARED),
    "truncated completions masked": (lambda: build(mask_truncated_completions=True), SHARED),
    "sequence ratios": (lambda: build(importance_sampling_level="sequence", num_iterations=2), SHARED),
    "an adaptive entropy bonus": (lambda: build(entropy_coef=0.1, use_adaptive_entropy=True, entropy_target=9), SHARED),
    "an entropy quantile": (lambda: build(top_entropy_quantile=0.5), INSIDE),
    "a router's loss": (lambda: build(model=tiny.model("mixtral", **rollouts.SMALL), router_aux_loss_coef=0.1), {}),
    "the user's loss": (lambda: build(kind=OwnLoss), INSIDE),
    "the correction for another engine": (lambda: rollouts.with_stand_in_engine(build()), SHARED),
    "absolute positions": (lambda: build(model=tiny.model("gpt2")), {}),
    "adapters as their own reference": (lambda: build(more=lora(), beta=0.1, gradient_checkpointing=True), SHARED),
    "momentum through steps that are all tied": (
        lambda: build(gradient_accumulation_steps=1, optim="adamw_torch", adam_epsilon=1e-3, learning_rate=1e-3),
        SHARED,
    ),
    "evaluation": (
        lambda: build(more={"eval_dataset": rollouts.prompts(4)}, eval_strategy="steps", eval_steps=2, beta=0.1),
        SHARED,
    ),
}


@slow
@pytest.mark.parametrize("case", CASES)
def test_other_set_ups_train_as_in_trl(case):
    new_trainer, knobs = CASES[case]

    def for_four_steps():
        trainer = new_trainer()
        trainer.args.max_steps = 4
        return trainer

    assert_trains_as_trl(for_four_steps, **knobs)


@slow
def test_real_generation_draws_trls_samples_and_a_resumed_run_goes_on_alike(tmp_path):
    fields = {"max_steps": 4, "save_strategy": "steps", "save_steps": 2, "gradient_checkpointing": True}
    theirs = outcome(build(output_dir=str(tmp_path), **fields))
    assert_alike(outcome(tuned(build(**fields), **SHARED)), theirs)
    checkpoint = {"resume_from_checkpoint": str(tmp_path / "checkpoint-2")}
    assert_alike(outcome(tuned(build(**fields), **SHARED), **checkpoint), outcome(build(**fields), **checkpoint))


@slow
def test_a_loss_that_is_wrapped_after_tuning_shapes_the_gradient():
    def tripled(trainer):
        own = trainer.compute_loss
        trainer.compute_loss = lambda *args, **keywords: 3 * own(*args, **keywords)
        return trainer

    with fixed_completions():
        theirs = outcome(tripled(build(max_steps=2)))
        assert_alike(outcome(tripled(tuned(build(max_steps=2), **SHARED))), theirs)


class KeepSubsteps(transformers.TrainerCallback):
    def __init__(self):
        self.gradients = []

    def on_substep_end(self, args, state, control, model, **_):
        self.gradients.append(model.model.norm.weight.grad.clone())


@slow
@pytest.mark.parametrize("knobs", [{"micro_batch": 1}, SHARED])
def test_a_callback_finds_each_micro_batchs_gradient_and_passes_keep_the_winners_size(knobs):
    theirs, ours = KeepSubsteps(), KeepSubsteps()
    fields = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 8, "max_steps": 2}
    with fixed_completions():
        expected = outcome(build(more={"callbacks": [theirs]}, **fields))
        trainer = tuned(build(more={"callbacks": [ours]}, **fields), **knobs)
        assert_alike(outcome(trainer), expected)
    torch.testing.assert_close(ours.gradients, theirs.gradients)
    if knobs is not SHARED:
        assert trainer.splitter.has_regrouped


def test_a_prompt_runs_once_for_its_group_and_a_tied_group_has_no_graph():
    trainer = build(max_steps=1, shuffle_dataset=False, data=rollouts.prompts(2, longest=40))
    tuned(trainer, seq=48, **SHARED | {"micro_tokens": 400})
    tokens = {True: 0, False: 0}
    projection = trainer.model.model.layers[0].self_attn.q_proj
    own_forward = torch.nn.Linear.forward

    def forward(module, hidden):
        if module is projection:
            tokens[torch.is_grad_enabled()] += hidden.shape[:-1].numel()
        return own_forward(module, hidden)

    with fixed_completions(), pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.nn.Linear, "forward", forward)
        trainer.train()
    # The prompts have 40 and 37 tokens, and each has four completions of at most 8.
    assert 40 < tokens[True] <= 40 + 4 * 8
    assert 37 < tokens[False] <= 37 + 4 * 8


@pytest.mark.parametrize(("longest", "pieces"), [(40, [4, 4]), (12, [8])])
def test_generation_is_cut_only_for_prompts_that_do_not_fit_whole(longest, pieces, monkeypatch, capsys):
    sizes = RolloutSizes(completions=8, tokens=48, generation_batch=4, scoring_batch=8)
    trainer = tuned(build(max_steps=1, data=rollouts.prompts(2, longest)), seq=48, rollout=sizes)
    seen = []
    own_generate = transformers.GenerationMixin.generate

    def generate(model, input_ids, **keywords):
        seen.append(len(input_ids))
        return own_generate(model, input_ids=input_ids, **keywords)

    monkeypatch.setattr(transformers.GenerationMixin, "generate", generate)
    trainer.train()
    assert seen == pieces
    assert ("the samples differ" in capsys.readouterr().err) == (len(pieces) > 1)


def test_images_that_come_up_in_training_are_refused_and_not_dropped(monkeypatch):
    own = trl.GRPOTrainer._generate

    def with_a_tools_images(trainer, prompts):
        *others, _ = own(trainer, prompts)
        return *others, [["an image"]] * len(prompts)

    trainer = tuned(build(max_steps=1))
    monkeypatch.setattr(trl.GRPOTrainer, "_generate", with_a_tools_images)
    with fixed_completions(), pytest.raises(BadInput, match="This step has images"):
        trainer.train()


class OwnRollouts(trl.GRPOTrainer):
    def _generate_and_score_completions(self, inputs):
        return super()._generate_and_score_completions(inputs)


@pytest.mark.parametrize(
    ("new_trainer", "settings", "words"),
    [
        (lambda: build(kind=OwnRollouts), {}, "OwnRollouts._generate_and_score_completions makes its own rollouts"),
        (lambda: build(max_completion_length=None), {}, "max_completion_length=None"),
        (lambda: build(use_transformers_continuous_batching=True), {}, "use_transformers_continuous_batching"),
        (lambda: build(data=rollouts.prompts(4).add_column("image", [1] * 4)), {}, "^train_dataset has images"),
        (lambda: build(), {"effective_batch": 16}, "takes no effective_batch"),
        (lambda: build(kind=OwnLoss), {"micro_batch": "any"}, "OwnLoss.compute_loss, .* takes no micro_batch"),
        (lambda: build(top_entropy_quantile=0.5), {"accumulation": 4}, "takes no accumulation"),
        (lambda: build(), {"generation_batch": [2, 4]}, "takes one number"),
    ],
)
def test_what_trials_could_not_show_is_refused_by_name(new_trainer, settings, words, tmp_path):
    with pytest.raises(BadInput, match=words):
        autofit.tune_trainer(new_trainer(), out=tmp_path, **settings)
