"""Plans that were made before. Importing torch alone takes longer than reading one."""

import contextlib
import hashlib
import sys
from collections.abc import Callable
from pathlib import Path

from huggingface_hub import cached_assets_path

import autofit
from autofit.errors import BadInput
from autofit.records.file import read_run, save_run
from autofit.records.run import Run
from autofit.spec.knobs.request import Request
from autofit.spec.workload import Workload

_RUN_SIZE = {"rows", "epochs"}
"""These change only the time and the cost, which are added to a plan after it is read."""


def cached_plan(request: Request, workload: Workload, predict: Callable[[], Run], *, diagnoses: bool) -> Run:
    """Return the plan that was saved for the same question, or else call `predict` and save its plan.

    `diagnoses` says whether the plan must say what would help the methods that do not fit.
    """
    settings = request.settings
    folder = None
    can_change_unseen = settings.data is not None or settings.eval_data is not None or settings.trust_remote_code
    if not can_change_unseen:
        with contextlib.suppress(OSError, BadInput):
            folder = cached_assets_path("autofit", "plans", _key(request, workload))
            run = read_run(folder)
            if run.elsewhere is not None or not diagnoses:
                resized = run.workload.model_copy(update=workload.model_dump(include=_RUN_SIZE))
                return run.model_copy(update={"workload": resized})
    run = predict()
    if folder:
        with contextlib.suppress(OSError):
            save_run(run, folder)
    return run


def _key(request: Request, workload: Workload) -> str:
    """Hash all that a prediction follows from: the question, the model, the libraries and autofit's source."""
    settings = request.settings
    parts = {
        "settings": [(name, value) for name, value in settings if name not in (*_RUN_SIZE, "price", "out")],
        "request": [getattr(request, name, None) for name in ("named", "choices", "origin", "overriding")],
        "finds longest": request.finds_longest,
        "other lengths": [each.settings.seq for each in request.longer],
        "workload": workload.model_dump_json(exclude=_RUN_SIZE),
        # A reference that is precomputed costs less with each further epoch.
        "epochs": workload.epochs if workload.trainer_kind.has_reference else None,
        "calibration": read_run(settings.calibration).trials if settings.calibration else None,
        "libraries": _installed_libraries(),
        "source": _source_times(),
    }
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


def _installed_libraries() -> list[list[str]]:
    """Return the names and versions of the packages in each folder on the path that has any."""
    by_folder = [sorted(each.name for each in Path(folder).glob("*.dist-info")) for folder in sys.path]
    return [names for names in by_folder if names]


def _source_times() -> list[tuple[str, int]]:
    files = (file for file in Path(autofit.__file__).parent.rglob("*") if file.suffix in (".py", ".yaml"))
    return sorted((str(file), file.stat().st_mtime_ns) for file in files)
