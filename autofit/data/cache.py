"""Finished scans, kept so that unchanged files are not tokenized again."""

import contextlib
import hashlib
import json
import os
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

from autofit.data.sample import Kept, Sample, Size, keep
from autofit.files import write_whole
from autofit.spec.lengths import DataFacts
from autofit.spec.workload import Workload

SMALLEST_BYTES = 2**20
"""Files that come to less are scanned in a moment, and are not cached."""
_MOST_SCANS = 32
_SHAPES_ROWS = {"seq", "target_seq", "effective_batch", "task", "objective", "num_labels", "padding_free"}
_SHAPES_ROWS |= {"assistant_only", "columns", "num_generations", "generation_batch_size", "processes"}
"""The fields of a workload that a scan depends on."""
_BATCHES = ("drawn", "longest", "odd_ones")


def cache_file(paths: Sequence[Path], part: object, workload: Workload, tokenizer: Any) -> Path | None:
    """Return where this scan is kept, or None if it is not. The name is a hash of all that the scan depends on.

    `part` says which of the files' rows are read, and whether their order is kept.
    """
    stats = [path.stat() for path in paths]
    if sum(stat.st_size for stat in stats) < SMALLEST_BYTES:
        return None
    from huggingface_hub import cached_assets_path

    # No program can set the time of the last change of status, as it can that of the last write.
    file_states = [
        (str(path), stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
        for path, stat in zip(paths, stats, strict=True)
    ]
    depends_on = (
        file_states,
        part,
        workload.model_dump(include=_SHAPES_ROWS),
        workload.vocabulary,
        tokenizer is not None and _identity(tokenizer),
        [file.read_bytes() for file in sorted(Path(__file__).parent.rglob("*.py"))],
        [metadata.version(name) for name in ("transformers", "tokenizers")],
    )
    with contextlib.suppress(OSError):
        return cached_assets_path("autofit", "scans") / hashlib.sha256(repr(depends_on).encode()).hexdigest()[:32]
    return None


def _identity(tokenizer: Any) -> object:
    """Return all that decides a tokenizer's output now. A user's own may have changed since it was loaded."""
    backend = getattr(tokenizer, "backend_tokenizer", None)
    rules = backend.to_str() if backend else (sorted(tokenizer.get_vocab().items()), tokenizer.init_kwargs)
    options = [
        getattr(tokenizer, name, None) for name in ("chat_template", "special_tokens_map", "split_special_tokens")
    ]
    return type(tokenizer).__name__, rules, options


def read_scan(file: Path) -> Sample | None:
    """Return a cached scan, or None if it is absent or damaged. It is JSON, since a shared pickle is not safe."""

    def kept(saved: list[Any]) -> Kept:
        size, row = saved
        return keep(Size(*size), row)

    try:
        saved = json.loads(file.read_bytes())
        batches = {name: list(map(kept, saved[name])) for name in _BATCHES}
        facts = DataFacts.model_validate(saved["facts"])
        runs = [list(map(kept, run)) for run in saved["runs"]]
        return Sample(facts=facts, shortest=kept(saved["shortest"]), runs=runs, pads=saved["pads"], **batches)
    except (OSError, ValueError, LookupError, TypeError):
        return None


def write_scan(file: Path, sample: Sample) -> None:
    """Cache a scan if possible, and delete the oldest. Only its owner can read the file, since it holds rows."""

    def saved(kept: Kept) -> list[Any]:
        return [kept.size[:3], kept.row]

    content = {"facts": sample.facts.model_dump(mode="json"), "shortest": saved(sample.shortest), "pads": sample.pads}
    content |= {name: list(map(saved, getattr(sample, name))) for name in _BATCHES}
    content["runs"] = [list(map(saved, run)) for run in sample.runs]
    with contextlib.suppress(OSError):
        write_whole(file, json.dumps(content), private=True)
        for old in sorted(file.parent.iterdir(), key=os.path.getmtime)[:-_MOST_SCANS]:
            old.unlink()
