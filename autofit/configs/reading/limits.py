"""The knob values to search, such that a framework's file can say every candidate that they make."""

import itertools

from autofit.configs.format import ConfigFormat, Context, Precision
from autofit.errors import BadInput
from autofit.spec.knobs import ANY, KNOBS, Candidate, Choices
from autofit.values import format_setting


def within_limits(format: ConfigFormat, context: Context, choices: Choices, named: Choices) -> Choices:
    """A value that the user named is refused, and one of a strategy's is passed over."""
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
            why = format.why_not_lisa * (knob == "method")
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
    """Those of `own`, as far as what the user `said` allows, and the kinds of attention that go with them."""
    attentions = tuple(map(str, choices["attention"]))
    leading = own.attention if own.attention in attentions else attentions[0]
    methods = tuple(map(str, choices["method"]))
    chosen = [each for method in methods for each in _asked_for(format, context, own, method, leading, said)]
    found: Choices = {
        knob: values
        for knob in Precision._fields
        if (values := tuple(dict.fromkeys(v for each in chosen if (v := getattr(each, knob)) is not None)))
    }

    def is_writable(attention: str) -> bool:
        for method in methods:
            options = format.precisions(method, attention, context)
            lists = (found[knob] if value is not None else (None,) for knob, value in options[0]._asdict().items())
            if not set(itertools.product(*lists)) <= set(options):
                return False
        return True

    writable = tuple(filter(is_writable, attentions))
    if leading not in writable or ("attention" in said and writable != attentions):
        lists = (knob for knob in ("method", "attention", *Precision._fields) if len(said.get(knob, ())) > 1)
        raise BadInput(
            f"{format.title} ties the precision to {' and '.join(lists)}, so its file cannot say every mixture. "
            f"Search one at a time, as in {format_setting('method', methods[0])}."
        )
    return found | {"attention": writable}


def remedy_limits(format: ConfigFormat, context: Context, leader: Candidate, tied: Choices) -> Choices:
    """What a diagnosis may suggest. The precision stays, also where only another method would bring it into play."""
    quantized = nearest_precision(format.precisions("qlora", leader.attention, context), Precision.of(leader))
    held: Choices = {knob: (value,) for knob, value in quantized.knobs().items()}
    held |= {knob: tied[knob] for knob in Precision._fields if knob in tied}
    return format.limits(context) | held


def _asked_for(
    format: ConfigFormat, context: Context, own: Candidate, method: str, attention: str, said: Choices
) -> list[Precision]:
    options = format.precisions(method, attention, context)
    knobs = [knob for knob in options[0].knobs() if knob in said]
    chosen = []
    for values in itertools.product(*(said[knob] for knob in knobs)):
        asked = dict(zip(knobs, values, strict=True))
        if not (matching := [option for option in options if asked.items() <= option._asdict().items()]):
            wanted = " ".join(format_setting(knob, value) for knob, value in asked.items())
            possible = dict.fromkeys(" ".join(format_setting(k, getattr(each, k)) for k in knobs) for each in options)
            raise BadInput(
                f"A file for {format.title} cannot say {wanted} with method={method} attention={attention} on this "
                f"model. Use {' or '.join(possible)}, or search without from_config."
            )
        chosen.append(nearest_precision(matching, format.carried_over(own, method)))
    return chosen
