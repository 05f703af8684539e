"""Distinct tokens at work in one trainer: its models are changed for the length of a pass, and are stock outside it."""

import collections
import contextlib
import functools
import itertools
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from autofit.errors import KnobHadNoEffect
from autofit.hf.attention import attention_of, attention_replaced
from autofit.hf.trl import fused_scoring_wrapped
from autofit.models.backbones import find_whole_backbones, has_users_code_inside
from autofit.models.hooks import has_users_hooks, has_users_hooks_on_output
from autofit.models.layers import find_layers, find_mlps
from autofit.models.row_groups import MustRunWhole
from autofit.spec.dynamic_batching import LEAST_SAVING
from autofit.step.distinct.attention import PackedMask
from autofit.step.distinct.backbone import Backbone, Call, NotWorthPacking
from autofit.step.distinct.layout import Positions
from autofit.step.distinct.padding_watch import PaddingWatch
from autofit.step.distinct.unread import NarrowedMlp, PackedHead, fused_head_on, targets_of
from autofit.techniques.attention import cudnn_attention
from autofit.techniques.scored import Scored

_LEAST_NARROWING = 0.1
"""Picking out the tokens that a loss reads pays only if it skips this share of them."""
_RUNNING: list["DistinctTokens"] = []


def dropping_padding_of(backbone: nn.Module) -> "DistinctTokens | None":
    """Return what drops this backbone's padding in the pass that is running, if anything does."""
    return next((each for each in _RUNNING if backbone in each._backbones and not each.has_read_padding), None)


class DistinctTokens:
    def __init__(
        self,
        models: Sequence[nn.Module],
        *,
        shares_prefixes: bool,
        keeps_batches: bool,
        runs_users_code: bool,
        is_causal_lm: bool,
        packs_head: bool,
        uses_cudnn: bool = False,
    ) -> None:
        """`models` are the one that trains, and any reference or teacher.

        With `keeps_batches`, a batch was measured as it is, and so runs as it is unless there is enough to gain.
        """
        self.shares_prefixes = shares_prefixes
        self.least_saving = LEAST_SAVING if keeps_batches else 0.0
        self.least_narrowing = _LEAST_NARROWING
        self.seen = Positions()
        """The positions of the calls that took gradients."""
        self.computed = Positions()
        """Those of them that the layers ran on."""
        self._uses_cudnn = uses_cudnn
        self._models = list(models)
        self._parts = [part for model in models for part in model.modules() if part is not model]
        self._trained_parts = set(models[0].modules())
        self._knows_loss = is_causal_lm and not runs_users_code
        self.watch = PaddingWatch() if runs_users_code else None
        self.has_read_padding = False
        """Once it is set, padding is computed. The pass that set it had a wrong gradient, and must run again."""
        self._targets: Tensor | None = None
        self._scored: Scored | None = None
        """These two are of the model's call that is running."""
        self._calls: collections.Counter[str | None] = collections.Counter()
        """The calls that took gradients: by why they ran whole, or under None."""

        self._backbones: dict[nn.Module, Backbone] = {}
        """By each of their entries."""
        self._heads: dict[Backbone, PackedHead] = {}
        self._mlps: dict[nn.Module, NarrowedMlp] = {}
        """By each part of their layer, since attention is told only its own module."""
        for model in self._models:
            self._find_parts(model, packs_head)
        self._forwards = {type(module): self._packed_forward(type(module).forward) for module in self._backbones}
        names = {backbone.attention for backbone in self._backbones.values()}
        self._attentions = {name: self._packed_attention(ALL_ATTENTION_FUNCTIONS[name]) for name in names}

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Inside this block, which must hold a pass's forward and its backward, the layers run on distinct tokens."""
        if self.has_unforeseen_hooks():
            yield
            return
        with contextlib.ExitStack() as stack:
            stack.enter_context(cudnn_attention(self._uses_cudnn))
            # On the class, where gradient caching finds it for each of its groups.
            for kind, forward in self._forwards.items():
                stack.enter_context(mock.patch.object(kind, "forward", forward))
            for name, attention in self._attentions.items():
                stack.enter_context(attention_replaced(name, attention))
            for backbone in set(self._backbones.values()):
                stack.enter_context(backbone.hooked())
            for head in self._heads.values():
                if not head.has_users_hooks():
                    stack.enter_context(head.installed())
            for mlp in set(self._mlps.values()):
                stack.enter_context(mlp.installed())
            for model in self._models if self._knows_loss else ():
                stack.enter_context(model.register_forward_pre_hook(self._note_labels, with_kwargs=True))
            if self._knows_loss:
                stack.enter_context(fused_scoring_wrapped(self._score))
            stack.callback(self._forget_labels)
            _RUNNING.append(self)
            stack.callback(_RUNNING.remove, self)
            yield
        if self.watch and self.watch.has_seen_a_gradient():
            self.has_read_padding = True
            warnings.warn("Your loss has begun to read padded positions, so they are computed again.", stacklevel=2)

    def has_unforeseen_hooks(self) -> bool:
        """Return whether a step that had no code of the user's has got a hook since, as from a callback."""
        if self.watch:
            return False
        return has_users_hooks(self._parts) or any(map(has_users_hooks_on_output, self._models))

    def verify(self) -> None:
        """Raise unless each pass so far ran on distinct tokens."""
        if self.has_read_padding:
            raise KnobHadNoEffect("the loss reads padded positions")
        if not self._calls:
            raise KnobHadNoEffect("no transformers backbone with sdpa or flash attention was called")
        if reason := next(filter(None, self._calls), None):
            raise KnobHadNoEffect(f"the backbone ran on the whole batch, as {reason}")

    def _find_parts(self, model: nn.Module, packs_head: bool) -> None:
        if not self._backbones.keys().isdisjoint(model.modules()):  # A trainer may also hold a part of its model.
            return
        all_layers = find_layers(model)
        mlps = set(find_mlps(model))
        for module, head in find_whole_backbones(model):
            parts = set(module.modules())
            layers = [layer for layer in all_layers if layer in parts]
            attention = attention_of(module)
            if not layers or has_users_code_inside(module) or not ("sdpa" in attention or "flash" in attention):
                continue
            backbone = Backbone(module, layers, attention)
            self._backbones.update(dict.fromkeys(backbone.entries, backbone))
            if packs_head and head is not None:
                self._heads[backbone] = PackedHead(head)
            top = layers[backbone.last_with_keys]
            for mlp in mlps.intersection(top.children()) if self._knows_loss else ():
                self._mlps.update(dict.fromkeys(top.modules(), NarrowedMlp(mlp)))

    def _note_labels(self, _: nn.Module, __: object, kwargs: dict[str, Any]) -> None:
        self._forget_labels()
        self._targets = targets_of(kwargs)

    def _forget_labels(self) -> None:
        self._targets = self._scored = None

    def _score(self, score: Callable[..., Any], hidden: Tensor, labels: Tensor) -> Any:
        return fused_head_on(self._scored, score, hidden, labels)

    def _packed_forward(self, own_forward: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(own_forward)
        def forward(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
            backbone = self._backbones.get(module)
            if backbone is None or backbone.is_running or self.has_read_padding:
                return own_forward(module, *args, **kwargs)
            try:
                inputs = backbone.named(module, args, kwargs)
                self._refuse_unwatched_padding(module, inputs)
                return self._run(backbone, functools.partial(own_forward, module), inputs)
            except NotWorthPacking:
                pass
            except MustRunWhole as reason:
                self._count(str(reason))
            return own_forward(module, *args, **kwargs)

        return forward

    def _refuse_unwatched_padding(self, module: nn.Module, inputs: dict[str, Any]) -> None:
        """The watch sees a read of padding by its gradient, and a frozen backbone gets none."""
        if self.watch and module in self._trained_parts and torch.is_grad_enabled():
            tensors = itertools.chain(filter(torch.is_tensor, inputs.values()), module.parameters())
            if not any(tensor.requires_grad for tensor in tensors):
                raise MustRunWhole("it is frozen, so a loss that began to read its padding would go unnoticed")

    def _run(self, backbone: Backbone, own_forward: Callable[..., Any], inputs: dict[str, Any]) -> Any:
        call = Call(
            inputs,
            targets=self._targets,
            shares_prefixes=self.shares_prefixes,
            least_saving=self.least_saving,
            least_narrowing=self.least_narrowing,
            watch=self.watch,
        )
        try:
            output = backbone.run(own_forward, inputs, call)
        finally:
            if torch.is_grad_enabled():
                self.seen.add(call.positions)
                self.computed.add(Positions(distinct=call.positions.distinct) if call.packing else call.positions)
        if call.packing is None:
            self._count("it makes its masks itself")
            return output
        self._count(None)
        self._scored = call.scored
        if call.scored:
            call.scored.leave_on(output[0])
        if head := self._heads.get(backbone):
            head.expect(output[0], call.narrowing.packing if call.narrowing else call.packing)
        return output

    def _count(self, reason: str | None) -> None:
        if torch.is_grad_enabled():  # A loss may also generate, or ask a teacher that cannot be packed.
            self._calls[reason] += 1

    def _packed_attention(self, own_attention: Callable[..., Any]) -> Callable[..., Any]:
        @torch.compiler.disable  # Its calls differ from pass to pass. What is around it is compiled once.
        def attention(module: nn.Module, query: Tensor, key: Tensor, value: Tensor, *args: Any, **options: Any) -> Any:
            mask: Any = args[0] if args else options.get("attention_mask")
            is_packed = isinstance(mask, PackedMask)
            if module in self._mlps:
                self._mlps[module].narrowing = mask.narrowing if is_packed else None
            if not is_packed:
                return own_attention(module, query, key, value, *args, **options)
            if len(args) > 1:
                raise MustRunWhole("its attention's arguments have no names")
            options.pop("attention_mask", None)
            return mask.attend(own_attention, module, query, key, value, **options), None

        return attention
