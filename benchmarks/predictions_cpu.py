"""Predictions against real training on the CPU. The truth is what torch's allocator tells its profiler."""

import gc
import itertools
import sys
import tempfile
from collections.abc import Iterator

import torch
from transformers import PrinterCallback

from autofit.predict.planning.predictor import predict
from autofit.predict.tracing.tracer import Tracer
from autofit.probing.probe import probe_model
from autofit.searching.schedule import trial_steps
from autofit.spec.facts import ModelFacts
from autofit.spec.knobs import Candidate
from autofit.spec.workload import Workload
from autofit.techniques.lisa import LisaCallback
from autofit.trainers.random_rows import RandomRows
from autofit.trainers.supervised import SupervisedBuilder

_DECODER = {"hidden_size": 128, "intermediate_size": 384, "num_hidden_layers": 7, "num_attention_heads": 4}
_DECODER |= {"vocab_size": 2000, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_GROUPED = _DECODER | {"num_key_value_heads": 2, "head_dim": 32}
_BOTH_WAYS = {"d_model": 128, "encoder_layers": 4, "decoder_layers": 4, "encoder_ffn_dim": 384, "decoder_ffn_dim": 384}
_BOTH_WAYS |= {"encoder_attention_heads": 4, "decoder_attention_heads": 4, "vocab_size": 2000}
ARCHITECTURES = {
    "llama": _GROUPED,
    "mistral": _GROUPED | {"sliding_window": 64},
    "qwen3": _GROUPED | {"tie_word_embeddings": True},
    "gemma2": _GROUPED | {"sliding_window": 64, "attn_logit_softcapping": None},
    "phi3": _DECODER,
    "gpt2": {"n_embd": 128, "n_layer": 7, "n_head": 4, "vocab_size": 2000, "bos_token_id": 1, "eos_token_id": 2},
    "gpt_neox": _DECODER,
    "mixtral": _GROUPED | {"num_local_experts": 4},
    "bert": _DECODER,
    "t5": {"d_model": 128, "d_ff": 384, "d_kv": 32, "num_layers": 4, "num_heads": 4, "vocab_size": 2000},
    "bart": _BOTH_WAYS,
    "led": _BOTH_WAYS | {"attention_window": 32},
}
_TWO_BY_TWO = {"micro_batch": 2, "accumulation": 2}
_ADAPTERS = _TWO_BY_TWO | {"adapter_dtype": "fp32"}
CANDIDATES = (
    Candidate(method="full", **_TWO_BY_TWO, checkpointing="non-reentrant", checkpoint_layers=5, optim="adamw_torch"),
    Candidate(method="lisa", micro_batch=4, lisa_layers=2, optim="adamw_bnb_8bit", attention="eager"),
    Candidate(method="lora", **_ADAPTERS, checkpointing="reentrant", checkpoint_layers="all", loss="chunked"),
    Candidate(method="lisa-lora", **_ADAPTERS, lisa_layers=2, checkpointing="non-reentrant", checkpoint_layers=3),
    Candidate(method="qlora", **_ADAPTERS, upcast=False, double_quant=True),
)
"""Every method, and between them most values of the other knobs."""
HALF_PRECISION = (
    Candidate(method="full", **_TWO_BY_TWO, autocast="bf16", checkpointing="reentrant", checkpoint_layers="all"),
    Candidate(method="lora", **_ADAPTERS, dtype="bf16"),
)
"""Slow on most CPUs, so these run on one architecture."""


def real_peak(workload: Workload, facts: ModelFacts, candidate: Candidate) -> int:
    """The most tensor memory in two optimizer steps of the real Trainer, and two more for each of LISA's extremes."""
    builder = SupervisedBuilder(workload=workload, candidate=candidate, device="cpu", layers=len(facts.layers))
    steps = trial_steps("confirmation", candidate, facts, builder.checkpointed_layers(), device=builder.device_type)
    draws = list(dict.fromkeys(step.draw for step in steps))

    callbacks = builder.callbacks()
    for callback in callbacks:
        if isinstance(callback, LisaCallback):
            callback.draw = lambda step, seed, total: list(draws[step // 2])

    model = builder.model("random")
    scales = [state for p in model.parameters() if (state := getattr(p, "quant_state", None))]
    scales += [state.state2 for state in scales if state.nested]
    loaded = sum(each.nbytes for each in (*model.parameters(), *model.buffers(), *(s.absmax for s in scales)))
    with tempfile.TemporaryDirectory() as folder:
        quiet = {"report_to": "none", "save_strategy": "no", "logging_strategy": "no", "disable_tqdm": True}
        arguments = builder.arguments(output_dir=folder, max_steps=2 * len(draws), **quiet)
        rows = RandomRows(workload, model.config, workload.effective_batch)
        trainer = builder.trainer(model, arguments, callbacks, weigh_labels=False, train_dataset=rows)
        trainer.remove_callback(PrinterCallback)
        gc.collect()
        with torch.autograd.profiler.profile(profile_memory=True) as profile:
            trainer.train()
    if bitsandbytes := sys.modules.get("bitsandbytes.optim"):
        bitsandbytes.GlobalOptimManager.get_instance().initialize()
    events = sorted((e for e in profile.kineto_results.events() if e.name() == "[memory]"), key=lambda e: e.start_ns())
    return loaded + max(itertools.accumulate(event.nbytes() for event in events))


def compare(architecture: str, candidate: Candidate, seq: int = 128) -> dict:
    config = {"model_type": architecture, **ARCHITECTURES[architecture]}
    workload, facts, _ = probe_model(Workload(model=architecture, config=config, seq=seq, effective_batch=4, lora_r=8))
    candidate = candidate.with_knobs(
        attention=candidate.attention if "sdpa" in facts.attention else "eager",
        loss=candidate.loss if facts.can_chunk_loss else "standard",
    )
    return {
        "name": architecture,
        "what": f"{candidate.method} {candidate.dtype} autocast={candidate.autocast}",
        "predicted": predict(Tracer(workload, pads=False), candidate, None, 2**40),
        "allocated": real_peak(workload, facts, candidate),
    }


def cpu_rows() -> Iterator[dict]:
    for architecture, candidate in [
        *itertools.product(ARCHITECTURES, CANDIDATES),
        *(("llama", c) for c in HALF_PRECISION),
    ]:
        yield compare(architecture, candidate)
