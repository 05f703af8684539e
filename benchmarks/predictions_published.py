"""Predictions against GPU runs that others published, each traced with the loop that it was measured in."""

import csv
import json
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

from autofit.devices.gpus import gpu_catalogue
from autofit.predict.planning.predictor import predict
from autofit.predict.tracing.tracer import Tracer
from autofit.spec.knobs import Candidate
from autofit.spec.workload import Workload
from autofit.values import MIB

_DTYPES = {"float16": "fp16", "bfloat16": "bf16", "float32": "fp32"}


def _workload(row: dict[str, str], models: Path) -> Workload:
    adapters = {}
    if row["lora_r"]:
        adapters = {"lora_r": row["lora_r"], "lora_dropout": row["lora_dropout"] or 0}
        adapters["lora_targets"] = row["lora_targets"].split()
    config = json.loads((models / row["config"] / "config.json").read_bytes())
    batch = int(row["micro_batch"]) * int(row["grad_accum"])
    return Workload(
        model=row["config"], config=config, task="causal-lm", seq=row["seq_len"], effective_batch=batch, **adapters
    )


def _candidate(row: dict[str, str]) -> Candidate:
    """Where a source does not say, the libraries' defaults of its day: fp32 adapters, reentrant checkpointing."""
    is_qlora = row["method"] == "qlora"
    return Candidate(
        method=row["method"],
        micro_batch=int(row["micro_batch"]),
        accumulation=int(row["grad_accum"]),
        checkpointing="non-reentrant" if row["source"] == "fitcheck" else "reentrant",
        checkpoint_layers="all",
        optim=row["optimizer"],
        dtype=_DTYPES[row["weights_dtype"]],
        adapter_dtype=_DTYPES[row["adapter_dtype"] or "float32"] if row["lora_r"] else None,
        autocast=row["autocast"] or "none",
        upcast=row["kbit_prepare"] in ("peft", "trl") if is_qlora else None,
        double_quant=row["double_quant"] == "True" if is_qlora else None,
        attention=row["attention"],
    )


def published_rows(file: Path) -> Iterator[dict]:
    """Rows that are scored for memory or for speed, and every OOM."""
    for row in csv.DictReader(file.read_text(encoding="utf-8-sig").splitlines()):
        ran_out = row["status"] != "ok"
        if not row["scored"] and not ran_out:
            continue
        is_plain_loop = row["source"] == "fitcheck"
        gpu = gpu_catalogue()["t4" if "T4" in row["gpu"] else "a100-80gb"]
        tracer = Tracer(_workload(row, file.parent / "models"), keeps_outputs=is_plain_loop, pads=False)
        # The T4 runs gave every head its own keys and values, so that SDPA took its memory-efficient kernel.
        with mock.patch("transformers.integrations.sdpa_attention.use_gqa_in_sdpa", lambda *_: False):
            trial = predict(tracer, _candidate(row), gpu, gpu.memory_bytes)
        yield {
            "name": row["id"],
            "what": f"{row['config']} {row['method']} {row['attention'][:5]} {row['micro_batch']}x{row['seq_len']}",
            "scored": row["scored"],
            "ran_out": ran_out,
            "predicted": trial,
            "allocated": float(row["peak_allocated_mib"] or 0) * MIB,
            "reserved": float(row["peak_reserved_mib"] or 0) * MIB,
            "speed": float(row["tokens_per_s"] or 0),
        }
