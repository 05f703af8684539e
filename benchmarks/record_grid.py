"""Records a grid for samplers.py to replay: every candidate's peak, and several timings of each, taken in turns.

    python benchmarks/record_grid.py NAME [DEVICE]

It writes measured/grid-NAME.json. Nothing else may run on its core or card meanwhile.
"""

import dataclasses
import json
import statistics
import sys
import tempfile
from pathlib import Path

from autofit.api.context import search_context
from autofit.records.ranking import fold_retimings
from autofit.runner.local import LocalRunner
from autofit.searching.space import Space
from autofit.spec.knobs.request import read_request
from autofit.spec.settings import resolve_workload

TIMINGS = 12
_LLAMA = {"model_type": "llama", "num_attention_heads": 4}
_PINS = {"dtype": "fp32", "autocast": "none", "attention": "sdpa", "optim": "adamw_torch_fused", "batch": 4}
GRIDS = {
    "lora": (
        _LLAMA | {"hidden_size": 128, "intermediate_size": 384, "num_hidden_layers": 6, "vocab_size": 4096},
        _PINS
        | {"seq": 128, "method": "lora", "checkpointing": "none,non-reentrant", "checkpoint_layers": "all,4,3,2,1"},
    ),
    "full": (
        _LLAMA | {"hidden_size": 96, "intermediate_size": 384, "num_hidden_layers": 4, "vocab_size": 512},
        _PINS | {"seq": 256, "method": "full", "loss": "standard"},
    ),
}


def record(name: str, device: str = "cpu") -> None:
    config, settings = GRIDS[name]
    with tempfile.TemporaryDirectory() as folder, LocalRunner(device) as runner:
        Path(folder, "config.json").write_text(json.dumps(config))
        request = read_request(settings | {"model": folder})
        probed = runner.probe(resolve_workload(request.settings))
        space = Space(request, search_context(probed, probed.device.available_bytes, allow_spill=False))
        screens = {each: runner.measure(space.context, each, "screen") for each in space.candidates()}
        retimings = [runner.measure(space.context, each, "retiming") for _ in range(TIMINGS) for each in screens]
    cells = []
    for screen, timed in zip(screens.values(), fold_retimings([*screens.values(), *retimings]), strict=True):
        timings = [round(timing) for timing in timed.timings]
        row = {"peak_bytes": screen.peak_bytes, "tokens_per_second": statistics.median(timings), "timings": timings}
        row |= {"screen_speed": round(screen.tokens_per_second)} if screen.provisional else {}
        cells.append(json.dumps({"knobs": screen.knobs, "row": row}))
    facts = {key: value for key, value in dataclasses.asdict(probed.device).items() if key != "packages"}
    about = {
        "settings": settings | {"model": name},
        "config": config,
        "device": facts,
        "versions": probed.environment.versions,
    }
    text = json.dumps(about)[:-1] + ', "cells": [\n' + ",\n".join(cells) + "\n]}\n"
    (Path(__file__).parent / "measured" / f"grid-{name}.json").write_text(text)


if __name__ == "__main__":
    record(*sys.argv[1:])
