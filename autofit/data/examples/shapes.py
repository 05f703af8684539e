"""From the parts of a row to one example: text or messages, and the part of it that is learned."""

from collections.abc import Callable
from typing import NamedTuple

from autofit.data.examples.fields import BadRow, Fields, is_filled, list_in, mask_in, text_in
from autofit.data.examples.layouts import Layout
from autofit.data.examples.turns import (
    Messages,
    Surroundings,
    as_json,
    as_messages,
    messages_in,
    speaker_in,
    surroundings_of,
)

IGNORED = -100


class Example(NamedTuple):
    shape: str
    whole: str | Messages = ""
    """Text that is learned from end to end, or a prompt when there is a completion."""
    completion: str | Messages | None = None
    ids: list[int] | None = None
    labels: list[int] | None = None
    mask: list[int] | None = None
    surroundings: Surroundings = Surroundings()


def example_of(layout: Layout, parts: Fields) -> Example:
    return _READERS[layout.shape](layout, parts)


def _tokenized(layout: Layout, parts: Fields) -> Example:
    ids = list_in(parts, "input_ids", int)
    has_labels = isinstance(parts.get("labels"), list | str) and is_filled(parts["labels"])
    labels = list_in(parts, "labels", int) if has_labels else None
    cells = parts.get("mask", {}) | {"attention_mask": parts.get("attention_mask")}
    masks = {name: mask_in(cells, name) for name in cells if is_filled(cells[name])}
    if any(len(mask) != len(ids) for mask in masks.values()):
        raise BadRow(f"must have {' and '.join(masks)} as long as its input_ids")
    attention = masks.get("attention_mask")
    if labels is not None:  # They may be a decoder's, which the input's padding says nothing about.
        masks.pop("attention_mask", None)
    if masks:
        unmasked = ids if labels is None else labels
        if len(unmasked) != len(ids):
            raise BadRow("needs labels as long as its input_ids")
        labels = [token if all(seen) else IGNORED for token, *seen in zip(unmasked, *masks.values(), strict=True)]
    return Example(layout.shape, ids=ids, labels=labels, mask=attention)


def _chat(layout: Layout, parts: Fields) -> Example:
    column = layout.needed["messages"][0]
    messages = messages_in({column: parts["messages"]}, column)
    surroundings = surroundings_of(parts)
    if messages:
        messages = surroundings.around(messages)
    return Example(layout.shape, messages, surroundings=surroundings)


def _text(layout: Layout, parts: Fields) -> Example:
    if speaker_in(parts["text"]):
        column = layout.needed["text"][0]
        raise BadRow(f"has messages in {column}. Add columns=messages:{column} so that their markup is not learned")
    return Example(layout.shape, text_in(parts, "text"))


def _prompt_and_completion(layout: Layout, parts: Fields) -> Example:
    surroundings = surroundings_of(parts)
    if speaker_in(parts["prompt"]) or speaker_in(parts["completion"]) == "assistant":
        prompt = as_messages(parts, "prompt", "user")
        completion = as_messages(parts, "completion", "assistant")
        is_whole_conversation = prompt and prompt[-1] in completion and completion[0]["role"] != "assistant"
        if is_whole_conversation:
            start = completion.index(prompt[-1]) + 1
            prompt = max(prompt, completion[:start], key=len)
            completion = completion[start:]
        return Example(layout.shape, surroundings.around(prompt), completion, surroundings=surroundings)
    if not (layout.runs_on or text_in(parts, "prompt").strip()):  # An answer to no question.
        return Example(layout.shape, "", "")
    return Example(layout.shape, plain_prompt(parts, surroundings), text_in(parts, "completion"))


def _alpaca(layout: Layout, parts: Fields) -> Example:
    if not any(text_in(parts, name).strip() for name in ("instruction", "input")):
        return Example(layout.shape, "", "")
    return Example(layout.shape, alpaca_prompt(parts, surroundings_of(parts)), text_in(parts, "completion"))


def plain_prompt(parts: Fields, surroundings: Surroundings) -> str:
    history = "".join(f"{_said(turn)}\n\n" for turn in surroundings.history)
    return _preamble(surroundings) + history + text_in(parts, "prompt")


def alpaca_prompt(parts: Fields, surroundings: Surroundings) -> str:
    headings = {"user": "Instruction", "assistant": "Response"}
    sections = [(headings.get(turn["role"], turn["role"].title()), _said(turn)) for turn in surroundings.history]
    sections.append(("Instruction", text_in(parts, "instruction")))
    given = text_in(parts, "input")
    if given.strip():
        sections.append(("Input", given))
    body = "".join(f"### {heading}:\n{text}\n\n" for heading, text in sections)
    return f"{_preamble(surroundings)}{body}### Response:\n"


def set_apart(prompt: str, *answers: str) -> str:
    """End a prompt with a new line, unless white space already parts it from its answers."""
    if not prompt or prompt[-1].isspace() or all(answer[:1].isspace() for answer in answers):
        return prompt
    return f"{prompt}\n"


def _preamble(surroundings: Surroundings) -> str:
    preamble = ""
    if surroundings.system:
        preamble += f"{surroundings.system}\n\n"
    if surroundings.tools:
        preamble += f"### Tools:\n{as_json(surroundings.tools)}\n\n"
    return preamble


def _said(turn: dict) -> str:
    text = str(turn["content"])
    if "tool_calls" in turn:
        text += as_json(turn["tool_calls"])
    return text


_READERS: dict[str, Callable[[Layout, Fields], Example]] = {
    "input_ids": _tokenized,
    "messages": _chat,
    "sharegpt": _chat,
    "prompt and completion": _prompt_and_completion,
    "text": _text,
    "alpaca": _alpaca,
}
