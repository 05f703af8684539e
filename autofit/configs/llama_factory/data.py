"""The data sets that a LLaMA-Factory file names, as its dataset_info.json has them."""

import json
from pathlib import Path

from autofit import values
from autofit.configs.format import NamedData
from autofit.configs.llama_factory.objective import Stage
from autofit.configs.text.keys import Keys


def named_data(keys: Keys, stage: Stage) -> NamedData | None:
    names = keys.get("dataset", values.names)
    if not names:
        return None
    folder = Path(str(keys.get("dataset_dir", default="data")))
    try:
        known = json.loads((folder / "dataset_info.json").read_bytes())
        entries = [dict(known[name]) for name in names]
        columns = {column for entry in entries for column in entry.get("columns") or ()}
    except (OSError, ValueError, LookupError, TypeError, RecursionError):
        return NamedData(",".join(names), obstacle=f"it is not in {folder / 'dataset_info.json'}")
    if columns & {"images", "videos", "audios"}:
        keys.refuse("dataset", "training on images, video or audio")
    source = folder / str(entries[0]["file_name"]) if "file_name" in entries[0] else entries[0].get("hf_hub_url")
    return stage.named_data(str(source or names[0]), len(names))
