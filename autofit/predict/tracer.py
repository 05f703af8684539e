"""Traces a workload's candidates, sharing between them whatever was built or traced before."""

import contextlib
import gc
import threading
from collections.abc import Iterator, Sequence

import torch

from autofit.errors import AutofitError
from autofit.knobs import Candidate
from autofit.predict.specimen import Skeleton, Specimen
from autofit.predict.step import Step
from autofit.predict.trace import LayerState, Trace, Untraceable
from autofit.quiet import quiet_libraries
from autofit.workload.workload import Workload

_ONE_AT_A_TIME = threading.RLock()


class Tracer:
    def __init__(self, workload: Workload, *, keeps_outputs: bool = False, pads: bool = True) -> None:
        """The options describe other loops than a trial's: one that keeps the logits, or has only full rows."""
        self.workload, self._keeps_outputs, self.pads = workload, keeps_outputs, pads
        self._skeletons: dict[str, Skeleton] = {}
        self._specimens: dict[object, Specimen] = {}
        self._traces: dict[object, Trace] = {}

    def layers(self, attention: str) -> list[LayerState]:
        """Every layer of the whole model."""
        if attention not in self._skeletons:
            with undisturbing():
                self._skeletons[attention] = Skeleton(self.workload, attention)
        return self._skeletons[attention].layers

    def trace(
        self,
        candidate: Candidate,
        states: Sequence[LayerState],
        family: str,
        *,
        padded: bool = False,
        scales: bool = False,
    ) -> Trace:
        """With `scales`, the micro-batch is a prime that divides no other size, so it shows what grows with it."""
        if candidate.kernels == "liger" or candidate.compile:
            raise Untraceable("Liger and torch.compile replace the kernels that the trace follows")
        specimen = self._specimen(candidate)
        graph = candidate.autocast, candidate.loss, candidate.checkpointing, candidate.offload, candidate.micro_batch
        key = specimen, graph, tuple(states), family, padded, scales
        if key not in self._traces:
            with undisturbing():
                step = Step(specimen, self.workload, candidate, states, family)
                step.run(padded, self._keeps_outputs)
                self._traces[key] = step.trace(candidate.micro_batch if scales else None)
        return self._traces[key]

    def trainable_elements(self, candidate: Candidate) -> dict[tuple[int, int], int]:
        """In a layer of each stack and build."""
        return self._specimen(candidate).trainable_elements()

    def _specimen(self, candidate: Candidate) -> Specimen:
        adapters = candidate.has_adapters and (candidate.adapter_dtype, candidate.upcast, candidate.autocast == "fp16")
        loading = candidate.dtype, adapters, candidate.attention
        if loading not in self._specimens:
            self.layers(candidate.attention)
            with undisturbing():
                self._specimens[loading] = Specimen(self._skeletons[candidate.attention], self.workload, candidate)
        return self._specimens[loading]


@contextlib.contextmanager
def undisturbing() -> Iterator[None]:
    """Leaves the caller's random state and logs alone, and turns whatever the model raises into one error."""
    was_collecting = gc.isenabled()
    gc.disable()  # A collection would free blocks at a moment of its own choosing.
    try:
        on_cpu = contextlib.nullcontext() if torch.get_default_device().type == "cpu" else torch.device("cpu")
        own_random_state = torch.random.fork_rng(devices=[])
        with (
            _ONE_AT_A_TIME,
            own_random_state,
            quiet_libraries(),
            on_cpu,
            torch.inference_mode(False),
            torch.enable_grad(),
        ):
            yield
    except AutofitError:
        raise
    except Exception as error:
        raise Untraceable(f"{type(error).__name__}: {' '.join(str(error).split())[:200]}") from error
    finally:
        if was_collecting:
            gc.enable()
