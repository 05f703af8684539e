"""Real screens of the cases that published measurements leave out, to hold predictions to.

    python benchmarks/sweep.py [out=sweep.json]

It needs a card with 40 GiB or more. The file is written after each row.
"""

import dataclasses
import json
import sys
from collections.abc import Iterator
from pathlib import Path

from autofit.api.context import search_context
from autofit.runner.local import LocalRunner
from autofit.spec.knobs import Candidate
from autofit.spec.knobs.request import read_request
from autofit.spec.settings import resolve_workload

HALF = {"dtype": "bf16", "autocast": "bf16"}
LORA = HALF | {"method": "lora", "adapter_dtype": "fp32"}
QLORA = LORA | {"method": "qlora", "upcast": False, "double_quant": True}
LISA = HALF | {"method": "lisa", "lisa_layers": 2}
MIXED = {"autocast": "bf16"}
ALL = {"checkpointing": "non-reentrant", "checkpoint_layers": "all", "offload": False}
REENTRANT = ALL | {"checkpointing": "reentrant"}
CHUNKED = {"loss": "chunked"}

ROWS = {
    ("llama-3.2-1b", 2048, None): [
        *(LORA, LORA | ALL, LORA | ALL | {"checkpoint_layers": 6}, LORA | REENTRANT | CHUNKED),
        *(LORA | {"micro_batch": 4}, LORA | {"autocast": "none"}, LORA | {"adapter_dtype": "bf16"} | CHUNKED),
        *(LORA | {"attention": "eager"}, QLORA | CHUNKED, QLORA | ALL | {"upcast": True}),
        *(HALF, HALF | {"micro_batch": 8} | CHUNKED, HALF | ALL | CHUNKED | {"optim": "adamw_torch"}),
        *(HALF | {"optim": "adamw_bnb_8bit"}, LISA | CHUNKED, MIXED, MIXED | ALL | CHUNKED, {}),
        LISA | ALL | {"optim": "paged_adamw_8bit"},
    ],
    ("smollm2-135m", 256, None): [HALF, HALF | {"micro_batch": 8}, LORA, LORA | ALL, QLORA],
    ("gemma-2-2b", 2048, None): [LORA | CHUNKED, LORA | ALL | {"attention": "eager"}],
    ("led-large-16384", 2048, 256): [MIXED | {"attention": "eager"}, MIXED | ALL | {"attention": "eager"}],
    ("mistral-7b", 4096, None): [LORA, LORA | ALL, LORA | ALL | {"micro_batch": 4} | CHUNKED, LISA | CHUNKED],
}


def measured_rows(runner: LocalRunner) -> Iterator[dict]:
    for (model, seq, target_seq), knob_sets in ROWS.items():
        settings = {"model": model, "seq": seq, "target_seq": target_seq, "batch": 8, "weights": "random"}
        found = runner.probe(resolve_workload(read_request(settings).settings))
        context = search_context(found, int(0.95 * found.device.available_bytes), allow_spill=False)
        for knobs in knob_sets:
            trial = runner.measure(context, Candidate(accumulation=8 // knobs.get("micro_batch", 1), **knobs), "screen")
            print(model, trial.outcome, trial.reason or "", f"{trial.seconds:.1f} s", flush=True)
            yield {
                "settings": settings,
                "budget_bytes": context.budget_bytes,
                "device": dataclasses.asdict(found.device) | {"packages": sorted(found.device.packages)},
                "versions": found.environment.versions,
                "trial": trial.model_dump(mode="json", exclude_defaults=True),
            }


def main(arguments: list[str]) -> None:
    given, lines = dict(argument.split("=", 1) for argument in arguments), []
    with LocalRunner("cuda") as runner:
        for row in measured_rows(runner):
            lines.append(json.dumps(row))
            Path(given.get("out", "sweep.json")).write_text("[\n" + ",\n".join(lines) + "\n]\n")


if __name__ == "__main__":
    main(sys.argv[1:])
