"""CUDA's caching allocator."""

from autofit.spec.knobs.knob import Knob, Option


class Allocator(Knob):
    """expandable segments leave fewer gaps between CUDA's tensors"""

    name = "allocator"
    is_extra = True
    speed_spread = 0.01
    may_save_memory = True
    shapes_gradient = False
    options = (
        Option("default"),
        Option(
            "expandable",
            label="expandable segments",
            meaning="CUDA's allocator leaves fewer gaps between tensors",
            beyond_arguments="PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True",
            feature="expandable-segments",
            needs_own_worker=True,
        ),
    )
