"""From a row to the parts of one example, with nothing dropped that could change what is learned."""

import functools
import re
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from autofit.data.examples.advice import MOST_SHOWN, content_columns, guess, shown
from autofit.data.examples.column_names import Kind, kind_of
from autofit.data.examples.divisions import is_chosen, side_of, verdict_in
from autofit.data.examples.fields import BadRow, Fields, fields_of, is_filled
from autofit.data.examples.layouts import Layout, Layouts, has_column, value_at
from autofit.data.examples.tally import Tally
from autofit.data.examples.turns import MESSAGE_KEYS, Messages
from autofit.data.examples.unread import Unread, matters_in_a_message
from autofit.spec.columns import columns_by_part
from autofit.spec.workload import Workload

if TYPE_CHECKING:
    from autofit.data.row_shapes import RowShape

_NEEDED = ("prompt", "completion", "instruction", "input", "text", "messages", "chosen", "rejected", "input_ids")


class RowReader:
    """Reads rows under a workload's `columns`. `key` is data or eval_data."""

    def __init__(self, row_shape: "RowShape", workload: Workload, key: str) -> None:
        self.layouts = Layouts(workload.columns, row_shape.layouts)
        self._row_shape = row_shape
        self._is_evaluation = key != "data"
        self._learns_answers = row_shape.learns_answers(workload.task_type)
        self._is_task_known = workload.task is not None

    def read(self, row: object, place: str, tally: Tally) -> tuple[Layout, Fields] | None:
        """Return the row's layout and its values by part, or None if `columns` leaves the row out."""
        fields = fields_of(row)
        if self.layouts.named and not is_chosen(fields, self.layouts.named, self._is_evaluation):
            tally.unchosen_rows += 1
            return None
        layout = self.layouts.of(fields)
        others = self.layouts.other_columns(fields, layout)
        self._row_shape.refuse_other_training(others, place, is_read_here=True)
        if layout is None:
            raise self._without_a_layout(fields, tally)
        parts = self.layouts.parts_of(fields, layout)
        tally.note_row(layout, fields, others)
        if others:
            unread = Unread(layout, parts, self._learns_answers and self._is_task_known)
            self._check_others(fields, others, layout, unread)
            self._note_sides(fields, others, layout, place, tally)
            for name in others:
                if tally.divisions.wants_words_of(name) and unread.may_be_an_input(name, fields[name]):
                    tally.divisions.note_words(name, fields[name], _described(place, fields, name))
        return layout, parts

    def check_messages(self, messages: Messages, template: str, tally: Tally) -> None:
        """Refuse a key of a message that could change what is learned, unless the chat template writes it."""
        for turn in messages:
            for key in sorted(turn.keys() - MESSAGE_KEYS):
                if _is_written(key, template):
                    continue
                if matters_in_a_message(key, turn[key]):
                    ignoring = self.layouts.as_typed([f"ignore:{key}"], keeps_parts=True)
                    raise BadRow(
                        f"has a message with {key}, which is not read and could change what is learned: "
                        f"{shown(turn, [key])}. Move text into content, mark a turn that is not to be learned with "
                        f"weight: 0, or add {ignoring} to train without it"
                    )
                tally.note_unread([key])

    def _check_others(self, fields: Fields, others: list[str], layout: Layout, unread: Unread) -> None:
        if found := [name for name in others if unread.matters(name, fields[name])]:
            raise self._with_unread_columns(fields, found[:MOST_SHOWN], layout)
        if not self._has_verdicts(layout):
            return
        for name in others:
            if kind_of(name) is Kind.VERDICT and (verdict_in(fields[name]) is False or fields[name] == "negative"):
                keeping = self.layouts.as_typed([f"keep:{name}"], keeps_parts=True)
                ignoring = self.layouts.as_typed([f"ignore:{name}"], keeps_parts=True)
                raise BadRow(
                    f"has false for {name}, which may mark an answer to avoid, as in KTO's data: "
                    f"{shown(fields, [name])}. Add {keeping} to leave such rows out, or {ignoring} if it means "
                    "something else"
                )

    def _has_verdicts(self, layout: Layout) -> bool:
        """Say whether a true or false column may judge the row's answer. Beside text with no answer, it is a class."""
        return self._learns_answers and self._is_task_known and layout.shape not in ("text", "input_ids")

    def _note_sides(self, fields: Fields, others: list[str], layout: Layout, place: str, tally: Tally) -> None:
        for name, value in _with_inner_values(fields, others):
            is_class = not self._learns_answers or (name in ("label", "labels") and not self._has_verdicts(layout))
            if name in self.layouts.spoken_for or (is_class and verdict_in(value) is not None):
                continue
            tally.divisions.note(name, side_of(name, value), functools.partial(_described, place, fields, name))

    def _guess(self, fields: Fields, names: list[str], layout: Layout | None) -> list[str]:
        return guess(fields, names, layout, self._row_shape.guess_parts, self._learns_answers)

    def _with_unread_columns(self, fields: Fields, unread: list[str], layout: Layout) -> BadRow:
        read = [name for name in layout.columns if name != "chat_template_kwargs" and is_filled(value_at(fields, name))]
        order = {name: at for at, name in enumerate(fields)}
        names = sorted([*read, *unread], key=lambda name: order.get(name.partition(".")[0], 0))
        items = self._guess(fields, unread if layout.is_of_tokens else names, layout)
        ignored = [f"ignore:{name}" for name in unread]
        advice = f"{self.layouts.as_typed(ignored, keeps_parts=True)} to train without that"
        if items and not set(ignored) <= set(items):
            guessed = self.layouts.as_typed(items, keeps_parts=layout.is_of_tokens)
            advice = f"{guessed} if that is what the columns mean, or {advice}"
        return BadRow(
            f"would be read without {', '.join(unread)}, which could change what is learned: "
            f"{shown(fields, unread)}. Add {advice}"
        )

    def _without_a_layout(self, fields: Fields, tally: Tally) -> BadRow:
        columns = ", ".join(list(fields)[:MOST_SHOWN]) or "no column"
        earlier = columns_by_part(tally.columns)
        gone = [name for part in _NEEDED for name in earlier.get(part, ()) if value_at(fields, name) == ""]
        if gone:
            return BadRow(
                f"has values for {columns}, and none for {gone[0]}, which earlier rows have. Mend the row, or remove it"
            )
        names = content_columns(fields, [name for name in fields if name not in self.layouts.ignored])
        items = self._guess(fields, names, layout=None) or ["prompt:COLUMN", "completion:COLUMN"]
        guessed = self.layouts.as_typed(items, keeps_parts=False)
        problem = self._why_no_layout(fields, columns)
        return BadRow(f"{problem}: {shown(fields)}. Add {guessed} if that is what the columns mean")

    def _why_no_layout(self, fields: Fields, columns: str) -> str:
        named = {name for part, names in self.layouts.named.items() if part in _NEEDED for name in names}
        if absent := sorted(name for name in named if not has_column(fields, name)):
            return f"has no column {absent[0]}. It has {columns}"
        if problem := self._row_shape.why_incomplete({*fields, *self.layouts.named}):
            return problem
        if named:
            setting = self.layouts.as_typed([], keeps_parts=True)
            return f"has values for {columns}, and {setting} makes no whole example of them"
        return f"has values for {columns}, and which of them to learn is not known"


def _with_inner_values(fields: Fields, names: list[str]) -> Iterable[tuple[str, Any]]:
    """Yield each column's value, or those within it: a split is often under `metadata`."""
    for name in names:
        value = fields[name]
        if isinstance(value, dict):
            yield from ((f"{name}.{key}".lower(), each) for key, each in value.items() if is_filled(each))
        else:
            yield name, value


def _described(place: str, fields: Fields, name: str) -> str:
    return f"{place}: {shown(fields, [name])}"


@functools.lru_cache(maxsize=256)
def _is_written(key: str, template: str) -> bool:
    return re.search(rf"""[.'"]{re.escape(key)}\b""", template) is not None
