"""What a winner's speed is set against: the user's own settings, or else the best of stock Trainer arguments."""

import functools
from collections.abc import Callable, Sequence
from typing import Protocol

from autofit.predict import Predictor
from autofit.records.ranking import screens_standing, speed
from autofit.records.trial import Trial
from autofit.searching.aside import Aside
from autofit.searching.choosing.calibration import Calibration
from autofit.searching.choosing.guided import NEEDED_GAIN
from autofit.searching.choosing.pruning import Pruner
from autofit.searching.history import History
from autofit.searching.space import Space
from autofit.spec.knobs import KNOBS, Candidate, Value

_MOST_FITS = 3
"""The most stock settings that fit to measure, beside the search's own trials."""
_MOST_FAILURES = 4
"""After this many stock settings have failed, only the smallest is still tried."""
_HOPELESS_GAP = 0.2
"""More rows are not worth timing where they are predicted to be this much slower than a stock fit."""
_LONG_SHOT_GAIN = 0.1
_LONG_SHOT_MEMORY = 1.15
"""A long shot may be faster by that share, and is predicted to need up to this multiple of the budget."""


class Baseline(Protocol):
    def candidate(self, leader: Candidate) -> Candidate:
        """Return the setting to measure next or, once none promises more, the one that is the baseline."""

    def trial(self, leader: Candidate | None) -> Trial | None:
        """Return the baseline as it was measured, or None if it has not been."""

    def stock_trials(self, leader: Candidate | None) -> list[Trial]:
        """Return the trials of stock arguments that it was chosen from."""


class NoBaseline:
    """For a search whose winner is compared with nothing. The leader stands in, so that no other trial is run."""

    def candidate(self, leader: Candidate) -> Candidate:
        return leader

    def trial(self, leader: Candidate | None) -> Trial | None:
        return None

    def stock_trials(self, leader: Candidate | None) -> list[Trial]:
        return []


class OwnBaseline:
    """The settings that the user began with."""

    def __init__(self, own: Candidate, aside: Aside) -> None:
        self._own = own
        self._aside = aside

    def candidate(self, leader: Candidate) -> Candidate:
        return self._own

    def trial(self, leader: Candidate | None) -> Trial | None:
        return self._aside.known(self._own)

    def stock_trials(self, leader: Candidate | None) -> list[Trial]:
        return []


class StockBaseline:
    """The fastest setting that TrainingArguments can say, which learns as the leader does and fits the same budget.

    It may have any micro-batch, checkpoint every nth layer, and take the kernels or optimizer of any fit so far.
    """

    def __init__(
        self,
        space: Space,
        predictor: Predictor,
        history: History,
        aside: Aside,
        keeps_announced_time: Callable[[Candidate], bool],
    ) -> None:
        """`keeps_announced_time` is asked before each trial. Until one setting fits, trials run even without time."""
        self._space = space
        self._keeps_announced_time = keeps_announced_time
        self._history = history
        self._aside = aside
        self._micro_batches = space.choices["micro_batch"]
        if {"micro_batch", "accumulation"} & space.named.keys():  # A pin binds the winner, and not its rival.
            batch = space.context.workload.process_batch
            self._micro_batches = tuple(rows for rows in range(1, batch + 1) if batch % rows == 0)
            predictor = space.formula  # A trace has the searched micro-batches alone.
        self._calibration = Calibration(space, predictor)
        self._stock_form = functools.cache(self._stock_form_of)
        self._sizes = functools.cache(self._sizes_of)
        self._guesses: dict[tuple[Candidate, int], Candidate] = {}
        """By leader and number of measurements, since the pacing asks many times between two trials."""

    def candidate(self, leader: Candidate) -> Candidate:
        moment = leader, len(self._history.measurements) + len(self._aside.measurements)
        if moment not in self._guesses:
            self._guesses[moment] = self._best_guess(leader)
        return self._guesses[moment]

    def trial(self, leader: Candidate | None) -> Trial | None:
        guess = self._aside.known(self.candidate(leader)) if leader else None
        if guess is None or not guess.fits or guess.provisional:
            return guess
        timed = [trial for trial in screens_standing(self.stock_trials(leader)) if not trial.provisional]
        return max(timed, key=speed, default=None)

    def stock_trials(self, leader: Candidate | None) -> list[Trial]:
        trials = self._trials()
        settings = set(self._settings(leader, trials)) if leader else set()
        return [trial for trial in trials if trial.candidate in settings]

    def _trials(self) -> list[Trial]:
        """Leave out the confirmations that passed, so that the winner's does not reopen the question."""
        return [trial for trial in (*self._history.trials, *self._aside.trials) if not trial.confirmed]

    def _best_guess(self, leader: Candidate) -> Candidate:
        trials = self._trials()
        self._calibration.learn(trials)
        pruner = Pruner(self._space, trials)
        settings = self._settings(leader, trials)

        fitted = [each for each in settings if each in pruner.fitted]
        fastest = max(fitted, key=self._log_speed, default=None)
        attempts = [trial for trial in self._aside.trials if trial.candidate in settings]
        failed = sum(not trial.fits for trial in attempts)
        if failed < _MOST_FAILURES and len(attempts) - failed < _MOST_FITS:
            untried = list(filter(pruner.is_open, settings))
            if fastest is None:
                guess = self._first_fit(self._likely_to_fit(untried, failed))
            else:
                guess = self._challenger(list(filter(self._keeps_announced_time, untried)), fastest, trials, failed)
            if guess:
                return guess
        # Only a trial of the smallest can show that no stock setting fits.
        return fastest or min(settings, key=lambda each: self._space.formula.memory(each).total)

    def _first_fit(self, likely: list[Candidate]) -> Candidate | None:
        """Return the fastest that there is time for, or else the fastest at the smallest micro-batch."""
        in_time = list(filter(self._keeps_announced_time, likely))
        if not in_time:  # Then passes are slow, and more rows would gain little.
            fewest_rows = min((each.micro_batch for each in likely), default=0)
            in_time = [each for each in likely if each.micro_batch == fewest_rows]
        return max(in_time, key=self._log_speed, default=None)

    def _challenger(
        self, untried: list[Candidate], fastest: Candidate, trials: Sequence[Trial], failed: int
    ) -> Candidate | None:
        """Return the setting that is most worth a trial, now that one fits."""
        gains = {each: self._possible_gain(each, fastest) for each in untried}
        likely = self._likely_to_fit(untried, failed)
        promising = [each for each in likely if gains[each] > NEEDED_GAIN]
        if not promising:
            promising = _with_most_rows_if_untimed([each for each in likely if gains[each] > -_HOPELESS_GAP], trials)
        if promising:
            return max(promising, key=self._log_speed)
        if failed:
            return None
        # A prediction alone should not rule out a setting that would be clearly faster.
        needed_bytes = self._calibration.needed_bytes
        most_bytes = _LONG_SHOT_MEMORY * self._space.context.budget_bytes
        near = [each for each in untried if needed_bytes(each) <= most_bytes]
        long_shots = [each for each in near if gains[each] > _LONG_SHOT_GAIN]
        return min(long_shots, key=needed_bytes, default=None)

    def _likely_to_fit(self, settings: list[Candidate], failed: int) -> list[Candidate]:
        """Be hopeful at first, as a slow baseline would flatter the winner, and more careful after each OOM."""
        budget_bytes = self._space.context.budget_bytes
        return [each for each in settings if self._calibration.needed_bytes(each, luck=1 - failed) <= budget_bytes]

    def _possible_gain(self, candidate: Candidate, over: Candidate) -> float:
        """Return the most that it gains, under any fixed cost of a micro-batch that the timings allow."""
        return float((self._calibration.log_speeds(candidate) - self._calibration.log_speeds(over)).max())

    def _log_speed(self, candidate: Candidate) -> float:
        return float(self._calibration.log_speeds(candidate)[0])

    def _settings(self, leader: Candidate, trials: Sequence[Trial]) -> list[Candidate]:
        recipes = [self._stock_form(leader.recipe)]
        for trial in screens_standing(trials):
            recipe = self._stock_form(trial.candidate.recipe)
            if recipe.change_rank() == leader.change_rank() and not recipe.cost().warm_up:
                recipes.append(recipe)
        return list(dict.fromkeys(size for recipe in dict.fromkeys(recipes) for size in self._sizes(recipe)))

    def _stock_form_of(self, recipe: Candidate) -> Candidate:
        """Return the recipe without the savings that need more than arguments."""
        workload = self._space.context.workload
        stock: dict[str, Value] = {}
        for knob in recipe.declarations():
            if knob.options and not knob.effect(recipe) and knob.beyond_arguments(recipe, workload, self._space.layers):
                stock[knob.name] = knob.stock
        return recipe.changed(**stock)

    def _sizes_of(self, recipe: Candidate) -> list[Candidate]:
        """Return the recipe at each micro-batch, with no checkpointing and with each that arguments can say."""
        space = self._space
        forms = [recipe.changed(checkpointing="none")]
        mode = "non-reentrant" if recipe.checkpointing == "none" else recipe.checkpointing
        is_inexact = any(value == mode for _, value, _ in space.context.inexact)
        if space.context.model.can_checkpoint and not is_inexact:
            partial = range(1, space.layers) if space.context.model.can_checkpoint_single_layers else ()
            for depth in ("all", *partial):
                form = recipe.with_knobs(checkpointing=mode, checkpoint_layers=depth)
                if not KNOBS["checkpoint_layers"].beyond_arguments(form, space.context.workload, space.layers):
                    forms.append(form)
        sizes = (space.sized(form, rows, form.checkpoint_layers) for form in forms for rows in self._micro_batches)
        return list(filter(space.host.holds, sizes))


def _with_most_rows_if_untimed(likely: list[Candidate], trials: Sequence[Trial]) -> list[Candidate]:
    """Return those at the largest micro-batch, unless one as large was timed. Only a timing shows what it gains."""
    most_rows = max((each.micro_batch for each in likely), default=0)
    if any(trial.fits and trial.candidate.micro_batch >= most_rows for trial in trials):
        return []
    return [each for each in likely if each.micro_batch == most_rows]
