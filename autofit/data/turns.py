"""Messages, system prompts, history and tools, from each form that people keep them in to that of chat templates."""

import json
import re
from typing import Any, NamedTuple

from autofit.data.fields import (
    SYSTEM_COLUMNS,
    TOOL_COLUMNS,
    BadRow,
    Fields,
    by_plain_name,
    decoded,
    is_filled,
    list_in,
    text_in,
)

Messages = list[dict[str, Any]]

SURROUNDING_COLUMNS = frozenset({"history", "chat_template_kwargs", *SYSTEM_COLUMNS, *TOOL_COLUMNS})
_ROLES = dict.fromkeys(("human", "prompter"), "user") | dict.fromkeys(("gpt", "chatgpt", "bot", "model"), "assistant")
_ROLES |= dict.fromkeys(("ai", "bing", "bard"), "assistant")
_ROLES |= dict.fromkeys(("observation", "function", "function_response", "tool_response"), "tool")
_SPEAKERS = ("system", "developer", "user", "assistant", "tool")
_CALLING_ROLES = ("function_call", "tool_call")
_WEIGHT_KEYS = ("weight", "train", "training", "loss", "loss_mask")
"""OpenAI's, axolotl's and others' ways to say whether a turn is learned."""
_WEIGHTS = dict.fromkeys(("0", "0.0", "false"), False) | dict.fromkeys(("", "1", "1.0", "true"), True)
_MESSAGE_AS_TEXT = re.compile(r"""\s*\[?\s*\{\s*["'](role|from|content|value|tool_calls)["']\s*:""", re.IGNORECASE)
_SPEAKER = re.compile(r"""["'](?:role|from)["']\s*:\s*["'](\w+)""", re.IGNORECASE)


class Surroundings(NamedTuple):
    """What a row keeps in columns beside its own turns."""

    system: str = ""
    history: Messages = []
    tools: list[dict[str, Any]] | None = None
    options: dict[str, Any] = {}
    """For the chat template."""

    def around(self, messages: Messages) -> Messages:
        """Most templates take one system prompt, at the start."""
        if not (self.system or self.history):
            return messages
        has_own = bool(messages) and messages[0]["role"] == "system"
        return with_system(messages[:has_own] + self.history + messages[has_own:], self.system)


def surroundings_of(fields: Fields) -> Surroundings:
    if SURROUNDING_COLUMNS.isdisjoint(fields):
        return Surroundings()
    systems = dict.fromkeys(text for name in SYSTEM_COLUMNS if name in fields and (text := _system(fields, name)))
    tools = [_tool(tool, name) for name in TOOL_COLUMNS for tool in _one_or_more(fields.get(name), name)]
    options = _one_or_more(fields.get("chat_template_kwargs"), "chat_template_kwargs")
    given = {key: value for each in options for key, value in each.items() if value is not None}
    return Surroundings("\n\n".join(systems), _history(fields), tools or None, given)


def with_system(messages: Messages, text: str) -> Messages:
    if not text:
        return messages
    if not messages or messages[0]["role"] != "system":
        return [{"role": "system", "content": text}, *messages]
    own = messages[0]["content"]
    return messages if own == text else [messages[0] | {"content": f"{text}\n\n{own}".strip()}, *messages[1:]]


def speaker_in(value: object) -> str | None:
    """The first role, if the value is messages, or messages that were saved as text."""
    if isinstance(value, str):
        found = _MESSAGE_AS_TEXT.match(value) and _SPEAKER.search(value)
        role = _ROLES.get(found[1].lower(), found[1].lower()) if found else None
        return "assistant" if role in _CALLING_ROLES else role if role in _SPEAKERS else None  # Else it is just JSON.
    return "assistant" if isinstance(value, dict | list) and value else None


def messages_in(fields: Fields, name: str) -> Messages:
    return [_message(by_plain_name(turn), name) for turn in list_in(fields, name, dict)]


def as_messages(fields: Fields, name: str, role: str) -> Messages:
    """Text is one turn of `role`. ShareGPT's answer is one message, not in a list."""
    if not speaker_in(value := fields.get(name, "")):
        return [{"role": role, "content": text_in(fields, name)}] if value not in ("", []) else []
    value = decoded(value, name)
    return messages_in({name: [value] if isinstance(value, dict) else value}, name)


def as_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


def _system(fields: Fields, name: str) -> str:
    return "\n\n".join(turn["content"] for turn in as_messages(fields, name, "system") if turn["content"].strip())


def _history(fields: Fields) -> Messages:
    """Alpaca's is pairs of a question and its answer."""
    turns = decoded(fields["history"], "history") if is_filled(fields.get("history")) else []
    if isinstance(turns, list) and all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in turns):
        said = ((role, text) for pair in turns for role, text in zip(("user", "assistant"), pair, strict=True))
        turns = [{"role": role, "content": text} for role, text in said]
    return messages_in({"history": turns}, "history")


def _message(turn: Fields, name: str) -> dict[str, Any]:
    has_content = "content" in turn or "value" in turn
    role, content = _either(turn, "role", "from"), _either(turn, "content", "value")
    calls = [call for key in ("tool_calls", "function_call") for call in _one_or_more(turn.pop(key, None), key)]
    if not (role and isinstance(role, str) and (has_content or calls)):
        raise BadRow(f"has a message in {name} without a role and a content, or a from and a value")
    role = role.strip().lower()
    if role in _CALLING_ROLES:
        role, content, calls = "assistant", *_calls_in(content)
    role = _ROLES.get(role, role)
    message = {key: value for key, value in turn.items() if value != "" and key not in _WEIGHT_KEYS}
    if not _is_learned(turn, content, name):
        message["weight"] = 0
    message |= {"role": role, "content": _content(content, role)}
    return message | {"tool_calls": [_call(call, name) for call in calls]} if calls else message


def is_unlearned(turn: dict[str, Any]) -> bool:
    return turn.get("weight") == 0


def _is_learned(turn: Fields, content: Any, name: str) -> bool:
    parts = [by_plain_name(part) for part in content if isinstance(part, dict)] if isinstance(content, list) else []
    of_parts = (key for part in parts if "text" in part for key in _WEIGHT_KEYS if not _weight(part, key, name))
    if key := "train_detail" if is_filled(turn.get("train_detail")) else next(of_parts, None):
        raise BadRow(
            f"has {key} for a part of a message in {name}, and a turn is learned whole or not at all. "
            "Put weight: 0 on whole turns, or give input_ids and labels"
        )
    return all(_weight(turn, key, name) for key in _WEIGHT_KEYS if key in turn)


def _weight(turn: Fields, key: str, name: str) -> bool:
    if (weight := _WEIGHTS.get(str(turn.get(key, "")).lower())) is None:
        raise BadRow(f"has a message in {name} whose {key} is {str(turn[key])[:40]}. Make it 0 or 1, or remove it")
    return weight


def _either(turn: Fields, key: str, other_key: str) -> Any:
    value, other = turn.pop(key, ""), turn.pop(other_key, "")
    return other if value == "" else value


def _calls_in(content: Any) -> tuple[Any, list[dict[str, Any]]]:
    """ShareGPT's turn is the calls, as JSON. In any other notation, it is what the assistant wrote."""
    try:
        calls = _one_or_more(content, "a call")
    except BadRow:
        return content, []
    return ("", calls) if all("name" in call or "function" in call for call in calls) else (content, [])


def _content(content: Any, role: str) -> str:
    if isinstance(content, str):
        return content
    if isinstance(content, list) and all(map(_is_text, content)):
        return "".join(part["text"] for part in content)
    if role == "tool" or isinstance(content, int | float):
        return as_json(content)
    raise BadRow("has a message with an image or another part that is not text, for autofit.tune_trainer alone")


def _is_text(part: object) -> bool:
    """A table may give an image's part an empty text."""
    if not (isinstance(part, dict) and isinstance(part.get("text"), str)):
        return False
    return not str(part.get("type")).startswith(("image", "video", "audio", "input_image", "input_audio"))


def _one_or_more(value: Any, name: str) -> list[dict[str, Any]]:
    value = decoded(value, name) if is_filled(value) else []
    found = [decoded(each, name) for each in (value if isinstance(value, list) else [value])]
    if not all(isinstance(each, dict) for each in found):
        raise BadRow(f"must hold JSON objects in {name}")
    return found


def _tool(tool: dict[str, Any], name: str) -> dict[str, Any]:
    """Of a definition or a call. ShareGPT's is the function alone."""
    tool = {key: value for key, value in tool.items() if value is not None}
    if "function" not in tool:
        outer = {key: tool.pop(key) for key in ("id",) if key in tool}
        return {"type": "function", **outer, "function": tool} if "name" in tool else outer | tool
    if not isinstance(tool["function"], dict):
        raise BadRow(f"has a function in {name} that is not an object with a name")
    return tool


def _call(call: dict[str, Any], name: str) -> dict[str, Any]:
    """OpenAI keeps the arguments as JSON in a string, which a template would quote again."""
    call = _tool(call, name)
    if isinstance(arguments := call.get("function", {}).get("arguments"), str):
        try:
            return call | {"function": call["function"] | {"arguments": json.loads(arguments or "{}")}}
        except ValueError:
            pass
    return call
