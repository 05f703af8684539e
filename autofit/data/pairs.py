"""From a chosen and a rejected answer, in any of the usual shapes, to the tokens that TRL's trainers make of them."""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any

from autofit.data.files import Records
from autofit.data.sample import Size
from autofit.data.shapes import BadRow, Example, Messages, alpaca_prompt, fields_of, list_in, messages_in, text_in
from autofit.data.tokens import Row, Tokenizing
from autofit.errors import BadInput
from autofit.workload.workload import Workload

_ANSWERS = ("chosen", "rejected")
Text = str | Messages


class PairTokenizing(Tokenizing):
    def rows(self, records: Records) -> Iterator[Row]:
        for place, row in records:
            try:
                prompt, *answers = self._tokens(fields_of(row, place, pairs=True), place)
            except BadRow as problem:
                raise BadInput(f"{place} {problem}.") from None
            self._check_vocabulary([*prompt, *itertools.chain(*answers)], [], place)
            if pair := self._truncated_pair(prompt, answers):
                yield pair

    def size_of(self, row: Row) -> Size:
        return size_of_pair(row)

    def _tokens(self, fields: dict[str, Any], place: str) -> list[list[int]]:
        """Of the prompt and of each answer."""
        if "chosen_ids" in fields or "rejected_ids" in fields:
            _need_both(fields, "_ids")
            self.shape = self.shape or "pairs of ids"
            return [list_in({"prompt_ids": []} | fields, f"{name}_ids", int) for name in ("prompt", *_ANSWERS)]
        self.shape = self.shape or "pairs"
        prompt, *wholes = _read_pair(fields)
        if isinstance(prompt, str):
            end = self._tokenizer.eos_token or ""
            texts = [(prompt, True), *((str(whole).removesuffix(end) + end, True) for whole in wholes)]
        else:
            example = Example("pairs", tools=list_in(fields, "tools", dict) if fields.get("tools") else None)
            texts = [(self._chat(prompt, example, place, opens_reply=True) if prompt else "", False)]
            texts += [(self._chat(list(whole), example, place), False) for whole in wholes]  # type: ignore[arg-type]
        opening, *ids = self._encode([texts])
        shared = min(_shared_length(opening, each) for each in ids)  # Tokens can merge across the prompt's end.
        return [opening[:shared], *(each[shared:] for each in ids)]

    def _truncated_pair(self, prompt: list[int], answers: list[list[int]]) -> Row | None:
        """DPOTrainer cuts the answers. RewardTrainer leaves the pair out, since a score is read at the end."""
        room, is_scored = self._workload.seq - len(prompt), self._workload.task_type.predicts_class
        lost = sum(max(len(answer) - room, 0) for answer in answers)
        if room <= 0 or (lost and is_scored):
            self.unlabelled_rows += 1
            return None
        self.truncated_rows += lost > 0
        self.truncated_tokens += lost
        return pair_row(prompt, [answer[:room] for answer in answers], is_scored)


def tokenizing_for(workload: Workload, tokenizer: Any = None) -> Tokenizing:
    return (PairTokenizing if workload.has_pairs else Tokenizing)(workload, tokenizer)


def pair_row(prompt: list[int], answers: list[list[int]], is_scored: bool) -> Row:
    row = {f"{name}_ids": prompt * is_scored + answer for name, answer in zip(_ANSWERS, answers, strict=True)}
    return row if is_scored else {"prompt_ids": prompt, **row}


def full_pair(ids: list[int], workload: Workload) -> Row:
    """The most that one can need: nearly all answer, with one a token shorter, which calls for a full mask."""
    answer = list(itertools.islice(itertools.cycle(ids), workload.seq - 1))
    return pair_row(ids[:1], [answer, answer[:0:-1] or answer], workload.task_type.predicts_class)


def size_of_pair(row: Mapping[str, Any]) -> Size:
    """The shorter sequence is padded to the longer."""
    lengths = [len(row.get("prompt_ids", ())) + len(row[f"{name}_ids"]) for name in _ANSWERS]
    return Size(2 * max(lengths), sum(lengths))


def _need_both(fields: dict[str, Any], ending: str = "") -> None:
    for name in (f"{answer}{ending}" for answer in _ANSWERS):
        if not (fields[name].strip() if isinstance(fields.get(name), str) else name in fields and fields[name] != []):
            raise BadRow(f"has no {name} answer. A pair needs both chosen{ending} and rejected{ending}")


def _read_pair(fields: dict[str, Any]) -> list[Text]:
    """The prompt, and each answer after it."""
    _need_both(fields)
    turns = next((name for name in ("conversations", "messages") if name in fields), None)
    is_chat = not all(isinstance(fields[name], str | int | float) for name in _ANSWERS)
    if not (is_chat or turns or isinstance(fields.get("prompt"), list)):
        prompt = (
            alpaca_prompt(fields) if "instruction" in fields and "prompt" not in fields else text_in(fields, "prompt")
        )
        wholes = [prompt + text_in(fields, name) for name in _ANSWERS]
        return [prompt or _implicit_prompt(*wholes), *wholes]
    answers = [_as_messages(fields, name, "assistant") for name in _ANSWERS]
    if shared := min(_shared_length(*answers), min(map(len, answers)) - 1):  # Each is the whole conversation.
        return [answers[0][:shared], *answers]
    name = "prompt" if "prompt" in fields else turns
    opening = _as_messages(fields, name, "user") if name else []
    opening = [{"role": "system", "content": text_in(fields, "system")}] * bool(fields.get("system")) + opening
    return [opening, *(opening + answer for answer in answers)]


def _as_messages(fields: dict[str, Any], name: str, role: str) -> Messages:
    """ShareGPT's answer is one message, not in a list."""
    value = fields[name]
    if isinstance(value, str) and name not in ("conversations", "messages"):
        return [{"role": role, "content": value}]
    return messages_in({name: [value] if isinstance(value, dict) else value}, name)


def _implicit_prompt(chosen: str, rejected: str) -> str:
    return chosen[: _shared_length(chosen, rejected)].removesuffix(" ")


def _shared_length(one: Any, other: Any) -> int:
    pairs = enumerate(zip(one, other, strict=False))
    return next((at for at, (ours, theirs) in pairs if ours != theirs), min(len(one), len(other)))
