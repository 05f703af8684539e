"""From a prompt to the rows that GRPO would make of it, with made-up completions of the longest length."""

import functools
import itertools
import random
from collections.abc import Callable
from typing import Any

from autofit.data.arrow import Sized
from autofit.data.examples.fields import BadRow, fields_of, is_filled, refuse_media
from autofit.data.examples.shapes import IGNORED
from autofit.data.examples.turns import Surroundings, is_messages
from autofit.data.tokenizing.chunks import Chunk
from autofit.data.tokenizing.encoding import Text, encode
from autofit.data.tokenizing.tokens import Row, Tokenizing
from autofit.errors import BadInput
from autofit.spec.workload import Workload


class PromptTokenizing(Tokenizing):
    """Reads the column `prompt` alone. The others are for the reward functions, which trials never call."""

    def needs_tokenizer(self, row: object, place: str) -> bool:
        _prompt_in(row, place)
        return True

    def rows_of(self, chunk: Chunk) -> list[Row | None]:
        texts = [self._text_of(_prompt_in(record, place), place) for place, record in chunk]
        self.tally.shape = "completions of prompts"
        self.tally.columns["prompt:prompt"] = None
        self.tally.used_tokenizer += 1
        seq = self._workload.seq
        target_seq = self._workload.target_seq or 0
        rows: list[Row | None] = []
        for (place, _), prompt in zip(chunk, encode(self._tokenizer, texts, seq), strict=True):
            length = len(prompt.ids) + prompt.unread
            if length + target_seq > seq:
                raise BadInput(
                    f"{place} has a prompt of {length:,} tokens, which GRPOTrainer does not cut. With "
                    f"target_seq={target_seq} it needs seq={length + target_seq} or more. Use that, or leave it out."
                )
            try:
                self._check_vocabulary(prompt.ids, [])
            except BadRow as problem:
                raise BadInput(f"{place} {problem}.") from None
            filler = [0] * target_seq  # Only the few rows that a sample keeps get random tokens, in `in_groups`.
            rows.append({"input_ids": prompt.ids + filler, "labels": [IGNORED] * len(prompt.ids) + filler})
        return rows

    def _text_of(self, prompt: Any, place: str) -> Text:
        if isinstance(prompt, str):
            start = self._tokenizer.bos_token
            return Text(prompt, adds_special=not (start and prompt.startswith(start)))
        try:
            return self._opening(prompt, Surroundings())
        except BadRow as problem:
            raise BadInput(f"{place} {problem}.") from None


def _prompt_in(record: object, place: str) -> Any:
    try:
        fields = fields_of(record)
    except BadRow as problem:
        raise BadInput(f"{place} {problem}.") from None
    refuse_media([name for name in fields if is_filled(fields[name])], place, False)
    prompt = fields.get("prompt")
    if not (is_filled(prompt) and (isinstance(prompt, str) or is_messages(prompt))):
        raise BadInput(f"{place} has no text or messages in a column named prompt, which GRPOTrainer needs. Add it.")
    return prompt


def in_groups(prompts: Sized, workload: Workload) -> Sized:
    """Yield each prompt's row once for every completion, shuffled within a generation as TRL shuffles them."""
    group = workload.num_generations or 1
    draw = random.Random(0)
    numbers = itertools.count()
    waiting = iter(prompts)
    while some := list(itertools.islice(waiting, max(workload.completions_made_together // group, 1))):
        rows = some * group
        draw.shuffle(rows)
        for size, fetch in rows:
            yield size, functools.partial(_with_random_completion, fetch, workload, next(numbers))


def _with_random_completion(fetch: Callable[[], Row], workload: Workload, seed: int) -> Row:
    length = workload.target_seq or 0
    prompt = fetch()["input_ids"][:-length]
    # The upper half of the vocabulary, less its end: special tokens sit at either edge.
    vocabulary = workload.vocabulary or 256
    completion = random.Random(seed).choices(range(vocabulary // 2, vocabulary * 7 // 8), k=length)
    return {"input_ids": prompt + completion, "labels": [IGNORED] * len(prompt) + completion}
