"""Messages, system prompts, history and tools, from each form that people keep them in to that of chat templates."""

import json
import re
from typing import Any, NamedTuple

from autofit.data.examples.fields import BadRow, Fields, by_plain_name, decoded, is_filled, list_in, text_in

Messages = list[dict[str, Any]]

REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
"""Templates differ in which they read, so a turn's reasoning is given under each."""
MESSAGE_KEYS = frozenset({"role", "content", "tool_calls", "weight", *REASONING_KEYS})
SPEAKERS = ("system", "developer", "user", "assistant", "tool")
_SURROUNDING_PARTS = frozenset({"system", "history", "tools", "chat_template_kwargs"})
_ROLES = dict.fromkeys(("human", "prompter"), "user") | dict.fromkeys(("gpt", "chatgpt", "bot", "model"), "assistant")
_ROLES |= dict.fromkeys(("ai", "bing", "bard"), "assistant")
_ROLES |= dict.fromkeys(("observation", "function", "function_response", "tool_response"), "tool")
_MEDIA_TYPES = ("image", "video", "audio", "input_image", "input_audio")
_CALLING_ROLES = ("function_call", "tool_call")
_WEIGHT_KEYS = ("weight", "train", "training", "loss", "loss_mask", "loss_weight")
"""OpenAI's, axolotl's and others' ways to say whether a turn is learned."""
_KEYS_THAT_ARE_REPLACED = frozenset({*_WEIGHT_KEYS, *REASONING_KEYS})
_WEIGHTS = dict.fromkeys(("0", "0.0", "false"), False) | dict.fromkeys(("", "1", "1.0", "true"), True)
_MESSAGE_AS_TEXT = re.compile(r"""\s*\[?\s*\{\s*["'](role|from|content|value|tool_calls)["']\s*:""", re.IGNORECASE)
_SPEAKER = re.compile(r"""["'](?:role|from)["']\s*:\s*["'](\w+)""", re.IGNORECASE)


class Surroundings(NamedTuple):
    """What a row keeps in columns beside its own turns."""

    system: str = ""
    history: Messages = []
    tools: list[dict[str, Any]] | None = None
    options: dict[str, Any] = {}
    """Keywords for the chat template."""

    def around(self, messages: Messages) -> Messages:
        """Return the messages after the history, under one system prompt. Most templates take no more than one."""
        if not (self.system or self.history):
            return messages
        if messages and messages[0]["role"] == "system":
            return with_system([messages[0], *self.history, *messages[1:]], self.system)
        return with_system(self.history + messages, self.system)


def surroundings_of(parts: Fields) -> Surroundings:
    if _SURROUNDING_PARTS.isdisjoint(parts):
        return Surroundings()
    system_cells = parts.get("system", {})
    system_texts = [_system(system_cells, name) for name in system_cells]
    system = "\n\n".join(dict.fromkeys(text for text in system_texts if text))
    tools = [_tool(tool, name) for name, cell in parts.get("tools", {}).items() for tool in _one_or_more(cell, name)]
    keywords = _one_or_more(parts.get("chat_template_kwargs"), "chat_template_kwargs")
    options = {key: value for each in keywords for key, value in each.items() if value is not None}
    return Surroundings(system=system, history=_history(parts), tools=tools or None, options=options)


def with_system(messages: Messages, text: str) -> Messages:
    if not text:
        return messages
    if not messages or messages[0]["role"] != "system":
        return [{"role": "system", "content": text}, *messages]
    own = messages[0]["content"]
    if own == text:
        return messages
    return [messages[0] | {"content": f"{text}\n\n{own}".strip()}, *messages[1:]]


def role_of(speaker: str) -> str:
    """Return the role that chat templates have for a speaker such as `human` or `gpt`."""
    speaker = speaker.strip().lower()
    return "assistant" if speaker in _CALLING_ROLES else _ROLES.get(speaker, speaker)


def speaker_in(value: object) -> str | None:
    """Return the first role, if the value is messages, or messages that were saved as text."""
    if isinstance(value, str):
        found = _MESSAGE_AS_TEXT.match(value) and _SPEAKER.search(value)
        role = role_of(found[1]) if found else None
        return role if role in SPEAKERS else None  # Else it is just JSON.
    return "assistant" if isinstance(value, dict | list) and value else None


def is_messages(value: object) -> bool:
    """Say whether a value is a message or a list of them, as objects or saved as text."""
    if isinstance(value, str):
        return speaker_in(value) is not None
    first = value[0] if isinstance(value, list) and value else value
    return isinstance(first, dict) and any(str(key).strip().lower() in ("role", "from") for key in first)


def messages_in(fields: Fields, name: str) -> Messages:
    return [_message(by_plain_name(turn), name) for turn in list_in(fields, name, dict)]


def as_messages(fields: Fields, name: str, role: str) -> Messages:
    """Return a column as a list of messages. Text is one turn of `role`, and ShareGPT's answer is one bare message."""
    value = fields.get(name, "")
    if speaker_in(value):
        value = decoded(value, name)
        return messages_in({name: [value] if isinstance(value, dict) else value}, name)
    if value in ("", []):
        return []
    return [{"role": role, "content": text_in(fields, name)}]


def as_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


def _system(fields: Fields, name: str) -> str:
    return "\n\n".join(turn["content"] for turn in as_messages(fields, name, "system") if turn["content"].strip())


def _history(fields: Fields) -> Messages:
    """Return the history as messages. Alpaca keeps it as pairs of a question and its answer."""
    turns = decoded(fields["history"], "history") if is_filled(fields.get("history")) else []
    if isinstance(turns, list) and all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in turns):
        said = ((role, text) for pair in turns for role, text in zip(("user", "assistant"), pair, strict=True))
        turns = [{"role": role, "content": text} for role, text in said]
    return messages_in({"history": turns}, "history")


def _message(turn: Fields, name: str) -> dict[str, Any]:
    """Return a turn in the form that chat templates take. `name` is its column, for errors."""
    has_content = "content" in turn or "value" in turn
    role = _either(turn, "role", "from")
    content = _either(turn, "content", "value")
    calls = [call for key in ("tool_calls", "function_call") for call in _one_or_more(turn.pop(key, None), key)]
    if not (role and isinstance(role, str) and (has_content or calls)):
        raise BadRow(f"has a message in {name} without a role and a content, or a from and a value")
    if role.strip().lower() in _CALLING_ROLES:
        content, calls = _calls_in(content)
    role = role_of(role)
    thoughts = [text_in(turn, key) for key in REASONING_KEYS if is_filled(turn.get(key))]
    is_learned = _is_learned(turn, content, name)
    if isinstance(content, list):
        thoughts += _said_in(content, "reasoning")
        calls += [call for said in _said_in(content, "tool_call") for call in _one_or_more(said, "a call")]
        content = [part for part in content if _type_of(part) not in ("reasoning", "tool_call")]

    message = {key: value for key, value in turn.items() if value != "" and key not in _KEYS_THAT_ARE_REPLACED}
    message |= {"role": role, "content": _content(content, role)}
    if not is_learned:
        message["weight"] = 0
    if thoughts:
        message |= dict.fromkeys(REASONING_KEYS, "\n".join(dict.fromkeys(thoughts)))
    if calls:
        message["tool_calls"] = [_call(call, name) for call in calls]
    return message


def _type_of(part: object) -> object:
    return part.get("type") if isinstance(part, dict) else None


def _said_in(parts: list[Any], kind: str) -> list[str]:
    """Return the texts of one type in a content that is a list of parts."""
    texts = [_text_of(part) for part in parts if _type_of(part) == kind]
    if None in texts:
        raise BadRow(f"has a part of a message whose type is {kind}, with no text or value")
    return [text for text in texts if text]


def has_an_answer(messages: Messages) -> bool:
    """Say whether the assistant speaks, and says something in each turn that is learned."""
    replies = [turn for turn in messages if turn["role"] == "assistant"]
    return bool(replies) and all(
        turn["content"].strip() or "tool_calls" in turn or is_unlearned(turn) for turn in replies
    )


def lacks_its_question(messages: Messages) -> bool:
    """Say whether there are turns for the user, and nobody but the assistant says anything."""
    others = [turn for turn in messages if turn["role"] != "assistant"]
    return bool(others) and not any(turn["content"].strip() for turn in others)


def is_unlearned(turn: dict[str, Any]) -> bool:
    return turn.get("weight") == 0


def _is_learned(turn: Fields, content: Any, name: str) -> bool:
    if key := _key_that_weighs_a_part(turn, content, name):
        raise BadRow(
            f"has {key} for a part of a message in {name}, and a turn is learned whole or not at all. "
            "Put weight: 0 on whole turns, or give input_ids and labels"
        )
    return all(_weight(turn, key, name) for key in _WEIGHT_KEYS if key in turn)


def _key_that_weighs_a_part(turn: Fields, content: Any, name: str) -> str | None:
    """Return the key, if there is one, that leaves only some of a turn's text unlearned."""
    if is_filled(turn.get("train_detail")):
        return "train_detail"
    if not isinstance(content, list):
        return None
    parts = [by_plain_name(part) for part in content if isinstance(part, dict)]
    for part in filter(_text_of, parts):
        for key in _WEIGHT_KEYS:
            if not _weight(part, key, name):
                return key
    return None


def _weight(turn: Fields, key: str, name: str) -> bool:
    weight = _WEIGHTS.get(str(turn.get(key, "")).lower())
    if weight is None:
        raise BadRow(f"has a message in {name} whose {key} is {str(turn[key])[:40]}. Make it 0 or 1, or remove it")
    return weight


def _either(turn: Fields, key: str, other_key: str) -> Any:
    """Take both keys out of the turn, and return the first value that is not empty."""
    value = turn.pop(key, "")
    other = turn.pop(other_key, "")
    return other if value == "" else value


def _calls_in(content: Any) -> tuple[Any, list[dict[str, Any]]]:
    """Return the text and the calls of a calling turn. ShareGPT's is calls in JSON; any other notation is text."""
    try:
        calls = _one_or_more(content, "a call")
    except BadRow:
        return content, []
    if all("name" in call or "function" in call for call in calls):
        return "", calls
    return content, []


def _content(content: Any, role: str) -> str:
    if isinstance(content, list):
        texts = [_text_of(part) for part in content]
        if None not in texts:
            return "".join(map(str, texts))
    elif isinstance(content, str | int | float):
        return text_in({"content": content}, "content")
    if role == "tool":
        return as_json(content)
    raise BadRow("has a message with an image or another part that is not text, for autofit.tune_trainer alone")


def _text_of(part: object) -> str | None:
    """Return a part's text, which LLaMA-Factory keeps under `value`. A table may give an image's part an empty text."""
    if not isinstance(part, dict) or str(part.get("type")).startswith(_MEDIA_TYPES):
        return None
    text = part.get("text")
    if text is None and part.get("type") in ("text", "reasoning", "tool_call"):
        text = part.get("value")
    return text if isinstance(text, str) else None


def _one_or_more(value: Any, name: str) -> list[dict[str, Any]]:
    """Return the objects in a value that is empty, one object or a list of them, any of which may be JSON text."""
    if not is_filled(value):
        return []
    value = decoded(value, name)
    items = value if isinstance(value, list) else [value]
    found = [decoded(each, name) for each in items]
    if not all(isinstance(each, dict) for each in found):
        raise BadRow(f"must hold JSON objects in {name}")
    return found


def _tool(tool: dict[str, Any], name: str) -> dict[str, Any]:
    """Return a tool's definition or call in OpenAI's form. ShareGPT's is the function alone."""
    tool = {key: value for key, value in tool.items() if value is not None}
    if "function" in tool:
        if not isinstance(tool["function"], dict):
            raise BadRow(f"has a function in {name} that is not an object with a name")
        return tool
    identity = {"id": tool.pop("id")} if "id" in tool else {}
    if "name" in tool:
        return {"type": "function", **identity, "function": tool}
    return identity | tool


def _call(call: dict[str, Any], name: str) -> dict[str, Any]:
    """Return a call with its arguments decoded. OpenAI keeps them in a string, which a template would quote again."""
    call = _tool(call, name)
    arguments = call.get("function", {}).get("arguments")
    if not isinstance(arguments, str):
        return call
    try:
        return call | {"function": call["function"] | {"arguments": json.loads(arguments or "{}")}}
    except ValueError:
        return call
