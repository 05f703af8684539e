"""What to search for an export whose file cannot say the winner."""

from typing import Any

from autofit.configs.exporting.writing import ConfigWriter, Unwritable
from autofit.configs.format import FLASH, Precision
from autofit.configs.text.keys import padded
from autofit.records.ranking import choose, standing
from autofit.records.run import Run
from autofit.records.target import Target
from autofit.records.trial import Trial
from autofit.spec.knobs import KNOBS, Candidate, Choices


def narrower_target(writer: ConfigWriter, winner: Trial, refusal: Unwritable) -> Target:
    """Return the settings that the file can say. Raise `refusal` if they could not be what the user asked for.

    Savings are given up freely. The method and the precision change only to values that the run could have chosen.
    """
    run = writer.run
    format = writer.format
    limits = writer.limits()
    method = _nearest_method(run, winner, limits)
    if method is None or not all(limits.values()):
        raise refusal
    limits |= format.limits_under([method], writer.context)
    if winner.candidate.loss == "standard" and not run.environment.type.supports("triton"):
        limits["loss"] = ("standard",)  # A framework's own low-memory loss needs Triton.
    choices = {knob: _within(run, winner, knob, allowed) for knob, allowed in limits.items() if _has(run, winner, knob)}
    precision = _precision_choices(writer, winner, method, choices["attention"])
    if precision is None:
        raise refusal
    choices |= precision | {"method": (method,)}

    # Whatever else the file cannot say is refused now, before anything is measured.
    example = _example(winner, choices)
    changes = _workload_changes(writer, example)
    writer = writer.for_workload(run.workload.model_copy(update=changes))
    writer.document(example)
    return Target(
        name=f"a file for {format.title}",
        instead="to=script has the winner as it was measured.",
        choices=choices,
        workload=changes,
        accepts=lambda trial: not trial.confirmed or writer.why_padding_may_not_fit(trial) is None,
    )


def _has(run: Run, winner: Trial, knob: str) -> bool:
    return (knob in run.choices or knob in winner.knobs) and not KNOBS[knob].follows_winner


def _searched(run: Run, winner: Trial, knob: str) -> tuple[Any, ...]:
    return run.choices.get(knob) or (winner.knobs.get(knob),)


def _within(run: Run, winner: Trial, knob: str, allowed: tuple[Any, ...]) -> tuple[Any, ...]:
    """Return the searched values that the file can say or, if there are none, those that it can."""
    if knob == "checkpoint_layers":
        allowed = tuple(count for count in allowed if count != 0)
    return tuple(value for value in _searched(run, winner, knob) if value in allowed) or allowed


def _nearest_method(run: Run, winner: Trial, limits: Choices) -> str | None:
    if winner.candidate.method in limits["method"]:
        return str(winner.candidate.method)
    methods = [method for method in _searched(run, winner, "method") if method in limits["method"]]
    fitted = [trial for trial in standing(run.trials) if trial.candidate.method in methods]
    if best := choose(fitted, run.prefer):
        return str(best.candidate.method)
    # With nothing measured, LoRA is the likeliest to fit.
    return "lora" if "lora" in methods else next(iter(methods), None)


def _precision_choices(writer: ConfigWriter, winner: Trial, method: str, attentions: tuple[Any, ...]) -> Choices | None:
    """Return the precision that is nearest to the winner's, and the kinds of attention that can go with it."""
    run = writer.run
    own = Precision.of(winner.candidate)
    if not any(trial.fits and trial.candidate.attention == FLASH for trial in (winner, *run.trials)):
        attentions = tuple(each for each in attentions if each != FLASH)  # It may not be installed.
    going_with: dict[Precision, list[str]] = {}
    for attention in attentions:
        for precision in writer.precisions(method, attention):
            if all(value in run.choices.get(knob, (value,)) for knob, value in precision.knobs().items()):
                going_with.setdefault(precision, []).append(attention)
    if not going_with:
        return None
    # The weights' dtype comes first, since it decides the most memory.
    order = ("dtype", "autocast", "adapter_dtype", "upcast")
    nearest = min(going_with, key=lambda each: [getattr(each, knob) != getattr(own, knob) for knob in order])
    return {knob: (value,) for knob, value in nearest.knobs().items()} | {"attention": tuple(going_with[nearest])}


def _example(winner: Trial, choices: Choices) -> Trial:
    """Return the winner with its knobs moved into `choices`, as if that had been confirmed."""
    own = winner.fixed_split
    moved = {knob: values[0] for knob, values in choices.items() if getattr(own, knob) not in values}
    candidate: Candidate = own.changed(**moved)
    if candidate.method == "qlora" and candidate.double_quant is None:
        candidate = candidate.with_knobs(double_quant=False)
    return winner.model_copy(update={"knobs": candidate.knobs(), "padding_fits": True, "corrects_accumulation": False})


def _workload_changes(writer: ConfigWriter, example: Trial) -> dict[str, Any]:
    """Return the settings under which the trials do as the framework does, where the run's own differ."""
    workload = writer.run.workload
    format = writer.format
    changes: dict[str, Any] = {"seq": padded(workload.seq, format.row_multiple)}
    ran_in_another_trainer = not format.has_trainer_of(workload, writer.context)
    if ran_in_another_trainer and not (workload.packing or workload.padding_free):
        changes["trainer"] = format.trainer
    unsaid = format.cannot_say(workload, [example.candidate.method], writer.context, {})
    if "quantize_experts" in unsaid:
        changes["quantize_experts"] = unsaid["quantize_experts"]
    changes |= writer.mirroring(example)
    return {name: value for name, value in changes.items() if getattr(workload, name) != value}
