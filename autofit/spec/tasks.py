"""What a model learns to predict, and the classes of transformers and peft that go with it."""

from typing import NamedTuple


class Task(NamedTuple):
    head: str = "CausalLM"
    """As transformers' classes end."""
    peft_task: str | None = None
    is_causal: bool = False
    """Each token's label is the next one."""
    has_target: bool = False
    """A row has a second sequence, for a decoder."""
    predicts_class: bool = False
    masks_tokens: bool = False

    @property
    def auto_class(self) -> str:
        return f"AutoModelFor{self.head}"

    @property
    def trainer_class(self) -> str:
        return "Seq2Seq" * self.has_target + "Trainer"

    @property
    def arguments_class(self) -> str:
        return "Seq2Seq" * self.has_target + "TrainingArguments"

    @property
    def has_labels_in_text(self) -> bool:
        """For the others, a scan of the data makes labels up."""
        return self.is_causal or self.has_target


TASKS = {
    "causal-lm": Task("CausalLM", "CAUSAL_LM", is_causal=True),
    "seq2seq": Task("Seq2SeqLM", "SEQ_2_SEQ_LM", has_target=True),
    "classification": Task("SequenceClassification", "SEQ_CLS", predicts_class=True),
    "masked-lm": Task("MaskedLM", masks_tokens=True),
}
MULTIMODAL_CLASS = "AutoModelForImageTextToText"
