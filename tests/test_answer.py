"""The one screen that a search ends with, and the command's help."""

import json
from pathlib import Path

import pytest

from autofit.cli import main
from autofit.records.regression import compare
from autofit.records.run import Environment, Run
from autofit.records.trial import Trial
from autofit.report.accounts.check import check_account
from autofit.report.terminal.answer import answer_text
from autofit.report.terminal.progress import Progress, without_progress
from autofit.report.terminal.text import render_text
from autofit.spec.knobs import KNOBS
from autofit.spec.settings import KEYS

MEASURED = json.loads((Path(__file__).parent / "fixtures/reports/measured.json").read_text())


def answer(**changes):
    return answer_text(Run.model_validate(MEASURED | changes), Path("run"))


@pytest.mark.parametrize("count", [0, 2, 30])
def test_an_answer_takes_one_screen_and_counts_the_notes_that_it_leaves_out(count):
    text = answer(notes=[f"Remark {number} {'is long ' * 12}." for number in range(count)])
    assert len(text.splitlines()) <= 24 and max(map(len, text.splitlines())) <= 80
    assert "1,060 tokens/s" in text and "100 MiB" in text and "autofit show run" in text
    shown = text.count("Remark")
    assert shown == count or f"{count - shown} more notes" in " ".join(text.split())


def test_a_tuning_that_changes_nothing_says_so_and_leads_with_what_would_gain():
    best = MEASURED["best"]
    faster = {"settings": {"autocast": "bf16"}, "change": "bf16 rounds more coarsely", "tokens_per_second": 2120}
    words = " ".join(answer(before=best, baseline=best, offers=[faster]).split())
    assert words.startswith("Winner nothing changed.")
    assert words.index("ran at 2.00 times this speed") < words.index("Speed")


def test_a_check_with_other_threads_does_not_say_that_the_winner_holds():
    then, now = (Trial(knobs={}, outcome="fits", peak_bytes=2**30, tokens_per_second=speed) for speed in (480, 100))
    environments = (Environment(device="cpu", settings={"threads": threads}) for threads in ("8", "1"))
    said = " ".join(render_text(check_account(compare(then, now, *environments))).split())
    assert "cannot be compared: the number of threads was 8, and is 1" in said and "holds" not in said


@pytest.mark.parametrize("flags", [[], ["--verbose"]])
def test_help_names_every_key_with_the_common_ones_first(flags, capsys):
    with pytest.raises(SystemExit):
        main(["search", "--help", *flags])
    text = capsys.readouterr().out
    assert {*KEYS, *KNOBS} <= set(text.split())
    assert max(map(len, text.splitlines())) <= 80 and (flags or len(text.splitlines()) < 55)
    assert text.index("  memory ") < text.index("lora_r")


def test_quiet_prints_no_progress(capsys):
    with without_progress():
        Progress().say("hidden")
    Progress().say("shown")
    assert capsys.readouterr().err == "shown\n"
