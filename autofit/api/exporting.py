"""`autofit export`: a saved winner in a trainer's own format."""

import difflib
import os
import shlex
import shutil
import sys
import textwrap
from collections.abc import Mapping
from pathlib import Path

from autofit import values
from autofit.configs.document import Document
from autofit.configs.formats import FORMATS
from autofit.configs.script import script_for
from autofit.configs.writing import ConfigWriter
from autofit.errors import BadInput
from autofit.records.file import read_run, result_file
from autofit.records.run import Run
from autofit.records.trial import Trial
from autofit.report import words

EXPORT_KEYS = {
    "to": "script, json, trl, axolotl or llama-factory (the format that the run began from, or script)",
    "out": "the file to write (standard output)",
    "overwrite": "true lets out replace a file (false)",
}
_TARGET = values.one_of("script", *FORMATS, spellings={"llamafactory": "llama-factory", "transformers": "json"})


def export(run_name: str, given: Mapping[str, str]) -> None:
    target = _TARGET("to", given["to"]) if "to" in given else None
    out = Path(values.text("out", given["out"])).expanduser() if "out" in given else None
    may_overwrite = values.boolean("overwrite", given.get("overwrite", False))
    run = read_run(run_name)
    winner = _winner(run, run_name)
    target = target or (run.origin.format if run.origin and run.origin.format in FORMATS else "script")
    if out and os.path.lexists(out) and not may_overwrite:
        raise BadInput(f"{out} exists. Name another file, or add overwrite=true.")
    original, launching = None, ""
    if target == "script":
        text, remarks = script_for(run, winner, result_file(run_name).parent)
    else:
        writer = ConfigWriter(target, run, winner.model_copy(update={"knobs": winner.candidate.unplanned.knobs()}))
        text, remarks = writer.text_and_remarks()
        remarks += filter(None, [words.accumulation_warning(winner)])
        if lost := words.gain_without_plan(winner):
            remarks.append(f"{lost} A script has them: autofit export {shlex.quote(run_name)} to=script")
        original, launching = writer.original, FORMATS[target].launching
    if out:
        _write(out, text)
    else:
        sys.stdout.buffer.write(text.encode())
        sys.stdout.flush()
    remarks += words.caveats(winner)
    if run.launch:
        processes = run.workload.processes
        how = launching.format(processes=processes) or f"Start it as in `{run.launch.command}`."
        remarks.append(f"It was measured on {processes} processes, and the batch is exact only on as many. {how}")
    if not run.environment.type.is_gpu:
        remarks.append("It was measured on a CPU. The peak holds there, with MALLOC_MMAP_THRESHOLD_=131072.")
    lines = _difference(original, text, out) if original else []
    lines += [
        textwrap.fill(f"Note: {remark}", 80, subsequent_indent="  ", break_on_hyphens=False) for remark in remarks
    ]
    print("\n".join([*lines, *([f"Wrote {out}"] if out else [])]), file=sys.stderr)


def _winner(run: Run, run_name: str) -> Trial:
    if run.evidence != "measured":
        raise BadInput(f"{run_name} is a prediction. Run `autofit search` to measure it, and export that.")
    if run.best is None or not run.best.confirmed:
        raise BadInput(f"{run_name} has no confirmed winner to export. Run its search to the end first.")
    if run.workload.script:
        raise BadInput(f"{run_name} tuned a model that lived in a script. Use autofit.load(RUN).apply(args) there.")
    return run.best


def _difference(original: Document, text: str, out: Path | None) -> list[str]:
    # No context: the lines nearby may hold a token.
    names = shlex.quote(original.name), shlex.quote(str(out or "tuned"))
    lines = list(difflib.unified_diff(original.text.splitlines(), text.splitlines(), *names, lineterm="", n=0))
    return lines or [f"{original.name} already has the winner's settings."]


def _write(out: Path, text: str) -> None:
    """In one step, so that a full disk never leaves half of the user's file."""
    target = out.resolve()
    partial = target.with_name(f".{target.name}.{os.getpid()}.partial")
    try:
        if target.exists() and not target.is_file():
            raise BadInput(f"{out} is not a file. Name one, as in out=tuned.yaml.")
        partial.touch()
        if target.exists():
            shutil.copymode(target, partial)
        partial.write_text(text, encoding="utf-8", newline="")
        partial.replace(target)
    except OSError as error:
        if os.path.exists(partial):
            partial.unlink()
        raise BadInput(f"Cannot write {out} ({error.strerror}). Name another file with out=.") from None
