"""What a model learns to predict, and the classes of transformers and peft that go with it."""

from typing import NamedTuple


class Task(NamedTuple):
    head: str = "CausalLM"
    """How the names of transformers' classes for it end."""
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
        return "Seq2SeqTrainer" if self.has_target else "Trainer"

    @property
    def arguments_class(self) -> str:
        return "Seq2SeqTrainingArguments" if self.has_target else "TrainingArguments"

    @property
    def has_labels_in_text(self) -> bool:
        """Whether a row's text gives its labels. Otherwise a scan of the data makes them up."""
        return self.is_causal or self.has_target


TASKS = {
    "causal-lm": Task(head="CausalLM", peft_task="CAUSAL_LM", is_causal=True),
    "seq2seq": Task(head="Seq2SeqLM", peft_task="SEQ_2_SEQ_LM", has_target=True),
    "classification": Task(head="SequenceClassification", peft_task="SEQ_CLS", predicts_class=True),
    "masked-lm": Task(head="MaskedLM", masks_tokens=True),
}
MULTIMODAL_CLASS = "AutoModelForImageTextToText"
