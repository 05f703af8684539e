"""What a column's name says of it. The last word counts: `model_answer` is an answer, and `answer_id` an id."""

import enum
import functools
import re


class Kind(enum.Enum):
    ANSWER = enum.auto()
    WORKING = enum.auto()
    """The reasoning that leads to an answer."""
    GIVEN = enum.auto()
    """What an answer depends on, such as a question or a passage."""
    VERDICT = enum.auto()
    """Whether a row is to be learned."""
    CATEGORY = enum.auto()
    """An id, a figure or a few words about a row. A whole sentence under such a name is something else."""
    METADATA = enum.auto()
    """About a row, however long it is."""
    UNKNOWN = enum.auto()


_MEASURES = "id score rating reward rank count num n len length"
_WORDS = {
    Kind.ANSWER: "answer answerkey response completion output solution reply target tgt summary highlight translation "
    "gold truth assistant generation chosen rejected",
    Kind.WORKING: "reasoning rationale explanation cot thought thinking",
    Kind.GIVEN: "prompt instruction question query problem input context passage article document paragraph sentence "
    "premise hypothesis evidence hint text content body choice option ending system history message conversation "
    "dialogue dialog",
    Kind.VERDICT: "label correct accepted approved good desirable keep valid verdict thumb feedback liked helpful",
    Kind.CATEGORY: f"{_MEASURES} idx index uuid hash source src category subcategory topic subject domain type task "
    "genre class tag keyword name dataset file model lang language locale date time timestamp at created updated "
    "version level difficulty token size turn row column unnamed number seed info intent",
    Kind.METADATA: "meta metadata url uri link path filename license licence author annotator username citation "
    "embedding",
}
_KINDS = {word: kind for kind, words in _WORDS.items() for word in words.split()}


def words_of(name: str) -> list[str]:
    """Return the words of a name, without its numbers or a plural's s."""
    words = re.findall("[a-z]+", name.lower())
    return [word[:-1] if word.endswith("s") and word[:-1] in _KINDS else word for word in words]


@functools.lru_cache(maxsize=2**16)
def kind_of(name: str) -> Kind:
    words = words_of(name)
    if words[:1] == ["kto"]:
        return Kind.VERDICT
    if words[:1] in (["id"], ["lang"], ["language"], ["date"]):
        return Kind.CATEGORY
    if name in ("a", "b", "c", "d"):  # The options of a multiple-choice question.
        return Kind.GIVEN
    last = next((word for word in reversed(words) if len(word) > 1), "")  # option_a is an option.
    kind = _KINDS.get(last, Kind.UNKNOWN)
    if words[:1] in (["is"], ["has"]) and kind is not Kind.VERDICT:
        return Kind.UNKNOWN
    return kind


def is_a_measure(name: str) -> bool:
    """Say whether a number under this name describes a text, as `score_chosen` and `len_prompt` do."""
    return not set(words_of(name)).isdisjoint(_MEASURES.split())
