"""One forward and backward of the reduced model, run as Trainer would run it, and logged place by place."""

import bisect
import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

import numpy as np
import torch
from accelerate.utils import convert_to_fp32
from torch import nn

from autofit.hf.attention import attention_replaced
from autofit.hf.checkpointing import checkpoint_function, checkpointing_on, set_checkpoint_function
from autofit.hf.peft import dora_reading_weights_with
from autofit.models.experts import is_packed
from autofit.models.layers import base_model
from autofit.models.weights import DTYPES
from autofit.predict.cards import Family
from autofit.predict.trace import Category, LayerState, Place, Trace, Unit, Untraceable, Work
from autofit.predict.tracing.kernels import flash_attention_2, kernels_of
from autofit.predict.tracing.reduced_model import ReducedModel
from autofit.predict.tracing.weightless import Recorder, Weightless, weightless_like
from autofit.spec.knobs import Candidate
from autofit.spec.workload import Workload
from autofit.techniques.lean_lora import LoraForward
from autofit.techniques.loss import Loss
from autofit.techniques.recompute import checkpoint_for
from autofit.techniques.tiled_mlp import Mlp
from autofit.trainers.random_rows import RandomRows
from autofit.trainers.supervised import SupervisedBuilder

STEP_KNOBS = ("autocast", "loss", "lora_forward", "mlp", "checkpointing", "recompute", "offload", "micro_batch")
"""What a trace depends on, beside the reduced model and the states of its layers."""


class Step:
    def __init__(
        self,
        reduced: ReducedModel,
        workload: Workload,
        candidate: Candidate,
        states: Sequence[LayerState],
        family: Family,
    ) -> None:
        self._reduced = reduced
        self._workload = workload
        self._candidate = candidate
        self._states = tuple(states)
        self._family = family
        self._model = reduced.model
        self._layers = reduced.arrange(states)
        self._config = base_model(self._model).config
        self._sequences = candidate.micro_batch * workload.trainer_kind.sequences
        longest = max(workload.seq, workload.target_seq or 0)
        self._recorder = Recorder(
            kernels_of(family),
            largest_value=2 * self._sequences * (longest + 4096),
            vocabulary=self._config.get_text_config().vocab_size,
        )
        self._places = [Place(None, False)]
        self._first_nodes = [0]
        """The number of the first autograd node that each place of the forward pass made."""
        self._added: dict[int, tuple[int, int]] = {}
        """When each gradient's block was stored in its parameter."""
        self._is_backward = False

    def run(self, padded: bool, keeps_outputs: bool) -> None:
        """Run forward and backward. With `keeps_outputs`, the logits live until backward has ended."""
        rows = RandomRows(self._workload, self._config, 1)
        rows.padded = padded
        row = rows[0]
        self._row_bytes = sum(column.nbytes for column in row.values()) * self._workload.trainer_kind.sequences
        batch = {}
        for name, column in row.items():
            batch[name] = weightless_like(torch.stack([column] * self._sequences), keeps_value=True)
        is_mixed = self._candidate.autocast != "none"
        autocast_dtype = DTYPES[self._candidate.autocast] if is_mixed else None
        with contextlib.ExitStack() as undo:
            self._prepare_model(undo)
            self._imitate_device(undo)
            with self._recorder:
                with torch.autocast("cpu", autocast_dtype, enabled=is_mixed):
                    outputs = self._model(**batch)
                if is_mixed:
                    outputs = convert_to_fp32(outputs)
                loss = outputs["loss"]
                if not keeps_outputs:
                    del outputs
                self._begin_backward()
                # By its edge: a call that is handed the tensor would switch the device's rules off until it returns.
                torch.autograd.backward(torch.autograd.graph.get_gradient_edge(loss), torch.ones_like(loss))
                del loss
            self._died = dict(self._recorder.died)

    def _prepare_model(self, undo: contextlib.ExitStack) -> None:
        """Apply the candidate's knobs, and hook the layers and the gradients. `undo` leaves the model as it was."""
        model = self._model
        plain = base_model(model)
        candidate = self._candidate
        model.train()
        builder = SupervisedBuilder(
            workload=self._workload, candidate=candidate, device="cpu", layers=len(self._layers)
        )
        for applier in (Loss(), LoraForward(), Mlp()):  # Each also undoes what an earlier trace had.
            applier.set_up(builder, model)
        if candidate.checkpointing != "none":
            undo.enter_context(checkpointing_on(plain, use_reentrant=candidate.checkpointing == "reentrant"))
        for index, (layer, state) in enumerate(zip(self._layers, self._states, strict=True)):
            if whole_layer := checkpoint_function(layer):
                checkpoint = checkpoint_for(candidate.recompute, whole_layer)
                set_checkpoint_function(layer, _offloading(checkpoint) if candidate.offload else checkpoint)
                layer.gradient_checkpointing = state.is_checkpointed
            own_class: Any = type(layer)
            undo.callback(setattr, layer, "__class__", own_class)
            layer.__class__ = _with_entry_hook(own_class)
            layer.enter_place = functools.partial(self._inside, index)
        for parameter in model.parameters():
            if parameter.requires_grad:
                undo.callback(setattr, parameter, "grad", None)
                undo.callback(parameter.register_post_accumulate_grad_hook(self._on_gradient).remove)

    def _imitate_device(self, undo: contextlib.ExitStack) -> None:
        undo.enter_context(mock.patch.object(Weightless, "functions", kernels_of(self._family).functions))
        undo.enter_context(mock.patch.object(Recorder, "current", self._recorder, create=True))
        if self._family.is_imitated:  # With no argument this asks about CUDA, and peft casts by the answer.
            undo.enter_context(mock.patch.object(torch, "is_autocast_enabled", _asking_about_the_trace()))
        if self._workload.use_dora:  # peft knows a 4-bit weight by its class.
            undo.enter_context(dora_reading_weights_with(_unpacked_weight))
        if self._candidate.attention == "flash_attention_2":
            undo.enter_context(attention_replaced("flash_attention_2", flash_attention_2))

    @contextlib.contextmanager
    def _inside(self, index: int) -> Iterator[None]:
        """Count what runs meanwhile toward the forward of the layer with this index."""
        if self._is_backward:  # Older checkpointing calls the whole layer again.
            yield
            return
        if Place(index, False) in self._places:
            raise Untraceable("it runs one layer several times")
        self._recorder.locate = None
        self._enter(Place(index, False))
        yield
        if self._states[index].is_last:  # Not before the next operation: what is freed until then was the layer's.
            first_node = torch.autograd._get_sequence_nr()

            def leave() -> None:
                self._recorder.locate = None
                self._enter(Place(None, False), first_node)

            self._recorder.locate = leave

    def _enter(self, place: Place, first_node: int | None = None) -> None:
        self._places.append(place)
        if first_node is None:
            first_node = torch.autograd._get_sequence_nr()
        self._first_nodes.append(first_node)
        self._recorder.place = len(self._places) - 1
        self._recorder.is_in_layer = place.layer is not None

    def _begin_backward(self) -> None:
        """Autograd runs its nodes from the newest to the oldest, so each node's number tells where backward is."""
        recorder = self._recorder
        forward_places = len(self._places)
        forward_nodes = torch.autograd._get_sequence_nr()
        if sum(place.layer is not None for place in self._places) != len(self._layers):
            raise Untraceable("it skips some of its layers")
        self._places += [place._replace(is_backward=True) for place in reversed(self._places)]
        self._is_backward = True
        recorder.place = forward_places

        def locate() -> None:
            node = torch._C._current_autograd_node()
            if node is None or (number := node._sequence_nr()) >= forward_nodes:  # Recomputation made a later one.
                return
            made_in = bisect.bisect(self._first_nodes, number) - 1
            mirrored = 2 * forward_places - 1 - made_in
            recorder.place = max(mirrored, recorder.place)
            recorder.is_in_layer = self._places[recorder.place].layer is not None

        recorder.locate = locate

    def _on_gradient(self, parameter: Any) -> None:
        self._added.setdefault(parameter.grad.block.number, self._recorder.now())

    def trace(self, prime: int | None) -> Trace:
        """Return what was logged. If the micro-batch was a `prime`, any amount that it divides grows with the rows."""
        recorder = self._recorder
        numbers = range(len(recorder.sizes))
        never = (-1, 0)

        def split(*amounts: int) -> tuple[int, int]:
            """Return their sum as a fixed part, and a part for each row."""
            if prime is None:
                return sum(amounts), 0
            growing = sum(amount for amount in amounts if amount % prime == 0)
            return sum(amounts) - growing, growing // prime

        @functools.cache
        def amounts(work: Work) -> tuple[tuple[int, int], ...]:
            return split(*work.tensor_bytes), split(work.flops), split(work.depth)

        holds = np.array(recorder.holds)
        holds[list(self._added)] = Category.GRADIENTS
        return Trace(
            layers=self._states,
            places=tuple(self._places),
            outer_weights=self._reduced.outer_weights,
            layer_weights=tuple(map(self._reduced.weights_of, self._layers)),
            row_bytes=self._row_bytes,
            checkpointing=self._candidate.checkpointing,
            vocabulary=self._config.get_text_config().vocab_size,
            sizes=np.array(list(map(split, recorder.sizes))),
            holds=holds,
            born=np.array(recorder.born),
            died=np.array([self._died.get(number, never) for number in numbers]),
            added=np.array([self._added.get(number, never) for number in numbers]),
            work_places=np.array([place for place, _ in recorder.work]),
            units=np.array([int(work.unit) for _, work in recorder.work]),
            amounts=np.array([amounts(work) for _, work in recorder.work], dtype=float),
        )


def _asking_about_the_trace() -> Callable[..., bool]:
    """Return an `is_autocast_enabled` that by default answers for the trace's tensors, in this thread alone."""
    is_enabled = torch.is_autocast_enabled
    tracing_thread = threading.get_ident()

    def is_autocast_enabled(device_type: str = "") -> bool:
        if not device_type:
            device_type = "cpu" if threading.get_ident() == tracing_thread else "cuda"
        return is_enabled(device_type)

    return is_autocast_enabled


@functools.cache
def _with_entry_hook(layer_class: type[nn.Module]) -> type[nn.Module]:
    """Return a subclass that announces each call. A hook would not do: checkpointing can begin before hooks run."""

    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        with self.enter_place():
            return layer_class.__call__(self, *args, **kwargs)

    return type(layer_class.__name__, (layer_class,), {"__call__": call})


def _unpacked_weight(module: Any) -> torch.Tensor:
    from bitsandbytes.functional import dequantize_4bit

    if is_packed(module.weight):
        return dequantize_4bit(module.weight, module.weight.quant_state)
    return module.weight


def _offloading(checkpoint: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a checkpoint function, so that what it saves goes to the host and comes back as a new block."""

    def to_host(tensor: torch.Tensor) -> tuple[torch.Size, torch.dtype]:
        Recorder.current.run_kernel(Work(Unit.HOST_COPY, (2 * tensor.nbytes,)))
        return tensor.shape, tensor.dtype

    def from_host(saved: tuple[torch.Size, torch.dtype]) -> torch.Tensor:
        shape, dtype = saved
        return torch.empty(shape, dtype=dtype)

    def offloaded(*args: Any, **kwargs: Any) -> Any:
        with torch.autograd.graph.saved_tensors_hooks(to_host, from_host):
            return checkpoint(*args, **kwargs)

    return offloaded
