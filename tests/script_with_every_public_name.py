"""Uses every public name of versions 0.1.0 (186d625) and 0.3.0 (cc0baaa), in the current folder.

It must keep running as it is: a release adds its new names, and changes none.
It has its own copy of each name, and shares no code with the other tests, so that a rename cannot reach it.
"""

import contextlib
import io
import json
import math
import warnings
from pathlib import Path

import torch
import transformers

import autofit
from autofit import AutofitError, LisaCallback, NothingFits, Result, load, plan, search, tune, tune_trainer
from autofit.cli import main

SETTINGS = """
    revision=main trust_remote_code=false seq=8k target_seq=8 effective_batch=4 num_labels=3
    task=causal-lm task=seq2seq task=classification task=masked-lm data=rows.jsonl eval_data=rows.jsonl
    subset=all split=train trainer=transformers trainer=trl packing=true padding_free=true
    lora_r=4 lora_alpha=8 lora_dropout=0.1 lora_targets=q_proj,v_proj modules_to_save=lm_head lisa_interval=5
    device=auto device=cpu device=cuda device=cuda:1 memory=24GiB memory=24GB memory=600MiB
    headroom=5% headroom=1GiB processes=2 allow_spill=true
    strategy=auto strategy=full strategy=lisa strategy=lora strategy=qlora prefer=speed prefer=quality
    sampler=guided sampler=grid sampler=tpe time=90s time=5m time=none trials=3 frontier_trials=2
    weights=auto weights=real weights=random out=elsewhere workers=2 cluster=auto seed=1
    seq=max seq=2k,8k objective=sft objective=dpo objective=reward tokenizer=tiny assistant_only=true
    use_dora=true load_in_8bit=true quantize_experts=false unfrozen_parameters=lm_head rows=50k epochs=3 price=2.5
"""
PLAN_SETTINGS = """
    gpu=rtx-4090,h100 images=1 image_size=896 image_size=1024x768 price=h100:2.5,l4:0.7
"""
KNOBS = """
    method=full,lisa,lora,lisa-lora,qlora micro_batch=1,2 micro_batch=any accumulation=2 accumulation=any
    checkpointing=none,reentrant,non-reentrant,off,false,no checkpointing=true checkpoint_layers=0,2,all,any
    optim=adamw_torch_fused,adamw_torch,adamw_bnb_8bit,paged_adamw_8bit,paged_adamw_32bit,paged_adamw,adamw_8bit
    dtype=fp32,bf16,fp16,float32,float,bfloat16,float16,half adapter_dtype=fp32,bf16,fp16,float32,bfloat16,half
    autocast=none,bf16,fp16,off,bfloat16,float16 lisa_layers=1,2 upcast=true,false double_quant=true,false
    attention=sdpa,eager,flash_attention_2,flash loss=standard,chunked parallel=ddp,fsdp,fsdp2
    kernels=stock,liger compile=true,false offload=true,false allocator=default,expandable
    attention=sdpa-repeat compile=regional
    recompute=layer,except-attention,pointwise lora_forward=stock,lean mlp=whole,tiled
    batching=fixed,sorted,flat micro_tokens=4096 micro_tokens=any
"""
REFUSED_SOONER = {
    "plan calibration=absent": "No saved run at absent",
    "search checkpoint_tower_layers=0,2,any": "is for a trainer whose vision or audio tower trains",
    "search backward=whole,trimmed": "is for a trainer whose first layer or tower is frozen",
    "search precompute_ref_log_probs=true,false": "is for DPO",
}
"""Keys that are understood, and refused for a reason of their own before the model is looked for."""
ALIASES = """
    batch=4 max_length=8k max_seq_length=8k model_name_or_path=./nowhere per_device_train_batch_size=2
    gradient_accumulation_steps=2 gradient_checkpointing=true optimizer=adamw_torch attn_implementation=eager
    lora_target_modules=q_proj bf16=true bfloat16=true fp16=true
"""
TRIAL = """
    knobs evidence confirmed outcome phase reason peak_bytes peak_allocated_bytes peak_reserved_bytes
    tokens_per_second prediction kind worker_lost context_bytes paged_bytes spilled_bytes allocator_retries breakdown
    timings side_by_side padding_fits padded_peak_bytes evaluation corrects_accumulation seconds load_seconds
    training_seconds compile_seconds gradient plan reference_seconds inexact provisional precompute_batch run_seconds
    run_cost speed_range run_tokens
"""
RUN = """
    format evidence complete budget_bytes workload environment best trials memory_bytes allow_spill prefer choices
    cards layers left_out notes before launch origin offers diagnosis gave_up seconds
    gradient_checks plan_trials baseline too_large price lengths finds_longest
"""
WORKLOAD = """
    model location revision trust_remote_code weights task num_labels seq target_seq effective_batch processes
    lora_r lora_alpha lora_dropout lora_targets modules_to_save lisa_interval seed trainer packing padding_free data
    eval_data script config objective tokenizer assistant_only images image_size use_dora load_in_8bit quantize_experts
    unfrozen_parameters rows epochs
"""
PINS = {"optim": "adamw_torch", "dtype": "fp32", "autocast": "none", "attention": "sdpa", "loss": "standard"}
PINS |= {"method": "full", "micro_batch": 1, "checkpointing": "none"}
QUIET = {"output_dir": "out", "max_steps": 2, "report_to": "none", "save_strategy": "no", "disable_tqdm": True}


def command(line, status=0):
    out, err = io.TextIOWrapper(io.BytesIO(), "utf-8", write_through=True), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        try:
            ended = main(line.split())
        except SystemExit as stop:
            ended = stop.code
    assert ended == status, (line, ended, err.getvalue())
    return out.buffer.getvalue().decode() if status == 0 else err.getvalue()


def typed(settings):
    return " ".join(f"{key}={value}" for key, value in settings.items())


def trains(trainer):
    return math.isfinite(trainer.train().training_loss)


def every_key_is_read():
    """The model is looked for only once all of the settings have been accepted."""
    Path("rows.jsonl").write_text('{"text": "one row"}\n')
    context = {"model": "./nowhere", "seq": "8k", "data": "rows.jsonl", "trainer": "trl", "processes": 2}
    for word in (SETTINGS + PLAN_SETTINGS + KNOBS + ALIASES).split():
        key, value = word.split("=")
        verb = "plan" if word in PLAN_SETTINGS.split() else "search"
        said = command(f"{verb} {typed(context | {key: value})}", status=2)
        assert "nowhere" in said and "does not exist" in said, (word, said)
    for line, reason in REFUSED_SOONER.items():
        assert reason in command(f"{line} {typed(context)}", status=2), line
    assert "is not a setting" in command(f"search {typed(context)} no_such_key=1", status=2)


def a_search_and_its_result(rows):
    size = {"rows": 100, "epochs": 2, "price": 3.6}
    result = search("tiny", seq=16, effective_batch=2, device="cpu", memory="200MiB", out="run", **size, **PINS)
    assert isinstance(result, Result) and result.folder.samefile("run") and result.complete
    assert (result.evidence, result.launch, result.diagnosis) == ("measured", None, None)
    best = result.best
    assert best in result.trials and best.confirmed and best.fits and not best.ran_out and best.outcome == "fits"
    assert 0 < best.needed_bytes <= best.worst_peak_bytes <= result.budget_bytes == 190 * 2**20
    assert best.candidate.accumulation == best.knobs["accumulation"] == 2 and best.breakdown.parts()["weights"] > 0
    assert (result.workload.seq, result.workload.effective_batch, result.environment.device) == (16, 2, "cpu")
    assert result.baseline.fits and (result.runner_up, result.too_large) == (None, None) and best.gradient.is_exact
    assert math.isclose(best.run_seconds, 2 * 100 * 16 / best.tokens_per_second)
    assert math.isclose(best.run_cost, best.run_seconds / 1000)
    saved = json.loads(result.to_json())
    assert {"changes", "is_exact", "problem", "difference", "rounding", "accepted"} <= saved["best"]["gradient"].keys()
    assert saved["format"] == 1 and set(RUN.split()) <= saved.keys()
    for record, fields, names in ((best, saved["best"], TRIAL), (result.workload, saved["workload"], WORKLOAD)):
        assert [name for name in names.split() if name not in fields or not hasattr(record, name)] == []

    assert "autofit.load(" in str(result) and "autofit.Result" in repr(result) and "<" in result._repr_html_()
    assert {"micro_batch", "tokens_per_second"} <= set(result.to_pandas()) and result.knob_effects().empty
    assert result.plot().data and all(result.plot(view=view).to_json() for view in ("frontier", "memory", "knobs"))
    others = [*result.frontier(), *result.frontier(method="full"), result.best_by_method()["full"]]
    others.append(result.best_for(memory="190MiB", headroom="1MiB", prefer="quality", micro_batch=1))
    assert [trial.knobs for trial in others] == [best.knobs] * 4

    args = result.training_arguments(trial=best, **QUIET)
    applied = result.apply(transformers.TrainingArguments(use_cpu=True, **QUIET), trial=best)
    assert args.gradient_accumulation_steps == applied.gradient_accumulation_steps == 2
    model, callbacks = result.model(weights="real", trial=best), result.callbacks(trial=best)
    callbacks.append(LisaCallback(layers=1, interval=1, seed=0))
    assert trains(transformers.Trainer(model, args, train_dataset=rows, callbacks=callbacks))
    assert trains(result.trainer(weights="random", trial=best, train_dataset=rows, **QUIET))
    assert load(run="run").best == load("run/result.json", trust_remote_code=True).best == best


def every_command():
    assert command("--version").startswith("autofit ")
    for line in ("--help", "-h", "help", *(f"{verb} --help" for verb in ("search", "plan", "show", "export", "check"))):
        assert "usage: autofit" in command(line)
    again = command(f"search model=tiny seq=16 batch=2 device=cpu memory=200MiB out=run {typed(PINS)} --json")
    assert json.loads(again)["best"]["knobs"] == json.loads(command("show run --json"))["best"]["knobs"]
    assert "page.html" in command("show run out=page.html") and Path("page.html").stat().st_size
    assert ".train()" in command("export run to=script")
    for target in ("json", "transformers", "axolotl", "llama-factory", "llamafactory", "trl"):
        assert "gradient_accumulation_steps" in command(f"export run to={target}"), target
    assert json.loads(command("export run --json"))["gradient_accumulation_steps"] == 2
    for _ in range(2):
        command("export run to=json out=arguments.json overwrite=true")
    assert json.loads(command("check run device=cpu trust_remote_code=true --json"))["regressions"] == []
    planned = command(f"plan from_config=arguments.json model=tiny seq=16 device=cuda gpu=t4 {typed(PINS)} --json")
    assert json.loads(planned)["evidence"] == "predicted" and json.loads(planned)["workload"]["effective_batch"] == 2


def a_plan_that_fits_nowhere():
    try:
        plan(model="tiny", seq=2048, batch=1, gpu="t4", memory="8MiB", **PINS)
    except NothingFits as error:
        assert isinstance(error, AutofitError) and error.exit_status == 3 and error.result.best is None
        assert {"phase", "shortfall_bytes", "breakdown", "remedies", "helps_most"} <= dict(
            error.result.diagnosis
        ).keys()
    else:
        raise AssertionError("8 MiB holds no CUDA context")


def plans_over_lengths():
    for seq, lengths in (("max", [2048]), ([16, 32], [16, 32])):
        result = plan("tiny", seq=seq, batch=1, gpu=["t4"], price={"t4": 0.35}, rows="1k", **PINS)
        saved = json.loads(result.to_json())
        assert [length["seq"] for length in saved["lengths"]] == lengths and saved["finds_longest"] == (seq == "max")
        assert {"card", "best", "row_tokens", "too_long", "folder"} <= saved["lengths"][0].keys()
        assert result.best_for(gpu="t4").run_cost > 0


def tuning(model, rows):
    args = transformers.TrainingArguments(use_cpu=True, per_device_train_batch_size=2, **QUIET)
    pins = {"micro_batch": 1, "checkpointing": "none"}
    tuned = tune(model=model, args=args, train_dataset=rows, **pins)
    assert (args.gradient_accumulation_steps, tuned.gradient_accumulation_steps) == (1, 2)
    trainer = transformers.Trainer(model, args, train_dataset=rows)
    assert tune_trainer(trainer=trainer, **pins).best.confirmed
    assert trains(trainer)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    tiny = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, vocab_size=64))
    tiny.save_pretrained("tiny")
    data = [{"input_ids": ids, "labels": ids} for ids in torch.randint(3, 64, (4, 16)).tolist()]
    names = "AutofitError LisaCallback NothingFits Result load plan search tune tune_trainer"
    assert set(names.split()) <= set(autofit.__all__)
    every_key_is_read()
    a_search_and_its_result(data)
    every_command()
    a_plan_that_fits_nowhere()
    plans_over_lengths()
    tuning(tiny, data)
    print("Every public name works.")
