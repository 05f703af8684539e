"""`autofit export`: a saved winner in a trainer's own format."""

import difflib
import os
import shlex
import sys
import tempfile
import textwrap
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from autofit import values
from autofit.api.alternatives import Alternatives
from autofit.api.exported_rows import ExportedRows, put_in_place, rows_for, save_tokens
from autofit.configs.exporting.narrowing import narrower_target
from autofit.configs.exporting.script import script_for
from autofit.configs.exporting.writing import ConfigWriter, Unwritable
from autofit.configs.formats import FORMATS
from autofit.configs.reading.meaning import carried_over
from autofit.configs.text.document import Document, line_to_show
from autofit.errors import BadInput
from autofit.files import write_output
from autofit.records.file import read_run, result_file
from autofit.records.queries import can_recover, confirmations
from autofit.records.run import Run
from autofit.records.trial import Trial
from autofit.report.wording.trials import caveats, given_up
from autofit.safe_text import printable

EXPORT_KEYS = {
    "to": "script, json, trl, axolotl or llama-factory (the format that the run began from, or script)",
    "out": "the file to write (standard output)",
    "overwrite": "true lets out replace a file (false)",
    "settings_only": "true writes the measured settings, and leaves data and learning rate to you (false)",
    "trust_remote_code": "true lets the model's own code run, here and in what is written (false)",
}
_TARGET = values.one_of("script", *FORMATS, spellings={"llamafactory": "llama-factory", "transformers": "json"})


class _Export(NamedTuple):
    text: str
    remarks: list[str]
    setting: Trial
    """The winner, or the trial that takes its place."""
    original: Document | None = None
    rows: ExportedRows | None = None


def export(run_name: str, given: Mapping[str, str]) -> None:
    target = _TARGET("to", given["to"]) if "to" in given else None
    out = Path(values.text("out", given["out"])).expanduser() if "out" in given else None
    may_overwrite = _flag("overwrite", given)
    settings_only = _flag("settings_only", given)
    is_trusted = _flag("trust_remote_code", given)
    run = read_run(run_name, is_trusted)
    folder = result_file(run_name).parent
    winner = _winner(run, run_name)
    if target is None:
        target = run.origin.format if run.origin and run.origin.format in FORMATS else "script"
    if out and os.path.lexists(out) and not may_overwrite:
        raise BadInput(f"{out} exists. Name another file, or add overwrite=true.")
    if target != "script":
        made = _config(ConfigWriter(target, run, settings_only), winner, folder, out, may_overwrite)
    elif settings_only:
        raise BadInput("settings_only is for a framework's file. Add to=json, or leave settings_only out.")
    else:
        made = _script(run, winner, folder)
    _write(made, out, folder)
    _print_notes(made, run, target, out)


def _flag(key: str, given: Mapping[str, str]) -> bool:
    return values.boolean(key, given.get(key, False))


def _print_notes(made: _Export, run: Run, target: str, out: Path | None) -> None:
    recovers = target == "script" and can_recover(run, made.setting)
    remarks = [*made.remarks, *caveats(made.setting, recovers=recovers)]
    if run.launch:
        processes = run.workload.processes
        launching = FORMATS[target].launching if target in FORMATS else ""
        how = launching or f"Start it as in `{run.launch.command}`."
        remarks.append(f"It was measured on {processes} processes, and the batch is exact only on as many. {how}")
    if variable := run.environment.type.peak_variable:
        remarks.append(f"It was measured on a CPU. The peak holds there, with {variable}.")
    lines = _difference(made.original, made.text, out) if made.original else []
    for remark in remarks:
        lines.append(textwrap.fill(f"Note: {remark}", 80, subsequent_indent="  ", break_on_hyphens=False))
    if out:
        lines.append(f"Wrote {out}")
    print(printable("\n".join(lines)), file=sys.stderr)


def _script(run: Run, winner: Trial, folder: Path) -> _Export:
    """Write the winner as a script. It gets no data that only stood in for a config's own."""
    workload = carried_over(run, (), builds_rows=False).workload
    text, remarks = script_for(run.model_copy(update={"workload": workload}), winner, folder)
    return _Export(text, remarks, winner)


def _config(writer: ConfigWriter, winner: Trial, folder: Path, out: Path | None, may_overwrite: bool) -> _Export:
    """Write the winner or, if the file cannot say that, the best setting that it can."""
    run = writer.run
    target = None
    setting = _fixed_split(run, winner)
    try:
        writer.document(setting)
    except Unwritable as refusal:
        target = narrower_target(writer, setting, refusal)
        writer = writer.for_workload(run.workload.model_copy(update=target.workload))
    rows = ExportedRows({}, run.workload) if writer.settings_only else rows_for(writer, out, may_overwrite)

    remarks = []
    if target:  # Last, since it is the one step that takes trials.
        setting = _winner(Alternatives(run, folder).best_for(target), str(folder))
        remarks.append(f"This is the best setting that {target.name} can say. to=script has the winner.")
        if changed := [values.format_setting(*pair) for pair in target.workload.items()]:
            remarks.append(f"It was measured as {writer.format.title} trains, with {' '.join(changed)}.")
    if lost := given_up(run, setting):
        remarks.append(lost)
    text, about_the_file = writer.text_and_remarks(setting, rows.changes, has_tokens=rows.folder is not None)
    remarks += [*rows.remarks, *about_the_file]
    return _Export(text, remarks, setting, writer.original, rows)


def _fixed_split(run: Run, winner: Trial) -> Trial:
    """Return the winner without dynamic batching, which no framework has. Its fixed split was confirmed first."""
    if winner.candidate.batching == "fixed":
        return winner
    fixed = winner.fixed_split
    return confirmations(run).get(fixed) or winner.model_copy(update={"knobs": fixed.knobs(), "provisional": True})


def _write(made: _Export, out: Path | None, run_folder: Path) -> None:
    if out is None:
        sys.stdout.buffer.write(made.text.encode())
        sys.stdout.flush()
    elif made.rows is None or made.rows.folder is None:
        write_output(out, made.text, run_folder)
    else:
        with tempfile.TemporaryDirectory() as scratch:
            saved = save_tokens(made.rows.workload, Path(scratch))  # First, so that a bad row replaces nothing.
            write_output(out, made.text, run_folder)
            put_in_place(saved, made.rows.folder)


def _winner(run: Run, run_name: str) -> Trial:
    if run.evidence != "measured":
        raise BadInput(f"{run_name} is a prediction. Run `autofit search` to measure it, and export that.")
    if run.best is None or not run.best.confirmed:
        raise BadInput(f"{run_name} has no confirmed winner to export. Run its search to the end first.")
    run.workload.owner.require_rebuilding(run_name, "Use autofit.load(RUN).apply(args) there.")
    return run.best


def _difference(original: Document, text: str, out: Path | None) -> list[str]:
    # No context: the lines nearby may hold a token.
    names = shlex.quote(original.name), shlex.quote(str(out or "tuned"))
    lines = difflib.unified_diff(original.text.splitlines(), text.splitlines(), *names, lineterm="", n=0)
    return list(map(line_to_show, lines)) or [f"{original.name} already has the winner's settings."]
