"""Rows with images or audio: their worst batch, the trainers that read them, and a plan's assumptions."""

import itertools
import random

import capped
import datasets
import own_trainers
import pytest
import tiny
import torch
import transformers

import autofit
from autofit.data.scan import scan_dataset
from autofit.errors import BadInput
from autofit.probing.probe import probe_model
from autofit.spec.settings import Settings, resolve_workload


def sample_of(rows):
    return scan_dataset("train_dataset", rows, None, None, False, lambda _: None)[0].finish(4)


@pytest.mark.parametrize(("seed", "micro_batch"), list(itertools.product(range(3), (1, 3))))
def test_some_worst_batch_has_the_tokens_and_the_pixels_of_any_real_one(seed, micro_batch):
    draw = random.Random(seed)
    rows = [
        {"input_ids": [1] * draw.randint(5, 30), "pixel_values": torch.zeros(draw.randint(1, 40), 64)}
        for _ in range(25)
    ]

    def cost(batch):
        return max(len(row["input_ids"]) for row in batch), sum(len(row["pixel_values"]) for row in batch)

    worst = [cost([kept.row for kept in batch]) for batch in sample_of(rows).worst_batches(micro_batch)]
    for tokens, pixels in map(cost, itertools.combinations(rows, micro_batch)):
        assert any(tokens <= most_tokens and pixels <= most_pixels for most_tokens, most_pixels in worst)


def test_a_sample_of_large_images_holds_few_of_them():
    image = torch.zeros(3, 512, 512)
    sample = sample_of([{"input_ids": [1] * (5 + at % 40), "pixel_values": image} for at in range(120)])
    held = {id(kept.pickled) for kept in (*sample.drawn, *sample.longest, *sample.odd_ones, *sample.front)}
    assert len(held) * image.nbytes < 64 * tiny.MIB and sample.facts.inputs.longest == 44


def test_a_broken_image_is_named_by_its_row(tmp_path):
    trainer = own_trainers.build("vision-language", rows=own_trainers.pictures(4, 48))
    rows = trainer.train_dataset.cast_column("image", datasets.Image(decode=False)).to_list()
    rows[2]["image"]["bytes"] = rows[2]["image"]["bytes"][:100]
    trainer.train_dataset = datasets.Dataset.from_list(rows).cast_column("image", datasets.Image())
    with pytest.raises(BadInput, match=r"train_dataset, row 2 cannot be read.*filter it out"):
        autofit.tune_trainer(trainer, out=tmp_path)


def classifier():
    shape = {"hidden_size": 64, "intermediate_size": 256, "num_hidden_layers": 4, "num_attention_heads": 4}
    model = transformers.ViTForImageClassification(transformers.ViTConfig(image_size=96, patch_size=4, **shape))
    return model, [{"pixel_values": torch.randn(3, 96, 96), "labels": at % 2} for at in range(16)], 24 * 24 + 1


def whisper():
    shape = {key: value for key, value in tiny.config("bart").items() if key != "model_type"}
    shape |= dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id"), 1)
    model = transformers.WhisperForConditionalGeneration(transformers.WhisperConfig(max_source_positions=750, **shape))
    labels = [[5 + at] * (3 + at) + [-100] * (17 - at) for at in range(16)]
    return model, [{"input_features": torch.randn(80, 1500), "labels": each} for each in labels], 750


@pytest.mark.slow
@pytest.mark.parametrize("make", [classifier, whisper])
def test_an_image_classifier_and_whisper_are_tuned_by_the_same_route(tuning, tmp_path, make):
    def first_gradient(tunes):
        torch.manual_seed(0)
        (model, rows, positions), kept = make(), []
        fields = capped.QUIET | {"per_device_train_batch_size": 16, "max_steps": 1, "max_grad_norm": 0}
        trainer = transformers.Trainer(model, transformers.TrainingArguments(tmp_path, **fields), train_dataset=rows)
        if tunes:
            result = autofit.tune_trainer(trainer, memory="45MiB", trials=1)
            assert not result._run.before.fits and result.best.knobs["micro_batch"] < 16
            assert result.workload.seq == positions
        trainer.create_optimizer().register_step_pre_hook(
            lambda *_: kept.extend(each.grad.flatten().clone() for each in model.parameters() if each.grad is not None)
        )
        trainer.train()
        return torch.cat(kept)

    original = first_gradient(False)
    assert (first_gradient(True) - original).norm() < 1e-4 * original.norm()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "size", "assumed"),
    [
        (
            "gemma-3-4b",
            None,
            "(1 tile of 896x896, the only size that its tower takes). Each is 4,096 patches and 256 of",
        ),
        ("qwen3.5-4b", (1024, 768), "2 images of 1024x768 pixels (not resized). Each is 3,072 patches and 768 of"),
    ],
)
def test_a_plan_says_what_it_takes_an_image_to_be(model, size, assumed):
    _, _, notes = probe_model(resolve_workload(Settings(model=model, seq=2048, images=2, image_size=size)))
    assert any(assumed in note for note in notes)


def test_images_add_to_a_plan_and_must_fit_within_seq(tmp_path):
    given = tiny.ONE_CANDIDATE | {"model": tiny.folder(tmp_path, "mistral3"), "seq": 512, "gpu": "h100"}
    text, images = (autofit.plan(out=tmp_path / "p", **given, **more).best for more in ({}, {"image_size": "256x128"}))
    assert images.peak_bytes - text.peak_bytes >= 32 * 4 * 3 * 256 * 128
    assert images.tokens_per_second < text.tokens_per_second and images.prediction.is_uncertain
    with pytest.raises(BadInput, match=r"images=4 of 256x128 come to 512 tokens.*Raise seq"):
        autofit.plan(out=tmp_path / "p", images=4, image_size="256x128", **given)
    with pytest.raises(BadInput, match="has no vision tower"):
        autofit.plan(tiny.folder(tmp_path), seq=16, images=1, out=tmp_path / "p")
