"""Which kinds of dynamic batching a search tries, given what the user asked for and what the rows are like."""

from autofit.data.prefixes import begin_alike
from autofit.data.sample import Sample
from autofit.errors import BadInput
from autofit.searching.space import Space
from autofit.spec.dynamic_batching import Way
from autofit.spec.knobs import ANY, KNOBS, Candidate
from autofit.spec.knobs.batching import rows_differ
from autofit.spec.knobs.request import Request
from autofit.values import format_setting

_KNOBS = ("batching", "share_prefixes", "micro_tokens", "balance_ranks")


def is_required(request: Request) -> bool:
    """Return whether the user has ruled the fixed split out."""
    return "fixed" not in request.choices["batching"] or must_regroup(request) or must_share(request)


def must_regroup(request: Request) -> bool:
    return ANY not in request.choices["micro_tokens"] or must_balance(request)


def must_balance(request: Request) -> bool:
    return False not in request.choices["balance_ranks"]


def must_share(request: Request) -> bool:
    return False not in request.choices["share_prefixes"]


def is_named(request: Request) -> bool:
    return "batching" in request.named or True in request.named.get("share_prefixes", ()) or must_regroup(request)


def wanted_ways(request: Request, space: Space, sample: Sample | None) -> list[Way]:
    """Return the kinds of dynamic batching to try, flat first. Raise if one is required and none can run."""
    workload = space.context.workload
    shares = _wants_sharing(request, space, sample)
    # A micro-batch that the user names is meant to run as it is.
    names_split = any(ANY not in request.named.get(knob, (ANY,)) for knob in ("micro_batch", "accumulation"))
    has_something_to_gain = rows_differ(workload) or shares
    if not (is_required(request) or is_named(request)) and (names_split or not has_something_to_gain):
        return []

    ways = []
    obstacles = []
    for batching in ("flat",) if must_share(request) else ("flat", "sorted"):
        if batching not in request.choices["batching"]:
            continue
        way = Way(batching, shares_prefixes=shares and batching == "flat")
        obstacle = _obstacle_to(way, request, space, sample)
        if obstacle and batching == "flat" and not must_regroup(request):
            way = way._replace(regroups=False)
            obstacle = _obstacle_to(way, request, space, sample)
        if obstacle:
            obstacles.append(obstacle)
        else:
            ways.append(way)
    if is_required(request) and not ways:
        unmet = "micro_tokens has no effect with batching=fixed"
        if must_share(request):
            unmet = "share_prefixes needs batching=flat"
        elif must_balance(request):
            unmet = "balance_ranks needs batching=flat or sorted"
        raise refusal(request, obstacles[0] if obstacles else unmet)
    return ways


def on_all_ranks(way: Way, request: Request, space: Space, winner: Candidate) -> Way:
    """Return the way with the ranks balanced too, unless the user, the winner or a rule keeps them from it."""
    balanced = way._replace(balances_ranks=True)
    candidate = winner.changed(**balanced.knobs(micro_tokens=2))
    is_possible = candidate.balance_ranks and not space.broken_rule(candidate)
    return balanced if is_possible and True in request.choices["balance_ranks"] else way


def refusal(request: Request, reason: str) -> BadInput:
    named = [knob for knob in _KNOBS if knob in request.named]
    asked = " ".join(format_setting(knob, request.choices[knob]) for knob in named) or "The strategy"
    advice = "Use batching=fixed"
    if must_balance(request):
        advice = "Leave balance_ranks out"
    elif must_share(request):
        advice = "Leave share_prefixes out"
    return BadInput(f"{asked} cannot run: {reason.removesuffix('.')}. {advice}.")


def _wants_sharing(request: Request, space: Space, sample: Sample | None) -> bool:
    if True not in request.choices["share_prefixes"]:
        return False
    if must_share(request) or "share_prefixes" in request.named:
        return True
    return sample is not None and begin_alike(sample, space.context.workload.process_batch)


def _obstacle_to(way: Way, request: Request, space: Space, sample: Sample | None) -> str | None:
    can_be_carried = space.context.workload.owner.can_carry(KNOBS["batching"])
    if not can_be_carried and (is_required(request) or not way.regroups):
        return "arguments cannot carry dynamic batching, and autofit.tune_trainer can"
    if sample and (not sample.pads or (sample.largest and way.regroups)):
        return "its batches are laid end to end already, or hold a second input whose size varies"
    way = way._replace(balances_ranks=must_balance(request))
    # No rule depends on the number of tokens.
    reasons = [space.broken_rule(recipe.with_knobs(**way.knobs(micro_tokens=2))) for recipe in space.recipes]
    return reasons[0] if reasons and all(reasons) else None
