"""Checks that a trial ran as its candidate says. A knob that silently did nothing looks cheap and fast."""

from typing import Any

import torch
from torch import nn

from autofit.measure.failures import KnobHadNoEffect
from autofit.measure.ranks import local_bytes, rank_count
from autofit.training.builder import Builder
from autofit.training.layers import base_model, find_layers
from autofit.training.weights import DTYPES


class Audit:
    """Watches one micro-batch through hooks, and judges by what the model did rather than by its flags."""

    def __init__(self, model: nn.Module, builder: Builder) -> None:
        self._model, self._builder, self._candidate = model, builder, builder.candidate
        self._layers = find_layers(model)
        self._ran: set[nn.Module] = set()
        self._recomputed: set[int] = set()
        self._ran_without_gradients: set[int] = set()
        self._autocast: set[torch.dtype | None] = set()
        self._logit_positions = 0
        self._hooks = [
            module.register_forward_pre_hook(lambda module, _, index=index: self._see(module, index))
            for index, layer in enumerate(self._layers)
            for module in layer.modules()
            if module is not layer and next(module.parameters(recurse=False), None) is not None
        ]
        # Of a user's own model and optimizer, only what tuning changes is checked.
        self._is_own = builder.workload.script is not None
        ends = () if self._is_own else (model.get_input_embeddings(), model.get_output_embeddings())
        self._ends = [end for end in ends if end is not None]
        self._hooks += [end.register_forward_pre_hook(self._see_head) for end in self._ends[-1:]]
        self._keys_were_repeated: set[bool] = set()
        self._sdpa = nn.functional.scaled_dot_product_attention
        self._watches_sdpa = self._candidate.attention == "sdpa-repeat"
        if self._watches_sdpa:
            nn.functional.scaled_dot_product_attention = self._see_sdpa

    def _see_sdpa(self, query: torch.Tensor, key: torch.Tensor, *args: Any, **options: Any) -> torch.Tensor:
        self._keys_were_repeated.add(key.shape[1] == query.shape[1])
        return self._sdpa(query, key, *args, **options)

    def _see(self, module: nn.Module, layer: int) -> None:
        self._ran.add(module)
        if torch._C._current_graph_task_id() != -1:  # Called from inside backward.
            self._recomputed.add(layer)
            return
        if not torch.is_grad_enabled():
            self._ran_without_gradients.add(layer)
        kind = self._builder.device
        self._autocast.add(torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None)

    def _see_head(self, _: nn.Module, inputs: tuple[torch.Tensor, ...]) -> None:
        if inputs and inputs[0].dim() == 3:
            self._logit_positions = max(self._logit_positions, inputs[0].shape[1])

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()
        if self._watches_sdpa:
            nn.functional.scaled_dot_product_attention = self._sdpa

    def check_backward(self) -> None:
        self._check_gradients()
        self._check_checkpointing()
        self._check_autocast()
        if not self._is_own:
            self._check_model()

    def _check_gradients(self) -> None:
        used = {p for module in self._ran for p in module.parameters(recurse=False) if p.requires_grad}
        used |= {p for end in self._ends for p in end.parameters() if p.requires_grad}
        missing = [name for name, p in self._model.named_parameters() if p in used and p.grad is None]
        if missing and (not self._is_own or self._candidate.checkpointing == "reentrant"):
            raise KnobHadNoEffect(
                f"{len(missing)} of {len(used)} trainable tensors got no gradient, such as {missing[0]}"
            )
        training = [layer for layer in self._layers if any(p.requires_grad for p in layer.parameters())]
        wanted = self._candidate.lisa_layers
        _expect(wanted is None or len(training) == wanted, f"LISA trained {len(training)} layers, not {wanted}")
        _expect(any(p.grad is not None for p in self._model.parameters()), "no parameter got a gradient")

    def _check_checkpointing(self) -> None:
        # LayerDrop skips layers, and those prove nothing.
        ran = {index for index, layer in enumerate(self._layers) if not self._ran.isdisjoint(layer.modules())}
        wanted = ran.intersection(self._builder.checkpointed_layers())
        _expect(
            self._recomputed == wanted,
            f"checkpointing did not take effect: {len(self._recomputed)} layers were recomputed, not {len(wanted)}",
        )
        # Only the reentrant mode runs its first pass with gradients off.
        is_reentrant = bool(wanted) and wanted <= self._ran_without_gradients
        mode = self._candidate.checkpointing
        # A user's loss may run the model a second time, without gradients.
        ran_as_asked = is_reentrant == (mode == "reentrant") or (self._is_own and is_reentrant)
        _expect(not wanted or ran_as_asked, f"checkpointing ran, but not as {mode}")

    def _check_autocast(self) -> None:
        candidate = self._candidate
        if self._autocast:
            wanted = DTYPES.get(candidate.autocast)
            ran_as_asked = wanted in self._autocast if wanted else self._autocast == {None} or self._is_own
            _expect(ran_as_asked, f"autocast={candidate.autocast} did not take effect")

    def _check_model(self) -> None:
        candidate, base = self._candidate, base_model(self._model)
        attention = base.config._attn_implementation
        _expect(attention == candidate.attention, f"attention is {attention}, not {candidate.attention}")
        _expect(not self._watches_sdpa or self._keys_were_repeated == {True}, "sdpa did not run on repeated keys")
        loaded = "fp32" if candidate.upcast else candidate.dtype
        frozen_or_full = (p for n, p in base.named_parameters() if "lora_" not in n and "modules_to_save" not in n)
        _expect(any(p.dtype == DTYPES[loaded] for p in frozen_or_full), f"the weights are not {loaded}")
        adapters = {p.dtype for name, p in base.named_parameters() if "lora_" in name}
        wanted_adapters = {DTYPES[candidate.trainable_dtype]} if candidate.has_adapters else set()
        _expect(adapters == wanted_adapters, f"the adapters are not {candidate.adapter_dtype}")
        if candidate.method == "qlora":
            weights = [module.weight for module in base.modules() if type(module).__name__ == "Linear4bit"]
            weights = [weight for weight in weights if type(weight).__name__ == "Params4bit"]
            _expect(weights and all(w.dtype == torch.uint8 for w in weights), "the weights are not quantized")
            nested = {w.quant_state.nested for w in weights}
            _expect(nested == {candidate.double_quant}, "double_quant did not take effect")
        _expect(candidate.loss != "chunked" or self._logit_positions <= 1, "the full logits were computed")
        if candidate.allocator == "expandable":
            is_expandable = any(segment["is_expandable"] for segment in torch.cuda.memory_snapshot())
            _expect(is_expandable, "this platform has no expandable segments")
        if candidate.offload:  # Offloading wraps torch's function in one of transformers' own.
            functions = {self._layers[index]._gradient_checkpointing_func.func for index in self._recomputed}
            _expect(torch.utils.checkpoint.checkpoint not in functions, "offload did not take effect")
        if candidate.kernels == "liger":
            patched = any("liger" in getattr(module.forward, "__module__", "") for module in base.modules())
            _expect(patched, f"Liger has no kernels for {base.config.model_type}")

    def check_parallel(self, wrapped: nn.Module) -> None:
        """Asked for FSDP where it has none, Trainer runs DDP without a word."""
        processes, weights = self._builder.workload.processes, list(self._model.parameters())
        _expect(rank_count() == processes, f"{rank_count()} processes ran, not {processes}")
        if self._candidate.parallel == "fsdp":
            held, whole = sum(map(local_bytes, weights)), sum(p.numel() * p.element_size() for p in weights)
            _expect(
                held <= 1.1 * whole / processes, f"FSDP did not shard: a rank holds {held / whole:.0%} of the weights"
            )
        elif self._candidate.parallel == "ddp":
            is_wrapped = isinstance(getattr(wrapped, "_orig_mod", wrapped), nn.parallel.DistributedDataParallel)
            _expect(is_wrapped, "DDP did not take effect")

    def check_compiled(self) -> None:
        _expect(torch._dynamo.utils.counters["stats"]["unique_graphs"], "torch.compile compiled nothing")

    def check_optimizer(self, optimizer: Any) -> None:
        """After a step that was not skipped."""
        candidate = self._candidate
        if self._is_own:
            return
        _expect(optimizer.state, "the optimizer holds no state")
        if candidate.optim.startswith("adamw_torch"):
            is_fused = bool(optimizer.defaults.get("fused"))
            ran_as_asked = isinstance(optimizer, torch.optim.AdamW) and is_fused == candidate.optim.endswith("fused")
        else:
            built = getattr(optimizer, "is_paged", None), getattr(getattr(optimizer, "args", None), "optim_bits", None)
            ran_as_asked = built == (candidate.is_paged, 8 if candidate.has_8bit_state else 32)
        _expect(ran_as_asked, f"optim={candidate.optim} did not take effect")


def _expect(condition: object, otherwise: str) -> None:
    if not condition:
        raise KnobHadNoEffect(otherwise)
