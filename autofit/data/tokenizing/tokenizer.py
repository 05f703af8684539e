"""Finding and loading the tokenizer: the model's own, or the one that `tokenizer` names."""

import os
from pathlib import Path
from typing import Any

from autofit.errors import BadInput, explaining_a_full_disk
from autofit.quiet import quiet_libraries
from autofit.records.trust import may_run_tokenizer_code
from autofit.spec.workload import Workload

_FILES = ("tokenizer_config.json", "tokenizer.json", "tokenizer.model", "spiece.model", "vocab.json", "vocab.txt")
_HUB_SECONDS = 5


def tokenizer_name(workload: Workload) -> str:
    return workload.tokenizer or workload.location


def _home(workload: Workload) -> Workload:
    """Return the workload with the tokenizer's location in place of the model's. `revision` is the model's alone."""
    if workload.tokenizer in (None, workload.location):
        return workload
    return workload.model_copy(update={"location": workload.tokenizer, "revision": None})


@quiet_libraries()
def why_no_tokenizer(workload: Workload) -> BadInput | None:
    """Return the error that loading the tokenizer would end in, if any, after one question to the hub at most.

    transformers would be imported first, and then retry for half a minute.
    """
    from huggingface_hub import errors, get_hf_file_metadata, hf_hub_url, try_to_load_from_cache

    home = _home(workload)
    location = home.location
    revision = home.revision
    if Path(location).is_absolute() or os.path.isdir(location):
        if os.path.isdir(location) and not os.access(location, os.R_OK | os.X_OK):
            return _missing(workload, "its folder may not be read")
        has_files = os.path.isdir(location) and (
            any(Path(location).glob("*token*")) or any(Path(location, name).is_file() for name in _FILES)
        )
        return None if has_files else _missing(workload, "it has no tokenizer files")
    try:
        if not any(isinstance(try_to_load_from_cache(location, name, revision=revision), str) for name in _FILES):
            get_hf_file_metadata(hf_hub_url(location, _FILES[0], revision=revision), timeout=_HUB_SECONDS)
    except errors.RemoteEntryNotFoundError:  # An old model has only a vocabulary.
        return None
    except errors.GatedRepoError:
        return _missing(workload, "it is gated")
    except (errors.HfHubHTTPError, errors.HFValidationError):
        return _missing(workload, "the hub did not supply it")
    except Exception:  # Offline, or any fault of the HTTP client's.
        return _missing(workload, "the hub cannot be reached")
    return None


@quiet_libraries()
def load_tokenizer(workload: Workload) -> Any:
    home = _home(workload)
    may_run_code = may_run_tokenizer_code(home)
    if error := why_no_tokenizer(workload):
        raise error
    import transformers

    options = {"revision": home.revision, "trust_remote_code": may_run_code}
    try:
        with explaining_a_full_disk():
            tokenizer = transformers.AutoTokenizer.from_pretrained(home.location, **options)
    except BadInput:
        raise
    except Exception as error:  # The tokenizers library raises a bare Exception for a damaged file.
        raise _missing(workload, f"{type(error).__name__}: {' '.join(str(error).split())[:160]}") from None
    # With no files, some model types give a tokenizer that knows only its special tokens.
    if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
        raise _missing(workload, "it has no vocabulary")
    return tokenizer


def _missing(workload: Workload, cause: str) -> BadInput:
    need = "" if workload.tokenizer else ", and text needs it"
    return BadInput(
        f"The tokenizer of {tokenizer_name(workload)} could not be loaded ({cause}){need}. Name a folder or a hub id "
        "with tokenizer=, run `hf auth login` for a gated model, or give data with an input_ids column."
    )
