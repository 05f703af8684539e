"""`autofit export`: a saved winner in a trainer's own format."""

import difflib
import os
import shlex
import shutil
import sys
import textwrap
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from autofit import values
from autofit.api.config_data import own_formatting_note
from autofit.api.requests import digest
from autofit.configs.command import search_for
from autofit.configs.dialect import Dialect
from autofit.configs.dialects import DIALECTS, account_for, read_config
from autofit.configs.document import Document, read_document
from autofit.configs.rewriting import EVERYTHING, CannotSay, as_copy_of, as_new_file, context_of
from autofit.configs.script import script_for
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
_TARGET = values.one_of("script", *DIALECTS, spellings={"llamafactory": "llama-factory", "transformers": "json"})
_DATA_KEYS = {"trl": "dataset_name", "axolotl": "datasets", "llama-factory": "dataset and template"}


class _Export(NamedTuple):
    text: str
    remarks: list[str]
    original: Document | None = None


def export(run_name: str, given: Mapping[str, str]) -> None:
    target = _TARGET("to", given["to"]) if "to" in given else None
    out = Path(values.text("out", given["out"])).expanduser() if "out" in given else None
    may_overwrite = values.boolean("overwrite", given.get("overwrite", False))
    run = read_run(run_name)
    winner = _winner(run, run_name)
    target = target or (run.origin.format if run.origin and run.origin.format in DIALECTS else "script")
    if out and os.path.lexists(out) and not may_overwrite:
        raise BadInput(f"{out} exists. Name another file, or add overwrite=true.")
    if target == "script":
        made = _Export(*script_for(run, winner, result_file(run_name).parent))
    else:
        made = _as_config(target, run, winner)
    if out:
        _write(out, made.text)
    else:
        sys.stdout.buffer.write(made.text.encode())
        sys.stdout.flush()
    remarks = [*made.remarks, *words.caveats(winner)]
    if run.launch:
        remarks.append(_launching(run.workload.processes, run.launch.command, target))
    if run.environment.device == "cpu":
        remarks.append("It was measured on a CPU. The figures hold there, with MALLOC_MMAP_THRESHOLD_=131072.")
    lines = _difference(made.original, made.text, out) if made.original else []
    lines += [
        textwrap.fill(f"Note: {remark}", 80, subsequent_indent="  ", break_on_hyphens=False) for remark in remarks
    ]
    print("\n".join([*lines, *([f"Wrote {out}"] if out else [])]), file=sys.stderr)


def _launching(processes: int, torchrun: str, target: str) -> str:
    how = {
        "trl": f"Add --nproc_per_node {processes} to `trl sft`.",
        **dict.fromkeys(("axolotl", "llama-factory"), f"{target} starts one for each GPU in CUDA_VISIBLE_DEVICES."),
    }.get(target, f"Start it as in `{torchrun}`.")
    return f"It was measured on {processes} processes, and the batch is exact only on as many. {how}"


def _winner(run: Run, run_name: str) -> Trial:
    if run.evidence != "measured":
        raise BadInput(f"{run_name} is a prediction. Run `autofit search` to measure it, and export that.")
    if run.best is None or not run.best.confirmed:
        raise BadInput(f"{run_name} has no confirmed winner to export. Run its search to the end first.")
    if run.workload.script:
        raise BadInput(f"{run_name} tuned a model that lived in a script. Use autofit.load(RUN).apply(args) there.")
    return run.best


def _as_config(target: str, run: Run, winner: Trial) -> _Export:
    # TRL's arguments can be JSON too.
    dialect = DIALECTS["trl" if target == "json" and run.workload.is_sft else target]
    original, remarks = _original(dialect, run, wants_json=target == "json")
    try:
        if original:
            document = as_copy_of(original, dialect, run, winner)
        else:
            document = as_new_file(dialect, run, winner, is_json=target == "json")
    except CannotSay as unsaid:
        raise BadInput(_instead(dialect, run, winner, str(unsaid))) from None
    _check_padded_rows_fit(dialect, run, winner)
    context = context_of(run)
    reading, keys = read_config(dialect, document, context, EVERYTHING)
    if run.workload.trust_remote_code:
        remarks.append(f"The file lets its trainer run the code in {run.workload.location}. Read that code first.")
    remarks += [*reading.notes, *dialect.differences(run.workload, winner.candidate, context)]
    remarks += account_for(dialect, keys).notes("the file")
    if reading.data is None and dialect.name in _DATA_KEYS:
        remarks.append(f"The file names no data yet. Add {_DATA_KEYS[dialect.name]} to it.")
    if run.workload.data and dialect.trainer != "trl":
        remarks.append(own_formatting_note(dialect))
    if run.workload.data and reading.eval_batch and not run.workload.eval_data:
        remarks.append("The file evaluates, and the trials had no eval_data. Longer rows there may not fit.")
    remarks += filter(None, [words.accumulation_warning(winner)])
    return _Export(document.text, remarks, original)


def _check_padded_rows_fit(dialect: Dialect, run: Run, winner: Trial) -> None:
    pads_rows = dialect.name in ("axolotl", "llama-factory") or (run.workload.packing and dialect.trainer != "trl")
    is_untried = winner.padding_fits is None and winner.candidate.micro_batch == 1
    if pads_rows and (winner.padding_fits is False or is_untried):
        raise BadInput(
            f"{dialect.title} pads even a single row, which needs a full attention mask, and this winner "
            f"{'was not tried' if is_untried else 'ran out of memory'} with one. "
            f"Search again from a file for {dialect.title}, as in `autofit search from_config=FILE`."
        )


def _original(dialect: Dialect, run: Run, wants_json: bool) -> tuple[Document | None, list[str]]:
    """The file that the run began from, if the export is a copy of it."""
    if (origin := run.origin) is None:
        return None, []
    only_measured = "This is a new file with the measured settings alone, so bring your learning rate and the like."
    if origin.format != dialect.name or (wants_json and not origin.path.lower().endswith(".json")):
        return None, [only_measured]
    if not os.path.isfile(origin.path):
        return None, [f"{origin.path} is no longer there. {only_measured}"]
    document = read_document(origin.path)
    has_changed = digest(document) != origin.sha256
    return document, [f"{origin.path} has changed since the search. This copies it as it is now."] * has_changed


def _instead(dialect: Dialect, run: Run, winner: Trial, unsaid: str) -> str:
    why = ""
    if dialect.name == "axolotl" and winner.candidate.lisa_layers:
        why = " axolotl's LISA keeps every drawn layer's optimizer state, and needs what full training does."
    return (
        f"A file for {dialect.title} cannot say what this winner was measured with: {unsaid}.{why}\n"
        f"to=script can. For a winner that {dialect.title} can run, search again:\n"
        f"  {search_for(dialect, run, winner)}"
    )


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
