"""From a chosen and a rejected answer, in any of the usual shapes, to the tokens that TRL's trainers make of them."""

import itertools
from collections.abc import Mapping
from typing import Any

from autofit.data.examples.fields import BadRow, Fields, list_in, text_in
from autofit.data.examples.layouts import Layout
from autofit.data.examples.shapes import Example, alpaca_prompt, plain_prompt, set_apart
from autofit.data.examples.turns import (
    Messages,
    Surroundings,
    as_messages,
    has_an_answer,
    is_unlearned,
    messages_in,
    speaker_in,
    surroundings_of,
)
from autofit.data.sample import Size
from autofit.data.tokenizing.assistant import shared_length
from autofit.data.tokenizing.encoding import Encoded, Text
from autofit.data.tokenizing.tokens import Prepared, Row, Tokenizing
from autofit.spec.workload import Workload

_ANSWERS = ("chosen", "rejected")
_ID_COLUMNS = ("prompt_ids", "chosen_ids", "rejected_ids")


class PairTokenizing(Tokenizing):
    def size_of(self, row: Row) -> Size:
        return size_of_pair(row)

    def _prepare(self, layout: Layout, parts: Fields) -> Prepared:
        """Return the prompt, and each answer after it."""
        example = Example(layout.shape)
        if layout.is_of_tokens:
            _need_both(parts, "_ids")
            return Prepared([], example, parts=[Encoded(list_in(parts, name, int)) for name in _ID_COLUMNS])
        _need_both(parts)
        surroundings = surroundings_of(parts)
        asked_in = next((part for part in ("messages", "instruction") if part in parts), "prompt")
        if asked_in != "messages" and not any(speaker_in(parts.get(name)) for name in (asked_in, *_ANSWERS)):
            opening, *answers = _texts(parts, asked_in, surroundings, layout.runs_on)
            return Prepared([Text(opening), *map(self._ended, answers)], example)
        prompt, *wholes = map(surroundings.around, _conversations(parts, asked_in))
        for name, whole in zip(_ANSWERS, wholes, strict=True):
            self._check_turns(whole)
            _check_answer(name, whole[len(prompt) :])
        (prompt, *wholes), surroundings = self._keeping_all(prompt, wholes, surroundings)
        texts = [Text(self._chat.text(whole, surroundings), adds_special=False) for whole in wholes]
        return Prepared([self._opening(prompt, surroundings), *texts], example)

    def _finish(self, prepared: Prepared, parts: list[Encoded]) -> Row | None:
        """Return a pair's row, or None if it is left out.

        DPOTrainer cuts long answers. RewardTrainer leaves such a pair out, since a score is read at the end.
        """
        prompt, *answers = (part.ids for part in prepared.parts or parts)
        if parts:
            shared = min(shared_length(prompt, each) for each in answers)  # Tokens can merge across the prompt's end.
            prompt = prompt[:shared]
            answers = [each[shared:] for each in answers]
        self._check_vocabulary([*prompt, *itertools.chain(*answers)], [])
        room = self._workload.seq - len(prompt)
        is_scored = self._task.predicts_class
        lost = sum(max(len(answer) - room, 0) for answer in answers)
        if room <= 0 or (lost and is_scored):
            self.tally.unlabelled_rows += 1
            return None
        self.tally.note_lost(lost, sum(part.unread for part in parts[1:]))
        return pair_row(prompt, [answer[:room] for answer in answers], is_scored)


def pair_row(prompt: list[int], answers: list[list[int]], is_scored: bool) -> Row:
    """Return the columns that TRL takes. A reward model, which `is_scored`, has the prompt within each answer."""
    chosen, rejected = answers
    if is_scored:
        return {"chosen_ids": prompt + chosen, "rejected_ids": prompt + rejected}
    return {"prompt_ids": prompt, "chosen_ids": list(chosen), "rejected_ids": list(rejected)}


def full_pair(ids: list[int], workload: Workload) -> Row:
    """Return the pair that needs the most: nearly all answer, with one a token shorter, which calls for a full mask."""
    chosen = list(itertools.islice(itertools.cycle(ids), workload.seq - 1))
    rejected = chosen[:0:-1] or chosen
    return pair_row(ids[:1], [chosen, rejected], workload.task_type.predicts_class)


def size_of_pair(row: Mapping[str, Any]) -> Size:
    """Return a pair's size, in which the shorter sequence is padded to the longer."""
    lengths = [len(row.get("prompt_ids", ())) + len(row[f"{name}_ids"]) for name in _ANSWERS]
    return Size(2 * max(lengths), sum(lengths))


def _need_both(fields: Fields, ending: str = "") -> None:
    for name in (f"{answer}{ending}" for answer in _ANSWERS):
        value = fields.get(name, "")
        if value == [] or (isinstance(value, str) and value.strip() in ("", "[]")):
            raise BadRow(f"has no {name} answer. A pair needs both chosen{ending} and rejected{ending}")


def _check_answer(name: str, answer: Messages) -> None:
    if any(is_unlearned(turn) for turn in answer if turn["role"] == "assistant"):
        raise BadRow("has a turn with a weight of 0 in an answer, and a pair's answers count whole. Remove it")
    if not has_an_answer(answer):
        raise BadRow(f"has no {name} answer: the assistant's turn is empty or missing. Mend the row, or remove it")


def _texts(parts: Fields, asked_in: str, surroundings: Surroundings, runs_on: bool) -> list[str]:
    """Return the prompt, and then the whole text with each answer."""
    answers = [text_in(parts, name) for name in _ANSWERS]
    write_prompt = alpaca_prompt if asked_in == "instruction" else plain_prompt
    prompt = write_prompt(parts, surroundings)
    if not runs_on:
        prompt = set_apart(prompt, *answers)
    chosen, rejected = (prompt + answer for answer in answers)
    if not parts.get(asked_in):  # Then it is what the two share.
        prompt = chosen[: shared_length(chosen, rejected)].removesuffix(" ")
    return [prompt, chosen, rejected]


def _conversations(fields: Fields, column: str) -> list[Messages]:
    """Return the prompt's turns, and then the whole conversation with each answer."""
    chosen, rejected = (as_messages(fields, name, "assistant") for name in _ANSWERS)
    given = messages_in(fields, column) if column == "messages" else as_messages(fields, column, "user")
    if column == "instruction" and (more := text_in(fields, "input")):
        given[-1]["content"] += f"\n{more}"
    shared = chosen[: min(shared_length(chosen, rejected), len(chosen) - 1, len(rejected) - 1)]
    if not any(turn["role"] in ("user", "system") for turn in shared):
        return [given, given + chosen, given + rejected]

    # Each answer is the whole conversation. A prompt beside it repeats it, but for what comes before.
    if chosen[0] in given:
        given = given[: given.index(chosen[0])]
    elif column != "messages" and not speaker_in(fields.get(column)):
        given = []
    return [given + shared, given + chosen, given + rejected]
