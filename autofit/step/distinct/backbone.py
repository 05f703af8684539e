"""One backbone, with its layers on distinct tokens.

Embeddings, positions and masks are made by the model's own code, for the whole batch. The first layer's input is then
packed, and the last one's output is spread again.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, MutableMapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import Cache, PreTrainedModel

from autofit.data.examples.shapes import IGNORED
from autofit.hf.attention import mask_maker_replaced
from autofit.models.backbones import argument_names
from autofit.models.hooks import has_users_hooks
from autofit.models.row_groups import MustRunWhole, without_caches
from autofit.step.distinct.attention import PackedMask, pattern_of
from autofit.step.distinct.layout import Layout, Positions, layout_of
from autofit.step.distinct.packing import Narrowing, Packing, as_one_row
from autofit.step.distinct.padding_watch import PaddingWatch
from autofit.techniques.scored import Scored

_NOT_OF_A_TOKEN = ("attention_mask", "labels", "shift_labels")
"""These reach a backbone with a value for each position, and do not make one token differ from another."""


class NotWorthPacking(MustRunWhole):
    """Too little of this batch is padding or shared."""


class Call:
    """One call of a backbone. Its tokens are laid out when the model asks for a mask, and so says what they see."""

    def __init__(
        self,
        inputs: dict[str, Any],
        *,
        targets: Tensor | None,
        shares_prefixes: bool,
        least_saving: float,
        least_narrowing: float,
        watch: PaddingWatch | None,
    ) -> None:
        """`targets` are what each position is to predict, if the loss is known."""
        self._inputs = inputs
        self._targets = targets
        self._shares_prefixes = shares_prefixes
        self._least_saving = least_saving
        self._least_narrowing = least_narrowing
        self._watch = watch
        self._is_causal: bool | None = None
        self._layout: Layout | None = None
        self.positions = Positions()
        self.packing: Packing | None = None
        self.narrowing: Narrowing | None = None
        self.scored: Scored | None = None

    def mask(self, attention: str, **options: Any) -> PackedMask:
        """Stand in for transformers' function that makes a mask for this attention."""
        pattern = pattern_of(options)
        if self._is_causal is None:
            self._is_causal = pattern.is_causal
            shape = (options["batch_size"], options["q_length"])
            self._lay_out(shape, options["attention_mask"], torch.device(options["device"]))
        assert self._layout and self.packing
        if pattern.is_causal != self._is_causal or options["kv_length"] != self.packing.shape[1]:
            raise MustRunWhole("it has masks of several kinds")
        return PackedMask(self._layout, self.packing, self.narrowing, pattern, attention)

    def _lay_out(self, shape: tuple[int, int], attended: Tensor | None, device: torch.device) -> None:
        if attended is None:
            attended = torch.ones(shape, dtype=torch.bool, device=device)
        if attended.shape != shape:
            raise MustRunWhole("its mask covers more than its tokens")
        targets = self._targets if self._targets is not None and self._targets.shape == shape else None
        # In one tensor, so that the host waits for the device once.
        columns = [attended, attended if targets is None else targets, *self._identities(shape)]
        on_host = torch.stack([each.to(device, torch.int64).expand(shape) for each in columns], -1).cpu().numpy()
        is_attended, host_targets, host_ids = on_host[..., 0] > 0, on_host[..., 1], on_host[..., 2:]
        is_read = None if targets is None else host_targets != IGNORED
        if not is_attended.any(axis=1).all():
            raise NotWorthPacking

        identities = self._with_columns(host_ids, is_attended) if host_ids.size else None
        layout = layout_of(is_attended, identities, is_causal=bool(self._is_causal))
        self.positions = layout.positions()
        saving = 1 - self.positions.distinct / self.positions.total
        # A lone row that is only put in another order could not be told from its packed form.
        if saving < self._least_saving or (saving == 0 and not is_attended.all()):
            raise NotWorthPacking
        if is_read is not None and (layout.tokens[is_read] < 0).any():
            raise MustRunWhole("its padding has labels")
        self._layout = layout
        self.packing = Packing(layout.places, layout.tokens, device, self._watch)
        if is_read is not None and is_read.any():
            narrowing = Narrowing(self.packing, is_read)
            if narrowing.packing.count < (1 - self._least_narrowing) * self.packing.count:
                self.narrowing = narrowing
            self.scored = Scored.of(layout.tokens, host_targets)

    def _identities(self, shape: tuple[int, int]) -> list[Tensor]:
        """Return the inputs that say what each token is, or none if its tokens must not be shared."""
        if not (self._shares_prefixes and self._is_causal):
            return []
        tables = []
        for name, value in self._inputs.items():
            if name in _NOT_OF_A_TOKEN or not torch.is_tensor(value) or value.ndim == 0:
                continue
            if not name.endswith("_ids") or value.shape not in (shape, (1, shape[1])):
                return []
            tables.append(value)
        return tables

    def _with_columns(self, identities: np.ndarray, is_attended: np.ndarray) -> np.ndarray:
        """Add each token's column. Windows count in columns, and so do positions unless they are given."""
        columns = np.broadcast_to(np.arange(is_attended.shape[1]), is_attended.shape)
        if self._inputs.get("position_ids") is not None:
            columns = columns - is_attended.argmax(axis=1, keepdims=True)
        return np.concatenate([identities, columns[..., None]], axis=-1)


class Backbone:
    def __init__(self, module: Any, layers: list[nn.Module], attention: str) -> None:
        self.layers = layers
        self.attention = attention
        layers_without_keys = getattr(module.config.get_text_config(), "num_kv_shared_layers", None) or 0
        self.last_with_keys = len(layers) - layers_without_keys - 1
        """The index of the last layer that makes keys and values."""
        self._parts = [part for part in module.modules() if part is not module]
        inner = [part for part in self._parts if isinstance(part, PreTrainedModel) and layers[0] in part.modules()]
        self.entries = {entry: argument_names(entry) for entry in (module, *inner)}
        """The models around the layers, with the names of their arguments. A head may call an inner one itself."""
        self._running: Call | None = None

    @property
    def is_running(self) -> bool:
        return self._running is not None

    def named(self, entry: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        """Return a call's arguments by name, or raise if they are not those of one whole batch."""
        inputs = dict(zip(self.entries[entry], args, strict=False)) | kwargs
        if len(args) > len(self.entries[entry]):
            raise MustRunWhole("its arguments have no names")
        if inputs.get("use_cache") or any(isinstance(value, Cache) for value in inputs.values()):
            raise MustRunWhole("it keeps keys and values for another call")
        if has_users_hooks(self._parts):
            raise MustRunWhole("your own hooks run inside it")
        return inputs

    def run(self, own_forward: Callable[..., Any], inputs: dict[str, Any], call: Call) -> Any:
        self._running = call
        try:
            with mask_maker_replaced(self.attention, functools.partial(call.mask, self.attention)):
                output = own_forward(**inputs)
        finally:
            self._running = None
        if call.packing is None:
            return output
        call.packing.forget_arguments()
        return _spread_output(without_caches(output), call.packing)

    @contextlib.contextmanager
    def hooked(self) -> Iterator[None]:
        """Inside this block, a layer that gets a `PackedMask` runs on its tokens. The block must include backward."""
        with contextlib.ExitStack() as hooks:
            for index, layer in enumerate(self.layers):
                pack = functools.partial(self._pack, index > self.last_with_keys)
                hooks.enter_context(layer.register_forward_pre_hook(pack, with_kwargs=True))
            hooks.enter_context(self.layers[-1].register_forward_hook(_spread_hidden, with_kwargs=True))
            yield

    def _pack(
        self, makes_no_keys: bool, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
        mask = _mask_among(args, kwargs)
        if mask is None:
            if self._running and self._running.packing:
                raise MustRunWhole("some of its layers have no attention")
            return None
        if not args or args[0].ndim != 3:
            raise MustRunWhole("its layers do not take one hidden state for each token")
        hidden, *others = args
        packing = mask.packing
        if hidden.shape[:2] == packing.shape:
            hidden = packing.pack(hidden)
        if makes_no_keys and mask.narrowing:
            if hidden.shape[1] == packing.count:
                hidden = as_one_row(mask.narrowing.narrow(hidden.squeeze(0)))
            packing = mask.narrowing.packing
        packed_kwargs = {name: packing.pack_argument(value) for name, value in kwargs.items()}
        return (hidden, *map(packing.pack_argument, others)), packed_kwargs


def _mask_among(args: tuple[Any, ...], kwargs: dict[str, Any]) -> PackedMask | None:
    return next((each for each in (*args, *kwargs.values()) if isinstance(each, PackedMask)), None)


def _spread_hidden(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> Any:
    mask = _mask_among(args, kwargs)
    if mask is None:
        return None
    hidden, *others = output if isinstance(output, tuple) else (output,)
    is_narrowed = hidden.shape[1] < mask.packing.count
    spread = (mask.narrowing.packing if mask.narrowing and is_narrowed else mask.packing).spread(hidden)
    return (spread, *others) if isinstance(output, tuple) else spread


def _spread_output(output: Any, packing: Packing) -> Any:
    """Spread what the backbone has recorded of each layer: its hidden states, and its router's logits."""

    def of_a_layer(value: Any) -> Any:
        if isinstance(value, Tensor) and value.ndim == 2 and len(value) == packing.count:
            return packing.spread(value[None]).flatten(0, 1)
        return of_the_model(value)

    def of_the_model(value: Any) -> Any:
        if type(value) in (tuple, list):
            return type(value)(map(of_a_layer, value))
        if isinstance(value, Tensor) and value.ndim == 3 and value.shape[:2] == (1, packing.count):
            return packing.spread(value)
        return value

    if isinstance(output, MutableMapping):
        for name, value in list(output.items()):
            output[name] = of_the_model(value)
        return output
    return tuple(map(of_the_model, output))
