"""The shapes of a row: an example, a pair of answers or a prompt. Each knows its layouts, tokenizing and advice."""

import abc
from collections.abc import Collection, Mapping
from typing import Any, ClassVar

from autofit.data.arrow import Sized
from autofit.data.examples.advice import guess_example_parts, guess_pair_parts
from autofit.data.examples.fields import Fields, refuse_media, refuse_preferences
from autofit.data.examples.layouts import EXAMPLE_LAYOUTS, PAIR_LAYOUTS, Layout, Parts
from autofit.data.examples.reading import RowReader
from autofit.data.examples.tally import Tally
from autofit.data.sample import Sample
from autofit.data.stretching import with_a_full_pair, with_a_full_prompt, with_a_full_row
from autofit.data.tokenizing.as_trl_does import UsualPairReading, UsualReading
from autofit.data.tokenizing.pairs import PairTokenizing
from autofit.data.tokenizing.prompts import PromptTokenizing, in_groups
from autofit.data.tokenizing.tokens import Tokenizing
from autofit.spec.tasks import Task
from autofit.spec.workload import Workload


class RowShape(abc.ABC):
    layouts: ClassVar[tuple[Layout, ...]]
    """The usual sets of columns, from the first choice down."""
    tokenizing: ClassVar[type[Tokenizing]]
    usual_reading: ClassVar[type[UsualReading]]
    """How a framework would read the same rows by itself."""
    can_be_exported: ClassVar[bool]
    """Whether a framework can train on such rows once they are saved as tokens."""
    comes_in_steps: ClassVar[bool] = False
    """Whether `as_trained` yields together the rows that a step has, even if the trainer shuffles the data."""

    def as_trained(self, sized: Sized, workload: Workload) -> Sized:
        """Return the rows that the trainer makes of the data's own."""
        return sized

    @abc.abstractmethod
    def learns_answers(self, task: Task) -> bool:
        """Say whether a row's answers are learned, or only its text matters."""

    @abc.abstractmethod
    def guess_parts(self, fields: Fields, names: list[str], found: Parts, learns_answers: bool) -> list[str]:
        """Return `part:column` items for these columns of text, to suggest in an error."""

    @abc.abstractmethod
    def refuse_other_training(self, columns: Collection[str], place: str, is_read_here: bool = False) -> None:
        """Raise if these columns belong to another kind of training.

        `is_read_here` says that autofit makes the rows' tokens, so that `columns` could choose among them.
        """

    @abc.abstractmethod
    def lost_rows_to_length(self, tally: Tally) -> bool:
        """Say whether a higher `seq` could give the rows that were left out something to learn."""

    def why_incomplete(self, names: Collection[str]) -> str | None:
        """Return what a row with these columns and named parts lacks, if it is nearly of this shape."""
        return None

    def may_have_longer_rows(self, sample: Sample, workload: Workload) -> bool:
        """Say whether training may meet rows that are longer than any that the scan saw."""
        return sample.facts.is_sampled

    def stretched(self, sample: Sample, row: Mapping[str, Any], workload: Workload) -> Sample:
        """Return the sample with its longest row, `row`, made as long as the workload allows."""
        return with_a_full_row(sample, row, workload)


class Examples(RowShape):
    """A row is a text, a conversation, or a prompt with its completion."""

    layouts = EXAMPLE_LAYOUTS
    tokenizing = Tokenizing
    usual_reading = UsualReading
    can_be_exported = True

    def learns_answers(self, task: Task) -> bool:
        return task.has_labels_in_text  # A scan makes up the labels of a classifier or a masked model.

    def guess_parts(self, fields: Fields, names: list[str], found: Parts, learns_answers: bool) -> list[str]:
        return guess_example_parts(fields, names, found, learns_answers)

    def refuse_other_training(self, columns: Collection[str], place: str, is_read_here: bool = False) -> None:
        refuse_media(columns, place, is_read_here)
        refuse_preferences(columns, place, is_read_here)

    def lost_rows_to_length(self, tally: Tally) -> bool:
        return tally.truncated_rows > 0


class Pairs(RowShape):
    """A row is a prompt with a chosen and a rejected answer."""

    layouts = PAIR_LAYOUTS
    tokenizing = PairTokenizing
    usual_reading = UsualPairReading
    can_be_exported = False

    def learns_answers(self, task: Task) -> bool:
        return True

    def guess_parts(self, fields: Fields, names: list[str], found: Parts, learns_answers: bool) -> list[str]:
        return guess_pair_parts(fields, names, found)

    def refuse_other_training(self, columns: Collection[str], place: str, is_read_here: bool = False) -> None:
        refuse_media(columns, place, is_read_here)

    def lost_rows_to_length(self, tally: Tally) -> bool:
        return tally.truncated_rows > 0 or tally.unlabelled_rows > 0  # A pair is left out only for its length.

    def why_incomplete(self, names: Collection[str]) -> str | None:
        lacking = [answer for answer in ("chosen", "rejected") if answer not in names]
        if len(lacking) != 1:
            return None
        return f"has no {lacking[0]} answer. A pair needs both chosen and rejected"

    def may_have_longer_rows(self, sample: Sample, workload: Workload) -> bool:
        return sample.facts.is_sampled or workload.pads_rows  # Such a framework has a template of its own.

    def stretched(self, sample: Sample, row: Mapping[str, Any], workload: Workload) -> Sample:
        if "chosen_ids" in row:
            return with_a_full_pair(sample, row, workload)
        return with_a_full_row(sample, row, workload)


class Prompts(Examples):
    """A row of the data is a prompt. The trainer learns from several completions of it."""

    tokenizing = PromptTokenizing
    can_be_exported = False
    comes_in_steps = True

    def as_trained(self, sized: Sized, workload: Workload) -> Sized:
        return in_groups(sized, workload)

    def refuse_other_training(self, columns: Collection[str], place: str, is_read_here: bool = False) -> None:
        refuse_media(columns, place, is_read_here)

    def stretched(self, sample: Sample, row: Mapping[str, Any], workload: Workload) -> Sample:
        return with_a_full_prompt(sample, row, workload)


_ROW_SHAPES = {"examples": Examples(), "pairs": Pairs(), "prompts": Prompts()}


def row_shape_of(workload: Workload) -> RowShape:
    return _ROW_SHAPES[workload.trainer_kind.row_format]


def tokenizing_for(workload: Workload, tokenizer: Any = None, key: str = "data") -> Tokenizing:
    """Return what turns the workload's records into rows of tokens.

    `key` is data or eval_data, which take different rows of a file that has a column of splits.
    """
    row_shape = row_shape_of(workload)
    return row_shape.tokenizing(workload, RowReader(row_shape, workload, key), tokenizer)
