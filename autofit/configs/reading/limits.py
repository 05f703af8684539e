"""The knob values to search, such that a framework's file can say every candidate that they make."""

import itertools
from collections.abc import Mapping

from autofit.configs.format import ConfigFormat, Context, Precision
from autofit.errors import BadInput
from autofit.spec.knobs import ANY, KNOBS, Candidate, Choices
from autofit.values import format_setting


def within_limits(format: ConfigFormat, context: Context, choices: Choices, named: Choices) -> Choices:
    """Narrow the choices to what the file can say.

    A value beyond that is refused if the user named it, and passed over if it is only a strategy's.
    """
    for knob, given in choices.items():
        if needing := KNOBS[knob].values_needing_trainer(given):
            raise BadInput(
                f"A file for {format.title} cannot say {format_setting(knob, needing[0])}, which autofit builds "
                "itself. Use another, or search without from_config."
            )
    narrowed: Choices = {}
    for knob, allowed in format.limits(context).items():
        if knob not in choices:  # It is searched only where it matters.
            continue
        wanted = allowed if ANY in choices[knob] else choices[knob]
        if knob == "checkpoint_layers":
            if not context.layers:
                continue
            wanted = tuple("all" if count == context.layers else count for count in wanted)
        narrowed[knob] = tuple(value for value in wanted if value in allowed)
        wrong = [value for value in wanted if value not in allowed]
        if wrong and (knob in named or not narrowed[knob]):
            why = format.why_not_lisa if knob == "method" else ""
            raise BadInput(
                f"A file for {format.title} cannot say {format_setting(knob, wrong[0])}.{why} "
                f"Use {format_setting(knob, allowed)}, or search without from_config."
            )
    return narrowed


def nearest_precision(options: list[Precision], own: Precision) -> Precision:
    return min(options, key=lambda option: [mine != theirs for mine, theirs in zip(option, own, strict=True)])


def precision_choices(
    format: ConfigFormat, context: Context, own: Candidate, choices: Choices, said: Choices
) -> Choices:
    """Return the precision of `own`, as far as what the user `said` allows, and the attentions that go with it."""
    attentions = tuple(map(str, choices["attention"]))
    leading = own.attention if own.attention in attentions else attentions[0]
    methods = tuple(map(str, choices["method"]))
    found: Choices = {}
    chosen = [each for method in methods for each in _asked_for(format, context, own, method, leading, said)]
    for knob in Precision._fields:
        values = [getattr(each, knob) for each in chosen if getattr(each, knob) is not None]
        if values:
            found[knob] = tuple(dict.fromkeys(values))

    def is_writable(attention: str) -> bool:
        return all(_has_every_mixture(format.precisions(method, attention, context), found) for method in methods)

    writable = tuple(filter(is_writable, attentions))
    if leading not in writable or ("attention" in said and writable != attentions):
        varied = [knob for knob in ("method", "attention", *Precision._fields) if len(said.get(knob, ())) > 1]
        raise BadInput(
            f"{format.title} ties the precision to {' and '.join(varied)}, so its file cannot say every mixture. "
            f"Search one at a time, as in {format_setting('method', methods[0])}."
        )
    return found | {"attention": writable}


def _has_every_mixture(options: list[Precision], choices: Choices) -> bool:
    """Say whether each combination of the choices is among one method's options, in the knobs that apply to it."""
    applying = options[0].knobs()
    values_by_knob = [choices[knob] if knob in applying else (None,) for knob in Precision._fields]
    return set(itertools.product(*values_by_knob)) <= set(options)


def remedy_limits(format: ConfigFormat, context: Context, leader: Candidate, tied: Choices) -> Choices:
    """Return what a diagnosis may suggest. The precision stays, even in knobs that only another method has."""
    quantized = nearest_precision(format.precisions("qlora", leader.attention, context), Precision.of(leader))
    held: Choices = {knob: (value,) for knob, value in quantized.knobs().items()}
    held |= {knob: tied[knob] for knob in Precision._fields if knob in tied}
    return format.limits(context) | held


def _asked_for(
    format: ConfigFormat, context: Context, own: Candidate, method: str, attention: str, said: Choices
) -> list[Precision]:
    """Return a precision for each mixture that the user named: of those that match, the nearest to the file's."""
    options = format.precisions(method, attention, context)
    knobs = [knob for knob in options[0].knobs() if knob in said]
    chosen = []
    for values in itertools.product(*(said[knob] for knob in knobs)):
        asked = dict(zip(knobs, values, strict=True))
        matching = [option for option in options if asked.items() <= option._asdict().items()]
        if not matching:
            wanted = _as_typed(asked, knobs)
            possible = dict.fromkeys(_as_typed(option._asdict(), knobs) for option in options)
            raise BadInput(
                f"A file for {format.title} cannot say {wanted} with method={method} attention={attention} on this "
                f"model. Use {' or '.join(possible)}, or search without from_config."
            )
        chosen.append(nearest_precision(matching, format.carried_over(own, method)))
    return chosen


def _as_typed(values: Mapping[str, object], knobs: list[str]) -> str:
    return " ".join(format_setting(knob, values[knob]) for knob in knobs)
