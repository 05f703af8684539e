"""A conversation as text, through the tokenizer's chat template, with nothing that the template would leave out."""

import functools
import re
from collections.abc import Callable, Iterator
from typing import Any

from autofit.data.examples.fields import BadRow
from autofit.data.examples.turns import (
    REASONING_KEYS,
    SPEAKERS,
    Messages,
    Surroundings,
    as_json,
    is_unlearned,
    with_system,
)

TOOLS = "tool definitions"
CALLS = "tool calls"
RESULTS = "tool results"
SYSTEM = "system prompts"
QUOTED = "arguments"
"""Not a loss: DeepSeek's templates take a call's arguments only as JSON in a string."""
REASONING = "reasoning"
_PARTS_BY_ROLE = {"system": SYSTEM, "tool": RESULTS}
_MARK = re.compile(r"autofit\d+mark")
_MOST_OUTLINES = 4096

Tools = list[dict[str, Any]] | None


class Chat:
    """A tokenizer's chat template. Most pass over what they were not written for, and raise nothing."""

    def __init__(self, tokenizer: Any, name: str) -> None:
        if not tokenizer.chat_template:
            raise BadRow(
                f"is a conversation, and the tokenizer of {name} has no chat template. "
                "Name the model's instruction-tuned form, as model= or as tokenizer=, or give the rows as text"
            )
        self.tokenizer = tokenizer
        self.template = str(tokenizer.chat_template)
        self._rewrites: dict[object, frozenset[str]] = {}

    def text(self, messages: Messages, surroundings: Surroundings, opens_reply: bool = False) -> str:
        fixed = {"tools": surroundings.tools, "add_generation_prompt": opens_reply, "chat_template": None}
        try:
            return str(self.tokenizer.apply_chat_template(messages, tokenize=False, **fixed, **surroundings.options))
        except Exception as error:  # A template is a program, and raises what it likes.
            raise BadRow(f"is refused by the model's chat template: {str(error).rstrip('.')}") from None

    def rewrites_for(self, messages: Messages, surroundings: Surroundings) -> frozenset[str]:
        """Return the parts that must be written as plain text. They are found once for each outline of turns."""
        turns = tuple(
            (turn["role"], bool(turn["content"]), len(turn.get("tool_calls", ())), *turn) for turn in messages
        )
        outline = turns, bool(surroundings.tools)
        if outline not in self._rewrites:
            if len(self._rewrites) >= _MOST_OUTLINES:
                self._rewrites.clear()
            self._rewrites[outline] = self._try(messages, surroundings)
        return self._rewrites[outline]

    @functools.cached_property
    def _writes_reasoning(self) -> bool:
        """Whether the template has a place for reasoning. One that has may keep only the latest, on purpose."""
        reply = {"role": "assistant", "content": "answer", **dict.fromkeys(REASONING_KEYS, "autofit0mark")}
        try:
            return "autofit0mark" in self.text([{"role": "user", "content": "question"}, reply], Surroundings())
        except BadRow:
            return False

    def check_roles(self, messages: Messages) -> None:
        """Refuse roles that the template lacks. Most write any role, and the model would never learn to answer."""
        roles = dict.fromkeys(turn["role"] for turn in messages if turn["role"] not in SPEAKERS)
        unknown = [role[:40] for role in roles if not re.search(rf"""['"]{re.escape(role)}\\?['"]""", self.template)]
        if unknown:
            raise BadRow(
                f"has turns of {' and '.join(unknown[:8])}, and the model's chat template knows no such role. "
                "Rename each role to system, user, assistant or tool"
            )

    def _try(self, messages: Messages, surroundings: Surroundings) -> frozenset[str]:
        """Put a mark in each part of the conversation, and rewrite parts until the template writes every mark."""
        marks: dict[str, str] = {}
        has_reasoning = any(REASONING_KEYS[0] in turn for turn in messages)
        marked = list(_marked(messages, marks, marks_reasoning=has_reasoning and not self._writes_reasoning))
        tools = _marked_tools(surroundings.tools, TOOLS, marks)
        parts: frozenset[str] = frozenset()
        while True:
            try:
                text = self.text(*rewritten(marked, surroundings._replace(tools=tools), parts))
            except BadRow:
                if QUOTED in parts or CALLS not in marks.values():
                    raise
                parts |= {QUOTED}
                continue
            written = set(_MARK.findall(text))
            lost = {part for mark, part in marks.items() if mark not in written}
            if not lost:
                return parts
            more = lost.intersection(_REWRITES) - parts
            if not more:
                raise BadRow(
                    f"has {min(lost)} that the model's chat template leaves out. "
                    "Change those turns, or name a tokenizer= whose template writes them"
                )
            parts |= more


def rewritten(messages: Messages, surroundings: Surroundings, parts: frozenset[str]) -> tuple[Messages, Surroundings]:
    """Return the conversation with these parts written as plain text."""
    for part, rewrite in _REWRITES.items():
        if part in parts:
            messages = rewrite(messages, surroundings.tools)
    if TOOLS in parts:
        surroundings = surroundings._replace(tools=None)
    return messages, surroundings


def _mark(part: str, marks: dict[str, str]) -> str:
    mark = f"autofit{len(marks)}mark"
    marks[mark] = part
    return mark


def _marked(messages: Messages, marks: dict[str, str], marks_reasoning: bool) -> Iterator[dict[str, Any]]:
    for turn in messages:
        calls = _marked_tools(turn.get("tool_calls"), CALLS, marks)
        part = CALLS if calls else _PARTS_BY_ROLE.get(turn["role"], f"{turn['role']} turns")
        marked = dict(turn)
        if turn["content"]:
            marked["content"] = _mark(part, marks)
        if calls:
            marked["tool_calls"] = calls
        if marks_reasoning and REASONING_KEYS[0] in turn:
            marked |= dict.fromkeys(REASONING_KEYS, _mark(REASONING, marks))
        yield marked


def _marked_tools(tools: Tools, part: str, marks: dict[str, str]) -> Tools:
    if not tools:
        return tools
    marked = []
    for tool in tools:
        if "function" in tool:
            marked.append(tool | {"function": tool["function"] | {"name": _mark(part, marks)}})
        else:
            marked.append(tool)
    return marked


def _tools_in_the_system_prompt(messages: Messages, tools: Tools) -> Messages:
    if messages and messages[0]["role"] == "system":
        return [messages[0] | {"content": f"{messages[0]['content']}\n\n{as_json(tools)}"}, *messages[1:]]
    return with_system(messages, as_json(tools))


def _calls_in_the_turn(messages: Messages, _: Tools) -> Messages:
    turns = [dict(turn) for turn in messages]
    for turn in turns:
        calls = (as_json(call.get("function", call)) for call in turn.pop("tool_calls", ()))
        turn["content"] = "\n".join(filter(None, [turn["content"], *calls]))
    return turns


def _reasoning_in_the_turn(messages: Messages, _: Tools) -> Messages:
    turns = []
    for turn in messages:
        plain = {key: value for key, value in turn.items() if key not in REASONING_KEYS}
        if reasoning := turn.get(REASONING_KEYS[0]):
            plain["content"] = f"<think>\n{reasoning.strip()}\n</think>\n\n{turn['content']}"
        turns.append(plain)
    return turns


def _arguments_in_strings(messages: Messages, _: Tools) -> Messages:
    def quoted(call: dict[str, Any]) -> dict[str, Any]:
        arguments = call.get("function", {}).get("arguments", "")
        if isinstance(arguments, str):
            return call
        return call | {"function": call["function"] | {"arguments": as_json(arguments)}}

    return [
        turn | {"tool_calls": list(map(quoted, turn["tool_calls"]))} if "tool_calls" in turn else turn
        for turn in messages
    ]


def _results_from_the_user(messages: Messages, _: Tools) -> Messages:
    return [turn | {"role": "user"} if turn["role"] == "tool" else turn for turn in messages]


def _system_in_the_next_turn(messages: Messages, _: Tools) -> Messages:
    turns: Messages = []
    waiting: Messages = []
    for turn in messages:
        if turn["role"] == "system":
            waiting.append(turn)
        elif turn["role"] == "user":
            joined = turn | {"content": "\n\n".join(each["content"] for each in [*waiting, turn])}
            if any(map(is_unlearned, waiting)):
                joined["weight"] = 0
            turns.append(joined)
            waiting.clear()
        else:
            turns.append(turn)
    return turns


_REWRITES: dict[str, Callable[[Messages, Tools], Messages]] = {
    TOOLS: _tools_in_the_system_prompt,
    REASONING: _reasoning_in_the_turn,
    CALLS: _calls_in_the_turn,
    QUOTED: _arguments_in_strings,
    RESULTS: _results_from_the_user,
    SYSTEM: _system_in_the_next_turn,
}
