"""The work of `show` grows in step with the trials. It is counted in calls, which no busy machine changes."""

import cProfile
import json
import pstats
import random
from pathlib import Path

import pytest

from autofit.cli import main
from autofit.records.ranking import contenders
from autofit.records.trial import Trial

FIXTURE = Path(__file__).parent / "fixtures" / "format-1" / "result.json"
SAVED = json.loads(FIXTURE.read_text(encoding="utf-8"))
OPTIMIZERS = ("adamw_torch_fused", "adamw_torch", "adamw_bnb_8bit", "paged_adamw_8bit", "paged_adamw_32bit")


def repeated(number, draw):
    return SAVED["trials"][number % len(SAVED["trials"])]


def deeper(number, draw):
    """A grid over the depth of checkpointing, in which most trials are another with more work."""
    depth, optimizer = divmod(number, len(OPTIMIZERS))
    knobs = {"checkpointing": "non-reentrant", "checkpoint_layers": 1 + depth, "optim": OPTIMIZERS[optimizer]}
    return SAVED["best"] | {"knobs": SAVED["best"]["knobs"] | knobs, "confirmed": False, "kind": "screen"}


def rivals(number, draw):
    """None is another with more work, and they share their method and their micro-batch."""
    layers, optimizer = divmod(number, len(OPTIMIZERS))
    knobs = {"lisa_layers": 1 + layers, "optim": OPTIMIZERS[optimizer]}
    return SAVED["best"] | {"knobs": SAVED["best"]["knobs"] | knobs, "confirmed": False, "kind": "screen"}


def half_inexact(number, draw):
    trial = deeper(number, draw)
    if number % 2:
        return trial
    blamed = {name: trial["knobs"][name] for name in ("checkpoint_layers", "optim")}
    return trial | {"outcome": "unsupported", "inexact": blamed, "reason": "it changes the gradient"}


def save_run_of(folder, kind, count):
    draw, trials = random.Random(0), []
    for number in range(count):
        trial = kind(number, draw)
        if trial["outcome"] == "fits":
            size = draw.randrange(2**26, 2**27)
            trial = trial | {"tokens_per_second": draw.uniform(700, 900), "peak_allocated_bytes": size}
        trials.append(trial)
    (folder / "result.json").write_text(json.dumps(SAVED | {"trials": [*trials, SAVED["best"]], "layers": 1000}))


def calls_to_show(folder):
    profile = cProfile.Profile()
    assert profile.runcall(main, ["show", str(folder)]) == 0
    return pstats.Stats(profile).total_calls


@pytest.mark.slow
@pytest.mark.parametrize("kind", [repeated, deeper, rivals, half_inexact])
def test_four_times_the_trials_take_at_most_four_and_a_half_times_the_calls(kind, tmp_path, capsys):
    calls = {}
    for count in (1, 150, 600):  # The first pays for the imports.
        save_run_of(tmp_path, kind, count)
        calls[count] = calls_to_show(tmp_path)
    assert calls[600] < 4.5 * calls[150]


def test_the_contenders_are_those_that_a_comparison_of_every_pair_leaves():
    draw = random.Random(0)
    values = {
        "micro_batch": (1, 2),
        "optim": OPTIMIZERS[:2],
        "checkpointing": ("none", "reentrant", "non-reentrant", "non-reentrant"),
        "checkpoint_layers": (1, 2, 3, 5, 8, "all"),
        "recompute": ("layer", "pointwise"),
        "offload": (False, True),
    }
    for _ in range(40):
        drawn = [{name: draw.choice(each) for name, each in values.items()} for _ in range(12)]
        trials = [Trial(knobs=knobs, outcome="fits") for knobs in drawn]
        candidates = [trial.candidate for trial in trials]
        expected = [t for t in trials if not any(other.is_less_work_than(t.candidate) for other in candidates)]
        assert contenders(trials, "speed") == expected
