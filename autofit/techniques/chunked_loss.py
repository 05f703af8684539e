"""The causal language-model loss, a slice of the labelled tokens at a time, so that the full logits never exist.

The model runs its own forward, but its head sees one token. Whatever the model then does to that token's logits, such
as soft-capping or scaling, is recorded and done again to each chunk. The gradient check has the last word.
"""

import contextlib
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from autofit.data.examples.shapes import IGNORED
from autofit.errors import AutofitError
from autofit.models.hooks import gradient_hooks_paused, has_users_hooks
from autofit.models.patching import is_patchable
from autofit.spec.knobs.loss import LOSS_CHUNKS, chunk_tokens
from autofit.techniques.scored import Scored, scored_of

Head = Callable[[Tensor], Tensor]

IS_PAUSED = False
"""A trial sets this while it times a fixed split that has the standard loss."""

_LOGITS = object()
"""Marks the place of the logits among the arguments of a recorded call."""


def can_chunk(model: nn.Module) -> bool:
    """Return whether the model has a linear head, on which no hook of the user's would see chunks."""
    head = model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None
    if head is None or has_users_hooks(head.modules()):
        return False
    return any(isinstance(part, nn.Linear) for part in head.modules()) and is_patchable(model)


def chunked_forward(own_forward: Callable[..., Any]) -> Callable[..., Any]:
    """Return a model's forward that, given labels, computes the whole logits only if something reads them."""

    @functools.wraps(own_forward)
    @torch.compiler.disable  # Its hooks are new in each call, and would be compiled each time. Layers can be compiled.
    def forward(self: nn.Module, *args: Any, labels: Tensor | None = None, **kwargs: Any) -> Any:
        if labels is None:
            return own_forward(self, *args, **kwargs)
        if IS_PAUSED or has_users_hooks(self.get_output_embeddings().modules()):  # They may be new since the search.
            return own_forward(self, *args, labels=labels, **kwargs)
        targets = kwargs.get("shift_labels")
        labelled = None
        if targets is None:
            targets = nn.functional.pad(labels[..., 1:], (0, 1), value=IGNORED)
            labelled = _noted_label_count(labels)
        if labelled is None:
            labelled = int(targets.ne(IGNORED).sum())  # Before the layers are queued, since it waits for the device.

        recorder = _HeadRecorder(self.get_output_embeddings())
        with recorder.watching():
            outputs = own_forward(self, *args, **kwargs | {"return_dict": True})
        if not recorder.explains(getattr(outputs, "logits", None), targets):
            return own_forward(self, *args, labels=labels, **kwargs)

        hidden = recorder.inputs[0]
        trainable = [parameter for parameter in recorder.head.parameters() if parameter.requires_grad]
        vocabulary = outputs.logits.shape[-1]
        flat_targets = targets.flatten().to(hidden.device)
        if scored := scored_of(hidden):
            tokens = scored.tokens
            size = chunk_tokens(tokens, vocabulary)
            chunks = _chunks_of_distinct_tokens(flat_targets, scored, size)
        else:
            tokens = targets.numel()
            size = chunk_tokens(tokens, vocabulary)
            # A head that trains peaks in the second chunk, beside the first one's gradients.
            chunks = _chunks(flat_targets, labelled, size, fewest=2 if trainable else 1)
        # Summing many chunks in half precision would round more than the model's own loss does.
        sums_in_fp32 = tokens > LOSS_CHUNKS * size
        loss = _SummedLoss.apply(
            recorder.logits, chunks, sums_in_fp32, torch.is_grad_enabled(), hidden.flatten(0, -2), *trainable
        )
        labels_in_step = kwargs.get("num_items_in_batch")
        loss = loss / (labelled if labels_in_step is None else labels_in_step)
        if outputs.get("aux_loss") is not None:
            loss = loss + _router_loss_weight(self) * outputs["aux_loss"]
        logits = _DeferredLogits.of(recorder, hidden, outputs.logits)
        return type(outputs)(**{**outputs, "loss": loss, "logits": logits})

    return forward


def note_label_count(labels: Tensor, count: int) -> None:
    """Tell the loss how many of these labels it will score, so that it need not read that from the device."""
    vars(labels)["label_count"] = count, labels._version


def _noted_label_count(labels: Tensor) -> int | None:
    """Return the count that came with the labels, unless they have been written to since."""
    count, version = getattr(labels, "label_count", (None, None))
    if count is None or version != labels._version:
        return None
    return count


def _router_loss_weight(model: nn.Module) -> float:
    if hasattr(model, "router_aux_loss_coef"):
        return model.router_aux_loss_coef
    return model.config.get_text_config().router_aux_loss_coef


class _HeadRecorder(TorchFunctionMode):
    """Keeps the head's input, and records the calls of torch that the model then makes on the head's output."""

    def __init__(self, head: nn.Module) -> None:
        self.head = head
        self.inputs: list[Tensor] = []
        self._latest: Tensor | None = None
        self._calls: list[tuple[Any, list[Any], dict[str, Any]]] = []

    def watching(self) -> contextlib.ExitStack:
        """Return the context for the model's own forward, in which the head sees only the last token."""

        def keep_one_token(_: nn.Module, inputs: tuple[Tensor]) -> Tensor:
            self.inputs.append(inputs[0])
            return inputs[0][..., -1:, :]

        def record_from_here(_: nn.Module, __: object, logits: Tensor) -> None:
            self._latest = logits
            stack.enter_context(self)

        stack = contextlib.ExitStack()
        stack.enter_context(self.head.register_forward_pre_hook(keep_one_token))
        stack.enter_context(self.head.register_forward_hook(record_from_here))
        return stack

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        if isinstance(result, Tensor) and any(each is self._latest for each in args):
            recorded_args = [_LOGITS if each is self._latest else each for each in args]
            self._calls.append((function, recorded_args, kwargs or {}))
            self._latest = result
        return result

    def explains(self, logits: Tensor | None, targets: Tensor) -> bool:
        """Return whether the head ran once, on every token, and one chain of calls led from there to the logits."""
        return len(self.inputs) == 1 and self.inputs[0].shape[:-1] == targets.shape and logits is self._latest

    def logits(self, hidden: Tensor) -> Tensor:
        """Run the head on these hidden states, and then the recorded calls."""
        logits = self.head(hidden)
        for function, args, kwargs in self._calls:
            logits = function(*(logits if each is _LOGITS else each for each in args), **kwargs)
        return logits


class _Chunk(NamedTuple):
    places: Tensor
    """The indices of its tokens in the flattened batch. Those with a label come first."""
    targets: Tensor
    """A column of token ids, with 0 where there is no label."""
    labelled: int
    """The number of labels in this chunk and the later ones. Any token beyond that many only fills it."""
    counts: Tensor | None = None
    """A column of how many rows have each token with that target, where any is in several."""


def _chunks(targets: Tensor, labelled: int, size: int, fewest: int) -> list[_Chunk]:
    """Split the labelled tokens into chunks of `size`.

    Unlabelled tokens fill the `fewest` first chunks. Otherwise a trial on rows with few labels would miss the peak.
    """
    tokens = max(labelled, fewest * size)
    places = targets.eq(IGNORED).argsort(stable=True)[:tokens]
    pairs = zip(places.split(size), targets[places].clamp(min=0).split(size), strict=True)
    return [
        _Chunk(places=own_places, targets=own_targets[:, None], labelled=max(labelled - index * size, 0))
        for index, (own_places, own_targets) in enumerate(pairs)
    ]


def _chunks_of_distinct_tokens(targets: Tensor, scored: Scored, size: int) -> list[_Chunk]:
    """Split the distinct labelled tokens into chunks of `size`. None is filled, as a trial has seen the fullest."""
    places, counts = torch.from_numpy(np.stack([scored.places, scored.counts])).to(targets.device)
    chunks = []
    for start in range(0, len(places), size):
        own = slice(start, start + size)
        own_counts = counts[own, None] if scored.counts[own].max() > 1 else None
        chunks.append(_Chunk(places[own], targets[places[own], None], len(places) - start, own_counts))
    return chunks


class _SummedLoss(torch.autograd.Function):
    """Takes each chunk's gradients while its logits exist, so nothing is computed twice. Backward only scales them.

    Each `del` frees a large tensor before the next one is made, and so lowers the peak.
    """

    @staticmethod
    def forward(
        context: Any,
        head: Head,
        chunks: list[_Chunk],
        sums_in_fp32: bool,
        takes_gradients: bool,
        hidden: Tensor,
        *parameters: nn.Parameter,
    ) -> Tensor:
        total = hidden.new_zeros((), dtype=torch.float32)
        hidden_gradient = torch.zeros_like(hidden) if takes_gradients else hidden
        head_gradients: list[Tensor] = []
        for chunk in chunks:
            states = hidden[chunk.places[None]].requires_grad_(takes_gradients)
            with torch.set_grad_enabled(takes_gradients):
                logits = head(states).squeeze(0).float()
            # Autograd can start from this edge of the graph once the logits themselves are freed.
            logits_edge = torch.autograd.graph.get_gradient_edge(logits) if takes_gradients else None
            scores = logits.log_softmax(-1)
            del logits
            of_targets = scores.gather(1, chunk.targets)
            if chunk.counts is not None:
                of_targets *= chunk.counts
            total -= of_targets[: chunk.labelled].sum()
            if takes_gradients:
                _turn_into_logit_gradient(scores, chunk)
                with gradient_hooks_paused(parameters):  # They run in backward, on the whole gradient.
                    states_gradient, *gradients = torch.autograd.grad([logits_edge], [states, *parameters], [scores])
                hidden_gradient[chunk.places[None]] = states_gradient
                del states_gradient
                head_gradients = _accumulated(head_gradients, gradients, sums_in_fp32)
                del gradients
            del scores, logits_edge
        context.gradients = [hidden_gradient, *head_gradients]
        return total

    @staticmethod
    def backward(context: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        gradients = context.gradients
        context.gradients = None
        return None, None, None, None, *(gradient.mul_(scale) for gradient in gradients)


def _turn_into_logit_gradient(log_softmax: Tensor, chunk: _Chunk) -> None:
    """Overwrite a chunk's log-softmax with the gradient of its loss: the softmax, less one at the label."""
    gradient = log_softmax.exp_()
    gradient.scatter_add_(1, chunk.targets, gradient.new_full(chunk.targets.shape, -1))
    gradient[chunk.labelled :] = 0
    if chunk.counts is not None:
        gradient *= chunk.counts


def _accumulated(sums: list[Tensor], gradients: list[Tensor], in_fp32: bool) -> list[Tensor]:
    """Add a chunk's gradients to the sums, in place. The first chunk's become the sums."""
    if sums:
        return [total.add_(gradient) for total, gradient in zip(sums, gradients, strict=True)]
    if in_fp32:
        return [gradient.float() for gradient in gradients]
    return gradients


def _state_of(head: nn.Module) -> list[object]:
    """Return something that changes when the head's adapters are switched or its weights are written to."""
    adapters = [
        (getattr(part, "disable_adapters", None), getattr(part, "active_adapter", None)) for part in head.modules()
    ]
    versions = [weight._version for weight in head.parameters() if not weight.is_inference()]
    return [*adapters, *versions]


class _DeferredLogits(Tensor):
    """Computes the logits when torch is first asked for more than their shape. Trainer asks only for a metric."""

    compute: Callable[[], Tensor]
    _DESCRIBING = frozenset(getattr(Tensor, name).__get__ for name in ("dtype", "shape", "device", "requires_grad"))

    @classmethod
    def of(cls, recorder: _HeadRecorder, hidden: Tensor, last_logits: Tensor) -> Tensor:
        """Stand for the logits of `hidden`, as they would be now. `last_logits` are those of its last token."""
        state = _state_of(recorder.head)
        has_gradients = torch.is_grad_enabled()
        device_type = hidden.device.type
        is_autocast = torch.is_autocast_enabled(device_type)
        autocast = torch.autocast(device_type, dtype=torch.get_autocast_dtype(device_type), enabled=is_autocast)
        dtype = torch.float32 if is_autocast else last_logits.dtype  # As accelerate would convert them.
        shape = (*hidden.shape[:-1], last_logits.shape[-1])
        deferred = Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=hidden.device)

        def compute() -> Tensor:
            if _state_of(recorder.head) != state:
                raise AutofitError(
                    "The head has changed since this call. With the chunked loss, read its logits first."
                )
            with autocast, torch.set_grad_enabled(has_gradients):
                return recorder.logits(hidden).to(dtype)

        deferred.compute = functools.cache(compute)
        return deferred

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function not in cls._DESCRIBING:
            args, kwargs = tree_map_only(cls, lambda deferred: deferred.compute(), (args, kwargs))
        with torch._C.DisableTorchFunctionSubclass():
            return function(*args, **kwargs or {})

    __torch_dispatch__ = __torch_function__
