"""From examples to rows of tokens, truncated to the workload's lengths."""

import functools
import itertools
from collections.abc import Iterator
from typing import Any

from autofit.data.files import Records
from autofit.data.sample import Size
from autofit.data.shapes import IGNORED, Example, Messages, read_example
from autofit.data.sizes import size_of
from autofit.errors import BadInput, explaining_a_full_disk
from autofit.quiet import quiet_libraries
from autofit.records.trust import refuse_new_tokenizer_code
from autofit.workload.workload import Workload

MASKED_EVERY = 7
"""About the 15% of tokens that a masked language model predicts."""
_ROWS_AT_ONCE = 64

Row = dict[str, Any]


@quiet_libraries()
def load_tokenizer(workload: Workload) -> Any:
    import transformers

    refuse_new_tokenizer_code(workload)
    options = {"revision": workload.revision, "trust_remote_code": workload.trust_remote_code}
    try:
        with explaining_a_full_disk():
            tokenizer = transformers.AutoTokenizer.from_pretrained(workload.location, **options)
        # With no files, some model types give a tokenizer that knows only its special tokens.
        if len(tokenizer) > len(tokenizer.all_special_ids) + 1:
            return tokenizer
    except BadInput:
        raise
    except (OSError, ValueError, TypeError, ImportError):
        pass
    raise BadInput(
        f"The tokenizer of {workload.location} could not be loaded, and text needs it. Save it beside config.json, "
        "run `hf auth login` for a gated model, or give data with an input_ids column."
    )


class Tokenizing:
    """Counts what it truncates and leaves out, as it goes."""

    def __init__(self, workload: Workload, tokenizer: Any = None) -> None:
        self._workload, self._given_tokenizer = workload, tokenizer
        self._vocabulary = workload.config.get("text_config", workload.config).get("vocab_size")
        self.shape = ""
        self.truncated_rows = self.truncated_tokens = self.unlabelled_rows = 0

    @functools.cached_property
    def _tokenizer(self) -> Any:
        return self._given_tokenizer or load_tokenizer(self._workload)

    def rows(self, records: Records) -> Iterator[Row]:
        while chunk := [(place, read_example(row, place)) for place, row in itertools.islice(records, _ROWS_AT_ONCE)]:
            self.shape = self.shape or chunk[0][1].shape
            texts = [self._texts(example, place) for place, example in chunk]
            encoded = self._encode(texts)
            for (place, example), parts in zip(chunk, texts, strict=True):
                ids, labels = self._join(example, [next(encoded) for _ in parts], place)
                if row := self._truncated(ids, labels):
                    yield row | ({"attention_mask": example.mask[: self._workload.seq]} if example.mask else {})

    def size_of(self, row: Row) -> Size:
        return size_of(row, self._workload.task_type.has_target)

    def _encode(self, texts: list[list[tuple[str, bool]]]) -> Iterator[list[int]]:
        """Each text comes with whether it gets special tokens: a chat template has written its own."""
        flat, encoded = list(itertools.chain.from_iterable(texts)), {}
        for special in {special for _, special in flat}:
            batch = [text for text, its_special in flat if its_special == special]
            ids = self._tokenizer(batch, add_special_tokens=special, return_attention_mask=False, verbose=False)
            encoded[special] = iter(ids["input_ids"])
        return (next(encoded[special]) for _, special in flat)

    def _texts(self, example: Example, place: str) -> list[tuple[str, bool]]:
        """One text, or two: a source and its target, or a prompt alone and with its completion."""
        whole, completion, task = example.whole, example.completion, self._workload.task_type
        if example.ids is not None or not (completion or (whole.strip() if isinstance(whole, str) else whole)):
            return []
        if task.has_target:
            if not isinstance(whole, str) or not isinstance(completion, str):
                raise BadInput(f"{place} has no target. task=seq2seq needs a prompt and a completion, as text.")
            return [(whole, True), (completion, True)]
        if isinstance(whole, list):
            prompt = [] if completion is None else [(self._chat(whole, example, place, opens_reply=True), False)]
            return [*prompt, (self._chat(whole + list(completion or []), example, place), False)]  # type: ignore[arg-type]
        text = whole + str(completion or "")
        if not task.is_causal:
            return [(text, True)]
        end = self._tokenizer.eos_token or ""
        return [*([] if completion is None else [(whole, True)]), (text.removesuffix(end) + end, True)]

    def _chat(self, messages: Messages, example: Example, place: str, opens_reply: bool = False) -> str:
        if not self._tokenizer.chat_template:
            raise BadInput(
                f"{place} is a conversation, and the tokenizer of {self._workload.location} has no chat template. "
                "Use the model's instruction-tuned form, or give the rows as text."
            )
        try:
            options = {"tools": example.tools, "add_generation_prompt": opens_reply}
            return str(self._tokenizer.apply_chat_template(messages, tokenize=False, **options))
        except Exception as error:  # A template is a program, and raises what it likes.
            raise BadInput(f"{place} is refused by the model's chat template: {error}") from None

    def _join(self, example: Example, parts: list[list[int]], place: str) -> tuple[list[int], list[int]]:
        is_seq2seq = self._workload.task_type.has_target
        if example.ids is not None:
            ids, labels = example.ids, example.ids if example.labels is None else example.labels
            if (is_seq2seq and example.labels is None) or (not is_seq2seq and len(labels) != len(ids)):
                raise BadInput(f"{place} needs labels{'' if is_seq2seq else ' as long as its input_ids'}.")
        elif not parts:
            return [], []
        elif len(parts) == 1 or is_seq2seq:
            ids, labels = parts[0], parts[-1]
        else:
            prompt, ids = parts
            # Tokens can merge across the end of the prompt.
            shared = next(
                (i for i, pair in enumerate(zip(prompt, ids, strict=False)) if pair[0] != pair[1]), len(prompt)
            )
            labels = [IGNORED] * shared + ids[shared:]
        self._check_vocabulary(ids, labels, place)
        return ids, labels

    def _check_vocabulary(self, ids: list[int], labels: list[int], place: str) -> None:
        if ids and self._vocabulary:
            wrong = min(ids) if min(ids) < 0 else max(max(ids), max(labels, default=0))
            if not 0 <= wrong < self._vocabulary:
                raise BadInput(
                    f"{place} has the token {wrong}, and the model's vocabulary ends at {self._vocabulary - 1}. "
                    "Use the model's own tokenizer."
                )

    def _truncated(self, ids: list[int], labels: list[int]) -> Row | None:
        workload, is_seq2seq = self._workload, self._workload.task_type.has_target
        most_labels = workload.target_seq or workload.seq
        lost = max(len(ids) - workload.seq, 0) + (max(len(labels) - most_labels, 0) if is_seq2seq else 0)
        self.truncated_rows += lost > 0
        self.truncated_tokens += lost
        ids, labels = ids[: workload.seq], labels[:most_labels]
        if not ids or max(labels[workload.task_type.is_causal :], default=IGNORED) == IGNORED:
            self.unlabelled_rows += 1
            return None
        if workload.task_type.predicts_class:  # Which class it is changes neither memory nor time.
            return {"input_ids": ids, "labels": 0.0 if workload.num_labels == 1 else 0}
        if workload.task_type.masks_tokens and IGNORED not in labels:
            labels = [IGNORED if index % MASKED_EVERY else token for index, token in enumerate(labels)]
        return {"input_ids": ids, "labels": labels}
