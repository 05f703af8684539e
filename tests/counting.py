"""Counts of a step's work, which are the same on any machine and carry over to a GPU."""

import collections
import sys

import torch
import transformers
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

aten = torch.ops.aten
_PRODUCTS = (aten.mm, aten.bmm, aten.addmm, aten.addmm_)
_READS = {"item", "tolist", "cpu", "nonzero", "__int__", "__float__", "__bool__", "__index__"}


class Operations(TorchDispatchMode):
    """Counts the operators that are no views, and the multiplications in matrix products. It adds no hook."""

    kernels = multiplications = 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        self.kernels += not operation.is_view
        if operation.overloadpacket in _PRODUCTS:
            left, right = args[-2:]
            self.multiplications += left.numel() * right.shape[-1]
        return operation(*args, **kwargs or {})


class DeviceReads(TorchFunctionMode):
    """Counts the reads of values that would be on a GPU: weights, what is sent to a device, and what comes of those."""

    def __init__(self):
        super().__init__()
        self.by_file = collections.Counter()

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        name = getattr(function, "__name__", "")
        given = tree_leaves((args, kwargs))
        is_on_device = any(isinstance(each, torch.nn.Parameter) or hasattr(each, "on_device") for each in given)
        is_masking = name == "__getitem__" and any(getattr(each, "dtype", None) is torch.bool for each in given[1:])
        if is_on_device and (name in _READS or is_masking):
            self.by_file[sys._getframe(1).f_code.co_filename.rpartition("/")[2]] += 1
        result = function(*args, **kwargs)
        if name == "cpu":
            return result.clone()
        if is_on_device or any(isinstance(each, torch.device) for each in given):
            for tensor in filter(torch.is_tensor, tree_leaves(result)):
                tensor.on_device = True
        return result


class PythonCalls:
    """Counts the calls of functions that are written in Python, by name."""

    def __init__(self):
        self.by_name = collections.Counter()

    def __enter__(self):
        sys.setprofile(self._see)

    def __exit__(self, *_):
        sys.setprofile(None)

    def _see(self, frame, event, _):
        if event == "call":
            self.by_name[frame.f_code.co_qualname] += 1


class DuringStep(transformers.TrainerCallback):
    """Has a counter on for the second step alone, with the loading of its batches."""

    def __init__(self, counter):
        self.counter = counter

    def on_step_end(self, args, state, control, **_):
        if state.global_step == 1:
            self.counter.__enter__()
        elif state.global_step == 2:
            self.counter.__exit__(None, None, None)


def counted(trainer, counter):
    """Train, and return the counter of the second step."""
    trainer.add_callback(DuringStep(counter))
    trainer.train()
    return counter
