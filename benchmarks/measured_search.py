"""The search that the GPU check ran on an H100, as a saved run. None of its trials is among the sweep's screens."""

import json
from pathlib import Path

from autofit.probing.probe import probe_model
from autofit.records.run import Run
from autofit.spec.knobs.request import read_request
from autofit.spec.settings import resolve_workload
from autofit.values import GIB

_CHECK = Path(__file__).with_name("measured") / "gpu-check-h100.json"
_SETTINGS = {"model": "llama-3.2-1b", "seq": 2048, "batch": 8, "weights": "random"}


def h100_search() -> Run:
    figures = json.loads(_CHECK.read_bytes())
    settings = read_request(_SETTINGS).settings
    workload, _, _ = probe_model(resolve_workload(settings))
    trials = figures["checks"]["search_and_train"]["trials"]
    return Run(budget_bytes=8 * GIB, workload=workload, environment=figures["environment"], trials=trials)


def h100_check_rows() -> list[dict]:
    """Return each candidate that the check's search and its cases for predictions screened, as a sweep saves one.

    No rule or constant of the predictor was set with these.
    """
    checks = json.loads(_CHECK.read_bytes())["checks"]
    cases = [case["measured"] for case in checks["predictions"].values() if isinstance(case, dict)]
    screens = [trial for trial in checks["search_and_train"]["trials"] if not trial.get("confirmed")]
    sweep = json.loads(_CHECK.with_name("sweep-h100.json").read_bytes())
    machine = {key: sweep[0][key] for key in ("device", "versions")}
    return [{"settings": _SETTINGS, "budget_bytes": 8 * GIB, "trial": trial, **machine} for trial in screens + cases]
