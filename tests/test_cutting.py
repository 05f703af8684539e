"""A part that is cut from a collated batch is what the collator makes of those rows, or has the same loss."""

import copy
import random
import types

import own_trainers
import pytest
import tiny
import torch
import transformers
from PIL import Image
from trl.trainer import dpo_trainer, kto_trainer, sft_trainer

from autofit.spec.workload import Workload
from autofit.step.cutting import cutters_for
from autofit.step.pair_regrouping import PairRegrouper
from autofit.step.regrouping import Regrouper

IMAGE = 307
"""The first token that is added to the tiny tokenizer."""
VIDEO = 308
WITH_IMAGES = types.SimpleNamespace(image_token_id=IMAGE, video_token_id=VIDEO)


def cutters(config=None, **settings):
    workload = Workload(**{"model": "tiny", "seq": 16} | settings)
    first = (PairRegrouper if workload.objective == "dpo" else Regrouper)(workload.task_type, 0)
    return cutters_for(first, workload, types.SimpleNamespace(config=config))


def cut(batches, size, among=None, **settings):
    """Return the batches' rows in batches of `size`, or None if no cutter takes them."""
    for cutter in among or cutters(**settings):
        if rows := cutter.rows_of(batches):
            return [cutter.padded(part) for part in parts_of(rows, size)]
    return None


def parts_of(rows, size):
    return [rows[start : start + size] for start in range(0, len(rows), size)]


def assert_same(batches, expected):
    assert [type(batch) for batch in batches] == [type(batch) for batch in expected]
    torch.testing.assert_close([dict(batch) for batch in batches], [dict(batch) for batch in expected], rtol=0, atol=0)


def summed_loss(model, batches):
    with torch.no_grad():
        losses = [model(**batch, use_cache=False).loss * batch["labels"][:, 1:].ne(-100).sum() for batch in batches]
    return float(sum(losses))


def flattening(**options):
    return transformers.DataCollatorWithFlattening(**options)


def trls(**options):
    return sft_trainer.DataCollatorForLanguageModeling(pad_token_id=0, **options)


@pytest.mark.parametrize("size", [1, 2, 5])
@pytest.mark.parametrize(
    "collate",
    [
        flattening(),
        flattening(position_ids_start=2),
        flattening(return_flash_attn_kwargs=True, return_seq_idx=True),
        flattening(return_position_ids=False, return_seq_idx=True),
        trls(padding_free=True),
    ],
)
def test_flattened_batches_are_cut_and_merged_by_sequence(collate, size):
    rows = tiny.token_rows([5, 1, 1, 9, 3, 7])
    assert_same(cut([collate(rows[:3]), collate(rows[3:])], size), [collate(part) for part in parts_of(rows, size)])


def test_the_padding_of_a_flattened_batch_is_no_row():
    rows = tiny.token_rows([5, 9, 3])
    whole = trls(padding_free=True, pad_to_multiple_of=32)(rows)
    assert_same(cut([whole], 1), [trls(padding_free=True)([row]) for row in rows])


def test_a_flattened_batch_whose_sequences_predict_each_other_stays_whole():
    whole = flattening(separator_id=2)(tiny.token_rows([5, 9]))
    assert_same(cut([whole], 1), [whole])


def packed_rows():
    lengths = [[9, 7], [5, 5, 4], [13], [6, 6]]
    rows = tiny.token_rows(map(sum, lengths))
    return [row | {"seq_lengths": each} for row, each in zip(rows, lengths, strict=True)]


@pytest.mark.parametrize("size", [1, 3])
def test_a_packed_row_is_as_many_sequences_as_seq_holds(size):
    rows = packed_rows()
    collate = trls(padding_free=True)
    parts = cut([collate(rows)], size, packing=True, padding_free=True, trainer="trl")
    assert_same(parts, [collate(part) for part in parts_of(rows, size)])


@pytest.mark.parametrize(("layer", "is_one_line"), [("full_attention", False), ("linear_attention", True)])
def test_single_packed_rows_are_merged_as_trl_lays_them_out_for_the_model(layer, is_one_line):
    rows = packed_rows()
    collate = trls(padding_free=is_one_line)
    config = types.SimpleNamespace(layer_types=[layer])
    assert_same(cut([collate([row]) for row in rows], 4, config=config, packing=True, trainer="trl"), [collate(rows)])


def test_packed_rows_in_lines_keep_their_loss():
    whole = trls()(packed_rows())
    parts = cut([whole], 3, packing=True, trainer="trl")
    assert_same(parts[:1], [trls()(packed_rows()[:3])])
    assert parts[1]["cu_seq_lens_q"][:5].tolist() == [0, 6, 12, 16, 16]
    model = tiny.model(num_hidden_layers=1)
    assert summed_loss(model, parts) == pytest.approx(summed_loss(model, [whole]), rel=1e-6)


def tokenizer_with(**special):
    tokenizer = tiny.tokenizer()
    tokenizer.add_special_tokens({"additional_special_tokens": ["<image>", "<video>", *special.values()]})
    for name, token in {"image_token": "<image>", **special}.items():
        setattr(tokenizer, name, token)
        setattr(tokenizer, f"{name}_id", tokenizer.convert_tokens_to_ids(token))
    return tokenizer


def picture_rows(counts, between=" ", mark="<image>"):
    draw = random.Random(0)
    rows = []
    for place, count in enumerate(counts):
        sizes = [(draw.choice([16, 24, 40]), draw.choice([16, 32, 48])) for _ in range(count)]
        images = [Image.frombytes("RGB", size, draw.randbytes(3 * size[0] * size[1])) for size in sizes]
        rows.append({"images": images, "text": f"w1 {between.join([mark] * count)} {tiny.words(3 + 2 * place, place)}"})
    return rows


def collator_of(processor):
    def collate(rows):
        images = [row["images"] for row in rows]
        texts = [row["text"] for row in rows]
        batch = processor(images=images if any(images) else None, text=texts, padding=True, return_tensors="pt")
        batch["labels"] = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
        return batch

    return collate


SIXTEEN = {"size": {"shortest_edge": 16}, "crop_size": {"height": 16, "width": 16}}
TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
TOWER |= {"image_size": 16, "patch_size": 8}


def llava():
    images = transformers.CLIPImageProcessorPil(**SIXTEEN)
    return transformers.LlavaProcessor(images, tokenizer_with(), 8, "default", num_additional_image_tokens=1)


def gemma3():
    images = transformers.Gemma3ImageProcessorPil(size={"height": 16, "width": 16})
    tokenizer = tokenizer_with(boi_token="<boi>", eoi_token="<eoi>")
    return transformers.Gemma3Processor(images, tokenizer, image_seq_length=4)


def qwen():
    """Qwen2VLProcessor needs torchvision for its videos, so this joins its image processor and a tokenizer."""
    pixels = transformers.Qwen2VLImageProcessorPil(patch_size=4, size={"shortest_edge": 64, "longest_edge": 4096})
    tokenizer = tokenizer_with()

    def process(images, text, **options):
        media = pixels([image for row in images for image in row], return_tensors="pt") if images else {}
        counts = iter(media["image_grid_thw"].prod(1) // 4) if images else None
        expanded = []
        for line in text:
            start, *rest = line.split("<image>")
            expanded.append(start + "".join("<image>" * int(next(counts)) + part for part in rest))
        return transformers.BatchFeature({**tokenizer(expanded, **options), **media})

    return process


COUNTS = [(1, 1, 1), (2, 0), (0, 1, 2), (3, 1, 0, 2)]


@pytest.mark.parametrize("between", ["", " w2 "])
@pytest.mark.parametrize("counts", COUNTS)
@pytest.mark.parametrize(("make", "mark"), [(llava, "<image>"), (gemma3, "<boi>"), (qwen, "<image>")])
def test_each_row_keeps_its_own_images(make, mark, counts, between):
    collate = collator_of(make())
    rows = picture_rows(counts, between, mark)
    for size in (1, 2):
        assert_same(cut([collate(rows)], size, config=WITH_IMAGES), [collate(part) for part in parts_of(rows, size)])


def test_batches_with_images_are_merged():
    collate = collator_of(qwen())
    rows = picture_rows((1, 0, 2, 1))
    parts = cut([collate(rows[:2]), collate(rows[2:])], 3, config=WITH_IMAGES)
    assert_same(parts, [collate(rows[:3]), collate(rows[3:])])


@pytest.mark.parametrize("counts", [(0, 0, 0), (1, 0, 2)])
def test_videos_and_positions_with_three_axes_go_with_their_rows(counts):
    def collate(rows):
        batch = collator_of(qwen())(rows)
        batch["input_ids"][batch["input_ids"] == IMAGE] = VIDEO
        if "pixel_values" in batch:
            batch["pixel_values_videos"] = batch.pop("pixel_values")
            batch["video_grid_thw"] = batch.pop("image_grid_thw")
        positions = batch["attention_mask"].cumsum(1) * batch["attention_mask"]
        batch["position_ids"] = torch.stack([positions, 2 * positions, 3 * positions])
        return batch

    rows = picture_rows(counts)
    assert_same(cut([collate(rows)], 2, config=WITH_IMAGES), [collate(rows[:2]), collate(rows[2:])])


def llava_next():
    grids = [[16 * rows, 16 * columns] for rows in (1, 2) for columns in (1, 2)]
    images = transformers.LlavaNextImageProcessorPil(**SIXTEEN, image_grid_pinpoints=grids)
    processor = transformers.LlavaNextProcessor(images, tokenizer_with(), 8, "default", num_additional_image_tokens=1)
    config = transformers.LlavaNextConfig(
        vision_config=TOWER,
        text_config=tiny.config(num_hidden_layers=1),
        image_token_index=IMAGE,
        image_grid_pinpoints=grids,
    )
    return processor, transformers.LlavaNextForConditionalGeneration(config)


def idefics3():
    images = transformers.Idefics3ImageProcessorPil(size={"longest_edge": 32}, max_image_size={"longest_edge": 16})
    processor = transformers.Idefics3Processor(images, tokenizer_with(), image_seq_len=4)
    text = tiny.config(num_hidden_layers=1, vocab_size=400)
    config = transformers.Idefics3Config(
        vision_config=TOWER, text_config=text, image_token_id=IMAGE, scale_factor=1, pad_token_id=0
    )
    return processor, transformers.Idefics3ForConditionalGeneration(config)


@pytest.mark.parametrize("counts", COUNTS)
@pytest.mark.parametrize("make", [llava_next, idefics3])
def test_images_in_padded_tiles_keep_their_loss(make, counts):
    torch.manual_seed(0)
    processor, model = make()
    collate = collator_of(processor)
    rows = picture_rows(counts, " w2 ")
    parts = cut([collate(rows)], 1, config=model.config)
    assert len(parts) == len(rows)
    for part, row in zip(parts, rows, strict=True):
        alone = collate([row])
        assert part.keys() == alone.keys() and torch.equal(part["input_ids"], alone["input_ids"])
        assert summed_loss(model, [part]) == pytest.approx(summed_loss(model, [alone]), rel=1e-6)


def test_images_of_unknown_lengths_that_touch_are_not_shared_out():
    processor, model = llava_next()
    assert cut([collator_of(processor)(picture_rows((2, 1, 0), between=""))], 1, config=model.config) is None


def test_a_column_that_could_go_with_the_images_or_with_the_rows_is_not_cut():
    whole = collator_of(llava())(picture_rows((2, 0)))
    assert cut([{**whole, "weights": torch.tensor([1.0, 2.0])}], 1, config=WITH_IMAGES) is None
    assert cut([{"document": whole}], 1, config=WITH_IMAGES) is None


def test_audio_as_wide_as_the_text_is_not_trimmed_with_it():
    text = transformers.DataCollatorForSeq2Seq(tiny.tokenizer())(tiny.token_rows([4, 8]))
    text["input_ids"][:, 1] = 5
    audio = torch.randn(2, 8, 30)
    parts = cut([{**text, "input_features": audio}], 1, config=types.SimpleNamespace(audio_token_id=5))
    assert torch.equal(torch.cat([part["input_features"] for part in parts]), audio)


def test_a_pair_keeps_both_its_answers_and_their_images():
    def collate(rows):
        batch = dpo_trainer.DataCollatorForVisionPreference(llava())(copy.deepcopy(rows))
        batch["input_ids"] *= batch["attention_mask"]  # It pads with two different tokens.
        batch["margin"] = torch.tensor([float(len(row["chosen"])) for row in rows])
        return batch

    rows = [
        {"images": row["images"], "prompt": row["text"], "chosen": tiny.words(2 + at), "rejected": tiny.words(5 - at)}
        for at, row in enumerate(picture_rows((2, 0, 1)))
    ]
    parts = cut([collate(rows)], 2, config=WITH_IMAGES, objective="dpo")
    assert_same(parts, [collate(rows[:2]), collate(rows[2:])])


def test_a_copy_of_a_cutter_outlasts_the_next_batch():
    with_images = collator_of(llava())(picture_rows((1, 1)))
    other = {**with_images, "weights": torch.ones(2), "use_cache": False}
    for settings in ({}, {"objective": "dpo"}):
        cutter = next(each for each in cutters(WITH_IMAGES, **settings) if each.rows_of([with_images]))
        rows = cutter.rows_of([with_images])
        kept = copy.copy(cutter)
        assert cutter.rows_of([other])
        assert_same([kept.padded(rows)], [with_images])


def images_with_classes(count):
    return [{"pixel_values": torch.randn(3, 4, 4), "label": place % 2} for place in range(count)]


def speech(count):
    return [{"input_features": torch.randn(5, 9), "labels": torch.arange(4) + place} for place in range(count)]


def choices(count):
    return [{"input_ids": torch.randint(9, (4, 6)), "label": place % 4} for place in range(count)]


@pytest.mark.parametrize("make", [images_with_classes, speech, choices])
def test_tensors_that_go_by_row_are_sliced_and_merged(make):
    collate = transformers.default_data_collator
    rows = make(7)
    assert_same(cut([collate(rows[:4]), collate(rows[4:])], 5), [collate(rows[:5]), collate(rows[5:])])


def test_batches_of_other_shapes_are_not_merged():
    assert cut([{"pixel_values": torch.zeros(2, 3, size, size)} for size in (4, 8)], 4) is None


def test_a_second_text_is_not_trimmed_by_the_first_ones_mask():
    rows = [
        {"prompt_ids": [7], "completion_ids": [8] * own, "KL_completion_ids": [9] * other, "label": True}
        for own, other in ((2, 5), (5, 2))
    ]
    whole = kto_trainer.DataCollatorForUnpairedPreference(pad_token_id=0)(rows)
    assert_same(cut([whole], 1), [{name: values[at : at + 1] for name, values in whole.items()} for at in (0, 1)])


def test_a_nested_batch_keeps_its_structure():
    def collate(places):
        texts = [tiny.words(3, place) for place in places]
        numbers = torch.tensor(places)
        query = tiny.tokenizer()(texts, return_tensors="pt")
        return {"query": query, "views": (numbers, -numbers), "texts": texts, "scale": torch.tensor(2.0), "mode": "a"}

    [part, _] = cut([collate([0, 1, 2]), collate([3, 4, 5])], 4)
    expected = collate([0, 1, 2, 3])
    assert (part.pop("texts"), part.pop("mode")) == (expected.pop("texts"), expected.pop("mode"))
    assert isinstance(part["query"], transformers.BatchEncoding) and isinstance(part["views"], tuple)
    assert_same([part], [expected])


@pytest.mark.parametrize(
    "rest", [{"input_ids": torch.ones(3, 5, dtype=torch.int64)}, {"pixel_values": torch.ones(3, 5)}]
)
def test_what_only_seems_to_go_by_row_is_not_cut(rest):
    assert cut([rest | {"similarity": torch.eye(3)}], 1) is None
    assert cut([rest | {"views": [torch.ones(3, 2)] * 3}], 1) is None

    among = cutters()
    assert cut([rest | {"boxes": torch.ones(7, 4)}], 1, among) is None
    assert cut([rest | {"boxes": torch.ones(3, 4)}], 1, among) is None
    assert len(cut([rest | {"boxes": torch.ones(3, 4)}], 1)) == 3


def test_a_vision_trainers_own_batch_is_cut():
    trainer = own_trainers.build("vision-language", rows=own_trainers.pictures(3, 72))
    whole = trainer.data_collator(list(trainer.train_dataset))
    parts = cut([whole], 2, config=trainer.model.config)
    assert len(parts) == 2
    assert summed_loss(trainer.model, parts) == pytest.approx(summed_loss(trainer.model, [whole]), rel=1e-5)
