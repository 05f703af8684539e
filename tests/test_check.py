import json

import pytest
import tiny
from tiny import MIB, ONE_CANDIDATE

from autofit.api.saved import check_in
from autofit.cli import main
from autofit.records.file import read_run
from autofit.records.regression import compare
from autofit.records.run import Environment
from autofit.records.trial import Trial


@pytest.fixture
def saved(search, tmp_path):
    pins = ONE_CANDIDATE | {"checkpointing": "non-reentrant", "checkpoint_layers": "all"}
    return search(tiny.folder(tmp_path, **tiny.DEEP), seq=128, batch=2, memory="90MiB", **pins).folder


@pytest.mark.slow
def test_an_unchanged_set_up_passes_five_times_in_a_row(saved, runner):
    run = read_run(saved)
    checks = [check_in(runner, run, run.best) for _ in range(5)]
    assert [(check.regressions, check.differences) for check in checks] == [((), ())] * 5


@pytest.mark.slow
def test_checkpointing_that_stops_taking_effect_exits_4_and_names_what_changed(saved, request, capsys):
    content = json.loads((saved / "result.json").read_text())
    content["environment"]["versions"]["transformers"] = "5.0.0"
    (saved / "result.json").write_text(json.dumps(content))
    request.getfixturevalue("layers_stay_in_eval_mode")
    assert main(["check", str(saved)]) == 4
    said = " ".join(capsys.readouterr().out.split())
    assert "checkpointing did not take effect" in said and "transformers: 5.0.0 then" in said
    assert json.loads((saved / "result.json").read_text()) == content


@pytest.mark.parametrize(
    ("device", "card_now", "mib", "speed", "regressions"),
    [
        ("cuda", "A100", 10_200, 93, ()),
        ("cuda", "A100", 10_400, 100, ("It needs 400 MiB more memory.",)),
        ("cuda", "A100", 10_000, 80, ("It is 20% slower.",)),
        ("cuda", "T4", 10_000, 20, ()),
        ("cpu", "A100", 10_000, 20, ()),
    ],
)
def test_only_what_is_beyond_noise_is_a_regression(device, card_now, mib, speed, regressions):
    then = Trial(knobs={}, outcome="fits", peak_bytes=10_000 * MIB, tokens_per_second=100)
    now = Trial(knobs={}, outcome="fits", peak_bytes=mib * MIB, tokens_per_second=speed)
    environments = (Environment(device=device, device_name=name) for name in ("A100", card_now))
    assert compare(then, now, *environments).regressions == regressions
