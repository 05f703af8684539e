"""What TrainingArguments can express by themselves: in a stock Trainer, on a model that is loaded the usual way.

Knobs that the user pinned are theirs to supply. Every other knob that lives in the model is held at its stock value.
"""

import math

from autofit.errors import BadInput
from autofit.records.run import Run
from autofit.records.target import Target, stock_trainer_scales_wrongly
from autofit.records.trial import Trial
from autofit.spec.knobs import KNOBS, Candidate, Choices, Value
from autofit.spec.knobs.checkpointing import checkpoint_stride
from autofit.spec.knobs.knob import Knob
from autofit.spec.source import find_model
from autofit.spec.workload import Workload
from autofit.values import format_setting

_IN_ARGUMENTS = (
    *("micro_batch", "accumulation", "checkpointing", "checkpoint_layers", "recompute", "offload"),
    *("autocast", "optim", "kernels", "precompute_ref_log_probs"),
)
"""These follow the arguments, even beside `result.model()` and `result.callbacks()`, which bring all the others."""


def arguments_target(run: Run, like: Trial) -> Target:
    """Return bare arguments as a target. The user may take the model and the callbacks of `like` to go with them."""
    choices = _choices(run, like.candidate)
    choices |= _without_values_needing_trainer(run, like.candidate, choices)

    def with_the_results_model(candidate: Candidate) -> Candidate:
        return like.candidate.with_fixed_split.changed(**{name: getattr(candidate, name) for name in _IN_ARGUMENTS})

    return Target(
        name="TrainingArguments alone",
        instead=_advice(run, like.candidate, choices),
        choices=choices,
        accepts=lambda trial: _suits_the_script(run, trial),
        scales_accumulation=_was_tuned(run),  # There `accepts` decides.
        companion=with_the_results_model,
    )


def for_callbacks(run: Run, candidate: Candidate) -> Candidate:
    """Return the candidate whose callbacks go with the arguments. Those set the checkpointing, unless it was pinned."""
    if _was_tuned(run):  # `tune` measured only what arguments can say.
        return candidate
    if not _has_pinned_depth(run):
        return candidate.changed(checkpointing="none")
    if "layer" in run.choices.get("recompute", ()):
        return candidate.changed(recompute="layer")
    return candidate


def _choices(run: Run, like: Candidate) -> Choices:
    """Return the values that arguments can express, for each knob where those differ from the run's."""
    choices = _choices_of_the_model(run, like)
    # Every knob, as one that does not apply to `like` may apply to another setting.
    for name, knob in KNOBS.items():
        if name not in choices and (values := _values_in_arguments(knob, run, like)):
            choices[name] = values
    if run.workload.trainer_kind.has_reference:  # TRL's reference pass fails on offloaded checkpoints.
        choices["offload"] = (False,)
    if _has_pinned_depth(run):
        choices["recompute"] = (for_callbacks(run, like).recompute or "layer",)
    else:
        depths = run.choices.get("checkpoint_layers") or (like.checkpoint_layers or "all",)
        choices["checkpoint_layers"] = tuple(dict.fromkeys(_as_every_nth_layer(depth, run) for depth in depths))
        choices["recompute"] = ("layer",)
    return choices


def _choices_of_the_model(run: Run, like: Candidate) -> Choices:
    """Pin each knob that decides how the model is loaded: as it usually is, if the search tried that."""
    choices: Choices = {}
    for name, own in like.with_fixed_split.knobs().items():
        knob = KNOBS[name]
        if name == "lisa_layers":  # It comes with `result.callbacks()`.
            choices[name] = (own,)
        elif _decides_the_load(knob):
            searched = run.choices.get(name, ())
            usual = _as_usually_loaded(knob, run, like) if len(searched) > 1 else own
            choices[name] = (usual if usual in searched else own,)
    return choices


def _values_in_arguments(knob: Knob, run: Run, like: Candidate) -> tuple[Value, ...]:
    """Return the searched values that need nothing beyond arguments, or none if the knob need not be narrowed."""
    own = getattr(like, knob.name)
    searched = run.choices.get(knob.name) or (own,)
    options = [*knob.options, *map(knob.option_for, searched)]  # A count is not among the declared options.
    needing_more = [option.value for option in options if option.beyond_arguments and not option.needs_trainer]
    if not needing_more or None in searched:
        return ()
    if plain := tuple(value for value in searched if value not in needing_more):
        return plain
    if _was_tuned(run):  # It has no `result.model()` to supply what was pinned.
        return (knob.stock,)
    return () if own is None else (own,)


def _decides_the_load(knob: Knob) -> bool:
    return knob.needs_reload or knob.name == "method"


def _was_tuned(run: Run) -> bool:
    """Return whether the model and the arguments were the user's, so that the result can supply neither."""
    return not run.workload.owner.can_be_rebuilt


def _without_values_needing_trainer(run: Run, like: Candidate, choices: Choices) -> Choices:
    """Return the other values that were searched. A user cannot supply such a value, even if they pinned it."""
    narrowed: Choices = {}
    for name, knob in KNOBS.items():
        searched = run.choices.get(name) or (getattr(like, name),)
        if needing := knob.values_needing_trainer(searched):
            narrowed[name] = tuple(value for value in searched if value not in needing)
            if not narrowed[name]:
                setting = format_setting(name, needing[0])
                raise BadInput(f"TrainingArguments alone cannot say {setting}. {_advice(run, like, choices)}")
    return narrowed


def _has_pinned_depth(run: Run) -> bool:
    """Return whether every candidate of a search checkpointed the same number of layers."""
    if _was_tuned(run) or "none" in run.choices.get("checkpointing", ()):
        return False
    return len(run.choices.get("checkpoint_layers", ())) == 1


def _as_usually_loaded(knob: Knob, run: Run, like: Candidate) -> Value:
    if knob.name == "dtype":
        return _checkpoints_dtype(run.workload)
    lacks_sdpa = all(trial.candidate.attention == "eager" for trial in run.trials)
    is_settled = (
        knob.name == "parallel"
        or (knob.name == "attention" and lacks_sdpa)
        or (knob.is_fixed_by_checkpoint and run.workload.stored_bits)
    )
    return getattr(like, knob.name) if is_settled else knob.stock


def _checkpoints_dtype(workload: Workload) -> str:
    """Return the dtype that `from_pretrained` gives. Where that is unknown, fp32 is the most that it can take."""
    saved = workload.saved_dtype
    if saved is None:  # The catalogue does not list it, but the checkpoint's own config.json does.
        config = find_model(workload.location, None).config
        saved = config.get("dtype") or config.get("torch_dtype")
    return KNOBS["dtype"].spellings.get(str(saved), "fp32")


def _as_every_nth_layer(depth: Value, run: Run) -> Value:
    """Return the nearest depth that arguments can say, at or above this one."""
    if not isinstance(depth, int):
        return depth
    stride = checkpoint_stride(depth, run.layers, run.workload.has_uniform_layers)
    return "all" if stride == 1 else math.ceil(run.layers / stride)


def _suits_the_script(run: Run, trial: Trial) -> bool:
    """Return whether a tuned script would train as this trial did, given nothing but its arguments."""
    if not _was_tuned(run):
        return True
    candidate = trial.candidate
    is_own_split = run.before is not None and run.before.candidate.accumulation == candidate.accumulation
    if stock_trainer_scales_wrongly(trial) and not is_own_split:
        return False
    if candidate.checkpoint_tower_layers is None:
        return True
    # Arguments checkpoint a tower whenever they checkpoint the language model.
    if candidate.checkpointing == "none":
        return candidate.checkpoint_tower_layers == 0
    whole_tower = run.choices.get("checkpoint_tower_layers", (None,))[0]
    return whole_tower != 0 and candidate.checkpoint_tower_layers == whole_tower


def _advice(run: Run, like: Candidate, choices: Choices) -> str:
    if _was_tuned(run):
        return "Build your trainer, and call result.apply(trainer)."
    advice = "Use result.trainer(), or result.apply(trainer) on a Trainer of your own."
    of_the_load = {name: value for name, value in like.knobs().items() if _decides_the_load(KNOBS[name])}
    pins = [f"{name}={value}" for name, value in of_the_load.items() if value not in choices.get(name, (value,))]
    if pins:
        advice += f" If you load the model as the winner has it, say so by searching with {' '.join(pins)}."
    return advice
