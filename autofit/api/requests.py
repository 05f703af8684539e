"""From the user's keys to a request, by way of their training config if they name one."""

import math
import re
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

from autofit.configs.format import NamedData
from autofit.configs.reading.machine import on_this_machine
from autofit.configs.reading.request import asks_for_flash, keys_beside_config, request_from_config
from autofit.errors import BadInput
from autofit.searching.longest import CONFIG_STEP, LEAST_STEP
from autofit.spec.keys import MAX_BATCH
from autofit.spec.knobs import KNOBS
from autofit.spec.knobs.request import Request, is_spelling_of, read_keys, read_request
from autofit.spec.settings import Settings
from autofit.spec.trainer_kinds import kind_for
from autofit.spec.workload import Workload
from autofit.values import data_source, format_setting, items

__all__ = [
    "asks_for_flash",
    "check_run_size",
    "keys_beside_config",
    "on_this_machine",
    "request_from",
    "without_untraced_knobs",
]
MAX_LENGTHS = 8
MAX_COUNTS = 8
_AROUND_A_ROW = ("system", "history", "tools", "chat_template_kwargs", "mask", "attention_mask")
"""The parts that TRL may pass over, and that an export then brings to it."""
_TRL_COLUMNS = ("text", "messages", "prompt", "completion", "chosen", "rejected", "input_ids", "labels")
_ID_COLUMNS = ("prompt_ids", "chosen_ids", "rejected_ids")
_READ_BY_TRL = ("messages:conversations", *(f"{column}:{column}" for column in (*_TRL_COLUMNS, *_ID_COLUMNS)))


def request_from(given: Mapping[str, object]) -> Request:
    """Read the user's keys. `seq` may be one length, a list of them, or `max`. Or `processes` may be a list."""
    key = _key_for("processes", given)
    if key is None:
        return _request_at_lengths(given)
    counts = sorted({read_keys({key: item})["processes"] for item in items(key, given[key])})
    if len(counts) == 1:
        return _request_at_lengths({**given, key: counts[0]})
    return _request_on_counts({name: value for name, value in given.items() if name != key}, counts)


def _key_for(name: str, given: Mapping[str, object]) -> str | None:
    """Return the key under which the user gave a setting, if they did."""
    return next((key for key in given if given[key] is not None and is_spelling_of(name, key)), None)


def _request_on_counts(given: Mapping[str, object], counts: list[int]) -> Request:
    """Return the request for the fewest processes, which holds those for the other counts."""
    if len(counts) > MAX_COUNTS:
        raise BadInput(f"processes lists {len(counts)} numbers of cards. Give up to {MAX_COUNTS}.")
    if seq_key := _key_for("seq", given):
        lengths = [] if _is_max(given[seq_key]) else _lengths(seq_key, given[seq_key])
        if len(lengths) != 1:
            raise BadInput(
                f"{format_setting('processes', counts)} is compared at one length. Give one, as in "
                f"{seq_key}={max(lengths, default=2048)}, or one number of cards, as in processes={counts[-1]}."
            )
        given = {**given, seq_key: lengths[0]}
    _check_batch_is_shared(read_keys(given), counts)

    requests = []
    for count in counts:
        keys = {**given, "processes": count}
        if count == 1:  # A `parallel` that the user named is for the other counts.
            keys = {key: value for key, value in keys.items() if not is_spelling_of("parallel", key)}
        requests.append(_request_from(keys, is_quiet=count != counts[0]))
    return replace(requests[0], on_more_cards=tuple(requests[1:]))


def _check_batch_is_shared(read: Mapping[str, Any], counts: list[int]) -> None:
    """Refuse a batch that some of the counts do not divide, and name one that they all do."""
    if "from_config" in read and "effective_batch" not in read:
        return  # A file gives the batch of one process.
    batch = read.get("effective_batch", Settings().effective_batch)
    misfits = [str(count) for count in counts if batch % count]
    if not misfits:
        return
    step = math.lcm(*counts)
    below = batch - batch % step
    advice = []
    if batches := [str(size) for size in (below, below + step) if 0 < size <= MAX_BATCH]:
        advice.append(f"batch={' or '.join(batches)}")
    advice.append(format_setting("processes", [count for count in counts if batch % count == 0] or 1))
    raise BadInput(
        f"batch={batch} cannot be shared among {' or '.join(misfits)} processes. Use {', or '.join(advice)}."
    )


def _is_max(seq: object) -> bool:
    return str(seq).strip().lower() == "max"


def _request_at_lengths(given: Mapping[str, object]) -> Request:
    seq_key = _key_for("seq", given)
    if seq_key is None:
        return _request_from(given)
    if _is_max(given[seq_key]):
        has_config = any(is_spelling_of("from_config", key) and value for key, value in given.items())
        shortest = CONFIG_STEP if has_config else LEAST_STEP
        _refuse_longest_rollout(read_keys({**given, seq_key: shortest}).get("objective"))
        request = _request_from({**given, seq_key: shortest})
        _refuse_longest_rollout(request.settings.objective)
        return replace(request, finds_longest=True)
    first, *others = _lengths(seq_key, given[seq_key])
    request = _request_from({**given, seq_key: first})
    longer = tuple(_request_from({**given, seq_key: seq}, is_quiet=True) for seq in others)
    return replace(request, longer=longer)


def _refuse_longest_rollout(objective: str | None) -> None:
    if objective and kind_for(objective).generates:
        raise BadInput(f"seq=max does not go with objective={objective}. List lengths to compare, as in seq=2k,4k.")


def check_run_size(settings: Settings, typed: Collection[str] | None = None) -> None:
    """Refuse `price` or `epochs` if the run's size is not known, since they would be passed over in silence.

    `typed` holds the keys that were given beside a config.
    """
    if settings.data is not None or settings.rows:
        return
    keys = ["price"]
    if not settings.trainer_kind.can_precompute_reference:  # DPO's epochs also decide whether precomputing pays.
        keys.append("epochs")
    for key in keys:
        if getattr(settings, key) and (typed is None or key in typed):
            raise BadInput(f"{key} needs the run's size. Add rows=50000, or data=.")


def without_untraced_knobs(request: Request) -> Request:
    """Drop the values that a plan cannot follow, and refuse a knob that is left with none."""
    choices = dict(request.choices)
    for name, given in request.choices.items():
        choices[name] = tuple(value for value in given if KNOBS[name].option_for(value).is_traced)
        if given and not choices[name]:
            advice = f"Use {format_setting(name, KNOBS[name].stock)}, or measure it with `search`."
            raise BadInput(f"plan cannot trace {format_setting(name, given)}. {advice}")
    return replace(request, choices=choices)


def _lengths(key: str, value: object) -> list[int]:
    # 128,256 is two lengths. 32,768 is more likely one, and a guess would answer another question.
    typed = str(value).strip()
    if re.fullmatch(r"\d{1,3}(,\d{3})+", typed):
        whole = int(typed.replace(",", ""))
        if ",0" in typed or whole % 1024 == 0:
            raise BadInput(
                f"{key}={typed} reads as a list of lengths. For one, write {key}={whole}. "
                "For several, put the longest first."
            )
    lengths = sorted({read_keys({key: item})["seq"] for item in items(key, value)})
    if len(lengths) > MAX_LENGTHS:
        raise BadInput(f"{key} lists {len(lengths)} lengths. Give up to {MAX_LENGTHS}.")
    return lengths


def _request_from(given: Mapping[str, object], is_quiet: bool = False) -> Request:
    if "from_config" not in read_keys(given):
        return read_request(given)
    from autofit.report.terminal.console import plain_console

    def say(text: str) -> None:
        if not is_quiet:
            plain_console(stderr=True).print(text, soft_wrap=True)

    return request_from_config(given, say, _obstacle)


def _obstacle(named: NamedData, workload: Workload) -> str | None:
    """Try the first row of a config's data, and return why it cannot be used, or None.

    This is here because it needs a tokenizer, which configs/ may not import.
    """
    from autofit.data.files.sources import open_data
    from autofit.data.row_shapes import row_shape_of, tokenizing_for

    try:
        source = data_source("data", named.source)
        place, row = next(open_data("data", source, named.subset, named.split, columns=workload.columns).records)
    except (BadInput, StopIteration) as error:
        return f"it cannot be read ({_first_sentence(error) or 'it is empty'})"
    if isinstance(row, dict) and not workload.columns:
        row_shape_of(workload).refuse_other_training([column for column in row if row[column]], place)
    try:
        tokenizing = tokenizing_for(workload)
        tokenizing.rows_of([(place, row)])
    except BadInput as error:
        return f"its rows cannot be made ({_first_sentence(error)})"
    if workload.columns or workload.pads_rows:
        return None
    # Unless the user names them, autofit learns no other columns of a TRL file's data than TRL would.
    for item in tokenizing.tally.columns:
        part, _, column = item.partition(":")
        if part not in _AROUND_A_ROW and item not in _READ_BY_TRL:
            return f"TRL does not read its column {column}"
    return None


def _first_sentence(error: Exception) -> str:
    return str(error).partition(". ")[0][:200]
