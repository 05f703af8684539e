"""The data of an export: the file's own, the searched data by name, or the searched rows saved as tokens."""

import contextlib
import io
import itertools
import os
import shutil
from pathlib import Path
from typing import NamedTuple

from autofit.configs.exporting.learning import SETTINGS_ONLY
from autofit.configs.exporting.writing import ConfigWriter
from autofit.configs.format import TOKENS_FILE, loader_of
from autofit.configs.reading.meaning import meaning_of, meaning_of_run, measured_data
from autofit.configs.text.editing import Changes
from autofit.data.files.sources import open_data
from autofit.data.row_shapes import row_shape_of, tokenizing_for
from autofit.errors import BadInput, explaining_a_full_disk
from autofit.quiet import quiet_libraries
from autofit.spec.workload import Workload
from autofit.values import format_setting

_SAVED_FILES = {TOKENS_FILE, "dataset_info.json", "state.json"}
_ROWS_AT_ONCE = 1000


class ExportedRows(NamedTuple):
    changes: Changes
    """The keys that name the data, and say which of its tokens are learned."""
    workload: Workload
    folder: Path | None = None
    """Where those keys expect the workload's rows, as tokens."""
    remarks: tuple[str, ...] = ()


def rows_for(writer: ConfigWriter, out: Path | None, may_overwrite: bool) -> ExportedRows:
    """Decide how the framework comes to train on what was searched. Raise if it cannot."""
    format = writer.format
    workload = writer.run.workload
    origin = writer.run.origin
    has_own_rows = False
    names_the_data = False
    if origin and writer.original:
        meaning = meaning_of(format, writer.original, origin, workload)
        workload = workload.model_copy(update=meaning.settings)
        has_own_rows = meaning.needs_other_rows(measured_data(workload), origin.working_folder)
        names_the_data = bool(meaning.row_keys)
    elif origin:
        workload = workload.model_copy(update=meaning_of_run(writer.run, SETTINGS_ONLY).settings)

    masking = format.masking_keys(workload, writer.original_keys, has_own_rows)
    if masking is None:
        raise BadInput(
            f"The search learned the assistant's turns alone, which this file for {format.title} cannot say. "
            f"Use to=script. If you mask the other turns yourself: {SETTINGS_ONLY}"
        )
    if has_own_rows and workload.columns:
        raise BadInput(
            f"The search read {format_setting('columns', workload.columns)}, and {format.title} makes this file's rows "
            f"by its own keys, which an export leaves as they are. If they read the same columns: {SETTINGS_ONLY}"
        )
    if has_own_rows or not (workload.trains_on_its_data and format.data_keys):
        return ExportedRows(masking, workload)

    # A file that masks already keeps the framework's own idea of where a turn ends.
    assert workload.data is not None
    masks_already = names_the_data and writer.original_keys.is_on("assistant_only_loss")
    compared = workload.model_copy(update={"assistant_only": workload.assistant_only and not masks_already})
    if _is_read_as_usual(compared):
        naming = {} if names_the_data else format.source_keys(workload.data, writer.original_keys)
        if naming is not None:
            return ExportedRows(naming | masking, workload)
        if not (out and _can_save_tokens(writer, workload)):
            return ExportedRows(masking, workload)  # The user names the data.
    return _as_tokens(writer, workload, out, may_overwrite)


def _can_save_tokens(writer: ConfigWriter, workload: Workload) -> bool:
    assert workload.data is not None
    takes_tokens = writer.format.token_keys(Path(), writer.original_keys) is not None
    return takes_tokens and row_shape_of(workload).can_be_exported and not workload.data.is_sampled


def _as_tokens(writer: ConfigWriter, workload: Workload, out: Path | None, may_overwrite: bool) -> ExportedRows:
    """Point the file at a folder beside it, where the searched rows are to be saved."""
    assert workload.data is not None
    difference = f"{writer.format.title} would not read {workload.data.source} as the search did."
    if not _can_save_tokens(writer, workload):
        columns = workload.trainer_kind.text_columns
        raise BadInput(
            f"{difference} Use to=script, or search on data that holds all it says in {columns}. {SETTINGS_ONLY}"
        )
    if out is None:
        raise BadInput(f"{difference} Add out=tuned.yaml, and the searched rows are saved beside it. {SETTINGS_ONLY}")
    folder = _free_folder(out, may_overwrite)
    remark = f"{difference} So the file trains on {folder}: all its rows, as tokens. Export again if the data changes."
    changes = writer.format.token_keys(folder, writer.original_keys) or {}
    return ExportedRows(changes, workload, folder, remarks=(remark,))


def _is_read_as_usual(workload: Workload) -> bool:
    from autofit.trainers.usual_reading import is_read_as_usual

    assert workload.data is not None
    try:
        with _without_progress_bars():
            return is_read_as_usual(workload, loader_of(str(workload.data.source)))
    except BadInput as error:
        why = "An export reads the run's data again, to see what the file would learn."
        raise BadInput(f"{why} {error} {SETTINGS_ONLY}") from None


def _without_progress_bars() -> contextlib.AbstractContextManager[object]:
    """Hide the bars that the `datasets` library draws on standard error, among the export's notes."""
    return contextlib.redirect_stderr(io.StringIO())


def _free_folder(out: Path, may_overwrite: bool) -> Path:
    folder = out.absolute().with_name(f"{out.stem}-rows")
    if not os.path.lexists(folder):
        return folder
    if folder.is_symlink() or not folder.is_dir() or set(os.listdir(folder)) - _SAVED_FILES:
        raise BadInput(f"{folder} is in the way of the export's rows. Name another file with out=.")
    if not may_overwrite:
        raise BadInput(f"{folder} exists. Name another file with out=, or add overwrite=true.")
    return folder


@quiet_libraries()
def save_tokens(workload: Workload, scratch: Path) -> Path:
    """Save every row of the workload's data within `scratch`, as `datasets` saves a set. Return that folder."""
    import datasets
    import pyarrow

    data = workload.data
    assert data is not None
    records = open_data("data", data.source, data.subset, data.split, columns=workload.columns).records
    rows = tokenizing_for(workload).rows(records)
    schema = pyarrow.schema(
        {name: pyarrow.list_(pyarrow.int32()) for name in ("input_ids", "attention_mask", "labels")}
    )
    with explaining_a_full_disk(scratch), _without_progress_bars():
        with pyarrow.ipc.new_stream(str(scratch / TOKENS_FILE), schema) as stream:
            while some := list(itertools.islice(rows, _ROWS_AT_ONCE)):
                masked = [{"attention_mask": [1] * len(row["input_ids"])} | row for row in some]
                stream.write_table(pyarrow.Table.from_pylist(masked, schema))
        datasets.Dataset.from_file(str(scratch / TOKENS_FILE)).save_to_disk(scratch / "rows", num_shards=1)
    return scratch / "rows"


def put_in_place(saved: Path, folder: Path) -> None:
    try:
        if folder.exists():
            shutil.rmtree(folder)
        shutil.move(saved, folder)
    except OSError as error:
        raise BadInput(f"Cannot write {folder} ({error.strerror}). Name another file with out=.") from None
