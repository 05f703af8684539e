import os

os.environ["OMP_NUM_THREADS"] = "1"  # Before torch loads. Two threads that share a busy core take far longer than one.

import contextlib
import itertools
import sys
import time

import capped
import pytest
from hypothesis import HealthCheck, settings

from autofit.api.requests import request_from
from autofit.api.search import search_in
from autofit.runner.local import LocalRunner
from autofit.spec.settings import resolve_workload

settings.register_profile("seeded", derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _no_cached_plans(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("assets")
    monkeypatch.setenv("HF_ASSETS_CACHE", str(folder))
    monkeypatch.setattr("huggingface_hub.utils._cache_assets.HF_ASSETS_CACHE", folder)


@pytest.fixture(scope="session")
def runner():
    with LocalRunner("cpu") as shared:
        yield shared


@pytest.fixture
def _timed_once(monkeypatch):
    """These tests assert nothing about speed, so finalists are not timed again. test_searching.py covers that."""
    monkeypatch.setattr("autofit.searching.pacing.Pacing.has_room_for_retiming", lambda *_: False)


def _search_saving_in(runner, folder):
    numbers = itertools.count()

    def run(model, **given):
        request = request_from({"model": model, "device": "cpu", "out": folder / f"run-{next(numbers)}"} | given)
        return search_in(runner, request, resolve_workload(request.settings), time.monotonic())

    return run


@pytest.fixture
def search(runner, tmp_path, monkeypatch, _timed_once):
    """`autofit.search`, with the workers' imports paid once for the whole suite, also for what its result measures."""
    monkeypatch.setattr("autofit.api.alternative_search.open_runners", lambda _: contextlib.nullcontext(runner))
    return _search_saving_in(runner, tmp_path)


@pytest.fixture(scope="module")
def module_search(runner, tmp_path_factory):
    return _search_saving_in(runner, tmp_path_factory.mktemp("runs"))


@pytest.fixture(scope="session")
def elsewhere():
    """Calls a function of capped.py in a process of its own."""
    return capped.Elsewhere()


@pytest.fixture
def layers_stay_in_eval_mode(tmp_path, monkeypatch):
    """Every process started from now on has a workaround that sets train mode on the top module alone."""
    folder = tmp_path / "workaround"
    folder.mkdir()
    (folder / "sitecustomize.py").write_text(
        "import torch\n"
        "def train(self, mode=True):\n"
        "    for module in self.modules():\n"
        "        module.training = mode and module is self\n"
        "    return self\n"
        "torch.nn.Module.train = train\n"
    )
    monkeypatch.setattr(sys, "path", [sys.path[0], str(folder), *sys.path[1:]])


@pytest.fixture
def tuning(runner, tmp_path, monkeypatch, _timed_once):
    """`tune` and `tune_trainer` use the suite's workers, and save their runs under the test's folder."""
    monkeypatch.setattr("autofit.api.leading.LocalRunner", lambda device: contextlib.nullcontext(runner))
    monkeypatch.chdir(tmp_path)


def pytest_collection_modifyitems(items):
    """The longest tests go first, so that no core stands idle while another ends one."""
    longest = ("test_tune_in_use", "test_tune_in_a_job", "test_side_by_side", "test_notebook")
    items.sort(key=lambda item: item.path.stem not in longest)
