"""Real checkpoints from the hub: a search, then training on real text."""

import pytest
import transformers
from capped import QUIET

pytestmark = [pytest.mark.slow, pytest.mark.hub]

SENTENCES = [
    "The committee postponed its decision until the spring.",
    "A cold front will bring rain to the coast on Tuesday.",
    "She tuned the old piano before the children arrived.",
    "Our train was delayed for an hour outside the station.",
]


@pytest.mark.parametrize(
    ("hub_id", "settings"),
    [
        ("HuggingFaceTB/SmolLM2-135M", {"strategy": "lora"}),
        ("google-t5/t5-small", {"strategy": "lora", "target_seq": 16}),
        ("distilbert/distilbert-base-uncased", {"strategy": "lora", "task": "classification"}),
    ],
)
def test_the_winner_trains_the_real_weights_with_a_falling_loss(hub_id, settings, search, tmp_path):
    result = search(hub_id, seq=16, batch=4, weights="real", memory="1300MiB", trials=1, micro_batch=2, **settings)
    tokenizer = transformers.AutoTokenizer.from_pretrained(hub_id)
    data = [dict(tokenizer(sentence, truncation=True, max_length=16)) for sentence in SENTENCES]
    is_classifier = "task" in settings
    data = [row | {"labels": index % 2 if is_classifier else row["input_ids"]} for index, row in enumerate(data)]
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    collator = (transformers.DataCollatorWithPadding if is_classifier else transformers.DataCollatorForSeq2Seq)(
        tokenizer
    )
    trainer = result.trainer(
        train_dataset=data, data_collator=collator, output_dir=tmp_path, max_steps=4, learning_rate=1e-3, **QUIET
    )
    before = trainer.evaluate(data)["eval_loss"]
    trainer.train()
    assert before < 7, "random weights would start near 10"
    assert trainer.evaluate(data)["eval_loss"] < 0.98 * before
