"""The causal language-model loss, a slice of the labelled tokens at a time, so that the full logits never exist.

The model runs its own forward, but its head sees one token. Whatever the model then does to that token's logits, such
as soft-capping or scaling, is recorded and done again to each chunk. The gradient check has the last word.
"""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from autofit.data.examples.shapes import IGNORED
from autofit.errors import AutofitError
from autofit.models.patching import is_patchable
from autofit.spec.knobs.loss import LOSS_CHUNKS, chunk_tokens

Head = Callable[[Tensor], Tensor]


def can_chunk(model: nn.Module) -> bool:
    head = model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None
    return head is not None and any(isinstance(part, nn.Linear) for part in head.modules()) and is_patchable(model)


def chunked_forward(own_forward: Callable[..., Any]) -> Callable[..., Any]:
    """With labels, the logits that it returns are computed only if something reads them."""

    @functools.wraps(own_forward)
    @torch.compiler.disable  # Its hooks are new in each call, and would be compiled each time. Layers can be compiled.
    def forward(self: nn.Module, *args: Any, labels: Tensor | None = None, **kwargs: Any) -> Any:
        if labels is None:
            return own_forward(self, *args, **kwargs)
        targets = kwargs.get("shift_labels")
        if targets is None:
            targets = nn.functional.pad(labels[..., 1:], (0, 1), value=IGNORED)
        labelled = int(targets.ne(IGNORED).sum())  # Before the layers are queued, since it waits for the device.
        recorder = _HeadRecorder(self.get_output_embeddings())
        with recorder.watching():
            outputs = own_forward(self, *args, **kwargs | {"return_dict": True})
        if not recorder.explains(getattr(outputs, "logits", None), targets):
            return own_forward(self, *args, labels=labels, **kwargs)
        hidden, count = recorder.inputs[0], kwargs.get("num_items_in_batch")
        trainable = [parameter for parameter in recorder.head.parameters() if parameter.requires_grad]
        size, takes_gradients = chunk_tokens(targets.numel(), outputs.logits.shape[-1]), torch.is_grad_enabled()
        chunks = _chunks(targets.flatten().to(hidden.device), labelled, size, 2 if trainable else 1)
        loss = _SummedLoss.apply(recorder.logits, chunks, size, takes_gradients, hidden.flatten(0, -2), *trainable)
        loss = loss / (labelled if count is None else count)
        if outputs.get("aux_loss") is not None:
            owner = self if hasattr(self, "router_aux_loss_coef") else self.config.get_text_config()
            loss = loss + owner.router_aux_loss_coef * outputs["aux_loss"]
        logits = _DeferredLogits.of(recorder, hidden, outputs.logits)
        return type(outputs)(**{**outputs, "loss": loss, "logits": logits})

    return forward


class _HeadRecorder(TorchFunctionMode):
    def __init__(self, head: nn.Module) -> None:
        self.head, self.inputs = head, list[Tensor]()
        self._latest: Tensor | None = None
        self._calls: list[tuple[Any, list[Any], dict[str, Any]]] = []

    def watching(self) -> contextlib.ExitStack:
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
            self._calls.append((function, [_LOGITS if each is self._latest else each for each in args], kwargs or {}))
            self._latest = result
        return result

    def explains(self, logits: Tensor | None, targets: Tensor) -> bool:
        """Whether the head ran once, on every token, and one chain of calls led from there to the logits."""
        return len(self.inputs) == 1 and self.inputs[0].shape[:-1] == targets.shape and logits is self._latest

    def logits(self, hidden: Tensor) -> Tensor:
        logits = self.head(hidden)
        for function, args, kwargs in self._calls:
            logits = function(*(logits if each is _LOGITS else each for each in args), **kwargs)
        return logits


_LOGITS = object()


def _chunks(targets: Tensor, labelled: int, size: int, fewest: int) -> list[tuple[Tensor, Tensor, int]]:
    """Each chunk's places, its targets, and how many of them are labels.

    Unlabelled tokens fill the `fewest` first chunks. Otherwise a trial on rows with few labels would miss the peak.
    """
    places = targets.eq(IGNORED).argsort(stable=True)[: max(labelled, fewest * size)]
    pairs = zip(places.split(size), targets[places].clamp(min=0).split(size), strict=True)
    return [(own, wanted[:, None], max(labelled - index * size, 0)) for index, (own, wanted) in enumerate(pairs)]


class _SummedLoss(torch.autograd.Function):
    """Takes each chunk's gradients while its logits exist, so nothing is computed twice. Backward only scales them."""

    @staticmethod
    def forward(
        context: Any,
        head: Head,
        chunks: list[tuple[Tensor, Tensor, int]],
        size: int,
        takes_gradients: bool,
        hidden: Tensor,
        *parameters: nn.Parameter,
    ) -> Tensor:
        total = hidden.new_zeros((), dtype=torch.float32)
        hidden_gradient = torch.zeros_like(hidden) if takes_gradients else hidden
        sums: list[Tensor] = []
        for places, targets, labelled in chunks:
            states = hidden[places[None]].requires_grad_(takes_gradients)
            with torch.set_grad_enabled(takes_gradients):
                logits = head(states).squeeze(0).float()
            edge = takes_gradients and torch.autograd.graph.get_gradient_edge(logits)
            scores = logits.log_softmax(-1)
            del logits
            total -= scores.gather(1, targets)[:labelled].sum()
            if edge:  # The gradient of the logits is the softmax, less one at the label.
                scores.exp_().scatter_add_(1, targets, scores.new_full(targets.shape, -1))[labelled:] = 0
                hidden_gradient[places[None]], *gradients = torch.autograd.grad([edge], [states, *parameters], [scores])
                # Summing many chunks in half precision would round more than the model's own loss does.
                if not sums and len(hidden) > LOSS_CHUNKS * size:
                    gradients = [gradient.float() for gradient in gradients]
                sums = list(map(Tensor.add_, sums, gradients)) if sums else gradients
                del gradients
            del scores, edge
        context.gradients = [hidden_gradient, *sums]
        return total

    @staticmethod
    def backward(context: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        gradients, context.gradients = context.gradients, None
        return None, None, None, None, *(gradient.mul_(scale) for gradient in gradients)


def _state_of(head: nn.Module) -> list[object]:
    adapters = [
        (getattr(part, "disable_adapters", None), getattr(part, "active_adapter", None)) for part in head.modules()
    ]
    return [*adapters, *(weight._version for weight in head.parameters() if not weight.is_inference())]


class _DeferredLogits(Tensor):
    """Computes the logits when torch is first asked for more than their shape. Trainer asks only for a metric."""

    compute: Callable[[], Tensor]
    _DESCRIBING = frozenset(getattr(Tensor, name).__get__ for name in ("dtype", "shape", "device", "requires_grad"))

    @classmethod
    def of(cls, recorder: _HeadRecorder, hidden: Tensor, last: Tensor) -> Tensor:
        kind, state, has_gradients = hidden.device.type, _state_of(recorder.head), torch.is_grad_enabled()
        autocast = torch.autocast(kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind))
        dtype = torch.float32 if torch.is_autocast_enabled(kind) else last.dtype  # As accelerate would convert them.
        shape = (*hidden.shape[:-1], last.shape[-1])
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
