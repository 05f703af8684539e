"""`objective=grpo` in a search, a plan and a config."""

import json
import re

import config_files
import pytest
import rollouts
import tiny
import torch
import trl
import yaml
from config_files import AXOLOTL, TRL

import autofit
from autofit.api.requests import request_from
from autofit.api.scanning import with_data
from autofit.cli import main
from autofit.devices.gpus import gpu_catalogue
from autofit.errors import BadInput
from autofit.predict.cards import device_like
from autofit.predict.formula.generation import GenerationFormula
from autofit.probing.probe import probe_model
from autofit.records.file import read_run, save_run
from autofit.records.trial import RolloutSizes
from autofit.spec.facts import SearchContext
from autofit.spec.knobs import Candidate
from autofit.spec.settings import resolve_workload

GRPO = {"objective": "grpo", "seq": 32, "target_seq": 8, "num_generations": 4, "batch": 8}
FILE = TRL + (
    "reward_funcs: [not_installed.reward]\nnum_generations: 4\nmax_completion_length: 16\nbeta: 0.04\n"
    "per_device_train_batch_size: 4\ngradient_accumulation_steps: 2\ntemperature: 0.7\n"
)


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tiny.folder(tmp_path)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("model")
    tiny.model(**rollouts.SMALL).save_pretrained(path)
    tiny.tokenizer().save_pretrained(path)
    return path


@pytest.mark.parametrize(
    ("given", "advice"),
    [
        ({"batch": 6}, "Use batch=4 or 8, or num_generations=3"),
        ({"num_generations": None, "batch": 4}, "num_generations=8. Use batch=8, or num_generations=4"),
        ({"target_seq": None}, "Add target_seq=16"),
        ({"target_seq": 32}, "Use seq=64"),
        ({"generation_batch_size": 12}, "Use generation_batch_size=16"),
        ({"seq": "max"}, "List lengths"),
        ({"objective": "sft"}, "num_generations is for objective=grpo"),
        ({"objective": "rloo"}, "RLOOTrainer.*tune_trainer"),
    ],
)
def test_settings_that_cannot_work_say_what_to_type(given, advice):
    with pytest.raises(BadInput, match=advice):
        request_from({"model": "tiny-llama", **GRPO, **given})


def scanned(folder, rows, **given):
    settings = request_from({"model": folder, "data": rows, **GRPO, **given}).settings
    return with_data(resolve_workload(settings), settings)


def test_a_step_of_the_sample_has_whole_groups_on_the_prompts_tokens(folder):
    rows = [row | {"answer": "for the reward"} for row in rollouts.prompts(8)]
    workload, inputs = scanned(folder, rows)
    prompts = {tuple(tiny.tokenizer()(row["prompt"])["input_ids"]) for row in rows}
    assert (workload.data.rows, workload.data.inputs.longest) == (8 * 4, max(map(len, prompts)) + 8)

    step = [tuple(kept.row["input_ids"]) for kept in inputs.sample.steps(8, 1)[0]]
    beginnings = [ids[:-8] for ids in step]
    assert set(beginnings) <= prompts
    assert [beginnings.count(each) for each in set(beginnings)] == [4, 4]
    assert len(set(step)) == 8


def test_a_conversation_is_as_long_as_its_template_makes_it(folder):
    prompt = [{"role": "user", "content": tiny.words(5)}]
    workload, _ = scanned(folder, [{"prompt": prompt}])
    ids = tiny.tokenizer().apply_chat_template(prompt, add_generation_prompt=True, return_dict=True)["input_ids"]
    assert workload.data.inputs.longest == len(ids) + 8


def test_a_prompt_is_never_cut_and_never_missing(folder):
    with pytest.raises(BadInput, match=r"prompt of 20 tokens.*needs seq=28"):
        scanned(folder, list(rollouts.prompts(2)), seq=24)
    with pytest.raises(BadInput, match="column named prompt"):
        scanned(folder, [{"question": tiny.words(3)}])


@pytest.mark.parametrize(("model_type", "dtype"), [("llama", "fp32"), ("llama", "bf16"), ("gpt2", "fp32")])
def test_the_cache_is_as_large_as_a_real_one(tmp_path, model_type, dtype):
    settings = request_from({"model": tiny.folder(tmp_path, model_type), **GRPO}).settings
    workload, facts, _ = probe_model(resolve_workload(settings), optimizers=())
    context = SearchContext(workload=workload, model=facts, device=device_like(gpu_catalogue()["h100"]), budget_bytes=1)
    formula = GenerationFormula(Candidate(dtype=dtype), context)

    model = tiny.model(model_type).to({"fp32": torch.float32, "bf16": torch.bfloat16}[dtype]).eval()
    options = {"min_new_tokens": 3, "max_new_tokens": 3, "use_cache": True, "return_dict_in_generate": True}
    cache = model.generate(torch.full((5, 10), 7), pad_token_id=0, **options).past_key_values
    real = sum(layer.keys.nbytes + layer.values.nbytes for layer in cache.layers)
    assert formula.cache_bytes(rows=5, tokens=10 + 3 - 1) == real  # The last token is never fed back.


def test_trls_file_is_read_without_importing_its_rewards():
    settings = config_files.request_for(FILE + "steps_per_generation: 4\n", seq=48).settings
    read = (settings.objective, settings.target_seq, settings.num_generations, settings.beta)
    assert read == ("grpo", 16, 4, 0.04)
    assert (settings.effective_batch, settings.generation_batch_size) == (8, 16)
    assert config_files.request_for(FILE + "max_prompt_length: 24\n").settings.seq == 40


@pytest.mark.parametrize(
    ("text", "given", "advice"),
    [
        (FILE, {}, "how long a prompt can be.*seq=528"),
        (FILE + "use_vllm: true\n", {"seq": 48}, "use_vllm asks for generation in vLLM.*tune_trainer"),
        (FILE + "reward_model_name_or_path: judge\n", {"seq": 48}, "a reward model"),
        (FILE + "loss_type: bnpo\n", {"seq": 48, "micro_batch": "2,4"}, "splits cannot be compared"),
        (AXOLOTL + "rl: grpo\n", {}, "trainer of its own.*objective=grpo"),
        (AXOLOTL + "rl: grpo\n", {"objective": "grpo"}, "only from TRL's configs"),
    ],
)
def test_what_a_config_cannot_have_measured_is_refused_by_name(text, given, advice):
    with pytest.raises(BadInput, match=advice):
        config_files.request_for(text, **given)


def test_an_export_with_another_split_generates_as_many(capsys):
    request = config_files.request_for(FILE + "steps_per_generation: 4\n", seq=48)
    text, _ = config_files.export(capsys, request, "settings_only=true", micro_batch=2)
    before, after = yaml.safe_load(FILE), yaml.safe_load(text)
    changed = {key: value for key, value in after.items() if before.get(key) != value and "checkpointing" not in key}
    assert changed == {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 4, "generation_batch_size": 16}


def test_a_winner_that_generates_in_pieces_is_not_exported(capsys, tmp_path):
    name = config_files.run_of(config_files.request_for(FILE, seq=48))
    run = read_run(name)
    sizes = RolloutSizes(completions=8, tokens=48, generation_batch=4, scoring_batch=4)
    save_run(run.model_copy(update={"best": run.best.model_copy(update={"rollout": sizes})}), tmp_path / name)
    assert main(["export", name]) == 2
    assert "generated 4 at a time" in " ".join(capsys.readouterr().err.split())


@pytest.mark.slow
def test_a_plan_counts_the_cache_and_generations_time():
    result = autofit.plan(
        "mistral-7b", **GRPO | {"seq": 2048, "target_seq": 1536, "batch": 128}, gpu="rtx-4090", rows=100, method="lora"
    )
    best = result.best
    generation = best.prediction.generation
    # Mistral caches 128 KiB a token, so the 128 completions would take 32 GiB, and the card has 24.
    assert generation.cache_bytes == generation.at_once * 2048 * 128 * 1024
    assert generation.at_once < 128
    assert best.needed_bytes == max(generation.needed_bytes.values()) <= result.budget_bytes
    assert best.prediction.is_uncertain
    # No token comes faster than 14.5 GB of weights can be read, at the card's 1,008 GB/s.
    assert generation.seconds > 128 / generation.at_once * 1536 * 14.4 / 1008
    steps = 100 * 4 / 128
    assert best.run_seconds == pytest.approx(steps * (generation.seconds + generation.training_seconds))
    assert re.search("maybe.*Generation's time.*no GPU run has checked", " ".join(str(result).split()))


@pytest.mark.slow
def test_a_search_trains_as_trl_does_by_every_way(folder, tmp_path):
    (tmp_path / "prompts.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rollouts.prompts()))
    pinned = {"method": "full", "micro_batch": 2, "attention": "sdpa", "batching": "fixed"}
    pinned |= {"checkpointing": "non-reentrant", "checkpoint_layers": "all", "recompute": "layer"}
    result = autofit.search(folder, **GRPO, **pinned, beta=0.1, data="prompts.jsonl", device="cpu", memory="2GiB")
    assert result.best.rollout.completions == 8
    with pytest.raises(BadInput, match="Pass reward_funcs="):
        result.trainer(train_dataset=rollouts.prompts())
    with pytest.raises(BadInput, match="reward model"):
        result.trainer(reward_funcs="judge", train_dataset=rollouts.prompts())
    with pytest.raises(BadInput, match="Arguments alone"):
        result.training_arguments()

    fields = {"max_steps": 2, "learning_rate": 1e-3, "adam_epsilon": 1e-3, "report_to": "none", "save_strategy": "no"}
    parts = {"reward_funcs": rollouts.Reward(), "train_dataset": rollouts.prompts()}

    def own(**changes):
        split = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 4}
        usual = {"num_generations": 4, "max_completion_length": 8, "beta": 0.1, "use_cpu": True, "bf16": False}
        args = trl.GRPOConfig("own", **split | usual | fields | changes)
        return trl.GRPOTrainer(str(folder), args=args, **parts)

    def trained(trainer):
        trainer.train()
        return torch.cat([weight.detach().flatten() for weight in trainer.model.parameters()])

    with pytest.raises(BadInput, match="Search again with generation_batch_size=16"):
        result.apply(own(generation_batch_size=16))
    start = torch.cat([weight.detach().flatten() for weight in result.model().parameters()])
    expected = trained(own())
    assert (expected - start).abs().max() > 1e-4
    torch.testing.assert_close(trained(result.trainer(**parts, **fields)), expected, atol=1e-5, rtol=0)
    torch.testing.assert_close(trained(result.apply(own())), expected, atol=1e-5, rtol=0)

    printed = str(result)[str(result).index("import autofit") :].replace("num_train_epochs=1", "max_steps=1")
    names = {"reward": rollouts.Reward(), "dataset": rollouts.prompts()}
    exec(printed, names)
    assert names["trainer"].state.global_step == 1
