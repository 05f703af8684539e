"""Checking a saved run once, as it is opened, so that whatever shows, exports or builds it can rely on it.

After this, text is one printable line with no secrets, a number is one that arithmetic can use, a value that is
printed as a setting or a command is one that autofit could have written, and the parts agree with each other.
Fields and knobs of a later release pass through.
"""

import re
from collections.abc import Iterator, Mapping
from typing import TypeVar

from pydantic import BaseModel, ValidationError

from autofit.devices.types import DEVICE_TYPES
from autofit.errors import BadInput
from autofit.records.ranking import card_of
from autofit.records.run import Run
from autofit.records.trial import Trial
from autofit.safe_text import printable, without_secrets
from autofit.shell_text import is_search_command
from autofit.spec.keys import WorkloadSettings
from autofit.spec.knobs import ANY, KNOBS, Value
from autofit.spec.knobs.gradient_caching import EVERY_SIZE
from autofit.spec.settings import KEYS
from autofit.spec.source import check_config
from autofit.spec.trainer_kinds import is_known_objective
from autofit.spec.workload import Workload

MAX_TEXT = 2**16
MAX_INTEGER = 2**63
SMALLEST_FLOAT = 1e-100
LARGEST_FLOAT = 1e100
"""These bounds are far beyond any figure, and near enough that no product or ratio of two overflows."""
MAX_SCRIPT_LAYERS = 10_000
MAX_KINDS = 256
"""The most cards in a plan, and sets of knobs that trials have or blame. A report compares each with each other."""

_USED_AS_IT_IS = {"config", "model", "location", "tokenizer", "source", "files", "columns", "path", "working_folder"}
"""Fields that name files or columns, or build the model. Their text is escaped only where it is printed."""
_POSITIVE = {
    *("budget_bytes", "memory_bytes", "seq", "effective_batch", "processes", "sequences", "batch", "precompute_batch"),
    *("completions", "scoring_batch", "reward_batch"),
    *("rows", "num_iterations", "tokens_per_row", "padded_per_row", "timings", "speed_range"),
}
_NOT_NEGATIVE = {"tokens_per_second", "compile_seconds", "reference_seconds", "run_tokens", "layers", "price"}
_WORD = re.compile(r"[\w.,:@/+-]{1,200}", re.ASCII)
"""Text that means the same to a shell, quoted or not."""
_LAUNCH = re.compile(r"torchrun( --[a-z_-]+( \d+)?)+ train\.py", re.ASCII)

Place = tuple[str | int, ...]
Saved = TypeVar("Saved", bound=BaseModel)


class Damaged(ValueError):
    """A saved value cannot be used. The message says where it is, and why."""

    def __init__(self, place: Place, problem: str) -> None:
        super().__init__(f"at {'.'.join(map(str, place))[:200]}: {problem.rstrip('.')}")


def checked_run(content: object) -> Run:
    """Return the run that this JSON holds, or raise Damaged."""
    run = _validated(Run, content)
    _check_workload(run.workload)
    _require(run.environment.device in ("", *DEVICE_TYPES), ("environment", "device"), "it is not a known device")
    _require(run.layers <= MAX_SCRIPT_LAYERS, ("layers",), f"it is over {MAX_SCRIPT_LAYERS:,}")
    _check_setting(("prefer",), "prefer", run.prefer)
    for place, trial in _trials_of(run):
        _check_trial(place, trial, run.workload)
    for place, settings in _settings_of(run):
        _check_knobs(place, settings, run.workload)
    _check_variety(run)
    _check_winner(run)
    _check_lengths(run)
    _check_cards(run)
    _check_card_counts(run)
    if run.launch:
        _require(_LAUNCH.fullmatch(run.launch.command), ("launch", "command"), "it is not a torchrun command")
    return run


def checked_trial(content: object, workload: Workload) -> Trial:
    """Return a trial of this workload that was saved by itself, as those of a study are, or raise Damaged."""
    trial = _validated(Trial, content)
    _check_trial(("trial",), trial, workload)
    return trial


def _require(holds: object, place: Place, problem: str) -> None:
    if not holds:
        raise Damaged(place, problem)


def _validated(kind: type[Saved], content: object) -> Saved:
    try:
        record = kind.model_validate(_with_safe_text(content, ()))
    except ValidationError as error:
        first = error.errors()[0]
        raise Damaged(first["loc"], first["msg"]) from None
    _check_numbers(record, (), "")  # Only now: pydantic reads numbers out of text too.
    return record


def _with_safe_text(value: object, place: Place) -> object:
    if isinstance(value, str):
        return _safe_text(value, place)
    if isinstance(value, dict):
        return {_safe_text(key, place): _with_safe_text(item, (*place, key)) for key, item in value.items()}
    if isinstance(value, list):
        return [_with_safe_text(item, (*place, index)) for index, item in enumerate(value)]
    return value


def _safe_text(text: str, place: Place) -> str:
    if len(text) > MAX_TEXT and "config" not in place:
        raise Damaged(place, f"its text is over {MAX_TEXT:,} characters")
    text = without_secrets(text)
    if text.isprintable():
        return text
    is_used_as_it_is = place[:1] in (("workload",), ("origin",)) and not _USED_AS_IT_IS.isdisjoint(place)
    if not is_used_as_it_is:
        return printable(text.replace("\n", " "))
    _require(not re.search(r"[\0\ud800-\udfff]", text), place, "it is not valid text")
    return text


def _check_numbers(value: object, place: Place, field: str) -> None:
    """Check every number of the declared fields. `field` is the name of the one that `value` is in."""
    if isinstance(value, int | float):
        if problem := _problem_with_number(value, field):
            raise Damaged(place, problem)
    elif isinstance(value, BaseModel):
        for name, item in vars(value).items():
            if item is not None and name != "config":
                _check_numbers(item, (*place, name), name)
    elif isinstance(value, dict):
        for key, item in value.items():
            _check_numbers(item, (*place, key), field)
    elif isinstance(value, tuple):
        for index, item in enumerate(value):
            _check_numbers(item, (*place, index), field)


def _problem_with_number(number: float, field: str) -> str | None:
    if number <= 0 and field in _POSITIVE:
        return "it must be above 0"
    if number < 0 and field in _NOT_NEGATIVE:
        return "it must not be negative"
    largest = MAX_INTEGER if isinstance(number, int) else LARGEST_FLOAT
    if number and not SMALLEST_FLOAT <= abs(number) <= largest:
        return "the number is out of range"
    return None


def _check_workload(workload: Workload) -> None:
    _require(is_known_objective(workload.objective), ("workload", "objective"), "it is not a known objective")
    _require(workload.weights in ("real", "random"), ("workload", "weights"), "it is neither real nor random")
    paths = {"location": workload.location, "tokenizer": workload.tokenizer}
    paths |= {name: facts.source for name in ("data", "eval_data") if (facts := getattr(workload, name))}
    for name, path in paths.items():
        _require(_is_a_path(path or ""), ("workload", name), "its path is too long")
    if not workload.owner.can_be_rebuilt:  # Nothing is built from its settings, so they need not be ones to type.
        return
    for name, field in WorkloadSettings.model_fields.items():
        value = getattr(workload, name)
        # The reader of `tokenizer` looks for a folder, which may be on another machine.
        if name in KEYS and name != "tokenizer" and value != field.default:
            _check_setting(("workload", name), name, value)
    try:
        check_config(workload.config, "the model's configuration")
    except BadInput as error:
        raise Damaged(("workload", "config"), str(error)) from None


def _is_a_path(text: str) -> bool:
    """Return whether Linux could look it up."""
    path = text.encode()
    return len(path) < 4096 and all(len(name) < 256 for name in path.split(b"/"))


def _check_setting(place: Place, key: str, value: object) -> None:
    """Refuse a value that the key's reader would not have given."""
    reader = KNOBS[key].read if key in KNOBS else KEYS[key].read
    try:
        read = reader(key, value)
    except BadInput as error:
        raise Damaged(place, str(error)) from None
    _require(read == value, place, f"{key} is spelt {str(value)[:80]!r}, where autofit writes {read!r}")


def _trials_of(run: Run) -> Iterator[tuple[Place, Trial]]:
    for name in ("best", "before", "baseline", "too_large"):
        if trial := getattr(run, name):
            yield (name,), trial
    for name in ("trials", "plan_trials", "stock_trials"):
        for index, trial in enumerate(getattr(run, name)):
            yield (name, index), trial
    for name in ("lengths", "longest_by_method", "card_counts", "elsewhere"):
        for index, row in enumerate(getattr(run, name) or ()):
            if row.best:
                yield (name, index, "best"), row.best
            for number, trial in enumerate(row.by_method):
                yield (name, index, "by_method", number), trial


def _settings_of(run: Run) -> Iterator[tuple[Place, Mapping[str, Value]]]:
    """Yield what else is printed as settings to type."""
    for index, offer in enumerate(run.offers):
        yield ("offers", index, "settings"), offer.settings
    if diagnosis := run.diagnosis:
        yield ("diagnosis", "knobs"), diagnosis.knobs
        for index, remedy in enumerate(diagnosis.remedies):
            yield ("diagnosis", "remedies", index, "settings"), remedy.settings
        if diagnosis.helps_most:
            yield ("diagnosis", "helps_most", "settings"), diagnosis.helps_most.settings


def _check_trial(place: Place, trial: Trial, workload: Workload) -> None:
    _check_knobs((*place, "knobs"), trial.knobs, workload)
    for name in ("micro_batch", "accumulation", "checkpoint_layers"):
        _require(trial.knobs.get(name) != ANY, (*place, "knobs", name), "a trial has one value for it")
    has_one_size = trial.knobs.get("gradient_caching") != EVERY_SIZE
    _require(has_one_size, (*place, "knobs", "gradient_caching"), "a trial has one value for it")
    _require(trial.fits or not trial.confirmed, (*place, "confirmed"), "a trial that did not fit is not confirmed")


def _check_knobs(place: Place, knobs: Mapping[str, Value], workload: Workload) -> None:
    for name, value in knobs.items():
        where = (*place, name)
        is_declared = name in KNOBS and any(_is_same(value, option.value) for option in KNOBS[name].options)
        if is_declared:
            continue
        _require(name.isascii() and name.isidentifier(), where, "it is not the name of a setting")
        _require(_WORD.fullmatch(str(value)), where, "it is not a plain word or a number")
        _require(name.lower() != "trust_remote_code", where, "a run cannot give trust")
        # What a user's own script has is measured as it is: any optimizer of Trainer's, or any attention.
        is_a_name = isinstance(value, str) and name in KNOBS and KNOBS[name].options
        if name in KNOBS and (workload.owner.can_be_rebuilt or not is_a_name):
            _check_setting(where, name, value)


def _is_same(value: Value, other: Value) -> bool:
    return value == other and type(value) is type(other)


def _check_variety(run: Run) -> None:
    kinds = {frozenset(knobs) for trial in run.trials for knobs in (trial.knobs, trial.inexact)}
    names = frozenset().union(*kinds)
    _require(max(len(kinds), len(names)) <= MAX_KINDS, ("trials",), f"they have over {MAX_KINDS} kinds of knobs")
    _require(len(run.cards) <= MAX_KINDS, ("cards",), f"there are over {MAX_KINDS}")


def _check_winner(run: Run) -> None:
    if run.best is None:
        return
    _require(run.best.fits, ("best", "outcome"), "the winner did not fit")
    for name in ("best", "baseline", "before"):  # Their speeds are divided by each other.
        trial = getattr(run, name)
        if trial and trial.fits:
            _require(trial.tokens_per_second, (name, "tokens_per_second"), "it fitted, and has no speed")


def _check_lengths(run: Run) -> None:
    _require(run.lengths or not run.finds_longest, ("lengths",), "a run that finds the longest context has none")


def _check_cards(run: Run) -> None:
    if not run.cards:
        return
    names = {card.name for card in run.cards}
    _require(len(names) == len(run.cards), ("cards",), "two have the same name")
    for index, card in enumerate(run.cards):
        _require(is_search_command(card.command or "autofit search"), ("cards", index, "command"), "it is not a search")
    for index, trial in enumerate(run.trials):
        _require(card_of(trial) in names, ("trials", index, "prediction"), "it is for none of the plan's cards")
    if run.best:
        has_a_fit = any(trial.fits and card_of(trial) == card_of(run.best) for trial in run.trials)
        _require(has_a_fit, ("best", "prediction"), "no trial fits on its card")
    if run.lengths and not run.finds_longest:
        compared = [(length.card, length.seq) for length in run.lengths]
        count = len(run.cards) * len({length.seq for length in run.lengths})
        is_a_table = len(set(compared)) == len(compared) == count and {card for card, _ in compared} == names
        _require(is_a_table, ("lengths",), "they are not one for each card and length")


def _check_card_counts(run: Run) -> None:
    names = {card.name for card in run.cards}
    for index, row in enumerate(run.card_counts):
        _require(row.card in names, ("card_counts", index, "card"), "it is none of the plan's cards")
        if row.best:
            is_a_fit = row.best.fits and row.best.tokens_per_second and card_of(row.best) == row.card
            _require(is_a_fit, ("card_counts", index, "best"), "it is not a predicted fit on its card")
