"""Which weights train."""

from collections.abc import Collection, Iterator, Sequence
from typing import Any

from autofit import values
from autofit.spec.knobs.knob import Candidate, Effect, Knob, Option, Rule, SearchContext, Workload
from autofit.spec.source import MAX_LAYERS

ADAPTER_METHODS = ("lora", "lisa-lora", "qlora")
LISA_METHODS = ("lisa", "lisa-lora")
_CHANGES = {
    "full": "",
    "lisa": "LISA trains the embeddings, the head and {} layers at a time",
    "lora": "LoRA trains adapters on frozen weights",
    "lisa-lora": "LoRA adapters train in {} layers at a time",
    "qlora": "QLoRA trains adapters on frozen 4-bit weights",
}
METHODS = tuple(_CHANGES)
"""The methods, from the least change to learning to the most."""


class Method(Knob):
    """which weights train"""

    name = "method"
    options = (
        Option("full", label="full training", meaning="every weight trains"),
        Option(
            "lisa", label="LISA", meaning="the embeddings, the head and a few layers train, picked anew at intervals"
        ),
        Option("lora", label="LoRA", meaning="small adapters train, and the model's own weights are frozen"),
        Option(
            "lisa-lora", label="LISA+LoRA", meaning="small adapters train, in a few layers picked anew at intervals"
        ),
        Option(
            "qlora", label="QLoRA", meaning="small adapters train, and the model's own weights are frozen and quantized"
        ),
    )
    speed_spread = 0.3

    def effect(self, candidate: Candidate) -> Effect | None:
        words = _CHANGES.get(candidate.method)
        return Effect(words.format(candidate.lisa_layers), kind="method") if words else None

    def rules(self, context: SearchContext) -> Iterator[Rule]:
        if context.model.adapter_problem:
            yield Rule(context.model.adapter_problem, lambda c: c.has_adapters)
        workload = context.workload
        if workload.stored_bits or workload.load_in_8bit:
            cause = "load_in_8bit=true quantizes the weights"
            if workload.stored_bits:
                cause = "this checkpoint is quantized"
            yield Rule(f"{cause}, so only adapters can train: use strategy=qlora", lambda c: c.method != "qlora")
        if workload.has_reference:
            yield Rule("the reference's pass thaws the adapters that LISA froze", lambda c: c.method == "lisa-lora")
        if workload.unfrozen_parameters:
            yield Rule("unfrozen_parameters is for strategy=full", lambda c: c.method != "full")


class LisaLayers(Knob):
    """how many layers LISA trains at a time"""

    name = "lisa_layers"
    is_optional = True
    searched = (2, 4, 8)

    def read(self, key: str, given: object) -> Any:
        return values.whole_number(1, MAX_LAYERS, 2)(key, given)

    def applies(self, candidate: Candidate) -> bool:
        return candidate.method in LISA_METHODS

    def label(self, candidate: Candidate) -> str:
        return f"{values.counted(candidate.lisa_layers, 'layer')} trained at a time"

    def rules(self, context: SearchContext) -> Iterator[Rule]:
        layers = len(context.model.layers)
        reason = f"lisa_layers must be below the model's {layers} layers"
        yield Rule(reason, lambda c: c.lisa_layers and c.lisa_layers >= layers)

    def beyond_arguments(self, candidate: Candidate, workload: Workload, layers: int) -> str:
        return f"the LISA callback ({candidate.lisa_layers} layers)"


def extreme_draws(sizes: Sequence[int], checkpointed: Collection[int], count: int) -> list[list[int]]:
    """Return LISA's most expensive draw, then the last layers, then the first.

    `sizes` counts each layer's trainable weights. The largest layers hold the most state, and one that is not
    checkpointed keeps more when it trains. The last layers' gradients appear while every activation is still held;
    the first ones make backward the longest.
    """
    drawable = [index for index, size in enumerate(sizes) if size]
    by_cost = sorted(drawable, key=lambda index: (-sizes[index], index in checkpointed))
    return [by_cost[:count], drawable[-count:], drawable[:count]]
