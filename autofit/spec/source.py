"""From a model's name to its configuration: a folder, the catalogue, or the hub."""

import functools
import os
import re
from dataclasses import dataclass
from importlib import resources
from pathlib import Path
from typing import Any

import yaml

from autofit import values
from autofit.errors import BadInput, explaining_a_full_disk, nearest
from autofit.json_text import read_document
from autofit.quiet import quiet_libraries
from autofit.safe_text import without_secrets

MAX_CONFIG_BYTES = 8 * 2**20
MAX_LAYERS = 1000
BITSANDBYTES = "bitsandbytes"
DEQUANTIZED = {"mxfp4": "MXFP4", "fp8": "FP8"}
"""transformers cannot train on these formats, and can unpack them as they load."""
_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_OBJECTS = ("quantization_config", "auto_map", "rope_parameters", "rope_scaling")
_WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")


@dataclass(frozen=True, kw_only=True)
class Source:
    location: str
    config: dict[str, Any]
    weights_on_disk: bool
    is_folder: bool = False


@functools.cache
def catalogue() -> dict[str, dict[str, Any]]:
    """Return each catalogued model's `hub_id` and `config`, by its short name."""
    return dict(yaml.safe_load(resources.files(__package__).joinpath("catalogue.yaml").read_text("utf-8")))


def catalogued(name: str) -> dict[str, Any] | None:
    """Return the catalogue's entry for a short name or a hub id, if it has one."""
    for short_name, entry in catalogue().items():
        if name.lower() in (short_name, entry["hub_id"].lower()):
            return entry
    return None


def stored_quantization(config: dict[str, Any]) -> dict[str, Any]:
    stored = config.get("quantization_config") or (config.get("text_config") or {}).get("quantization_config") or {}
    is_bitsandbytes = stored.get("load_in_4bit") or stored.get("load_in_8bit")  # Early ones name no method.
    return {**stored, "quant_method": BITSANDBYTES} if is_bitsandbytes else dict(stored)


def without_quantization(config: dict[str, Any]) -> dict[str, Any]:
    own = {key: value for key, value in config.items() if key != "quantization_config"}
    if own.get("text_config"):
        own["text_config"] = without_quantization(own["text_config"])
    return own


def find_model(name: str, revision: str | None) -> Source:
    path = Path(name).expanduser()
    entry = catalogue().get(name.lower())
    # A folder that merely shares a catalogue name, such as an earlier `out=`, does not hide the catalogue.
    if (path / "config.json").is_file() or (path.is_file() and entry is None):
        config_file = path / "config.json" if path.is_dir() else path
        folder = config_file.absolute().parent
        has_weights = config_file.name == "config.json" and holds_weights(folder)
        return Source(location=str(folder), config=_read(config_file), weights_on_disk=has_weights, is_folder=True)
    if entry is not None:
        return _from_catalogue(entry, revision)
    if path.is_dir():
        raise BadInput(f"model={name} is a folder with no config.json. Name the folder that holds the base model.")
    if not _HUB_ID.fullmatch(name):
        raise BadInput(f"model={name} does not exist. Name a folder with a config.json, a hub id or a catalogue name.")
    if "/" not in name and (close := nearest(name, catalogue(), cutoff=0.7)):
        raise BadInput(f"model={name} is not in the catalogue. Did you mean model={close}?")
    try:
        return _from_hub(name, revision)
    except BadInput:
        if revision is None and (entry := catalogued(name)):  # Offline, or gated.
            return _from_catalogue(entry, None)
        raise


def read_tokenizer(key: str, value: object) -> str:
    """Return an absolute folder or a hub id, so that a saved run finds it from anywhere."""
    name = values.text(key, value)
    path = Path(name).expanduser()
    entry = catalogue().get(name.lower())
    if path.exists() and (entry is None or any(path.glob("token*"))):
        folder = path if path.is_dir() else path.parent
        return str(folder.absolute())
    if not (entry or _HUB_ID.fullmatch(name)) or name.endswith((".json", ".model")):
        values.refuse(key, value, "does not exist. Name the folder that a tokenizer was saved in, or a hub id.")
    return entry["hub_id"] if entry else name


def _from_catalogue(entry: dict[str, Any], revision: str | None) -> Source:
    if revision is not None:
        return _from_hub(entry["hub_id"], revision)
    if folder := weights_on_disk(entry["hub_id"], None):
        return Source(location=entry["hub_id"], config=_read(folder / "config.json"), weights_on_disk=True)
    return Source(location=entry["hub_id"], config=entry["config"], weights_on_disk=False)


def weights_on_disk(location: str, revision: str | None) -> Path | None:
    """Return the folder with all of a model's weights: its own, or the one in the hub's cache."""
    from huggingface_hub import try_to_load_from_cache

    if Path(location).is_absolute():
        return Path(location) if holds_weights(location) else None
    cached = try_to_load_from_cache(location, "config.json", revision=revision)
    if isinstance(cached, str) and holds_weights(Path(cached).parent):
        return Path(cached).parent
    return None


@quiet_libraries()
def model_file(location: str, name: str, revision: str | None) -> Path | None:
    """Return the file that transformers would read, from a folder or the hub."""
    from huggingface_hub import errors, hf_hub_download

    if os.path.isdir(location):
        return Path(location, name) if os.path.isfile(Path(location, name)) else None
    try:
        return Path(hf_hub_download(location, name, revision=revision))
    except (OSError, errors.HfHubHTTPError, errors.HFValidationError):
        return None


@quiet_libraries()
def _from_hub(hub_id: str, revision: str | None) -> Source:
    from huggingface_hub import errors, hf_hub_download

    try:
        with explaining_a_full_disk():
            config_file = Path(hf_hub_download(hub_id, "config.json", revision=revision))
    except errors.GatedRepoError:
        problem = f"is gated. Accept its licence at https://huggingface.co/{hub_id}, then run `hf auth login`."
    except errors.RevisionNotFoundError:
        problem = f"has no revision={revision} on the hub."
    except errors.RemoteEntryNotFoundError:
        problem = "has no config.json on the hub. For an adapter or a GGUF file, name the base model."
    except (OSError, errors.HfHubHTTPError, errors.HFValidationError):
        problem = (
            "is not a folder or a catalogue name, and the hub did not supply it. "
            "Check the spelling and the connection; for a gated or private model, run `hf auth login`."
        )
    else:
        return Source(location=hub_id, config=_read(config_file), weights_on_disk=holds_weights(config_file.parent))
    by_hub_id = {entry["hub_id"].lower(): name for name, entry in catalogue().items()}
    if close := nearest(hub_id, by_hub_id, cutoff=0.85):
        problem += f" model={by_hub_id[close]} needs no download and no token."
    elif "/" not in hub_id:
        problem += f" The catalogue has {', '.join(catalogue())}."
    raise BadInput(f"model={hub_id} {problem}")


@quiet_libraries()
def download_weights(hub_id: str, revision: str | None) -> None:
    """Download the weights before the trials, so that a slow connection is not taken for a hang."""
    from huggingface_hub import errors, snapshot_download

    try:
        for stem, suffix in (("model", "safetensors"), ("pytorch_model", "bin")):
            folder = snapshot_download(hub_id, revision=revision, allow_patterns=["config.json", f"{stem}*.{suffix}*"])
            if holds_weights(folder):
                return
    except (OSError, errors.HfHubHTTPError) as error:
        raise BadInput(
            f"weights=real, but {hub_id} could not be downloaded ({type(error).__name__}). "
            "For a gated model, run `hf auth login`. weights=random needs no download."
        ) from None
    raise BadInput(f"weights=real, but {hub_id} holds no weights that transformers loads. Use weights=random.")


def holds_weights(where: Path | str) -> bool:
    """Return whether the folder has all of a model's weights. One that cannot be looked into has none."""
    for name in _WEIGHT_FILES:
        index = Path(where, f"{name}.index.json")
        if os.path.isfile(Path(where, name)):
            return True
        if os.path.isfile(index):
            shards = _read_json(index).get("weight_map", {})
            if not isinstance(shards, dict):
                raise BadInput(f"{index}: weight_map must be a JSON object. Use the file that transformers saved.")
            return all(os.path.isfile(Path(where, str(shard))) for shard in shards.values())
    return False


def _read_json(path: Path) -> dict[str, Any]:
    try:
        content = read_document(path.read_bytes(), parse_constant=_as_transformers_saves_it)
    except (OSError, ValueError) as error:
        raise BadInput(f"{path} cannot be read as JSON: {error}. Use the file that transformers saved.") from None
    if not isinstance(content, dict):
        raise BadInput(f"{path} must hold one JSON object.")
    return content


def _as_transformers_saves_it(constant: str) -> dict[str, str]:
    """A bare Infinity is not JSON, and would not come back from result.json."""
    return {"__float__": constant}


def _read(config_file: Path) -> dict[str, Any]:
    if config_file.stat().st_size > MAX_CONFIG_BYTES:
        raise BadInput(f"{config_file} is over {MAX_CONFIG_BYTES // 2**20} MiB, so it is not a model's config.json.")
    config = _without_secrets_in(_read_json(config_file))  # It is saved with the run.
    if not isinstance(config.get("model_type"), str):
        raise BadInput(f'{config_file} has no "model_type". Use the config.json that transformers saved.')
    check_config(config, str(config_file))
    return config


def _without_secrets_in(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_secrets_in(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_without_secrets_in(item) for item in value]
    return without_secrets(value) if isinstance(value, str) else value


def check_config(config: dict[str, Any], name: str) -> None:
    """Refuse a configuration whose parts that autofit reads by itself have other types than transformers gives them."""
    text = config.get("text_config") or {}
    if not isinstance(text, dict):
        raise BadInput(f"{name}: text_config must be a JSON object.")
    for key, value in (*config.items(), *text.items()):
        if key in _OBJECTS and not isinstance(value or {}, dict):
            raise BadInput(f"{name}: {key} must be a JSON object.")
        if key == "model_type" and not isinstance(value or "", str):
            raise BadInput(f"{name}: model_type must be text.")
        if key.endswith(("layers", "n_layer")) and isinstance(value, int) and value > MAX_LAYERS:
            raise BadInput(f"{name} has {key}={value}. autofit measures up to {MAX_LAYERS} layers.")
    stored = stored_quantization(config)
    if stored and stored.get("quant_method") not in (BITSANDBYTES, *DEQUANTIZED):
        raise BadInput(
            f"{name} is of a model quantized with {str(stored.get('quant_method'))[:40]}. autofit loads "
            "bitsandbytes, MXFP4 and FP8. Name the unquantized model, with strategy=qlora."
        )
