"""Rows from a file, a folder, the hub or a data set in hand, one at a time, each with its place."""

import itertools
import lzma
import zlib
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from autofit.data.files.folders import FORMATS, files_of_split, format_of
from autofit.data.files.lines import DECOMPRESSORS, Records, json_rows, text_rows
from autofit.data.files.splits import TRAIN, choose_split, splits_in, wanted_words
from autofit.data.files.spreadsheets import workbook_rows
from autofit.data.files.tables import table_rows
from autofit.errors import BadInput

_ARROW_BATCH_BYTES = 2**24
_ARROW_BATCH_ROWS = 256
_MOST_MIB_CHECKED = 256
_ARROW_FILE = b"ARROW1"
_LFS_POINTER = b"version https://git-lfs.github.com/spec/"


class Opened(NamedTuple):
    records: Records
    is_stream: bool = False
    """Whether the rows may never end, so that only their start is read."""
    paths: tuple[Path, ...] = ()
    """Every file on this machine that the rows depend on."""
    facts: dict[str, Any] = {}
    """The fields of DataFacts that say which part of the source it is."""


def open_data(
    key: str, source: object, subset: str | None = None, split: str | None = None, columns: Collection[str] = ()
) -> Opened:
    """Open a file, a folder, a hub set or a data set in hand. `key` is data or eval_data.

    `columns` is that setting. It only helps to find a table's header: the rows keep their own names.
    """
    if not isinstance(source, str):
        return _from_splits(key, key, source, split)
    path = Path(source)
    try:
        is_file = path.is_file()
    except OSError as error:  # Someone else's run may name a folder that is closed to this user.
        advice = "Put it where you can read it, or search again."
        raise BadInput(f"{key}={source} cannot be read ({error.strerror}). {advice}") from None
    if is_file:
        return _open_file(key, source, subset, split, columns)
    saved = _saved(key, path)
    if saved is not None:
        return _open_saved(key, source, saved, subset, split)
    if path.is_dir():
        files, others = files_of_split(key, path, subset, split)
        paths = tuple(path / name for name in files)
        records = itertools.chain.from_iterable(_from_file(each, columns) for each in paths)
        return Opened(records, paths=paths, facts={"files": tuple(files), "unread_files": tuple(others)})
    if path.is_absolute():
        raise BadInput(f"{key}={source} does not exist any more. Put it back, or search again.")
    # Streamed, so that a set of terabytes is sampled rather than downloaded.
    return _from_splits(key, source, _datasets("load_dataset", key, source, name=subset, streaming=True), split)


def _open_file(key: str, source: str, subset: str | None, split: str | None, columns: Collection[str]) -> Opened:
    path = Path(source)
    sheet = None if subset == "default" else subset
    has_wrong_subset = sheet is not None and format_of(path.name) != ".xlsx"
    if has_wrong_subset or not _is_named_as(path, split):
        given = "subset" if has_wrong_subset else "split"
        raise BadInput(f"{key}={source} is one file, and has no {given}s. Leave {given} out, or name its folder.")
    return Opened(_from_file(path, columns, sheet), paths=(path,), facts={"files": (path.name,)})


def _open_saved(key: str, source: str, saved: Any, subset: str | None, split: str | None) -> Opened:
    path = Path(source)
    if subset not in (None, "default") and subset not in path.parts:
        raise BadInput(f"{key}={source} is a saved data set, and has no subsets. Leave subset out.")
    if not (isinstance(saved, Mapping) or _is_named_as(path, split) or str(saved.split) == split):
        raise BadInput(f"{key}={source} was saved as one split. Leave split out, or name the folder of {split}.")
    opened = _from_splits(key, source, saved, split)
    return opened._replace(paths=tuple(sorted(each for each in path.rglob("*") if each.is_file())))


def _is_named_as(path: Path, split: str | None) -> bool:
    """Say whether a path names the split. Its last part says most: my_test_data/train.jsonl is no test split."""
    if split is None or split == TRAIN:
        return True
    own = splits_in(path.name)
    if own and splits_in(split):
        return not own.isdisjoint([*splits_in(split), *wanted_words("data", split)])
    return split.lower() in str(path).lower()


def _saved(key: str, folder: Path) -> Any:
    """Load what `save_to_disk` wrote in the folder, or in each of its subfolders. Return None for any other folder."""

    def is_saved(path: Path) -> bool:
        return (path / "state.json").is_file() and any(path.glob("*.arrow"))

    def load(path: Path) -> Any:
        # A format is saved with the set, and may hide columns such as the labels.
        return _datasets("load_from_disk", key, str(path)).with_format(None)

    if is_saved(folder) or (folder / "dataset_dict.json").is_file():
        return load(folder)
    within = [path for path in sorted(folder.glob("[!._]*")) if path.is_dir() or format_of(path.name) in FORMATS]
    if within and all(is_saved(path) and splits_in(path.name) for path in within):
        return {path.name: load(path) for path in within}
    return None


def _datasets(function: str, key: str, source: str, **options: object) -> Any:
    import datasets

    try:
        return getattr(datasets, function)(source, **options)
    except Exception as error:
        cause = _in_a_line(error).partition(" Example of usage")[0]
        if isinstance(error, ValueError) and "config" in cause.lower():
            advice = "Choose one with subset=."
        else:
            advice = "Name a file, a saved folder or a hub id; a gated set needs `hf auth login`."
        raise BadInput(f"{key}={source} could not be opened ({cause}). {advice}") from None


def _in_a_line(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:400]}"


def _from_splits(key: str, name: str, data: Any, split: str | None) -> Opened:
    facts = {}
    if isinstance(data, Mapping):
        names = {str(each): each for each in data}
        facts["split_read"] = choose_split(key, name, list(names), split)
        data = data[names[facts["split_read"]]]
    rows = map(_without_filled_nulls, data) if hasattr(data, "features") else data
    return Opened(_numbered(name, rows), is_stream=not hasattr(data, "__len__"), facts=facts)


def _numbered(name: str, rows: Iterable[Any]) -> Records:
    read = 0
    try:
        for row in rows:
            yield f"{name}, row {read}", row
            read += 1
    except Exception as error:  # A stream downloads and parses as it goes.
        raise BadInput(f"{name} cannot be read from row {read} on ({_in_a_line(error)}).") from None


def _without_filled_nulls(value: Any, depth: int = 0) -> Any:
    """Drop the None that Arrow gives each tool call for every other call's arguments.

    A row and its messages keep all their keys.
    """
    if isinstance(value, dict):
        kept = ((key, each) for key, each in value.items() if each is not None or depth < 2)
        return {key: _without_filled_nulls(each, depth + 1) for key, each in kept}
    if isinstance(value, list) and value and isinstance(value[0], dict):
        return [_without_filled_nulls(each, depth) for each in value]
    return value


def _from_file(path: Path, columns: Collection[str], sheet: str | None = None) -> Records:
    import pyarrow

    suffix = format_of(path.name)
    if suffix not in FORMATS:
        raise BadInput(
            f"{path} is not a kind of file that autofit reads. Use {', '.join(FORMATS)}, "
            f"as it is or compressed as {', '.join(DECOMPRESSORS)}."
        )
    is_compressed = path.suffix.lower() in DECOMPRESSORS
    _check_was_downloaded(path, is_compressed)
    try:
        if suffix in (".csv", ".tsv"):
            yield from table_rows(path, columns)
        elif suffix == ".xlsx":
            yield from workbook_rows(path, columns, sheet)
        elif suffix == ".parquet":
            yield from _parquet(path)
        elif suffix == ".arrow":
            yield from _arrow(path)
        elif suffix == ".txt":
            yield from text_rows(path)
        else:
            yield from json_rows(path)
    except (BadInput, UnicodeError) as error:
        if is_compressed and suffix != ".parquet":
            _check_archive(path)
        if isinstance(error, BadInput):
            raise error from None
        raise BadInput(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except (OSError, EOFError, zlib.error, lzma.LZMAError, pyarrow.ArrowException) as error:
        raise _unreadable(path, error) from None


def _check_was_downloaded(path: Path, is_compressed: bool) -> None:
    try:
        with path.open("rb") as file:
            start = file.read(len(_LFS_POINTER))
    except OSError as error:
        raise _unreadable(path, error) from None
    if start == _LFS_POINTER:
        raise BadInput(f"{path} is a Git LFS pointer, and not the data. Run `git lfs pull` in its folder.")
    if is_compressed and not start:  # It would unpack as no rows.
        raise _unreadable(path, EOFError("it is empty"))


def _check_archive(path: Path) -> None:
    """Refuse a damaged archive. Damage can unpack as wrong text, long before the checksum at the end shows it."""
    try:
        with DECOMPRESSORS[path.suffix.lower()](path) as file:
            for _ in range(_MOST_MIB_CHECKED):
                if not file.read(2**20):
                    break
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        raise _unreadable(path, error) from None


def _unreadable(path: Path, error: Exception) -> BadInput:
    if getattr(error, "errno", None):
        return BadInput(f"{path} cannot be read: {error}")
    return BadInput(f"{path} cannot be read: it is damaged, or not a {path.suffix} file ({error}). Copy it again.")


def _parquet(path: Path) -> Records:
    from pyarrow import parquet

    with parquet.ParquetFile(path) as file:
        groups = map(file.metadata.row_group, range(file.num_row_groups))
        row_bytes = max((group.total_byte_size // max(group.num_rows, 1) for group in groups), default=0)
        batches = file.iter_batches(min(_ARROW_BATCH_BYTES // (row_bytes + 1) + 1, _ARROW_BATCH_ROWS))
        rows = itertools.chain.from_iterable(batch.to_pylist() for batch in batches)
        yield from _numbered(str(path), map(_without_filled_nulls, rows))


def _arrow(path: Path) -> Records:
    """Yield the rows of an Arrow file. `datasets` writes the stream format, and pandas and polars the file format."""
    import pyarrow

    with pyarrow.memory_map(str(path)) as file:
        is_file_format = file.read_at(len(_ARROW_FILE), 0) == _ARROW_FILE
        open_ipc = pyarrow.ipc.open_file if is_file_format else pyarrow.ipc.open_stream
        file.seek(0)
        batches = open_ipc(file).read_all().to_batches(_ARROW_BATCH_ROWS)
        rows = itertools.chain.from_iterable(batch.to_pylist() for batch in batches)
        yield from _numbered(str(path), map(_without_filled_nulls, rows))
