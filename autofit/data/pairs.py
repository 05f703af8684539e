"""From a chosen and a rejected answer, in any of the usual shapes, to the tokens that TRL's trainers make of them."""

import itertools
from collections.abc import Mapping
from typing import Any

from autofit.data.assistant import shared_length
from autofit.data.encoding import Encoded, Text
from autofit.data.fields import BadRow, Fields, is_filled, list_in, text_in
from autofit.data.sample import Size
from autofit.data.shapes import Example, alpaca_prompt, plain_prompt
from autofit.data.tokens import Prepared, Row, Tokenizing
from autofit.data.turns import (
    SURROUNDING_COLUMNS,
    Messages,
    Surroundings,
    as_messages,
    is_unlearned,
    messages_in,
    speaker_in,
    surroundings_of,
)
from autofit.workload.workload import Workload

_ANSWERS = ("chosen", "rejected")
_ID_COLUMNS = ("prompt_ids", "chosen_ids", "rejected_ids")
_TURN_COLUMNS = ("conversations", "messages")


class PairTokenizing(Tokenizing):
    def size_of(self, row: Row) -> Size:
        return size_of_pair(row)

    def _prepare(self, fields: Fields) -> Prepared:
        """The prompt, and each answer after it."""
        if any(is_filled(fields.get(name)) for name in _ID_COLUMNS[1:]):
            _need_both(fields, "_ids")
            self.tally.note_row("pairs of ids", fields, _ID_COLUMNS[1:], _ID_COLUMNS)
            return Prepared(
                [], Example("pairs of ids"), parts=[Encoded(list_in(fields, name, int)) for name in _ID_COLUMNS]
            )
        _need_both(fields)
        surroundings = surroundings_of(fields)
        column = next((name for name in ("prompt", *_TURN_COLUMNS, "instruction") if fields.get(name)), "prompt")
        read = (column, *_ANSWERS, *["input"] * (column == "instruction" and "input" in fields))
        self.tally.note_row("pairs", fields, [name for name in read if name in fields], SURROUNDING_COLUMNS)
        if column in _TURN_COLUMNS or any(speaker_in(fields.get(name)) for name in (column, *_ANSWERS)):
            prompt, *wholes = map(surroundings.around, _conversations(fields, column))
            replies = (turn for whole in wholes for turn in whole[len(prompt) :] if turn["role"] == "assistant")
            if any(map(is_unlearned, replies)):
                raise BadRow("has a turn with a weight of 0 in an answer, and a pair's answers count whole. Remove it")
            (prompt, *wholes), surroundings = self._keeping_all(prompt, wholes, surroundings)
            texts = [Text(self._chat.text(whole, surroundings), False) for whole in wholes]
            return Prepared([self._opening(prompt, surroundings), *texts], Example("pairs"))
        opening, *answers = _texts(fields, column, surroundings)
        return Prepared([Text(opening), *map(self._ended, answers)], Example("pairs"))

    def _finish(self, prepared: Prepared, parts: list[Encoded]) -> Row | None:
        """DPOTrainer cuts the answers. RewardTrainer leaves the pair out, since a score is read at the end."""
        prompt, *answers = (part.ids for part in prepared.parts or parts)
        if parts:
            shared = min(shared_length(prompt, each) for each in answers)  # Tokens can merge across the prompt's end.
            prompt, answers = prompt[:shared], [each[shared:] for each in answers]
        self._check_vocabulary([*prompt, *itertools.chain(*answers)], [])
        room, is_scored = self._workload.seq - len(prompt), self._task.predicts_class
        lost = sum(max(len(answer) - room, 0) for answer in answers)
        if room <= 0 or (lost and is_scored):
            self.tally.unlabelled_rows += 1
            return None
        self.tally.note_lost(lost, sum(part.unread for part in parts[1:]))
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


def _need_both(fields: Fields, ending: str = "") -> None:
    for name in (f"{answer}{ending}" for answer in _ANSWERS):
        value = fields.get(name, "")
        if value == [] or (isinstance(value, str) and value.strip() in ("", "[]")):
            raise BadRow(f"has no {name} answer. A pair needs both chosen{ending} and rejected{ending}")


def _texts(fields: Fields, column: str, surroundings: Surroundings) -> list[str]:
    prompt = (alpaca_prompt if column == "instruction" else plain_prompt)(fields, surroundings)
    chosen, rejected = (prompt + text_in(fields, name) for name in _ANSWERS)
    if not fields.get(column):  # Then it is what the two share.
        prompt = chosen[: shared_length(chosen, rejected)].removesuffix(" ")
    return [prompt, chosen, rejected]


def _conversations(fields: Fields, column: str) -> list[Messages]:
    answers = [as_messages(fields, name, "assistant") for name in _ANSWERS]
    given = messages_in(fields, column) if column in _TURN_COLUMNS else as_messages(fields, column, "user")
    if column == "instruction" and (more := text_in(fields, "input")):
        given[-1]["content"] += f"\n{more}"
    shared = min(shared_length(*answers), min(map(len, answers)) - 1)
    if not any(turn["role"] in ("user", "system") for turn in answers[0][:shared]):
        shared = 0
    else:
        # Each answer is the whole conversation. A prompt beside it repeats it, but for what comes before.
        starts = (at for at, turn in enumerate(given) if turn == answers[0][0])
        has_turns = column in _TURN_COLUMNS or speaker_in(fields.get(column))
        given = given[: next(starts, len(given) if has_turns else 0)]
    return [given + answers[0][:shared], *(given + answer for answer in answers)]
