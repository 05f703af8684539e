"""The workloads that the training benchmarks run, and the one rule that sets their budgets."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from autofit.spec.knobs import Candidate

ROOM = {"tight": 1 / 3, "medium": 2 / 3, "loose": 5 / 2, "roomy": 8}
"""Where a budget lies, from micro-batch 1's peak with every layer checkpointed (0) to its peak with none (1)."""


def budget_between(checkpointed_bytes: int, plain_bytes: int, tightness: str) -> int:
    return round(checkpointed_bytes + ROOM[tightness] * (plain_bytes - checkpointed_bytes))


@dataclass(frozen=True, kw_only=True)
class Case:
    model: str
    """A catalogue name, or a key of SMALL_MODELS."""
    method: str
    tightness: str
    seq: int
    batch: int = 4
    prompt: int = 0
    """How many of a row's tokens have no label, when whole steps are timed."""

    @property
    def name(self) -> str:
        return f"{self.model}, {self.method}, {self.batch} x {self.seq}" + f", prompts of {self.prompt}" * bool(
            self.prompt
        )

    def settings(self, device: str, folder: Path) -> dict[str, Any]:
        """What `autofit.search` needs to know of the workload."""
        model = self.model
        if model in SMALL_MODELS:
            (folder / model).mkdir(exist_ok=True)
            (folder / model / "config.json").write_text(json.dumps(SMALL_MODELS[model]))
            model = str(folder / model)
        return {"model": model, "seq": self.seq, "effective_batch": self.batch, "device": device, "weights": "random"}

    def pinned(self, device: str) -> dict[str, Any]:
        """The knobs that every tuner shares: all that change learning, and all that change a whole process."""
        has_adapters = self.method == "lora"
        return {
            "method": self.method,
            "dtype": "bf16" if device == "cuda" and has_adapters else "fp32",
            "autocast": "bf16" if device == "cuda" else "none",
            "optim": "adamw_torch_fused",
            "attention": "sdpa",
            "kernels": "stock",
            "compile": False,
            "allocator": "default",
        } | ({"adapter_dtype": "fp32"} if has_adapters else {})

    def candidate(self, device: str, micro_batch: int, checkpointed: bool) -> Candidate:
        """What a tuner of the micro-batch alone can choose. Non-reentrant is transformers' default."""
        on = {"checkpointing": "non-reentrant", "checkpoint_layers": "all", "offload": False}
        checkpointing = on if checkpointed else {}
        sizes = {"micro_batch": micro_batch, "accumulation": self.batch // micro_batch}
        return Candidate.from_knobs(self.pinned(device) | sizes | checkpointing)


def _decoder(model_type: str, **changes: object) -> dict[str, Any]:
    return {
        "model_type": model_type,
        "vocab_size": 1024,
        "hidden_size": 160,
        "intermediate_size": 512,
        "num_hidden_layers": 8,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
    } | changes


SMALL_MODELS: dict[str, dict[str, Any]] = {
    "small-llama": _decoder("llama"),
    "tiny-llama": _decoder("llama", num_hidden_layers=4),
    "shallow-llama": _decoder("llama", num_hidden_layers=6),
    "wider-llama": _decoder("llama", hidden_size=256, intermediate_size=768, vocab_size=2048),
    "wide-llama": _decoder("llama", hidden_size=256, intermediate_size=768, num_hidden_layers=4),
    "narrow-llama": _decoder("llama", hidden_size=64, intermediate_size=192, num_hidden_layers=12),
    "small-mistral": _decoder("mistral"),
    "small-qwen3": _decoder("qwen3", head_dim=40),
    "small-neox": _decoder("gpt_neox", intermediate_size=640, num_hidden_layers=6),
    "large-vocabulary-qwen2": _decoder("qwen2", vocab_size=16384, num_hidden_layers=6, tie_word_embeddings=True),
}

CPU_SEQ = 208
"""Just long enough that one row's hidden states pass the mmap threshold. Below it, heap slack blurs the peaks."""

CASES = {
    "cpu": (
        Case(model="small-llama", method="lora", tightness="medium", seq=CPU_SEQ),
        Case(model="small-qwen3", method="full", tightness="medium", seq=CPU_SEQ),
        Case(model="small-mistral", method="full", tightness="tight", seq=CPU_SEQ),
        Case(model="large-vocabulary-qwen2", method="lora", tightness="tight", seq=CPU_SEQ),
        Case(model="shallow-llama", method="full", tightness="loose", seq=CPU_SEQ),
        Case(model="small-neox", method="lora", tightness="loose", seq=CPU_SEQ),
        Case(model="large-vocabulary-qwen2", method="lora", tightness="tight", seq=CPU_SEQ, prompt=156),
    ),
    "cuda": (
        Case(model="smollm2-135m", method="full", tightness="medium", seq=4096),
        Case(model="tinyllama-1.1b", method="lora", tightness="medium", seq=2048),
        Case(model="qwen2.5-0.5b", method="full", tightness="tight", seq=4096),
        Case(model="llama-3.2-1b", method="lora", tightness="tight", seq=4096),
        Case(model="smollm2-135m", method="full", tightness="loose", seq=2048),
        Case(model="qwen2.5-0.5b", method="lora", tightness="loose", seq=2048),
        Case(model="qwen2.5-0.5b", method="lora", tightness="tight", seq=4096, prompt=3072),
    ),
}
"""A short run takes the first."""
