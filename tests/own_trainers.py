"""Trainers as users build them, on pairs, images and audio. Each of `CASES` takes its whole batch at once."""

import random
import tempfile

import capped
import tiny

CASES = ("dpo-lora", "dpo-second-model", "reward", "vision-language")
BATCH = 8
SHAPE = {"hidden_size": 128, "intermediate_size": 512, "num_hidden_layers": 4, "head_dim": 32}
TEMPLATE = (
    "{% for m in messages %}{{ m.role }} {% for part in m.content %}"
    "{{ '<image>' if part.type == 'image' else part.text }} {% endfor %}</s> {% endfor %}"
)


def pairs(count=32, longest=250, seed=0):
    """Most are short and a few long, as real ones are."""
    draw = random.Random(seed)
    lengths = [longest, *(min(int(draw.lognormvariate(0, 0.7) * longest / 4) + 9, longest) for _ in range(count - 1))]
    return [
        {
            "prompt": tiny.words(n // 3, at) + " ",
            "chosen": tiny.words(n - n // 3, n),
            "rejected": tiny.words(n // 3, 7 * n),
        }
        for at, n in enumerate(lengths)
    ]


def pictures(count=32, largest=192, seed=0):
    from PIL import Image

    draw, rows = random.Random(seed), []
    for at in range(count):
        size = [largest if at == 1 else draw.randint(largest // 6, 2 * largest // 3) for _ in range(2)]
        turns = [("user", tiny.words(5, at)), ("assistant", tiny.words(draw.randint(4, 60), 3 * at))]
        image = Image.frombytes("RGB", size, draw.randbytes(3 * size[0] * size[1]))
        rows.append({"image": image, "messages": [{"role": role, "content": text} for role, text in turns]})
    return rows


def vision_language_model():
    """LLaVA-NeXT, which cuts an image into as many tiles as it takes, and its processor."""
    import transformers

    tokenizer, grids = tiny.tokenizer(), [[64 * rows, 64 * columns] for rows in (1, 2) for columns in (1, 2, 3)]
    tokenizer.add_special_tokens({"additional_special_tokens": ["<image>"]})
    tiles = {"size": {"shortest_edge": 64}, "crop_size": {"height": 64, "width": 64}, "image_grid_pinpoints": grids}
    images = transformers.LlavaNextImageProcessorPil(**tiles)
    processor = transformers.LlavaNextProcessor(
        images, tokenizer, 8, "default", TEMPLATE, num_additional_image_tokens=1
    )
    tower = {"hidden_size": 128, "intermediate_size": 512, "num_hidden_layers": 4, "num_attention_heads": 2}
    config = transformers.LlavaNextConfig(
        vision_config=tower | {"image_size": 64, "patch_size": 8},
        text_config=tiny.config(**SHAPE),
        image_token_index=tokenizer.convert_tokens_to_ids("<image>"),
        image_grid_pinpoints=grids,
    )
    transformers.set_seed(0)
    return transformers.LlavaNextForConditionalGeneration(config), processor


def build(case, device="cpu", rows=None, **fields):
    import datasets
    import peft
    import torch
    import trl

    fields = {"per_device_train_batch_size": BATCH, "gradient_checkpointing": False, "bf16": False} | fields
    fields = capped.QUIET | {"output_dir": tempfile.gettempdir(), "use_cpu": device == "cpu", "max_steps": 8} | fields
    if case == "vision-language":
        model, processor = vision_language_model()
        data = datasets.Dataset.from_list(rows or pictures())
        return trl.SFTTrainer(model, trl.SFTConfig(max_length=None, **fields), None, data, processing_class=processor)
    rows = rows or pairs()
    if case == "kto":
        rows = [{"prompt": r["prompt"], "completion": r["chosen"], "label": at % 2 == 0} for at, r in enumerate(rows)]
    data = {"train_dataset": datasets.Dataset.from_list(rows), "processing_class": tiny.tokenizer()}
    if case == "reward":
        model = tiny.model("llama", "AutoModelForSequenceClassification", num_labels=1, **SHAPE)
        return trl.RewardTrainer(model, trl.RewardConfig(**fields), **data)
    if case == "dpo-lora":
        adapters = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False, task_type="CAUSAL_LM")
        return trl.DPOTrainer(tiny.model(**SHAPE), args=trl.DPOConfig(**fields), peft_config=adapters, **data)
    model, reference = tiny.model(**SHAPE), tiny.model(**SHAPE)
    if case == "kto":
        return trl.KTOTrainer(model, reference, trl.KTOConfig(**fields), **data)
    reference.lm_head.weight.data += 0.01 * torch.randn_like(reference.lm_head.weight)
    return trl.DPOTrainer(model, reference, trl.DPOConfig(**fields), **data)


def train(case, memory_bytes, change=None, device="cpu", **fields):
    """Under a cap. `change` is the line that a user adds. The report has the first step's gradient too."""
    import torch
    import transformers

    build(case, device, rows=(pictures if case == "vision-language" else pairs)(2, 40), max_steps=1).train()  # Imports.
    cap, kept = capped.Cap(memory_bytes, device), {}

    class KeepGradient(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, args, state, control, model, **_):
            if not state.global_step:  # Every 97th entry, which takes next to nothing of the cap.
                parts = [each.grad.flatten()[::97] for each in model.parameters() if each.grad is not None]
                kept["gradient"] = torch.cat(parts).cpu().numpy()

    def build_and_change():
        trainer = build(case, device, max_grad_norm=0, **fields)
        kept["result"] = change and change(trainer)
        trainer.add_callback(KeepGradient)
        return trainer

    return cap.train(build_and_change) | kept
