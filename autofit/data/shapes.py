"""From a row in any of the usual shapes to one example: text or messages, and the part of it that is learned."""

import functools
from collections.abc import Callable, Collection
from typing import NamedTuple

from autofit.data.fields import BadRow, Fields, is_filled, list_in, text_in
from autofit.data.turns import (
    SURROUNDING_COLUMNS,
    Messages,
    Surroundings,
    as_json,
    as_messages,
    messages_in,
    speaker_in,
    surroundings_of,
)

IGNORED = -100
_MASKS = ("attention_mask", "completion_mask", "assistant_masks")


class Example(NamedTuple):
    shape: str
    whole: str | Messages = ""
    """Text that is learned from end to end, or a prompt when there is a completion."""
    completion: str | Messages | None = None
    ids: list[int] | None = None
    labels: list[int] | None = None
    mask: list[int] | None = None
    surroundings: Surroundings = Surroundings()


class Shape(NamedTuple):
    needed: tuple[str, ...]
    optional: Collection[str]
    read: Callable[[Fields], Example]


def shape_of(fields: Fields) -> Shape:
    """The first whose columns are all filled, so that an empty column hides nothing."""
    if len(present := _shapes_with(tuple(fields))) == 1:
        return present[0]
    if not present:
        shapes = "; ".join(" and ".join(shape.needed) for shape in _SHAPES)
        raise BadRow(f"has values for {', '.join(list(fields)[:12]) or 'no column'}. It needs one of: {shapes}")

    def fullness(shape: Shape) -> tuple[bool, ...]:
        filled = [is_filled(fields[name]) for name in shape.needed]
        return all(filled), any(filled), any(fields[name] for name in shape.needed)

    return max(present, key=fullness)


@functools.lru_cache(maxsize=64)
def _shapes_with(columns: tuple[str, ...]) -> list[Shape]:
    return [shape for shape in _SHAPES if all(name in columns for name in shape.needed)]


def _tokenized(fields: Fields) -> Example:
    ids = list_in(fields, "input_ids", int)
    has_labels = isinstance(fields.get("labels"), list | str) and is_filled(fields["labels"])
    labels = list_in(fields, "labels", int) if has_labels else None
    masks = {name: list_in(fields, name, int) for name in _MASKS if is_filled(fields.get(name))}
    if any(len(mask) != len(ids) for mask in masks.values()):
        raise BadRow(f"must have {' and '.join(masks)} as long as its input_ids")
    if labels is None and masks:
        labels = [token if all(seen) else IGNORED for token, *seen in zip(ids, *masks.values(), strict=True)]
    return Example("input_ids", ids=ids, labels=labels, mask=masks.get("attention_mask"))


def _chat(column: str, shape: str) -> Shape:
    def read(fields: Fields) -> Example:
        messages, surroundings = messages_in(fields, column), surroundings_of(fields)
        return Example(shape, messages and surroundings.around(messages), surroundings=surroundings)

    return Shape((column,), SURROUNDING_COLUMNS, read)


def _prompt_and_completion(fields: Fields) -> Example:
    shape, surroundings = "prompt and completion", surroundings_of(fields)
    if not (speaker_in(fields["prompt"]) or speaker_in(fields["completion"]) == "assistant"):
        return Example(shape, plain_prompt(fields, surroundings), text_in(fields, "completion"))
    prompt = surroundings.around(as_messages(fields, "prompt", "user"))
    return Example(shape, prompt, as_messages(fields, "completion", "assistant"), surroundings=surroundings)


def plain_prompt(fields: Fields, surroundings: Surroundings) -> str:
    history = "".join(f"{_said(turn)}\n\n" for turn in surroundings.history)
    return _preamble(surroundings) + history + text_in(fields, "prompt")


def alpaca_prompt(fields: Fields, surroundings: Surroundings) -> str:
    headings = {"user": "Instruction", "assistant": "Response"}
    parts = [(headings.get(turn["role"], turn["role"].title()), _said(turn)) for turn in surroundings.history]
    parts.append(("Instruction", text_in(fields, "instruction")))
    parts += [("Input", given)] if (given := text_in(fields, "input")).strip() else []
    body = "".join(f"### {heading}:\n{text}\n\n" for heading, text in parts)
    return f"{_preamble(surroundings)}{body}### Response:\n"


def _preamble(surroundings: Surroundings) -> str:
    tools = surroundings.tools and f"### Tools:\n{as_json(surroundings.tools)}"
    return "".join(f"{text}\n\n" for text in (surroundings.system, tools) if text)


def _said(turn: dict) -> str:
    return str(turn["content"]) + (as_json(turn["tool_calls"]) if "tool_calls" in turn else "")


def _alpaca(fields: Fields) -> Example:
    if not any(text_in(fields, name).strip() for name in ("instruction", "input", "output")):
        return Example("alpaca", "", "")
    return Example("alpaca", alpaca_prompt(fields, surroundings_of(fields)), text_in(fields, "output"))


_SHAPES = (
    Shape(("input_ids",), ("labels", *_MASKS), _tokenized),
    _chat("messages", "messages"),
    _chat("conversations", "sharegpt"),
    Shape(("prompt", "completion"), SURROUNDING_COLUMNS, _prompt_and_completion),
    Shape(("text",), (), lambda fields: Example("text", text_in(fields, "text"))),
    Shape(("instruction", "output"), {"input", *SURROUNDING_COLUMNS}, _alpaca),
)
"""In order. A set with both alpaca's columns and `text` has been formatted already, and `text` is what trains."""
