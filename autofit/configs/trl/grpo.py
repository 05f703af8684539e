"""The keys of `trl grpo`. Its reward functions are only names here: nothing that a file names is imported."""

from typing import Any

from autofit import values
from autofit.configs.format import Context, Groups, Parsed
from autofit.configs.text.keys import Keys
from autofit.errors import BadInput
from autofit.spec.trainer_kinds import USUAL_GENERATIONS
from autofit.spec.workload import Workload

OWN_KEYS = (
    "num_generations|reward_(funcs|weights|model.*)|use_vllm|vllm_.*|generation_batch_size|steps_per_generation|"
    "num_iterations|scale_rewards|epsilon_high|importance_sampling_level|mask_truncated_completions"
)
"""A pattern of the keys that tell a file for `trl grpo` from one for `sft`, `dpo` or `reward`."""
LOSSES = {"dapo", "grpo", "bnpo", "dr_grpo", "cispo", "sapo", "luspo", "vespo"}

_USUAL_COMPLETION = 512
_IN_A_TRAINER = "Build your GRPOTrainer, and call autofit.tune_trainer."
_MEASURED_IN_A_TRAINER = {
    "use_vllm": "generation in vLLM",
    "reward_model_name_or_path": "a reward model",
    "cast_lm_head_to_fp32": "a head in fp32",
    "cache_implementation": "another cache",
    "generation_kwargs.cache_implementation": "another cache",
    "generation_kwargs.num_beams": "a beam search",
    "generation_kwargs.max_new_tokens": "a second limit on a completion",
    "generation_kwargs.max_length": "a second limit on a completion",
}
_OVER_A_MICRO_BATCH = ("entropy_coef", "use_adaptive_entropy", "router_aux_loss_coef")


def read_rollouts(parsed: Parsed, keys: Keys, context: Context) -> None:
    """Add what the file says of generation to what was read of its other keys."""
    _refuse_other_generation(keys)
    target_seq = _longest_completion(keys)
    parsed.settings |= {
        "seq": _prompt_and_completion(keys, target_seq),
        "target_seq": target_seq,
        "num_generations": keys.setting("num_generations", "num_generations", USUAL_GENERATIONS),
        "generation_batch_size": _generation_batch_size(parsed, keys, context),
        "beta": keys.setting("beta", "beta") or None,
        "packing": False,
        "padding_free": False,
        "assistant_only": False,
    }
    if setting := _setting_over_a_micro_batch(keys, context):
        parsed.keeps_split = f"With its {setting}, the loss depends on the whole micro-batch"
    if parsed.own.offload or parsed.own.checkpoint_layers not in (None, "all"):
        keys.unreadable.add("checkpointing")  # TRL forgets these options when it generates.
    if parsed.data and keys.is_on("chat_template_kwargs"):
        parsed.data = parsed.data._replace(obstacle="chat_template_kwargs changes its prompts")

    if (iterations := keys.count("num_iterations", 1)) > 1:
        parsed.notes.append(f"With num_iterations, each completion trains {iterations} times. Times are for once.")
    if parsed.eval_batch:
        parsed.notes.append("The file's evaluation generates too, at a batch that is not measured and stays as it is.")
    if keys.has("max_prompt_length"):
        parsed.notes.append("TRL no longer has max_prompt_length, and cuts no prompt. Take the key out to train.")


def rollout_keys(workload: Workload) -> Groups:
    return {
        "seq": {},
        "target_seq": {"max_completion_length": workload.target_seq},
        "num_generations": {"num_generations": workload.num_generations},
        # steps_per_generation counts micro-batches, so under another split it would generate another number.
        "generation_batch_size": {
            "generation_batch_size": workload.generation_batch_size,
            "steps_per_generation": None,
        },
        "beta": {"beta": workload.beta or None},
    }


def _refuse_other_generation(keys: Keys) -> None:
    for key, what in _MEASURED_IN_A_TRAINER.items():
        if keys.is_on(key):
            raise BadInput(
                f"{keys.where(key)}: {key} asks for {what}, which is not measured from a config. "
                f"Use a config without it. Or: {_IN_A_TRAINER}"
            )
    keys.refuse_any({"use_transformers_(paged|continuous_batching)": "continuous batching"})


def _longest_completion(keys: Keys) -> int | None:
    key = "max_completion_length"
    if keys.is_left_empty(key):
        keys.cannot_measure(key, "target_seq", "left empty, it lets completions be of any length", _USUAL_COMPLETION)
        return None
    length: int | None = keys.setting(key, "target_seq", _USUAL_COMPLETION)
    return length


def _prompt_and_completion(keys: Keys, target_seq: int | None) -> int | None:
    prompt = keys.setting("max_prompt_length", "seq")
    if "seq" in keys.overridden:
        return None
    if prompt and target_seq and "target_seq" not in keys.overridden:
        return int(prompt + target_seq)
    example = (target_seq or _USUAL_COMPLETION) + (prompt or 512)
    raise BadInput(
        f"{keys.document.name} does not say how long a prompt can be. Add the longest prompt and completion "
        f"together, as in seq={example}."
    )


def _generation_batch_size(parsed: Parsed, keys: Keys, context: Context) -> Any:
    size = keys.setting("generation_batch_size", "generation_batch_size")
    if not keys.has("steps_per_generation"):
        return size
    if size:
        raise BadInput(f"{keys.where('steps_per_generation')}: TRL refuses it beside generation_batch_size. Keep one.")
    return keys.count("steps_per_generation", 1) * parsed.own.micro_batch * context.processes


def _setting_over_a_micro_batch(keys: Keys, context: Context) -> str | None:
    if keys.word("loss_type") == "bnpo":
        return "loss_type"
    if keys.get("top_entropy_quantile", values.number_below(2, 0.2), 1) < 1:
        return "top_entropy_quantile"
    # Left out, the router's coefficient is the model's own.
    if not keys.has("router_aux_loss_coef") and context.text_config.get("router_aux_loss_coef"):
        return "model's router"
    return next(filter(keys.is_on, _OVER_A_MICRO_BATCH), None)
