"""`autofit plan`, and the prediction that a search starts from."""

import io
import json
import shlex
from dataclasses import replace

import config_files
import pytest
import tiny
import torch
from config_files import AXOLOTL, TRL
from rich.console import Console
from transformers import Trainer, TrainingArguments

import autofit
from autofit.api.context import search_context
from autofit.api.plan import plan_in_place_of_search
from autofit.api.prior import predictor_for
from autofit.api.requests import request_from
from autofit.cli import main
from autofit.devices.gpus import gpu_catalogue
from autofit.errors import BadInput
from autofit.predict.cards import device_like, gpu_like
from autofit.predict.planning.predictor import predict
from autofit.predict.tracing.tracer import Tracer
from autofit.records.file import read_run
from autofit.report.accounts.plan_command import search_command
from autofit.report.html.page import render_page
from autofit.report.terminal.saved_run import print_run
from autofit.searching.space import Space
from autofit.spec.knobs import Candidate
from autofit.spec.knobs.request import read_request
from autofit.spec.settings import resolve_workload
from autofit.trainers.random_rows import RandomRows

GIB = 2**30
QUICK = {"seq": 32, "batch": 2, "gpu": "t4", **tiny.ONE_CANDIDATE}
LEAN = {"micro_batch": 1, "checkpointing": "none"}
UNTRACEABLE = """
import transformers
class Config(transformers.LlamaConfig):
    model_type = "branching"
class Model(transformers.LlamaForCausalLM):
    config_class = Config
    def forward(self, *args, **kwargs):
        if self.lm_head.weight.sum() > 1e9:
            raise ValueError
        return super().forward(*args, **kwargs)
"""


@pytest.fixture(scope="module")
def compared(tmp_path_factory):
    settings = {"method": "full,lora,qlora", "gpu": "h200,rtx-3060,rtx-4090", "dtype": "bf16", "autocast": "none"}
    return autofit.plan("mistral-7b", seq=2048, adapter_dtype="bf16", out=tmp_path_factory.mktemp("plan"), **settings)


@pytest.mark.slow
def test_the_smallest_card_for_each_method_is_the_one_that_arithmetic_gives(compared):
    """7.2 billion weights: 4 GiB in 4 bits, 13.5 GiB in bf16, and at least 41 GiB to train them all."""
    smallest = {method: trial.prediction.card for method, trial in compared.best_by_method().items()}
    assert smallest == {"full": "h200", "lora": "rtx-4090", "qlora": "rtx-3060"}
    assert compared.best == compared.best_by_method()["qlora"] == compared.best_for(gpu="rtx-3060")
    assert compared.best_for(gpu="rtx-4090", method="full") is None
    assert all(trial.peak_bytes <= trial.prediction.budget_bytes for trial in compared.trials if trial.fits)


@pytest.mark.slow
def test_each_card_has_its_own_frontier(compared):
    assert {trial.prediction.card for trial in compared.frontier()} == {"rtx-3060", "rtx-4090", "h200"}


@pytest.mark.slow
def test_everything_in_a_plan_is_marked_predicted_and_it_hands_out_nothing(compared):
    saved = json.loads((compared.folder / "result.json").read_text())
    assert (saved["format"], saved["evidence"]) == (1, "predicted")
    assert {(trial["evidence"], trial["confirmed"]) for trial in saved["trials"]} == {("predicted", False)}
    assert "Nothing was measured" in str(compared) and "predicted" in repr(compared)
    assert "predicted" in compared.plot("knobs").layout.title.text
    assert "Predicted" in compared.plot().layout.title.text and "predicted" in compared.plot("memory").layout.title.text
    for build in (compared.training_arguments, compared.model, compared.callbacks, compared.trainer):
        with pytest.raises(BadInput, match="is a prediction"):
            build()


@pytest.mark.slow
def test_show_prints_a_plan_within_80_columns_and_writes_its_page(compared):
    run, screen = read_run(compared.folder), io.StringIO()
    print_run(run, compared.folder.relative_to(compared.folder.parent), Console(file=screen, width=80))
    assert "on rtx-4090:" in screen.getvalue() and max(map(len, screen.getvalue().splitlines())) <= 80
    assert "PREDICTED for mistral-7b" in render_page(run, compared.folder)


def printed_search(text):
    """Its settings, as a shell would hand them over."""
    printed = text.partition("To confirm ")[2].partition(":\n")[2].partition("\n\n")[0].replace("\\\n", "")
    program, command, *pairs = shlex.split(printed)
    assert (program, command) == ("autofit", "search") and "\n" not in printed
    return dict(pair.split("=", 1) for pair in pairs)


def test_the_printed_search_names_the_savings_that_the_prediction_needs():
    knobs = {"checkpointing": "non-reentrant", "checkpoint_layers": "all", "offload": True, "mlp": "tiled"}
    command = search_command(read_request({"model": "llama-3.1-8b", "seq": 50000}), Candidate(**knobs)).split()
    assert {"offload=true", "mlp=tiled"} <= set(command)
    assert not [pair for pair in command if pair.startswith(("compile", "kernels", "recompute"))]


@pytest.mark.slow
def test_the_printed_search_measures_exactly_the_predicted_best(tmp_path):
    (home := tmp_path / "it's a $model").mkdir()
    given = {"seq": 32, "batch": 6, "lora_r": 4, "memory": "8GiB", "headroom": "10%", "strategy": "lora"}
    result = autofit.plan(tiny.folder(home), gpu="rtx-4090", out=tmp_path / "plan", **given)
    request = read_request(printed_search(str(result)))
    assert request.settings == read_request({"model": tiny.folder(home), **given}).settings
    assert request.named.items() <= {knob: (value,) for knob, value in result.best.knobs.items()}.items()
    assert {"method", "micro_batch", "checkpointing", "optim", "dtype", "loss"} <= set(request.named)
    assert result.budget_bytes == int(0.9 * 8 * GIB)


@pytest.mark.slow
def test_show_keeps_the_printed_search_whole_in_a_narrow_terminal(compared):
    screen = io.StringIO()
    print_run(read_run(compared.folder), compared.folder, Console(file=screen, width=16))
    command = str(compared).partition("run this on rtx-3060:\n")[2].partition("\n\n")[0]
    assert command.count("\n") > 1 and command in screen.getvalue()


@pytest.fixture
def model_here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tiny.tokenizer().save_pretrained(tiny.folder(tmp_path))
    for name, length in (("short.jsonl", 9), ("long.jsonl", 30)):
        config_files.write(json.dumps({"text": tiny.words(length)}) + "\n", name)
    return "tiny-llama"


@pytest.mark.slow
def test_the_printed_search_keeps_what_overruled_the_file_even_at_its_default(model_here):
    text = TRL + "use_peft: true\nlora_r: 4\nmax_length: 32\ndatasets: [{path: json, data_files: short.jsonl}]\n"
    given = {"lora_r": 16, "data": "none", "micro_batch": 1, "accumulation": 3, "processes": 2}
    result = autofit.plan(from_config=config_files.write(text), gpu="h100", **given)
    settings = request_from(printed_search(str(result))).settings
    assert (settings.lora_r, settings.data, settings.effective_batch, settings.processes) == (16, None, 6, 2)
    assert result.best.knobs["parallel"] == "ddp" and result.best.prediction.is_uncertain


@pytest.mark.slow
def test_a_files_flash_attention_is_planned_on_the_cards_that_have_it(model_here):
    """Also where the batch leaves no room for the file's own micro-batch."""
    text = AXOLOTL + "sequence_len: 64\nmicro_batch_size: 2\nsample_packing: true\nflash_attention: true\n"
    result = autofit.plan(from_config=config_files.write(text), batch=1, gpu="t4,h100", **LEAN)
    on_t4, on_h100 = (result.best_for(gpu=card) for card in ("t4", "h100"))
    assert (on_t4.knobs["attention"], on_h100.knobs["attention"]) == ("sdpa", "flash_attention_2")
    assert "Note: t4: The file asks for flash attention" in str(result)


@pytest.mark.slow
def test_packed_rows_without_flash_attention_must_fit_with_their_mask(model_here):
    """Each of the 3 layers keeps a mask of 8,192 squared bf16 entries: 384 MiB, in about 200 to spare."""
    text = AXOLOTL + "sequence_len: 8192\nsample_packing: true\n"
    given = {"gpu": "h100", "memory": "1280MiB", "attention": "sdpa", "checkpointing": "none", "method": "lora"}
    with pytest.raises(autofit.NothingFits, match="masks and gaps") as failure:
        autofit.plan(from_config=config_files.write(text), allocator="default", **given)
    [trial] = failure.value.result.trials
    assert trial.peak_bytes < failure.value.result.budget_bytes and "with a padded batch" in trial.reason


@pytest.mark.slow
def test_the_files_own_settings_are_no_surer_than_the_rest(model_here):
    result = autofit.plan(from_config=config_files.write(TRL + "max_length: 32\n"), gpu="h100", **LEAN)
    assert "and may fit on h100" in " ".join(str(result).split())


@pytest.mark.parametrize(
    ("given", "is_sure"),
    [
        ({"processes": 2, "parallel": "ddp"}, True),
        ({"processes": 2, "parallel": "fsdp"}, False),
        ({"data": "long.jsonl", "eval_data": "short.jsonl"}, True),
        ({"data": "short.jsonl", "eval_data": "long.jsonl"}, False),
    ],
)
@pytest.mark.slow
def test_a_fit_that_rests_on_what_was_not_traced_is_uncertain(given, is_sure, model_here, capsys):
    result = autofit.plan(model_here, **QUICK | given)
    assert result.best.prediction.is_uncertain != is_sure
    assert read_request(printed_search(str(result))).named["micro_batch"] == (1,)
    assert result.best.breakdown.gradients_bytes < 2 * 2**20  # Twice 152,000 fp32 weights, and none of NCCL's.
    assert main(["show", str(result.folder)]) == 0
    assert ("(uncertain)" in " ".join(capsys.readouterr().out.split())) != is_sure


@pytest.mark.slow
def test_a_plan_says_why_a_method_is_missing(model_here):
    result = autofit.plan(model_here, **QUICK | {"method": "full,lisa", "processes": 2, "parallel": "ddp"})
    assert "Note: LISA changes which weights train" in str(result)


@pytest.mark.slow
def test_when_nothing_fits_the_plan_exits_3_and_keeps_the_figures(tmp_path, capsys):
    pins = "method=full dtype=bf16 autocast=none"
    assert main(f"plan model=llama-2-70b seq=512 gpu=h100 {pins} out={tmp_path} --json".split()) == 3
    output = capsys.readouterr()
    saved = json.loads(output.out)
    assert saved["best"] is None and "does not fit on h100" in output.err
    assert saved["trials"][0]["peak_bytes"] > 6 * 68.9e9


def test_a_small_plan_predicts_a_fit_that_holds_at_least_its_weights(model_here):
    best = autofit.plan(model_here, **QUICK).best
    assert (best.evidence, best.fits, best.prediction.card) == ("predicted", True, "t4")
    assert best.breakdown.weights_bytes == pytest.approx(sum(p.nbytes for p in tiny.model().parameters()), rel=0.02)


@pytest.mark.slow
def test_a_plan_leaves_the_random_state_and_an_existing_trainer_alone(tmp_path):
    result = autofit.plan(tiny.folder(tmp_path), out=tmp_path / "first", **QUICK)
    model = tiny.model()
    args = TrainingArguments(tmp_path / "out", use_cpu=True, max_steps=1, report_to="none", save_strategy="no")
    trainer = Trainer(model, args, train_dataset=RandomRows(result.workload, model.config, 8))
    before = torch.get_rng_state()
    autofit.plan(tiny.folder(tmp_path, "bart", dropout=0.1), out=tmp_path / "second", **QUICK | {"method": "lora"})
    assert torch.equal(torch.get_rng_state(), before)
    assert trainer.train().global_step == 1


@pytest.mark.slow
def test_a_plan_and_a_search_never_share_a_folder(search, tmp_path):
    model, settings = tiny.folder(tmp_path), {key: value for key, value in QUICK.items() if key != "gpu"}
    measured = search(model, **settings)
    saved = (measured.folder / "result.json").read_bytes()
    with pytest.raises(BadInput, match="not a plan"):
        autofit.plan(model, out=measured.folder, **QUICK)
    assert (measured.folder / "result.json").read_bytes() == saved
    planned = autofit.plan(model, out=tmp_path / "plan", **QUICK)
    with pytest.raises(BadInput, match="Name another folder"):
        search(model, out=planned.folder, **settings)


@pytest.mark.slow
def test_in_place_of_a_search_a_plan_says_so_even_when_nothing_fits(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    request = read_request({"model": "llama-2-70b", "seq": 512, **tiny.ONE_CANDIDATE})
    result = plan_in_place_of_search(request, "There is no GPU here.")
    assert "There is no GPU here." in capsys.readouterr().err
    assert result.best is None and "does not fit on any card, even b200" in " ".join(str(result).split())
    assert result.folder.name == "llama-2-70b-512-plan"


@pytest.mark.parametrize(
    ("given", "advice"),
    [({"compile": True}, "Use compile=false"), ({"device": "cpu"}, "name a card"), ({"dtype": "bf16"}, "has no bf16")],
)
def test_what_cannot_be_planned_is_refused_with_the_reason(given, advice, tmp_path):
    with pytest.raises(BadInput, match=advice):
        autofit.plan(tiny.folder(tmp_path), out=tmp_path / "plan", **QUICK | given)
    assert not (tmp_path / "plan").exists()


def space_on_an_a100(runner, **given):
    request = read_request({"seq": 2048, "batch": 8, "strategy": "lora", "adapter_dtype": "bf16"} | given)
    found = runner.probe(resolve_workload(request.settings))
    found = replace(found, device=device_like(gpu_catalogue()["a100-40gb"]))
    return request, Space(request, search_context(found, 30 * GIB, allow_spill=False))


@pytest.mark.slow
def test_the_cost_table_comes_from_a_worker_and_is_close_to_the_exact_prediction(runner):
    request, space = space_on_an_a100(runner, model="llama-3.2-1b")
    expect, context = predictor_for(runner, request, space).expect, space.context
    assert all(min(expect(space.leanest(recipe))[:2]) > 0 for recipe in space.recipes)
    knobs = {"dtype": "bf16", "autocast": "none", "attention": "sdpa", "checkpointing": "non-reentrant"}
    for loss in ("standard", "chunked"):
        recipe = next(r for r in space.recipes if (knobs | {"loss": loss}).items() <= r.knobs().items())
        candidate = recipe.with_knobs(micro_batch=2, accumulation=4, checkpoint_layers=9)
        exact = predict(Tracer(context.workload), candidate, gpu_like(context.device), 2**40)
        needed, seconds, is_traced = expect(candidate)
        assert is_traced and needed == pytest.approx(exact.needed_bytes, rel=0.03)
        assert context.workload.tokens_per_step / seconds == pytest.approx(exact.tokens_per_second, rel=0.05)


@pytest.mark.slow
def test_a_model_that_branches_on_its_weights_has_no_cost_table_and_no_plan(runner, tmp_path):
    remote = {"AutoConfig": "branching.Config", "AutoModelForCausalLM": "branching.Model"}
    folder = tiny.folder(tmp_path, "branching", vocab_size=2**19, auto_map=remote)
    (folder / "branching.py").write_text(UNTRACEABLE)
    request, space = space_on_an_a100(runner, model=folder, trust_remote_code=True)
    assert space.context.model.parameters > 50e6 and predictor_for(runner, request, space) is space.formula
    with pytest.raises(BadInput, match=r"only real weights give.*autofit search"):
        autofit.plan(folder, trust_remote_code=True, out=tmp_path / "plan", **QUICK)
