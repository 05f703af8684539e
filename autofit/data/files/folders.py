"""The files of one split in a folder. `datasets` lists them and reads its card; what it would merge is kept apart."""

import glob
import os
import re
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path, PurePath
from typing import NamedTuple, NoReturn

from autofit.data.files.lines import DECOMPRESSORS
from autofit.data.files.splits import TRAIN, choose_split, splits_in, wanted_words
from autofit.errors import BadInput
from autofit.records.folder import RUNS_FOLDER

FORMATS = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".xlsx", ".parquet", ".arrow", ".txt")
_UNREAD_DATA = {".zip", ".tar", ".tgz", ".7z", ".rar", ".br", ".feather", ".xls", ".pkl"}
_ABOUT_THE_DATA = re.compile(
    r"(readme([-_.].*)?|licen[cs]e([-_.](mit|apache|cc|data).*)?|copying|notice|citation|change(log|s)|authors|notes"
    r"|requirements|(md5|sha\d*|check)sums?)\.txt|((.*[-_.])?(meta(data)?|info|stats|statistics|manifest|schema)"
    r"|state|croissant|datapackage)\.json|~\$.*|cache-[0-9a-f_]{16}.*\.arrow",
    re.IGNORECASE,
)
_LITTER = {RUNS_FOLDER, "$RECYCLE.BIN", "System Volume Information", "@eaDir", "_temporary"}
_OF_A_COPY = re.compile(
    r"(?<![^/])(copy of |(backups?|bak|old)/)|( \(\d+\)|[-_. ]+(copy( \d+)?|backup|bak|old|orig))(?=[./ ])"
)
_OF_A_VERSION = re.compile(
    r"[-_. ]*(?<![a-z0-9])((v|ver|version|rev|revision|draft)[-_. ]?\d+(\.\d+)*[a-z]?"
    r"|(final|latest|new|old|orig|original|raw|draft|updated|revised|edited|fixed|corrected|clean|cleaned|filtered"
    r"|dedup|deduped|shuffled|processed)\d*)(?![a-z0-9])/?"
)
_SHARD = re.compile(r"(.*)-(\d{5})-of-(\d{5})(-[0-9a-f]+)?\..*")
_MOST_LISTED = 12


class Found(NamedTuple):
    files: list[str]
    """Relative to the folder."""
    others: list[str]
    """Those that may hold rows too, and are not read."""


def format_of(name: str) -> str:
    path = PurePath(name.lower())
    return (path.with_suffix("") if path.suffix in DECOMPRESSORS else path).suffix


def listed(names: Collection[str]) -> str:
    more = len(names) - _MOST_LISTED
    return ", ".join(list(names)[:_MOST_LISTED]) + f" and {more:,} more" * (more > 0)


def files_of_split(key: str, folder: Path, subset: str | None, split: str | None) -> Found:
    every = sorted({*_matching(folder, ["**"]), *_behind_links(folder)})
    every = [name for name in every if _may_hold_rows(name) and _LITTER.isdisjoint(PurePath(name).parts)]
    names = [name for name in every if not _ABOUT_THE_DATA.fullmatch(PurePath(name).name)]
    if not names:
        raise BadInput(f"{key}={folder} holds no {', '.join(FORMATS)} file of rows, and is not a saved data set.")
    if declared := _declared_splits(folder, subset):
        chosen = set(_matching(folder, declared[choose_split(key, str(folder), list(declared), split)]))
        files = [name for name in names if name in chosen]
    else:
        files = _by_name(key, folder, _of_subset(folder, names, subset), split)
        _check_names(key, folder, files)
        _check_versions(key, folder, files)
    _check(key, folder, files)
    _check_shards(key, folder, files)
    read = set(files)
    return Found(files, [name for name in every if name not in read])


def _matching(folder: Path, patterns: Iterable[str]) -> list[str]:
    """Without hidden files, and those that `datasets` keeps beside its data."""
    from datasets.data_files import resolve_pattern

    found: set[str] = set()
    for pattern in patterns:
        try:
            found.update(resolve_pattern(pattern, glob.escape(str(folder.absolute()))))
        except FileNotFoundError:
            continue
    return sorted(os.path.relpath(path, folder) for path in found)


def _behind_links(folder: Path) -> Iterator[str]:
    """`datasets` passes over a link to a folder, and one to a file that is gone."""
    home = folder.resolve()
    for parent, folders, files in os.walk(folder):
        folders[:] = [name for name in folders if not name.startswith((".", "__"))]
        for link in (Path(parent, name) for name in folders + files if not name.startswith(".")):
            if not os.path.exists(link):
                yield str(link.relative_to(folder))
            elif link.is_symlink() and link.is_dir():
                target = link.resolve()
                if not (target.is_relative_to(home) or home.is_relative_to(target)):  # Or files would be read twice.
                    yield from (str(link.relative_to(folder) / name) for name in _matching(target, ["**"]))


def _may_hold_rows(name: str) -> bool:
    path = PurePath(name.lower())
    return format_of(name) in (*FORMATS, *_UNREAD_DATA) or path.suffix in (*DECOMPRESSORS, *_UNREAD_DATA)


def _declared_splits(folder: Path, subset: str | None) -> dict[str, list[str]] | None:
    """The patterns of each split, for a copy of a hub repository: from its card, or from the names of its shards."""
    from datasets.data_files import SPLIT_PATTERN_SHARDED, get_data_patterns, sanitize_patterns
    from datasets.utils.metadata import MetadataConfigs
    from huggingface_hub import DatasetCard

    card = folder / "README.md"
    try:
        has_header = card.is_file() and card.read_bytes().lstrip().startswith(b"---")
        subsets = MetadataConfigs.from_dataset_card_data(DatasetCard.load(card).data if has_header else {})
        name = subset or subsets.get_default_config_name()
        if patterns := subsets.get(name, {}).get("data_files"):
            within = subsets[name].get("data_dir") or ""
            return {s: [os.path.join(within, p) for p in each] for s, each in sanitize_patterns(patterns).items()}
        if not subsets and subset is None and _matching(folder, [SPLIT_PATTERN_SHARDED.format(split="*")]):
            return dict(get_data_patterns(glob.escape(str(folder.absolute()))))
    except Exception as error:  # Of YAML, or of any part of the card.
        cause = " ".join(str(error).split())[:200]
        raise BadInput(f"The splits of {folder} cannot be read ({cause}). Mend {card.name}, or name a file.") from None
    if subsets and name not in subsets:
        raise BadInput(f"{card} declares subsets. Use subset={' or '.join(map(str, subsets))}.")
    return None


def _of_subset(folder: Path, names: list[str], subset: str | None) -> list[str]:
    if subset in (None, "default"):
        return names
    if not (within := [name for name in names if subset in PurePath(name).parts[:-1]]):
        raise BadInput(f"{folder} has no subset {subset}. It holds {listed(names)}. Leave subset out.")
    return within


def _by_name(key: str, folder: Path, names: list[str], split: str | None) -> list[str]:
    if split and splits_in(split) != {wanted_words(key, split)[0]}:  # A split of the user's own naming.
        word = re.compile(f"(?<![a-z]){re.escape(split)}(?![a-z])", re.IGNORECASE)
        if not (named := list(filter(word.search, names))):
            raise BadInput(f"No file in {folder} has {split} in its name. It holds {listed(names)}. Leave split out.")
        return named if splits_in(split) else _by_name(key, folder, named, None)
    claims = _claims(names)
    if not any(claims.values()) and split in (None, TRAIN):
        return names
    for wanted in wanted_words(key, split):
        if files := [name for name in names if wanted in claims[name]]:
            if both := next((name for name in files if len(claims[name]) > 1), None):
                _ambiguous(key, folder, names, f"{both} is named as {' and as '.join(sorted(claims[both]))}")
            return files
    missing = split or (TRAIN if key == "data" else "validation or test")
    raise BadInput(
        f"{key}={folder} has no file named as {missing}. It holds {listed(names)}. Name the file itself, or put "
        f"{missing} in the names of those to read."
    )


def _claims(names: list[str]) -> dict[str, set[str]]:
    """The splits that each file is named as. Its own name says most, unless the folders differ by split."""
    of_folders = {}
    for name in names:
        named = [splits for part in PurePath(name).parts[:-1] if (splits := splits_in(part))]
        of_folders[name] = named[-1] if named else set()
    are_splits = len({frozenset(splits) for splits in of_folders.values()}) > 1
    claims = {}
    for name, outer in of_folders.items():
        own = splits_in(PurePath(name).name)
        claims[name] = (own & outer) or (own | outer if are_splits else own or outer)
    return claims


def _check_names(key: str, folder: Path, files: list[str]) -> None:
    """For a copy beside its original, and for splits whose words are run into others, as in sfttrain and sfttest."""
    by_lower, held_out = {name.lower(): name for name in files}, wanted_words("eval_data", None)
    for lower, name in by_lower.items():
        if (original := by_lower.get(_OF_A_COPY.sub("", lower), name)) != name:
            _ambiguous(key, folder, files, f"{original} and {name} may hold the same rows")
        before, word, after = lower.rpartition(TRAIN)
        for other in held_out if word else ():
            if twin := by_lower.get(before + other + after):
                _ambiguous(key, folder, files, f"{name} and {twin} may be different splits")


def _check_versions(key: str, folder: Path, files: list[str]) -> None:
    """Refuse names that differ only in a word for a version, such as train_v1 and train_v2, or a and a_cleaned."""
    first_of: dict[str, str] = {}
    for name in files:
        stem = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower().rpartition(format_of(name))[0] or name
        other = first_of.setdefault(_OF_A_VERSION.sub("", stem).strip("-_. /"), name)
        if other != name and _OF_A_VERSION.search(f"{other} {stem}".lower()):
            _ambiguous(key, folder, files, f"{other} and {name} may be two versions of the same rows")


def _check_shards(key: str, folder: Path, files: list[str]) -> None:
    """Those of an earlier upload are often left behind."""
    seen: dict[object, re.Match[str]] = {}
    for shard in filter(None, map(_SHARD.fullmatch, files)):
        first = seen.setdefault(shard[1], shard)
        other = first if first[3] != shard[3] else seen.setdefault(shard.group(1, 2), shard)
        if other is not shard:
            _ambiguous(key, folder, files, f"{other[0]} and {shard[0]} may hold the same rows")


def _check(key: str, folder: Path, files: list[str]) -> None:
    if not files:
        raise BadInput(f"{key}={folder} lacks the files that its README.md names. Download them, or name a file.")
    for name in files:
        if (folder / name).is_symlink() and not os.path.exists(folder / name):
            raise BadInput(f"{folder / name} is a link to a file that is gone. Download it again, or remove the link.")
        if format_of(name) not in FORMATS:
            raise BadInput(
                f"{folder / name} may hold rows, and is not a kind of file that autofit reads. "
                f"Unpack it, save it as one of {', '.join(FORMATS)}, or move it out of {key}={folder}."
            )
    first_of: dict[str, str] = {}
    for name in files:
        stem = PurePath(name).name.lower().rpartition(format_of(name))[0]
        other = first_of.setdefault(stem, name)
        if PurePath(other).name != PurePath(name).name:
            _ambiguous(key, folder, files, f"{other} and {name} may hold the same rows")
    texts = [name for name in files if format_of(name) == ".txt"]
    if texts and texts != files:
        _ambiguous(key, folder, files, f"{texts[0]} may be rows, or notes on them")


def _ambiguous(key: str, folder: Path, names: list[str], why: str) -> NoReturn:
    raise BadInput(
        f"{key}={folder} is ambiguous: {why}. It holds {listed(names)}. "
        "Name one file, or a folder that holds only the files to read."
    )
