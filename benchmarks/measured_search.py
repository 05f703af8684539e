"""The search that the GPU check ran on an H100, as a saved run. None of its trials is among the sweep's screens."""

import json
from pathlib import Path

from autofit.probing.probe import probe_model
from autofit.records.run import Run
from autofit.spec.knobs.request import read_request
from autofit.spec.settings import resolve_workload
from autofit.values import GIB


def h100_search() -> Run:
    figures = json.loads((Path(__file__).with_name("measured") / "gpu-check-h100.json").read_bytes())
    settings = read_request({"model": "llama-3.2-1b", "seq": 2048, "batch": 8, "weights": "random"}).settings
    workload, _, _ = probe_model(resolve_workload(settings))
    trials = figures["checks"]["search_and_train"]["trials"]
    return Run(budget_bytes=8 * GIB, workload=workload, environment=figures["environment"], trials=trials)
