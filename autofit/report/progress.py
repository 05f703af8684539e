"""The search as it runs: what is measured, on what, then a line for each trial. It goes to standard error."""

import contextlib
import sys
from collections.abc import Callable, Iterator

from rich.console import Console
from rich.padding import Padding
from rich.text import Text

from autofit.knobs import Candidate
from autofit.records.run import Run
from autofit.records.trial import Kind, Trial
from autofit.report import words
from autofit.report.data import data_lines
from autofit.report.rows import one_line
from autofit.values import format_bytes
from autofit.workload.facts import SearchContext
from autofit.workload.settings import Settings

_DOING = {
    "screen": "screening",
    "fill": "filling the frontier",
    "retiming": "timing",
    "confirmation": "confirming",
    "comparison": "checking the gradient",
}


def plain_console(*, stderr: bool) -> Console:
    """Model names and error texts are the user's, so nothing in them is read as markup."""
    # A notebook gets plain lines on standard output. It would box each rich one, and paint standard error red.
    in_notebook = type(sys.stdout).__module__.startswith("ipykernel")
    return Console(
        stderr=stderr and not in_notebook,
        force_terminal=False if in_notebook else None,
        force_jupyter=False,
        markup=False,
        highlight=False,
        emoji=False,
    )


class Progress:
    def __init__(self) -> None:
        self.console = plain_console(stderr=True)
        self._trials = 0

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
        return self.working(f"{_DOING[kind]}: {'  '.join(words.labels(candidate))}")

    def introduce(self, run: Run, context: SearchContext, settings: Settings, folder: object) -> None:
        workload, model, device = run.workload, context.model, context.device
        size = f"{model.parameters / 1e9:.2f}B" if model.parameters >= 1e9 else f"{model.parameters / 1e6:.1f}M"
        self._field("Model", f"{workload.model}: {model.architecture}, {size} parameters, {workload.weights} weights")
        trainer = (
            workload.script.trainer_class
            if workload.script
            else f"{workload.objective_type.trl_name}Trainer" * workload.in_trl
        )
        lengths = f"{workload.seq} tokens"
        if workload.target_seq:
            lengths += f", {workload.target_seq} target tokens{' (assumed)' if settings.target_seq is None else ''}"
        assumed = " (assumed)" if "effective_batch" not in settings.model_fields_set else ""
        work = (
            workload.task,
            lengths,
            f"effective batch {workload.effective_batch}{' pairs' * workload.has_pairs}{assumed}",
            trainer,
        )
        each = f", for each of {workload.processes} processes" * (workload.processes > 1)
        self._field("Work", ", ".join(filter(None, work)))
        for label, facts in (("Data", workload.data), ("Eval", workload.eval_data)):
            self._field(label, *data_lines(facts) if facts else ())
        held_by = "of context" if device.type.is_gpu else "for the tokenizer and the data"
        held = f", {format_bytes(device.context_bytes)} {held_by}" if device.context_bytes else ""
        others = f", {format_bytes(device.others_bytes)} held by other processes" if device.others_bytes else ""
        self._field("Device", f"{device.name} ({device.kind}){held}{others}")
        self._field("", *(note for note in run.notes if "CUDA_VISIBLE_DEVICES=" in note))  # Which card it is.
        memory = format_bytes(run.memory_bytes or 0) + (" free" if settings.memory is None else "")
        self._field("Budget", f"{format_bytes(run.budget_bytes)}: {memory}, less headroom{each}")
        self._field("Folder", str(folder))
        self._field("Skipped", *() if workload.script else run.left_out, style="dim")

    def show_ruled_out(self, reasons: list[str]) -> None:
        self._field("Checked", *reasons)

    def begin(self, earlier: list[Trial]) -> None:
        self.console.print()
        if earlier:
            self.console.print(f"Resuming after {len(earlier)} finished trials.")
        self._trials = len(earlier)
        self.console.print(words.LEGEND, style="dim")
        self._row("#", "method", "batch", "ckpt", "peak", "tokens/s", "settings", style="bold")

    def show(self, trial: Trial, is_own: bool = False) -> None:
        """Timings come by the dozen, so they wait for `show_timings`."""
        if trial.kind == "retiming" and trial.fits:
            return
        *columns, others = words.labels(trial.candidate)
        self._trials += 1
        peak = format_bytes(trial.peak_bytes) if trial.peak_bytes else "-"
        speed = f"{trial.tokens_per_second or 0:,.0f}"
        speed = speed if trial.fits and not trial.provisional else str(trial.outcome).replace("_budget", "")
        remark = "confirmed" if trial.confirmed else trial.phase and f"in {trial.phase}"
        remark = ", ".join(filter(None, ["your settings" * is_own, remark]))
        style = "green" if trial.confirmed else "" if trial.fits else "yellow"
        self._row(str(self._trials), *columns, peak, speed, others + (f" ({remark})" if remark else ""), style=style)
        if not trial.fits and not trial.ran_out:
            self.console.print(Padding(Text(one_line(trial.reason or "")), (0, 0, 0, 4), expand=False), style="yellow")

    def show_timings(self, trials: list[Trial]) -> None:
        for number, trial in enumerate(trials, start=1):
            *columns, others = words.labels(trial.candidate)
            if (count := len(trial.timings)) and not trial.confirmed:
                remark = f"{others} ({count} timing{'s' * (count > 1)})"
                self._row(str(number), *columns, "", f"{trial.tokens_per_second:,.0f}", remark, style="dim")

    def _row(self, *cells: str, style: str) -> None:
        self.console.print("{:>3} {:<11} {:<6} {:<6} {:>8} {:>8}  {}".format(*cells), style=style, soft_wrap=True)

    def _field(self, label: str, *lines: str, style: str = "") -> None:
        for line in lines:
            self.console.print(Text.assemble((f"{label:<8}", "bold"), (one_line(line), style)), soft_wrap=True)
            label = ""
