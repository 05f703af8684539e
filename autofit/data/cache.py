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
"""Of the files. Less is scanned in a moment."""
_MOST_SCANS = 32
_SHAPES_ROWS = {"seq", "target_seq", "effective_batch", "task", "objective", "num_labels", "padding_free"}
_SHAPES_ROWS |= {"assistant_only", "columns"}
_BATCHES = ("drawn", "longest", "odd_ones")


def cache_file(paths: Sequence[Path], part: object, workload: Workload, tokenizer: Any) -> Path | None:
    """Its name stands for all that the scan depends on. `part` says which of the files' rows are read."""
    stats = [path.stat() for path in paths]
    if sum(stat.st_size for stat in stats) < SMALLEST_BYTES:
        return None
    from huggingface_hub import cached_assets_path

    depends_on = (
        # No program can set the time of the last change of status, as it can that of the last write.
        [(str(path), s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for path, s in zip(paths, stats, strict=True)],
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
    """As it is now, since a user's own may have changed since it was loaded."""
    backend = getattr(tokenizer, "backend_tokenizer", None)
    rules = backend.to_str() if backend else (sorted(tokenizer.get_vocab().items()), tokenizer.init_kwargs)
    options = [
        getattr(tokenizer, name, None) for name in ("chat_template", "special_tokens_map", "split_special_tokens")
    ]
    return type(tokenizer).__name__, rules, options


def read_scan(file: Path) -> Sample | None:
    """JSON and not a pickle, since a cache may be shared. One that is damaged is as good as none."""

    def kept(saved: list[Any]) -> Kept:
        return keep(Size(*saved[0]), saved[1])

    try:
        saved = json.loads(file.read_bytes())
        batches = {name: list(map(kept, saved[name])) for name in _BATCHES}
        facts = DataFacts.model_validate(saved["facts"])
        return Sample(facts=facts, shortest=kept(saved["shortest"]), pads=saved["pads"], **batches)
    except (OSError, ValueError, LookupError, TypeError):
        return None


def write_scan(file: Path, sample: Sample) -> None:
    """Only its owner can read it, as it holds some rows. A cache that cannot be written is no reason to stop."""

    def saved(kept: Kept) -> list[Any]:
        return [kept.size[:3], kept.row]

    content = {"facts": sample.facts.model_dump(mode="json"), "shortest": saved(sample.shortest), "pads": sample.pads}
    content |= {name: list(map(saved, getattr(sample, name))) for name in _BATCHES}
    with contextlib.suppress(OSError):
        write_whole(file, json.dumps(content), private=True)
        for old in sorted(file.parent.iterdir(), key=os.path.getmtime)[:-_MOST_SCANS]:
            old.unlink()
