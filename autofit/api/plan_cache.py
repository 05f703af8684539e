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


def cached_plan(request: Request, workload: Workload, predict: Callable[[], Run]) -> Run:
    """Data and a model's own code can change unseen, so their plans are made afresh."""
    settings, folder = request.settings, None
    if settings.data is None and settings.eval_data is None and not settings.trust_remote_code:
        with contextlib.suppress(OSError, BadInput):
            folder = cached_assets_path("autofit", "plans", _key(request, workload))
            run = read_run(folder)
            return run.model_copy(
                update={"workload": run.workload.model_copy(update=workload.model_dump(include=_RUN_SIZE))}
            )
    run = predict()
    if folder:
        with contextlib.suppress(OSError):
            save_run(run, folder)
    return run


def _key(request: Request, workload: Workload) -> str:
    """All that a prediction follows from: the question, the model, the installed libraries and autofit's source."""
    settings = request.settings
    question = [(name, value) for name, value in settings if name not in (*_RUN_SIZE, "price", "out")]
    question += [(name, getattr(request, name, None)) for name in ("named", "choices", "origin", "overriding")]
    lengths = request.finds_longest, [each.settings.seq for each in request.longer]
    model = workload.model_dump_json(exclude=_RUN_SIZE), workload.trainer_kind.has_reference and workload.epochs
    calibration = settings.calibration and read_run(settings.calibration).trials
    libraries = [sorted(each.name for each in Path(folder).glob("*.dist-info")) for folder in sys.path]
    files = (file for file in Path(autofit.__file__).parent.rglob("*") if file.suffix in (".py", ".yaml"))
    source = sorted((str(file), file.stat().st_mtime_ns) for file in files)
    parts = question, lengths, model, calibration, list(filter(None, libraries)), source
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]
