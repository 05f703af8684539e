"""Rows from a file, a folder, the hub or a data set in hand, one at a time, each with its place."""

import csv
import gzip
import itertools
import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import IO, Any, NamedTuple

from autofit.errors import BadInput

MAX_ROW_CHARACTERS = 64 * 2**20
MAX_JSON_ARRAY_BYTES = 2**30
_USUAL_SPLITS = {"data": ("train",), "eval_data": ("validation", "eval", "dev", "test")}
Records = Iterator[tuple[str, Any]]
"""Each row, after the words that lead a user to it."""


class Opened(NamedTuple):
    records: Records
    is_stream: bool = False
    """It may never end, so only its start is read."""


def open_data(key: str, source: object, subset: str | None = None, split: str | None = None) -> Opened:
    if not isinstance(source, str):
        return _from_dataset(key, _choose_split(key, key, source, split))
    path = Path(source)
    if path.is_file():
        return Opened(_from_file(path))
    if (path / "state.json").is_file() or (path / "dataset_dict.json").is_file():
        return _from_dataset(source, _choose_split(key, source, _datasets("load_from_disk", key, source), split))
    if path.is_dir():
        return Opened(itertools.chain.from_iterable(map(_from_file, _files_of_split(key, path, split))))
    # Streamed, so that a set of terabytes is sampled rather than downloaded.
    splits = _datasets("load_dataset", key, source, name=subset, streaming=True)
    return _from_dataset(source, _choose_split(key, source, splits, split))


def _datasets(function: str, key: str, source: str, **options: object) -> Any:
    import datasets

    try:
        return getattr(datasets, function)(source, **options)
    except Exception as error:
        cause = " ".join(str(error).split())[:300]
        advice = "Name a file, a saved folder or a hub id; a gated set needs `hf auth login`."
        raise BadInput(f"{key}={source} could not be opened ({type(error).__name__}: {cause}). {advice}") from None


def _choose_split(key: str, name: str, data: Any, split: str | None) -> Any:
    if not isinstance(data, Mapping):
        return data
    chosen = split or next((each for each in _USUAL_SPLITS[key] if each in data), next(iter(data), "train"))
    if chosen not in data:
        raise BadInput(f"{name} has no split {chosen}. Use split={' or '.join(map(str, data))}.")
    return data[chosen]


def _from_dataset(name: str, rows: Iterable[Any]) -> Opened:
    records = ((f"{name}, row {index}", row) for index, row in enumerate(rows))
    return Opened(records, is_stream=not hasattr(rows, "__len__"))


def _files_of_split(key: str, folder: Path, split: str | None) -> list[Path]:
    files = sorted(path for path in folder.rglob("[!.]*") if _format_of(path) and path.is_file())
    if not files:
        raise BadInput(f"{key}={folder} holds no {', '.join(_READERS)} file, and is not a saved data set.")
    names = "|".join(map(re.escape, [split] if split else _USUAL_SPLITS[key]))
    wanted = re.compile(f"(?<![a-z])({names})(?![a-z])", re.IGNORECASE)
    named = [path for path in files if wanted.search(str(path.relative_to(folder)))]
    if split and not named:
        raise BadInput(f"No file in {folder} has {split} in its name. Leave split out, or name the file itself.")
    return named or files


def _format_of(path: Path) -> str | None:
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    return suffix if suffix in _READERS else None


def _from_file(path: Path) -> Records:
    import pyarrow

    if (suffix := _format_of(path)) is None:
        raise BadInput(f"{path} is not a kind of file that autofit reads. Use {', '.join(_READERS)}.")
    try:
        yield from _READERS[suffix](path)
    except UnicodeDecodeError:
        raise BadInput(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except (OSError, EOFError, pyarrow.ArrowException) as error:
        raise BadInput(f"{path} cannot be read: {error}") from None


def _open_text(path: Path) -> IO[str]:
    return (gzip.open if path.suffix.lower() == ".gz" else open)(path, "rt", encoding="utf-8-sig")


def _lines(path: Path) -> Iterator[tuple[str, str]]:
    with _open_text(path) as file:
        for number, line in enumerate(iter(lambda: file.readline(MAX_ROW_CHARACTERS), ""), start=1):
            if len(line) == MAX_ROW_CHARACTERS:
                raise BadInput(f"{path}, line {number} is over {MAX_ROW_CHARACTERS:,} characters. Split it.")
            yield f"{path}, line {number}", line


def _text(path: Path) -> Records:
    return ((place, {"text": line.rstrip("\n")}) for place, line in _lines(path) if line.strip())


def _json(path: Path) -> Records:
    """Either suffix is used for both an array of rows and a row on each line."""
    with _open_text(path) as file:
        is_array = file.read(4096).lstrip().startswith("[")
    return _json_array(path) if is_array else _json_lines(path)


def _json_lines(path: Path) -> Records:
    for place, line in _lines(path):
        if line.strip():
            try:
                yield place, json.loads(line)
            except (ValueError, RecursionError) as error:
                cause = getattr(error, "msg", "nested too deeply")
                raise BadInput(f"{place} is not JSON ({cause}). Write one whole object on each line.") from None


def _json_array(path: Path) -> Records:
    with _open_text(path) as file:
        text = file.read(MAX_JSON_ARRAY_BYTES + 1)
    if len(text) > MAX_JSON_ARRAY_BYTES:
        raise BadInput(f"{path} is one JSON array of over 1 GiB. Save it as JSON Lines, a row on each line.")
    # Row by row, to know each one's line, and to hold only one as objects.
    decode, gap = json.JSONDecoder().raw_decode, re.compile(r"\s*,?\s*")
    counted, end, line = 0, text.index("[") + 1, 1
    while not text.startswith("]", start := gap.match(text, end).end()):  # type: ignore[union-attr]
        line, counted = line + text.count("\n", counted, start), start
        try:
            row, end = decode(text, start)
        except (ValueError, RecursionError) as error:
            place, cause = getattr(error, "lineno", line), getattr(error, "msg", "nested too deeply")
            raise BadInput(f"{path}, line {place} is not JSON ({cause}).") from None
        yield f"{path}, line {line}", row
    if text[start + 1 :].strip():
        raise BadInput(f"{path} goes on after its array. Write one array of objects, or an object on each line.")


def _table(path: Path) -> Records:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    header = next((line for _, line in _lines(path) if line.strip()), "")
    delimiter = max(",;\t|", key=header.count)
    reader = csv.reader((line for _, line in _lines(path)), delimiter=delimiter, strict=True)
    columns: list[str] = []
    line = 1
    try:
        for cells in reader:
            if not any(cell.strip() for cell in cells):
                pass
            elif not columns:
                columns = cells
            elif len(cells) < len(columns) or any(cells[len(columns) :]):
                raise BadInput(
                    f"{path}, line {line} has {len(cells)} fields, and the header {len(columns)}. "
                    f"Put the column names on the first line, and quotes around text that holds {delimiter!r}."
                )
            else:
                yield f"{path}, line {line}", dict(zip(columns, cells, strict=False))
            line = reader.line_num + 1
    except csv.Error as error:
        raise BadInput(f"{path}, line {line} is not CSV ({error}). Check its quotes.") from None


def _parquet(path: Path) -> Records:
    from pyarrow import parquet

    with parquet.ParquetFile(path) as file:
        rows = itertools.chain.from_iterable(batch.to_pylist() for batch in file.iter_batches(256))
        yield from _from_dataset(str(path), rows).records


_READERS: dict[str, Callable[[Path], Records]] = {
    ".jsonl": _json,
    ".json": _json,
    ".csv": _table,
    ".tsv": _table,
    ".parquet": _parquet,
    ".txt": _text,
}
