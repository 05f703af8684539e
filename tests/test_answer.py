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


def test_a_gain_says_what_it_is_over():
    best = MEASURED["best"]
    rival = best | {"knobs": best["knobs"] | {"micro_batch": 1, "accumulation": 8}, "tokens_per_second": 530.2}
    too_large = {"knobs": rival["knobs"], "outcome": "oom", "phase": "forward"}

    def words(baseline, **changes):
        return " ".join(answer(baseline=baseline, before=None, **changes).split())

    assert "2.00 times as fast as the best stock Trainer arguments" in words(rival, stock_trials=[rival])
    assert "2.00 times as fast as a safe setting" in words(rival)  # As an earlier release saved it.
    assert "stock Trainer arguments reach by themselves" in words(best, stock_trials=[best])
    assert "With the smallest stock Trainer arguments" in words(too_large, stock_trials=[too_large])
    for level in (1040, 1080):
        said = words(rival | {"tokens_per_second": level})
        assert "a tie within the noise with a safe setting" in said and "times as fast" not in said
    assert "timed once" in words(rival | {"timings": [530.2]})
    assert "timed once" not in words(rival | {"timings": [520, 540]}) + words(too_large)


def test_a_gain_does_not_move_with_the_machines_pace_between_two_timings():
    """The fixed micro-batches ran at 746 beside the baseline's 608, and whole steps gained 1.42 over them in turns."""
    slowed = MEASURED["best"] | {"tokens_per_second": 300, "timings": [300]}
    assert "300 tokens/s" in answer(best=slowed) and "1.75 times" in " ".join(answer(best=slowed).split())


def test_a_winner_with_dynamic_batching_is_not_described_by_the_fixed_settings_that_it_overrides():
    best = MEASURED["best"]
    plan = best["plan"] | {"budgets": [[0, 200], [4, 600]]}
    winner = " ".join(answer(best=best | {"plan": plan}).split()).split("Speed")[0]
    assert f"0 to 4 of {MEASURED['layers']} layers checkpointed" in winner and "accumulation" not in winner


def test_the_longest_context_has_the_short_answer_too():
    longest = {"seq": 4096, "best": MEASURED["best"], "too_long": 4224}
    text = answer(lengths=[longest], finds_longest=True, notes=["A remark. " * 15] * 9)
    assert len(text.splitlines()) <= 24 and max(map(len, text.splitlines())) <= 80
    assert "fits is 4,096 tokens (measured; 4,224 did not fit). Winner" in " ".join(text.split())


def test_eight_lengths_are_compared_in_one_screen():
    seq = MEASURED["workload"]["seq"]
    lengths = [{"seq": seq - 6 + step, "best": MEASURED["best"]} for step in range(7)] + [{"seq": 65536}]
    text = answer(lengths=lengths)
    words = " ".join(text.split())
    assert len(text.splitlines()) <= 24 and max(map(len, text.splitlines())) <= 80
    assert f"is for {seq:,} tokens" in words and f"at {seq:,}, 1,060 tokens/s; at 65,536, nothing fits" in words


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


def test_a_trial_with_dynamic_batching_shows_the_gain_that_it_is_judged_by(capsys):
    Progress().show(Trial(**MEASURED["best"]))
    printed = capsys.readouterr()
    assert "1.42 times as fast as fixed micro-batches" in " ".join((printed.out + printed.err).split())
