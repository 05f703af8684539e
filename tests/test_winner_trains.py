"""A confirmed winner trains: as pasted, in the user's own Trainer, and after rows of mixed length."""

import json
import random
import re
import resource
from dataclasses import replace

import capped
import peft
import pytest
import tiny
import torch
import transformers
from capped import QUIET
from tiny import MIB, ONE_CANDIDATE, PLAIN

import autofit
from autofit.cli import main
from autofit.devices import host
from autofit.devices.types import DeviceFacts
from autofit.errors import BadInput
from autofit.searching.space import Space
from autofit.spec.facts import SearchContext
from autofit.spec.knobs.request import read_request
from autofit.spec.settings import resolve_workload
from autofit.values import GIB

LEAN = PLAIN | {"method": "lora", "loss": "chunked", "micro_batch": 2, "checkpointing": "non-reentrant"}


@pytest.mark.slow
def test_the_printed_code_trains_under_a_cap_that_only_the_chunked_loss_fits(search, elsewhere, tmp_path):
    # The logits of 2 x 512 tokens take 1024 * 16384 * 4 bytes, 64 MiB, and the stock loss holds three of them.
    model = tiny.folder(tmp_path, vocab_size=16384)
    result = search(model, seq=512, batch=4, memory="110MiB", checkpoint_layers="all", **LEAN)
    rows = tiny.token_rows([512, 300, 512, 40] * 2)
    run = elsewhere(capped.train_as_pasted, 110 * MIB, str(result), tmp_path, rows, max_steps=2)
    assert not run["ran_out"] and run["rows"] == [4, 4]


@pytest.mark.slow
def test_a_confirmation_counts_the_heap_that_short_rows_leave_and_the_tokenizer(search, elsewhere, tmp_path):
    model = tiny.folder(tmp_path, **tiny.DEEP | {"num_hidden_layers": 4})
    tiny.tokenizer().save_pretrained(model)
    draw, data = random.Random(0), tmp_path / "rows.jsonl"
    lengths = [511] + [min(int(draw.lognormvariate(4, 1)) + 2, 511) for _ in range(119)]
    data.write_text("".join(json.dumps({"text": tiny.words(length)}) + "\n" for length in lengths))
    result = search(model, seq=512, batch=4, data=data, eval_data=data, **ONE_CANDIDATE)
    assert result.best.breakdown.data_bytes > 0
    fields = {"max_steps": 14, "eval_strategy": "steps", "eval_steps": 13}
    run = elsewhere(capped.train_as_pasted, result.best.peak_bytes + 2 * MIB, str(result), tmp_path, **fields)
    assert not run["ran_out"] and len(run["peaks"]) == 14


@pytest.fixture(scope="module")
def lora_winner(module_search, tmp_path_factory):
    model = tiny.folder(tmp_path_factory.mktemp("model"))
    tiny.model().save_pretrained(model)
    pins = LEAN | {"autocast": "bf16", "checkpoint_layers": 2, "adapter_dtype": "fp32"}
    return module_search(model, seq=32, batch=4, **pins)


def own_trainer(tmp_path, model, kind=transformers.Trainer, **parts):
    args = transformers.TrainingArguments(tmp_path, use_cpu=True, max_steps=2, learning_rate=0.01, **QUIET)
    rows = tiny.token_rows([32] * 8)
    return kind(model, args, train_dataset=rows, eval_dataset=rows, **parts)


def adapted(model, **changes):
    options = {"r": 16, "lora_alpha": 32, "target_modules": "all-linear", "task_type": "CAUSAL_LM"}
    return peft.get_peft_model(model, peft.LoraConfig(**options | changes))


@pytest.mark.slow
def test_a_trainer_of_ones_own_gets_the_whole_winner(lora_winner, tmp_path):
    trainer = own_trainer(tmp_path, adapted(tiny.model()))
    trainer.evaluate()  # accelerate has now prepared the model, for fp32.
    assert lora_winner.apply(trainer) is trainer
    seen = []
    head = trainer.model.get_output_embeddings()

    def watched_forward(hidden):  # A hook on the head would turn the chunked loss off.
        logits = type(head).forward(head, hidden)
        seen.append((logits.dtype, logits.shape[:-1]))
        return logits

    head.forward = watched_forward
    trainer.train()
    assert {dtype for dtype, _ in seen} == {torch.bfloat16} and (2, 32) not in {shape for _, shape in seen}
    assert [layer.gradient_checkpointing for layer in trainer.model.get_base_model().model.layers].count(True) == 2
    assert (trainer.args.gradient_accumulation_steps, trainer.state.epoch, trainer.args.learning_rate) == (2, 1, 0.01)


@pytest.mark.parametrize(
    ("model", "complaint"),
    [
        (tiny.model, "method=full, not lora"),
        (lambda: adapted(tiny.model().bfloat16()), "dtype=bf16, not fp32"),
        (lambda: adapted(tiny.model(), r=17), "more or larger adapters"),
        (lambda: adapted(tiny.model(), lora_dropout=0.1), "lora_dropout=0.1"),
    ],
)
@pytest.mark.slow
def test_another_model_is_refused_with_code_that_loads_the_right_one(model, complaint, lora_winner, tmp_path):
    trainer = own_trainer(tmp_path, model())
    with pytest.raises(BadInput, match=complaint) as refusal:
        lora_winner.apply(trainer)
    assert trainer.args.gradient_accumulation_steps == 1
    scope = {"transformers": transformers, "peft": peft}
    exec(re.sub(r"(?m)^  ", "", str(refusal.value).partition("or:\n")[2]), scope)
    lora_winner.apply(own_trainer(tmp_path, scope["model"]))


@pytest.mark.slow
def test_a_loss_of_ones_own_is_refused_where_the_winner_has_no_logits(lora_winner, tmp_path):
    class Own(transformers.Trainer):
        def compute_loss(self, model, inputs, **_):
            return model(inputs["input_ids"]).logits.mean()

    with pytest.raises(BadInput, match=r"Own\.compute_loss needs the logits"):
        lora_winner.apply(own_trainer(tmp_path, adapted(tiny.model()), Own))


@pytest.mark.slow
def test_apply_corrects_a_classifiers_accumulation(search, tmp_path):
    result = search(tiny.folder(tmp_path, "bert"), task="classification", seq=8, batch=4, **ONE_CANDIDATE)
    rows = [row | {"labels": number % 2} for number, row in enumerate(tiny.token_rows([8] * 4))]

    def gradient_norm(change):
        fields = QUIET | {"logging_strategy": "steps", "logging_steps": 1, "per_device_train_batch_size": 4}
        args = transformers.TrainingArguments(tmp_path, use_cpu=True, max_steps=1, **fields)
        model = tiny.model("bert", "AutoModelForSequenceClassification")
        trainer = change(transformers.Trainer(model, args, train_dataset=rows))
        trainer.train()
        return trainer.state.log_history[0]["grad_norm"]

    assert gradient_norm(result.apply) == pytest.approx(gradient_norm(lambda trainer: trainer), rel=1e-4)


@pytest.mark.slow
def test_a_winner_that_cannot_hold_a_mask_is_not_exported_to_a_framework_that_pads(search, tmp_path, capsys):
    # Each of the three layers keeps a mask of 3072 x 3072 floats, 36 MiB.
    model = tiny.folder(tmp_path, max_position_embeddings=4096)
    result = search(model, seq=3072, batch=1, memory="110MiB", **ONE_CANDIDATE)
    assert main(["export", str(result.folder), "to=axolotl"]) == 2
    assert "No setting that a file for axolotl can express" in " ".join(capsys.readouterr().err.split())
    assert main(["export", str(result.folder), "to=json"]) == 0


@pytest.mark.slow
def test_a_search_from_such_a_frameworks_file_needs_room_for_the_mask(search, tmp_path):
    config = tmp_path / "axolotl.yml"
    model = tiny.folder(tmp_path, max_position_embeddings=4096)
    config.write_text(f"base_model: {model}\nsequence_len: 3072\nmicro_batch_size: 1\ngradient_accumulation_steps: 1\n")
    pins = {"checkpointing": "none", "autocast": "none", "dtype": "fp32", "attention": "sdpa", "trials": 1}
    with pytest.raises(autofit.NothingFits) as nothing:
        search(None, from_config=config, memory="110MiB", **pins)
    assert "padded batch" in nothing.value.result.trials[0].reason


@pytest.mark.parametrize(
    ("room", "processes", "reason", "kept"),
    [
        ({"disk_bytes": 10 * GIB}, 1, "in bf16 needs 13.5 GiB of disk", {"lora", "lisa-lora", "qlora"}),
        ({"host_bytes": 12 * GIB}, 1, "in bf16 needs 13.5 GiB of host memory to save", {"lora", "lisa-lora", "qlora"}),
        ({"host_bytes": 40 * GIB}, 4, "under FSDP needs 54.0 GiB of host memory", {"full", "lora", "qlora"}),
    ],
)
def test_only_what_the_host_cannot_save_or_load_is_left_out(room, processes, reason, kept, runner):
    request = read_request({"model": "mistral-7b", "seq": 512, "processes": processes})  # 7.24e9 weights.
    found = runner.probe(resolve_workload(request.settings))
    card = DeviceFacts(kind="cuda", name="card", available_bytes=500 * GIB, fp32_flops=1e13, half_flops=1e14)
    facts = {"workload": found.workload, "model": found.model, "device": replace(card, **room)}
    space = Space(request, SearchContext(**facts, budget_bytes=500 * GIB))
    assert set(space.methods) == kept and all(recipe.parallel != "fsdp" for recipe in space.recipes)
    assert reason in " ".join(space.left_out)


def test_the_limit_of_an_enclosing_cgroup_binds(tmp_path):
    for group, limit in (("job", 1000), ("job/step", "max")):
        (tmp_path / group).mkdir()
        (tmp_path / group / "memory.max").write_text(f"{limit}\n")
        (tmp_path / group / "memory.stat").write_text("anon 300\nfile 500\n")
    (tmp_path / "cgroup").write_text("0::/job/step\n")
    (tmp_path / "mountinfo").write_text(f"35 24 0:30 / {tmp_path} rw shared:9 - cgroup2 cgroup2 rw\n")
    assert list(host.room_in_cgroups(tmp_path)) == [700]


def room_under_an_address_limit(extra):
    import psutil

    limit = psutil.Process().memory_info().vms + extra
    resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
    return host.available_bytes()


def test_ulimit_v_binds(elsewhere):
    assert elsewhere(room_under_an_address_limit, 500 * MIB) == pytest.approx(500 * MIB, rel=0.02)


def test_qlora_leaves_a_classifiers_head_unquantized_so_that_it_can_train(search, tmp_path):
    pins = ONE_CANDIDATE | {"method": "qlora", "adapter_dtype": "fp32", "double_quant": False}
    assert search(tiny.folder(tmp_path, "bert"), task="classification", seq=8, batch=1, **pins).best.confirmed
