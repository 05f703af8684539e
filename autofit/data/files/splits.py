"""Which split a name speaks of, and which split is wanted. The words are those of `datasets`, and a few more."""

import re
from collections.abc import Collection

from autofit.errors import BadInput

TRAIN = "train"
_SPELLINGS = {"training": TRAIN, "testing": "test", "evaluation": "eval", "heldout": "holdout"}
_FAMILIES = (
    (TRAIN, "training", "trn"),
    ("validation", "valid", "val", "dev", "validate"),
    # A set with both `eval` and `test` keeps the second for the very end.
    ("eval", "test", "testing", "evaluation", "holdout", "heldout", "evals", "tests", "tst", "devtest"),
)
"""Training, validation and test, each with its most usual word first."""
_IS_FOR_TRAINING = {word: TRAIN in family for family in _FAMILIES for word in family}


def splits_in(name: str) -> set[str]:
    """Return the splits that a name has as whole words: Train-01, myTestSet and devset have one, and latest none."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name)
    spaced = f"{spaced} {re.sub('(?<=[A-Z])(?=[A-Z][a-z])', ' ', spaced)}".lower()  # DEVset, and SFTTrain.
    words = re.findall("[a-z]+", re.sub(r"(?<=h[eo]ld)[-_ ](?=out)", "", spaced))
    stems = {re.sub("(data)?(set)?$", "", word, count=1) for word in words}
    if words[:1] != ["tests"]:  # blood_tests is a topic.
        stems.discard("tests")
    if "trainval" in stems:
        stems |= {TRAIN, "val"}
    return {_SPELLINGS.get(word, word) for family in _FAMILIES for word in family if word in stems}


def is_for_training(word: str) -> bool | None:
    """Say whether a split's name is that of training. Return None unless the word is exactly a split's name."""
    return _IS_FOR_TRAINING.get(word.strip().lower())


def wanted_words(key: str, split: str | None) -> list[str]:
    """Return the names of the splits that will do, from the best down."""
    train, validation, test = _FAMILIES
    if split is None:
        return list(train if key == "data" else validation + test)
    word = _SPELLINGS.get(split.lower(), split.lower())
    return [word, *next((family for family in _FAMILIES if word in family), ())]


def choose_split(key: str, source: str, names: Collection[str], split: str | None) -> str:
    if split in names:
        return str(split)
    for word in wanted_words(key, split):
        found = [name for name in names if name.lower() == word]
        if not found:
            found = [name for name in names if splits_in(name) == {word}]
        if key == "data" and len(found) > 1:
            raise BadInput(f"{source} has several splits named as {word}. Use split={' or '.join(found)}.")
        if found:
            return found[0]
    # The hub calls a set's only split `train`, even if it was made for evaluation.
    if split is None and len(names) == 1 and (key != "data" or not splits_in(*names)):
        return next(iter(names))
    if key == "data":
        raise BadInput(f"{source} has no split {split or TRAIN}. Use split={' or '.join(names)}.")
    raise BadInput(
        f"{key}={source} has no validation or test split, only {', '.join(names)}. Name the held-out rows themselves."
    )
