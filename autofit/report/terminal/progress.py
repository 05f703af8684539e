"""The search as it runs: what is measured, on what, then a line for each trial. It goes to standard error."""

import contextlib
import contextvars
from collections.abc import Callable, Iterator

from rich.padding import Padding
from rich.text import Text

from autofit.records.run import Run
from autofit.records.trial import Kind, Trial
from autofit.report.terminal import introduction
from autofit.report.terminal.console import plain_console
from autofit.report.terminal.text import WIDTH, paragraph
from autofit.report.wording.data_scan import data_lines
from autofit.report.wording.settings import LEGEND, describe, labels, method_with_meaning, other_changes
from autofit.report.wording.time_limit import announcement
from autofit.report.wording.trials import outcome_label
from autofit.safe_text import one_line
from autofit.spec.facts import SearchContext
from autofit.spec.knobs import Candidate
from autofit.spec.settings import Settings
from autofit.values import counted, format_bytes

_DOING = {
    "screen": "trying",
    "fill": "trying a setting that takes less memory",
    "retiming": "timing",
    "backends": "timing your data with each attention kernel",
    "confirmation": "confirming",
    "comparison": "checking the gradient",
}
_COLUMNS = "{:>3} {:<9} {:<7} {:<12} {:>8} {:>8}  "
_is_quiet = contextvars.ContextVar("is_quiet", default=False)


@contextlib.contextmanager
def without_progress() -> Iterator[None]:
    token = _is_quiet.set(True)
    try:
        yield
    finally:
        _is_quiet.reset(token)


class Progress:
    def __init__(self) -> None:
        self.console = plain_console(stderr=True)
        self.console.quiet = _is_quiet.get()
        self._trials = 0
        self._first_of_method: dict[str, tuple[int, Candidate]] = {}
        """The number and the candidate of each method's first line."""

    def working(self, activity: str) -> contextlib.AbstractContextManager[object]:
        """Show a spinner with the activity, on a terminal."""
        return self.console.status(Text(activity)) if self.console.is_terminal else contextlib.nullcontext()

    @contextlib.contextmanager
    def relaying(self, activity: str) -> Iterator[Callable[[str], None]]:
        """Yield a function that says how far the activity has come: in place on a terminal, else line by line."""
        if self.console.is_terminal:
            with self.console.status(Text(activity)) as status:
                yield lambda progress: status.update(Text(f"{activity}: {one_line(progress)}"))
        else:
            yield lambda progress: self.console.print(f"{activity}: {one_line(progress)}", soft_wrap=True)

    @contextlib.contextmanager
    def scanning(self, name: str) -> Iterator[Callable[[int], None]]:
        """Yield a function to call with the count of rows read. A log gets a line at 10,000, 20,000, 50,000..."""
        with self.relaying(f"Scanning {name}") as say:

            def on_rows(rows: int) -> None:
                is_milestone = rows >= 10_000 and str(rows).rstrip("0") in ("1", "2", "5")
                if is_milestone or self.console.is_terminal:
                    say(f"{rows:,} rows")

            yield on_rows

    def say(self, text: str) -> None:
        self.console.print(paragraph(text), soft_wrap=True)

    def measuring(self, candidate: Candidate, kind: Kind) -> contextlib.AbstractContextManager[object]:
        return self.working(f"{_DOING[kind]}: {describe(candidate)}")

    def introduce(
        self, run: Run, context: SearchContext, settings: Settings, folder: object, missed: list[str]
    ) -> None:
        workload = run.workload
        self._field("Model", introduction.model_line(workload, context))
        self._field("Work", introduction.work_line(workload, settings))
        if workload.data:
            self._field("Data", *data_lines(workload.data))
        if workload.eval_data:
            self._field("Eval", *data_lines(workload.eval_data))
        which_card = [note for note in run.notes if "CUDA_VISIBLE_DEVICES=" in note]
        self._field("Device", introduction.device_line(context), *which_card)
        self._field("Budget", introduction.budget_line(run, settings))
        self._field("Folder", str(folder))
        self._field("Skipped", *introduction.skipped_lines(run, missed), style="dim")

    def show_time(self, seconds: float | None) -> None:
        if seconds is not None:
            self._field("Time", announcement(seconds))

    def show_ruled_out(self, reasons: list[str]) -> None:
        self._field("Checked", *reasons)

    def begin(self, earlier: list[Trial]) -> None:
        """Print the heading of the table of trials. `earlier` are those of a search that is being resumed."""
        self.console.print()
        if earlier:
            self.console.print(f"Resuming after {len(earlier)} finished trials.")
        self._trials = len(earlier)
        self.console.print(paragraph(f"Each line is a short trial of a few training steps. {LEGEND}"), style="dim")
        heading = _COLUMNS.format("#", "method", "batch", "checkpointed", "peak", "tokens/s")
        self._row(heading, "settings", style="bold")

    def show_length(self, seq: int, trial: Trial) -> None:
        outcome = "fits" if trial.fits and not trial.confirmed else outcome_label(trial)
        if trial.peak_bytes:
            outcome += f", peak {format_bytes(trial.peak_bytes)}"
        self._field("Length", f"{seq:,} tokens, with the lowest-memory settings: {outcome}")

    def show(self, trial: Trial, is_own: bool = False) -> None:
        """Print a trial's line. Retimings come by the dozen, so they wait for `show_timings`."""
        if trial.kind == "retiming" and trial.fits:
            return
        self._trials += 1
        candidate = trial.candidate
        is_new_method = candidate.method not in self._first_of_method
        if is_new_method:
            self._first_of_method[candidate.method] = (self._trials, candidate)
            settings = labels(candidate).others
        else:
            settings = self._changes_from_first(candidate)

        peak = format_bytes(trial.peak_bytes) if trial.peak_bytes else "-"
        columns = _columns(self._trials, candidate, peak=peak, speed=_speed_cell(trial))
        last_column = "; ".join(filter(None, [_remark(trial, is_own), settings]))
        self._row(columns, last_column, style=_style(trial))
        if is_new_method:
            meaning = paragraph(f"({method_with_meaning(candidate.method)})", indent="    ")
            self.console.print(meaning, style="dim", soft_wrap=True)
        if not trial.fits and not trial.ran_out:
            reason = Text(one_line(trial.reason or ""))
            self.console.print(Padding.indent(reason, 4), style="yellow")

    def show_timings(self, trials: list[Trial]) -> None:
        timed = {number: trial for number, trial in enumerate(trials, 1) if trial.timings and not trial.confirmed}
        if timed:
            self.console.print("Speeds, from timing the trials again in alternation:", style="dim")
        for number, trial in timed.items():
            columns = _columns(number, trial.candidate, peak="", speed=f"{trial.tokens_per_second:,.0f}")
            self._row(columns, counted(len(trial.timings), "timing"), style="dim")

    def _changes_from_first(self, candidate: Candidate) -> str:
        number, first = self._first_of_method[candidate.method]
        if changes := other_changes(candidate, first):
            return f"as #{number}, but {changes}"
        return f"as #{number}"

    def _row(self, columns: str, last_column: str, *, style: str) -> None:
        width = max(self.console.width, WIDTH)
        line = paragraph(last_column, indent=columns, later_indent=" " * len(columns), width=width)
        self.console.print(line, style=style, soft_wrap=True)

    def _field(self, label: str, *lines: str, style: str = "") -> None:
        """Print the lines, with the label beside the first."""
        for line in lines:
            self.console.print(Text.assemble((f"{label:<8}", "bold"), (one_line(line), style)), soft_wrap=True)
            label = ""


def _columns(number: int, candidate: Candidate, *, peak: str, speed: str) -> str:
    named = labels(candidate)
    short_method = named.method.split()[0]
    return _COLUMNS.format(number, short_method, named.batch, named.checkpointing, peak, speed)


def _speed_cell(trial: Trial) -> str:
    if not trial.fits:
        return "-"
    if trial.provisional:
        return "pending"
    return f"{trial.tokens_per_second or 0:,.0f}"


def _remark(trial: Trial, is_own: bool) -> str:
    remarks = ["your settings"] if is_own else []
    if trial.confirmed:
        remarks.append("confirmed in a fresh process")
    elif not trial.fits:
        remarks.append(outcome_label(trial))
    if trial.plan and trial.plan.gains:  # This decides, as the machine's pace may change between two rows.
        remarks.append(f"{trial.plan.gain:.2f} times as fast as fixed micro-batches, timed in turns")
    return ", ".join(remarks)


def _style(trial: Trial) -> str:
    if trial.confirmed:
        return "green"
    return "" if trial.fits else "yellow"
