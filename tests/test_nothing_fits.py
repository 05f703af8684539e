"""What a search says of the memory that it lacks, against the peak of a run that had enough."""

import re

import capped
import pytest
import tiny
from test_report import FAILED, FOLDER, run_of
from tiny import MIB, ONE_CANDIDATE

import autofit
from autofit.records.run import Diagnosis
from autofit.report.terminal.ending import ending_text


@pytest.mark.slow
def test_what_is_called_a_least_need_is_below_the_measured_peak(search, elsewhere, tmp_path):
    model = tiny.folder(tmp_path, **tiny.DEEP)
    settings = ONE_CANDIDATE | {"seq": 512, "batch": 2, "trials": 1}
    roomy = search(model, memory="300MiB", **settings)
    peak = max(elsewhere(capped.train_winner, 300 * MIB, roomy.folder, steps=3)["peaks"])

    def refusal(memory):
        with pytest.raises(autofit.NothingFits) as failure:
            search(model, memory=memory, **settings)
        said = " ".join(str(failure.value).split())
        assert not re.search("would fit|that fits|needs about", said)
        assert re.search(r"try memory=\d+MiB. Only a search can say", said)
        return said

    # 1,738,368 weights, each with a gradient and two moments, of 4 bytes: 26.5 MiB.
    untried = refusal("10MiB")
    assert "at least 26 MiB" in untried and peak > 26 * MIB
    predicted = re.search(r"A rough prediction of its peak is (\d+) MiB", untried)
    assert int(predicted[1]) * MIB == pytest.approx(peak, rel=0.3)

    ran_out = refusal(int(0.6 * peak))
    assert "needs more than the budget" in ran_out and "at least" not in ran_out and predicted[0] in ran_out


def test_a_trial_that_ran_out_against_the_prediction_is_given_no_figure():
    diagnosis = Diagnosis(
        knobs=FAILED["knobs"],
        phase="backward",
        evidence="estimated",
        needed_bytes=510 * MIB,
        shortfall_bytes=10 * MIB,
        breakdown={"weights_bytes": 400 * MIB},
        remedies=[{"settings": {"seq": 8}, "evidence": "estimated", "peak_bytes": 300 * MIB}],
    )
    said = " ".join(ending_text(run_of(FAILED, diagnosis=diagnosis), FOLDER).split())
    assert "no trial could measure how much more" in said and "510" not in said
    assert "that may fit (300 MiB, roughly predicted)" in said and "would fit" not in said
