"""The files of one split in a folder. `datasets` lists them and reads its card; what it would merge is kept apart.

A file belongs to the split that its name has, or else its folder's name. In a copy of a hub repository, the subsets
and splits that its card declares are followed; elsewhere `subset` names a subfolder. Hidden files, READMEs, licences
and metadata are skipped. A folder is refused if it lacks the split, if a file is named as two splits, or if it may
hold the same rows twice: as a copy, as two versions, in two formats, or as the shards of an earlier upload.
"""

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
_SHARD = re.compile(r"(?P<stem>.*)-(?P<number>\d{5})-of-(?P<total>\d{5})(-[0-9a-f]+)?\..*")
_MOST_LISTED = 12


class Found(NamedTuple):
    files: list[str]
    """The files to read, relative to the folder."""
    others: list[str]
    """The files that may hold rows too, and are not read."""


def format_of(name: str) -> str:
    """Return a file's suffix, or the one before it if it is compressed."""
    path = PurePath(name.lower())
    if path.suffix in DECOMPRESSORS:
        path = path.with_suffix("")
    return path.suffix


def listed(names: Collection[str]) -> str:
    text = ", ".join(list(names)[:_MOST_LISTED])
    if len(names) > _MOST_LISTED:
        text += f" and {len(names) - _MOST_LISTED:,} more"
    return text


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
    _check_readable(key, folder, files)
    _check_formats(key, folder, files)
    _check_shards(key, folder, files)
    read = set(files)
    return Found(files, [name for name in every if name not in read])


def _matching(folder: Path, patterns: Iterable[str]) -> list[str]:
    """Return the files that match, less hidden ones and those that `datasets` keeps beside its data."""
    from datasets.data_files import resolve_pattern

    found: set[str] = set()
    for pattern in patterns:
        try:
            found.update(resolve_pattern(pattern, glob.escape(str(folder.absolute()))))
        except FileNotFoundError:
            continue
    return sorted(os.path.relpath(path, folder) for path in found)


def _behind_links(folder: Path) -> Iterator[str]:
    """Yield what `datasets` passes over: the files behind a link to a folder, and links to files that are gone."""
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
    """Return the patterns of each split in a copy of a hub repository, from its card or its shards' names."""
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
            return {
                split: [os.path.join(within, pattern) for pattern in of_split]
                for split, of_split in sanitize_patterns(patterns).items()
            }
        if not subsets and subset is None and _matching(folder, [SPLIT_PATTERN_SHARDED.format(split="*")]):
            return dict(get_data_patterns(glob.escape(str(folder.absolute()))))
    except Exception as error:  # The YAML, or any part of the card, may be wrong.
        cause = " ".join(str(error).split())[:200]
        raise BadInput(f"The splits of {folder} cannot be read ({cause}). Mend {card.name}, or name a file.") from None
    if subsets and name not in subsets:
        raise BadInput(f"{card} declares subsets. Use subset={' or '.join(map(str, subsets))}.")
    return None


def _of_subset(folder: Path, names: list[str], subset: str | None) -> list[str]:
    if subset in (None, "default"):
        return names
    within = [name for name in names if subset in PurePath(name).parts[:-1]]
    if not within:
        raise BadInput(f"{folder} has no subset {subset}. It holds {listed(names)}. Leave subset out.")
    return within


def _by_name(key: str, folder: Path, names: list[str], split: str | None) -> list[str]:
    """Return the files whose names say that they are of the wanted split."""
    if split and splits_in(split) != {wanted_words(key, split)[0]}:  # A split of the user's own naming.
        word = re.compile(f"(?<![a-z]){re.escape(split)}(?![a-z])", re.IGNORECASE)
        named = list(filter(word.search, names))
        if not named:
            raise BadInput(f"No file in {folder} has {split} in its name. It holds {listed(names)}. Leave split out.")
        return named if splits_in(split) else _by_name(key, folder, named, None)
    claims = _claims(names)
    if not any(claims.values()) and split in (None, TRAIN):
        return names
    for wanted in wanted_words(key, split):
        files = [name for name in names if wanted in claims[name]]
        for name in files:
            if len(claims[name]) > 1:
                _ambiguous(key, folder, names, f"{name} is named as {' and as '.join(sorted(claims[name]))}")
        if files:
            return files
    missing = split or (TRAIN if key == "data" else "validation or test")
    raise BadInput(
        f"{key}={folder} has no file named as {missing}. It holds {listed(names)}. Name the file itself, or put "
        f"{missing} in the names of those to read."
    )


def _claims(names: list[str]) -> dict[str, set[str]]:
    """Return the splits that each file is named as. Its own name says most, unless the folders differ by split."""
    of_folders = {name: _splits_of_folder(name) for name in names}
    folders_differ = len({frozenset(splits) for splits in of_folders.values()}) > 1
    claims = {}
    for name, outer in of_folders.items():
        own = splits_in(PurePath(name).name)
        if own & outer:
            claims[name] = own & outer
        elif folders_differ:
            claims[name] = own | outer
        else:
            claims[name] = own or outer
    return claims


def _splits_of_folder(name: str) -> set[str]:
    """Return the splits in the name of the nearest folder above a file that has any."""
    for folder in reversed(PurePath(name).parts[:-1]):
        if splits := splits_in(folder):
            return splits
    return set()


def _check_names(key: str, folder: Path, files: list[str]) -> None:
    """Refuse a copy beside its original, and splits whose words are run into others, as in sfttrain and sfttest."""
    by_lower = {name.lower(): name for name in files}
    held_out = wanted_words("eval_data", None)
    for lower, name in by_lower.items():
        original = by_lower.get(_OF_A_COPY.sub("", lower), name)
        if original != name:
            _ambiguous(key, folder, files, f"{original} and {name} may hold the same rows")
        if TRAIN not in lower:
            continue
        before, _, after = lower.rpartition(TRAIN)
        for word in held_out:
            if twin := by_lower.get(before + word + after):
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
    """Refuse shards that an earlier upload left behind: those with another total, or with a number that is taken."""
    first_of_stem: dict[str, re.Match[str]] = {}
    first_of_number: dict[tuple[str, str], re.Match[str]] = {}
    for shard in filter(None, map(_SHARD.fullmatch, files)):
        other = first_of_stem.setdefault(shard["stem"], shard)
        if other["total"] == shard["total"]:
            other = first_of_number.setdefault((shard["stem"], shard["number"]), shard)
        if other is not shard:
            _ambiguous(key, folder, files, f"{other.string} and {shard.string} may hold the same rows")


def _check_readable(key: str, folder: Path, files: list[str]) -> None:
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


def _check_formats(key: str, folder: Path, files: list[str]) -> None:
    """Refuse one name in two formats, and text files among others."""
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
