"""CUDA's caching allocator."""

from autofit.spec.knobs.knob import Knob, Option


class Allocator(Knob):
    """expandable segments leave fewer gaps between CUDA's tensors"""

    name, is_extra, speed_spread, may_save_memory = "allocator", True, 0.01, True
    shapes_gradient = False
    options = (
        Option("default"),
        Option(
            "expandable",
            "expandable segments",
            meaning="CUDA's allocator leaves fewer gaps between tensors",
            beyond_arguments="PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True",
            feature="expandable-segments",
            needs_own_worker=True,
        ),
    )
