"""From a row in any of the usual shapes to one example: text or messages, and the part of it that is learned."""

import functools
import json
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

from autofit.errors import BadInput

Messages = list[dict[str, Any]]
IGNORED = -100

_PREFERENCE_COLUMNS = {"chosen", "rejected", "chosen_input_ids", "input_ids_chosen", "chosen_ids"}
MEDIA_COLUMNS = {"image", "images", "video", "videos", "audio", "audios"}
MEDIA_COLUMNS |= {"pixel_values", "input_features", "input_values"}
_MASKS = ("attention_mask", "completion_mask", "assistant_masks")
_SPEAKERS = {"human": "user", "gpt": "assistant"}


class Example(NamedTuple):
    shape: str
    whole: str | Messages = ""
    """Text that is learned from end to end, or a prompt when there is a completion."""
    completion: str | Messages | None = None
    ids: list[int] | None = None
    labels: list[int] | None = None
    mask: list[int] | None = None
    tools: Any = None


class BadRow(Exception):
    """The reader adds the row's place."""


def refuse_other_training(columns: Collection[str], place: str, pairs: bool = False) -> None:
    """Read as plain text, such rows would give a confident answer about the wrong job."""
    if found := sorted(MEDIA_COLUMNS.intersection(columns)):
        raise BadInput(
            f"{place} has the column {found[0]}, so it is image, video or audio data. Build your trainer on it, and "
            "call autofit.tune_trainer. Nothing was measured."
        )
    if not pairs and (found := sorted(_PREFERENCE_COLUMNS.intersection(columns))):
        raise BadInput(
            f"{place} has the column {found[0]}, so it is preference data. Search with objective=dpo or "
            "objective=reward, or build your trainer and call autofit.tune_trainer. Nothing was measured."
        )


def fields_of(row: object, place: str, pairs: bool = False) -> dict[str, Any]:
    if not isinstance(row, Mapping):
        raise BadRow(f'is a {type(row).__name__}, not an object such as {{"text": "..."}}')
    fields = _by_plain_name(row)
    refuse_other_training([name for name, value in fields.items() if value not in ("", [])], place, pairs)
    return fields


def read_example(row: object, place: str) -> Example:
    try:
        fields = fields_of(row, place)
        for needed, read in _SHAPES.items():
            if all(name in fields for name in needed):
                return read(fields)
        shapes = "; ".join(" and ".join(needed) for needed in _SHAPES)
        raise BadRow(f"has values for {', '.join(list(fields)[:12]) or 'no column'}. It needs one of: {shapes}")
    except BadRow as problem:
        raise BadInput(f"{place} {problem}.") from None


def _by_plain_name(row: Mapping[Any, Any]) -> dict[str, Any]:
    """Arrow fills in None for the columns that only other rows have."""
    values = ((plain, row[name]) for plain, name in _plain_names(tuple(row)).items())
    return {name: value.tolist() if hasattr(value, "tolist") else value for name, value in values if value is not None}


@functools.lru_cache(maxsize=64)
def _plain_names(names: tuple[Any, ...]) -> dict[str, Any]:
    plain: dict[str, Any] = {}
    for name in names:
        if (other := plain.setdefault(str(name).strip().lower(), name)) != name:
            raise BadRow(f"has both {other!r} and {name!r}. Keep one")
    return plain


def text_in(fields: dict[str, Any], name: str) -> str:
    value = fields.get(name, "")
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        raise BadRow(f"has a {type(value).__name__} in {name}, which must be text")
    return str(value)


def list_in(fields: dict[str, Any], name: str, of: type) -> list[Any]:
    """A table holds a list as JSON in a cell."""
    value = fields[name]
    try:
        value = json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        raise BadRow(f"has text in {name} that is not a JSON list") from None
    if not isinstance(value, list) or not set(map(type, value)) <= {of}:
        raise BadRow(f"must hold a list of {'whole numbers' if of is int else 'messages'} in {name}")
    return value


def messages_in(fields: dict[str, Any], name: str) -> Messages:
    messages = []
    for turn in map(_by_plain_name, list_in(fields, name, dict)):
        role, content = turn.pop("role", turn.pop("from", None)), turn.pop("content", turn.pop("value", None))
        if isinstance(content, list):
            if not all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in content):
                raise BadRow(
                    "has a message with an image or another part that is not text, for autofit.tune_trainer alone"
                )
            content = "".join(part["text"] for part in content)
        if not isinstance(role, str) or not (isinstance(content, str) or "tool_calls" in turn):
            raise BadRow(f"has a message in {name} without a role and a content, or a from and a value")
        messages.append(turn | {"role": _SPEAKERS.get(role.lower(), role.lower()), "content": content or ""})
    return messages


def _tokenized(fields: dict[str, Any]) -> Example:
    ids = list_in(fields, "input_ids", int)
    labels = list_in(fields, "labels", int) if isinstance(fields.get("labels"), list | str) else None
    masks = {name: list_in(fields, name, int) for name in _MASKS if name in fields}
    if any(len(mask) != len(ids) for mask in masks.values()):
        raise BadRow(f"must have {' and '.join(masks)} as long as its input_ids")
    if labels is None and masks:
        labels = [token if all(seen) else IGNORED for token, *seen in zip(ids, *masks.values(), strict=True)]
    return Example("input_ids", ids=ids, labels=labels, mask=masks.get("attention_mask"))


def _chat(column: str, shape: str) -> Callable[[dict[str, Any]], Example]:
    def read(fields: dict[str, Any]) -> Example:
        tools = list_in(fields, "tools", dict) if fields.get("tools") else None
        return Example(shape, messages_in(fields, column), tools=tools)

    return read


def _prompt_and_completion(fields: dict[str, Any]) -> Example:
    read = messages_in if isinstance(fields["prompt"], list) else text_in
    return Example("prompt and completion", read(fields, "prompt"), read(fields, "completion"))


def alpaca_prompt(fields: dict[str, Any]) -> str:
    given = text_in(fields, "input")
    prompt = f"### Instruction:\n{text_in(fields, 'instruction')}\n\n" + (f"### Input:\n{given}\n\n" if given else "")
    return f"{prompt}### Response:\n"


_SHAPES: dict[tuple[str, ...], Callable[[dict[str, Any]], Example]] = {
    ("input_ids",): _tokenized,
    ("messages",): _chat("messages", "messages"),
    ("conversations",): _chat("conversations", "sharegpt"),
    ("prompt", "completion"): _prompt_and_completion,
    ("text",): lambda fields: Example("text", text_in(fields, "text")),
    ("instruction", "output"): lambda fields: Example("alpaca", alpaca_prompt(fields), text_in(fields, "output")),
}
"""In order. A set with both alpaca's columns and `text` has been formatted already, and `text` is what trains."""
