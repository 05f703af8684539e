"""A reader of the docs at toy size: the files and objects that examples take for granted, and a way to run them.

An example runs as it is written. Only its size changes: a model's name finds a tiny model in the working folder, and
`toy_search` and `toy_plan` cut the work once the example's own keys have been read.
"""

import json
import re
import shutil
from pathlib import Path

import tiny

import autofit
from autofit.api.requests import request_from
from autofit.cli import main
from autofit.records.folder import RUNS_FOLDER, folder_stem
from autofit.spec.knobs.request import is_spelling_of
from autofit.spec.source import catalogue

SEQ = 32
BATCH = 8
PINNED = {"recompute": "layer", "mlp": "whole", "lora_forward": "stock", "loss": "standard", "batching": "fixed"}
PINNED |= {"attention": "sdpa", "optim": "adamw_torch_fused", "checkpointing": "non-reentrant", "offload": False}
"""Knobs that are held at one value, unless the example names them."""
OTHER_MODELS = ("HuggingFaceTB/SmolLM2-135M-Instruct",)
"""The hub ids in the docs that the catalogue lacks. Any other unknown name is a misspelling."""
OWN_ARCHITECTURE = ("mixtral", "gemma3")
"""These types get a tiny model of their own kind, for their experts or their tower. The others get a Llama."""


def _chat(number):
    question, answer = tiny.words(4 + number % 5, number), tiny.words(3 + number % 7, 2 * number)
    return {"messages": [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]}


def _squad(number):
    return {"context": tiny.words(12, number), "question": tiny.words(4), "answers": {"text": [tiny.words(2, number)]}}


ROWS = {"chats.jsonl": _chat, "held-out.jsonl": _chat, "squad.parquet": _squad}
CONFIGS = {
    "axolotl.yml": "base_model: smollm2-135m\nsequence_len: 64\nadapter: lora\nlora_r: 8\nlora_alpha: 16\n"
    "lora_target_linear: true\nbf16: false\nlearning_rate: 0.0002\nwarmup_steps: 2\n",
    "sft.yaml": "model_name_or_path: smollm2-135m\ndatasets:\n  - path: json\n    data_files: chats.jsonl\n"
    "max_length: 32\nbf16: false\nper_device_train_batch_size: 2\n",
}


def lay_out(folder):
    """Put the models, data and configs that a page may name in a folder."""
    import datasets

    for name, row in ROWS.items():
        rows = [row(number) for number in range(40)]
        if name.endswith(".parquet"):
            datasets.Dataset.from_list(rows).to_parquet(folder / name)
        else:
            (folder / name).write_text("".join(f"{json.dumps(each)}\n" for each in rows))
    for name, text in CONFIGS.items():
        (folder / name).write_text(text)
    tiny.tokenizer().save_pretrained(folder / "my-tokenizer")

    types = dict.fromkeys(OTHER_MODELS, "llama")
    for name, entry in catalogue().items():
        types[name] = types[entry["hub_id"]] = entry["config"]["model_type"]
    for name, model_type in types.items():
        architecture = model_type if model_type in OWN_ARCHITECTURE else "llama"
        saved = folder / f"tiny-{architecture}"
        if not saved.exists():
            tiny.model(architecture).save_pretrained(saved)
            tiny.tokenizer().save_pretrained(saved)
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).symlink_to(saved)


def toy_plan(given):
    """Return a plan with fewer candidates to trace. Its lengths and cards cost little, and stay as they are."""
    request_from(given)  # It refuses what the page got wrong.
    return request_from(_with_fewer_candidates(given))


def toy_search(given):
    """Return a search at toy size. It is saved in the folder that the full-size search would have."""
    settings = request_from(given).settings  # It refuses what the page got wrong.
    toy = {"device": "cpu", "trials": 1, "memory": None}
    if not settings.from_config:  # The files in CONFIGS are small already.
        toy |= {"seq": SEQ, "effective_batch": min(settings.effective_batch, BATCH)}
    if not settings.out:
        toy["out"] = Path(RUNS_FOLDER, f"{folder_stem(settings.model)}-{settings.seq}")
        shutil.rmtree(toy["out"], ignore_errors=True)  # An earlier example's.
    kept = {key: value for key, value in given.items() if not any(is_spelling_of(name, key) for name in toy)}
    return request_from(_with_fewer_candidates(kept) | toy)


def _with_fewer_candidates(given):
    if "from_config" in given:  # A file allows few.
        return given
    unnamed = [name for name in PINNED if not any(is_spelling_of(name, key) for key in given)]
    return given | {name: PINNED[name] for name in unnamed}


class Session(dict):
    """The variables of one page's Python. It makes those that stand for the reader's own when they are first used."""

    def __missing__(self, name):
        import transformers

        if name == "autofit":
            self[name] = autofit
        elif name == "dataset":
            self[name] = tiny.token_rows([SEQ] * 8)
        elif name == "trainer":
            args = transformers.TrainingArguments("out", per_device_train_batch_size=2, use_cpu=True)
            self[name] = transformers.Trainer(tiny.model(), args, train_dataset=self["dataset"])
        elif name == "my_trainer":  # One that the page's result can be applied to.
            result = self["result"]
            batch = result.workload.effective_batch
            args = transformers.TrainingArguments("out", per_device_train_batch_size=batch, use_cpu=True)
            self[name] = transformers.Trainer(result.model(), args, train_dataset=self["dataset"])
        else:
            raise KeyError(name)
        return self[name]


def run(example, session, saved_run):
    """Run an example in the working folder. A run that it names, and that no earlier one made, is `saved_run()`."""
    for name in re.findall(rf"\bRUN\b|{RUNS_FOLDER}/[\w.-]+", example.text):
        if not Path(name).exists():
            shutil.copytree(saved_run(), name)
    if example.is_python:
        padding = "\n" * example.line  # So that a traceback has the page's own line.
        exec(compile(padding + example.text, example.page, "exec"), session)
    elif len(example.arguments) == 1:  # A sentence names a command.
        assert exit_status([*example.arguments, "--help"]) == 0
    else:
        assert exit_status(example.arguments) == 0


def exit_status(arguments):
    try:
        return main(arguments)
    except SystemExit as ending:  # From --help.
        return ending.code
