"""Brings a run that an earlier release saved up to date, as it is opened. No other code allows for old runs.

A run is known to be old by a field that it lacks. A new field needs a step here only if its default would be wrong
for the runs that were saved without it. Each step leaves an up-to-date run as it is.
"""

import functools

from autofit.records.run import Run
from autofit.records.trial import Trial
from autofit.spec.knobs import KNOBS, Choices, Value
from autofit.spec.knobs.checkpointing import checkpointed_layers

UNRECORDED_KEYS = ("(not recorded)",)


def migrated(run: Run) -> Run:
    steps = (
        _with_whole_experts,
        _with_baseline,
        _with_own_optimizer,
        _with_users_code,
        _with_uncarried_keys,
        _with_newer_knobs,
        _without_tower_layers,
    )
    for step in steps:
        run = step(run)
    return run


def _with_whole_experts(run: Run) -> Run:
    """Before 0.3.0, QLoRA never quantized fused experts."""
    if "quantize_experts" in run.workload.model_fields_set:
        return run
    return run.model_copy(update={"workload": run.workload.model_copy(update={"quantize_experts": False})})


def _with_baseline(run: Run) -> Run:
    """Earlier releases kept the user's own settings only as `before`."""
    if run.baseline or not run.before:
        return run
    return run.model_copy(update={"baseline": run.before})


def _with_own_optimizer(run: Run) -> Run:
    """Earlier releases did not record the optimizer of a tuned script. They could change it only to an AdamW."""
    script = run.workload.script
    if script is None or "optim" in script.model_fields_set:
        return run
    if run.before:
        own = run.before.candidate.optim
    elif run.best and not run.best.candidate.optimizer.is_adamw:
        own = run.best.candidate.optim
    else:
        return run
    workload = run.workload.model_copy(update={"script": script.model_copy(update={"optim": own})})
    return run.model_copy(update={"workload": workload})


def _with_users_code(run: Run) -> Run:
    """Before 0.4.0, a tuning recorded the user's loss, and no other code of theirs."""
    script = run.workload.script
    if script is None or "users_code" in script.model_fields_set:
        return run
    script = script.model_copy(update={"users_code": script.own_loss})
    return run.model_copy(update={"workload": run.workload.model_copy(update={"script": script})})


def _with_uncarried_keys(run: Run) -> Run:
    """Earlier releases did not record which keys of a config only an export keeps, so there may be some."""
    if run.origin is None or "uncarried" in run.origin.model_fields_set:
        return run
    return run.model_copy(update={"origin": run.origin.model_copy(update={"uncarried": UNRECORDED_KEYS})})


def _with_newer_knobs(run: Run) -> Run:
    """A knob that came after a search was, in effect, pinned at the one value that its trials ran with."""
    if run.best is None or not run.choices:
        return run
    pinned: Choices = {name: (value,) for name, value in run.best.candidate.knobs().items() if name != "accumulation"}
    pinned |= {name: (knob.stock,) for name, knob in KNOBS.items() if knob.is_implied}
    missing = {name: values for name, values in pinned.items() if name not in run.choices}
    return run.model_copy(update={"choices": run.choices | missing})


def _without_tower_layers(run: Run) -> Run:
    """Before 0.3.0, a vision tower's layers were counted too, ahead of the language model's.

    Each depth becomes the number of the language model's layers that it checkpointed.
    """
    tower = _layers_in(run.workload.config.get("vision_config"))
    language = _layers_in(run.workload.config.get("text_config"))
    if "has_towers" in run.workload.model_fields_set or not (tower and language) or run.layers < tower + language:
        return run

    @functools.cache
    def new_depth(depth: int) -> int:
        indices = checkpointed_layers(min(depth, run.layers), run.layers, uniform=True)
        return sum(tower <= index < tower + language for index in indices)

    def new_knob(value: Value) -> Value:
        if not isinstance(value, int) or value == 0:
            return value
        return "all" if new_depth(value) == language else max(new_depth(value), 1)

    def new_trial(trial: Trial) -> Trial:
        if "checkpoint_layers" in trial.knobs:
            knobs = trial.knobs | {"checkpoint_layers": new_knob(trial.knobs["checkpoint_layers"])}
            trial = trial.model_copy(update={"knobs": knobs})
        if trial.plan:
            budgets = tuple((new_depth(depth), tokens) for depth, tokens in trial.plan.budgets)
            depths = {"budgets": budgets, "safest_depth": new_depth(trial.plan.safest_depth)}
            trial = trial.model_copy(update={"plan": trial.plan.model_copy(update=depths)})
        return trial

    searched = tuple(dict.fromkeys(map(new_knob, run.choices.get("checkpoint_layers", ()))))
    changes = {
        "layers": language,
        "workload": run.workload.model_copy(update={"has_towers": True}),
        "choices": run.choices | {"checkpoint_layers": searched},
        "trials": tuple(map(new_trial, run.trials)),
        "plan_trials": tuple(map(new_trial, run.plan_trials)),
    }
    for name in ("best", "before", "baseline", "too_large"):
        if trial := getattr(run, name):
            changes[name] = new_trial(trial)
    return run.model_copy(update=changes)


def _layers_in(config: object) -> int:
    layers = config.get("num_hidden_layers") if isinstance(config, dict) else None
    return layers if isinstance(layers, int) and layers > 0 else 0
