"""The search as it runs: what is measured, on what, then a line for each trial. It goes to standard error."""

import contextlib
from collections.abc import Callable, Iterator

from rich.padding import Padding
from rich.text import Text

from autofit.records.run import Run
from autofit.records.trial import Kind, Trial
from autofit.report.terminal.console import plain_console
from autofit.report.terminal.text import WIDTH, paragraph
from autofit.report.wording.data_scan import data_lines
from autofit.report.wording.settings import LEGEND, describe, labels, method_meaning, method_name, other_changes
from autofit.report.wording.time_limit import announcement
from autofit.report.wording.trials import outcome_label
from autofit.safe_text import one_line
from autofit.spec.facts import SearchContext
from autofit.spec.knobs import Candidate
from autofit.spec.settings import Settings
from autofit.values import counted, format_bytes

_DOING = {
    "screen": "trying",
    "fill": "trying a smaller one",
    "retiming": "timing",
    "backends": "timing real steps with each attention kernel",
    "confirmation": "confirming",
    "comparison": "checking the gradient",
}
_CONFIRMED = "confirmed, by a whole run in a fresh process"


class Progress:
    def __init__(self) -> None:
        self.console = plain_console(stderr=True)
        self._trials = 0
        self._first_rows: dict[str, tuple[int, Candidate]] = {}

    def working(self, activity: str) -> contextlib.AbstractContextManager[object]:
        return self.console.status(Text(activity)) if self.console.is_terminal else contextlib.nullcontext()

    @contextlib.contextmanager
    def relaying(self, activity: str) -> Iterator[Callable[[str], None]]:
        """Yields a function that says how far it has come: in place on a terminal, and otherwise line by line."""
        if self.console.is_terminal:
            with self.console.status(Text(activity)) as status:
                yield lambda progress: status.update(Text(f"{activity}: {one_line(progress)}"))
        else:
            yield lambda progress: self.console.print(f"{activity}: {one_line(progress)}", soft_wrap=True)

    @contextlib.contextmanager
    def scanning(self, name: str) -> Iterator[Callable[[int], None]]:
        def on_rows(rows: int) -> None:
            is_milestone = rows >= 10_000 and str(rows).rstrip("0") in ("1", "2", "5")
            if is_milestone or self.console.is_terminal:
                say(f"{rows:,} rows")

        with self.relaying(f"Scanning {name}") as say:
            yield on_rows

    def measuring(self, candidate: Candidate, kind: Kind) -> contextlib.AbstractContextManager[object]:
        return self.working(f"{_DOING[kind]}: {describe(candidate)}")

    def introduce(
        self, run: Run, context: SearchContext, settings: Settings, folder: object, missed: list[str]
    ) -> None:
        workload, model, device = run.workload, context.model, context.device
        weights = f"{workload.weights} weights" + " in place of the real ones" * (workload.weights == "random")
        size = f"{model.parameters / 1e9:.2f}B" if model.parameters >= 1e9 else f"{model.parameters / 1e6:.1f}M"
        self._field("Model", f"{workload.model}: {model.architecture}, {size} parameters, {weights}")
        trainer = (
            workload.script.trainer_class
            if workload.script
            else f"{workload.objective_type.trl_name}Trainer" * workload.in_trl
        )
        lengths = f"rows of {'up to ' * bool(workload.data)}{workload.seq} tokens"
        if workload.target_seq:
            lengths += f", {workload.target_seq} target tokens{' (assumed)' if settings.target_seq is None else ''}"
        rows = "pairs" if workload.has_pairs else "rows"
        assumed = " (assumed)" if "effective_batch" not in settings.model_fields_set else ""
        work = (
            workload.task,
            lengths,
            f"effective batch of {workload.effective_batch} {rows} a step{assumed}",
            trainer,
        )
        each = f", for each of {workload.processes} processes" * (workload.processes > 1)
        self._field("Work", ", ".join(filter(None, work)))
        for label, facts in (("Data", workload.data), ("Eval", workload.eval_data)):
            self._field(label, *data_lines(facts) if facts else ())
        held_by = "for CUDA itself" if device.type.is_gpu else "for the tokenizer and the data"
        held = f", {format_bytes(device.context_bytes)} {held_by}" if device.context_bytes else ""
        others = f", {format_bytes(device.others_bytes)} held by other processes" if device.others_bytes else ""
        self._field(
            "Device", f"{device.name}{f' ({device.kind})' * (device.name.lower() != device.kind)}{held}{others}"
        )
        self._field("", *(note for note in run.notes if "CUDA_VISIBLE_DEVICES=" in note))  # Which card it is.
        memory = format_bytes(run.memory_bytes or 0) + (" free" if settings.memory is None else "")
        self._field("Budget", f"{format_bytes(run.budget_bytes)}: {memory}, less headroom for safety{each}")
        self._field("Folder", str(folder))
        others_left = ["settings that cannot work or gain here; the report of `autofit show` says why"]
        skipped = [*missed, *others_left * (len(missed) < len(run.left_out))]
        self._field("Skipped", *() if workload.script else skipped, style="dim")

    def show_time(self, seconds: float | None) -> None:
        if seconds is not None:
            self._field("Time", announcement(seconds))

    def show_ruled_out(self, reasons: list[str]) -> None:
        self._field("Checked", *reasons)

    def begin(self, earlier: list[Trial]) -> None:
        self.console.print()
        if earlier:
            self.console.print(f"Resuming after {len(earlier)} finished trials.")
        self._trials = len(earlier)
        self.console.print(paragraph(f"Each line is a few real training steps. {LEGEND}"), style="dim")
        self._row("#", "method", "batch", "checkpointed", "peak", "tokens/s", "settings", style="bold")

    def show_length(self, seq: int, trial: Trial) -> None:
        peak = f", peak {format_bytes(trial.peak_bytes)}" if trial.peak_bytes else ""
        outcome = "fits" if trial.fits and not trial.confirmed else outcome_label(trial)
        self._field("Length", f"{seq:,} tokens, with the leanest settings: {outcome}{peak}")

    def show(self, trial: Trial, is_own: bool = False) -> None:
        """Timings come by the dozen, so they wait for `show_timings`."""
        if trial.kind == "retiming" and trial.fits:
            return
        self._trials += 1
        columns, others = labels(trial.candidate)[:3], self._settings(trial.candidate)
        peak = format_bytes(trial.peak_bytes) if trial.peak_bytes else "-"
        speed = f"{trial.tokens_per_second or 0:,.0f}"
        speed = speed if trial.fits and not trial.provisional else "later" if trial.fits else "-"
        remark = _CONFIRMED if trial.confirmed else outcome_label(trial) * (not trial.fits)
        remark = ", ".join(filter(None, ["your settings" * is_own, remark]))
        style = "green" if trial.confirmed else "" if trial.fits else "yellow"
        self._row(str(self._trials), *columns, peak, speed, "; ".join(filter(None, (remark, others))), style=style)
        self._explain(trial.candidate)
        if not trial.fits and not trial.ran_out:
            self.console.print(Padding(Text(one_line(trial.reason or "")), (0, 0, 0, 4), expand=False), style="yellow")

    def show_timings(self, trials: list[Trial]) -> None:
        timed = {number: trial for number, trial in enumerate(trials, 1) if trial.timings and not trial.confirmed}
        if timed:
            self.console.print("Speeds, timed in turns:", style="dim")
        for number, trial in timed.items():
            speed, remark = f"{trial.tokens_per_second:,.0f}", counted(len(trial.timings), "timing")
            self._row(str(number), *labels(trial.candidate)[:3], "", speed, remark, style="dim")

    def _settings(self, candidate: Candidate) -> str:
        """In full for a method's first line, and from then on as they differ from it."""
        number, first = self._first_rows.setdefault(candidate.method, (self._trials, candidate))
        if number == self._trials:
            return labels(candidate).others
        changes = other_changes(candidate, first)
        return f"as in line {number}" + f", but {changes}" * bool(changes)

    def _explain(self, candidate: Candidate) -> None:
        """A method, the first time that it is named."""
        if self._first_rows[candidate.method][0] == self._trials:
            method = f"{method_name(candidate.method)}: {method_meaning(candidate.method)}"
            self.console.print(paragraph(f"({method})", "    "), style="dim", soft_wrap=True)

    def _row(self, *cells: str, style: str) -> None:
        start = "{:>3} {:<9} {:<7} {:<12} {:>8} {:>8}  ".format(cells[0], cells[1].split()[0], *cells[2:-1])
        line = paragraph(cells[-1], start, " " * len(start), max(self.console.width, WIDTH))
        self.console.print(line, style=style, soft_wrap=True)

    def _field(self, label: str, *lines: str, style: str = "") -> None:
        for line in lines:
            self.console.print(Text.assemble((f"{label:<8}", "bold"), (one_line(line), style)), soft_wrap=True)
            label = ""
