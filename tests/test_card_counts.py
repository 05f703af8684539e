"""A plan that compares numbers of cards."""

import json
import shutil
from pathlib import Path

import config_files
import huggingface_hub
import pytest
import tiny

import autofit
from autofit.api.requests import request_from
from autofit.cli import main
from autofit.errors import BadInput
from autofit.predict.tracing.step import Step
from autofit.records.card_counts import count_to_report
from autofit.records.file import read_run
from autofit.records.prediction import Prediction
from autofit.records.run import CardCount
from autofit.records.trial import Trial
from autofit.report.accounts.plan import plan_account
from autofit.report.terminal.text import render_text
from autofit.spec.knobs import Candidate

SAVED_PLAN = Path(__file__).parent / "fixtures" / "reports" / "plan.json"
QUICK = {"seq": 32, "batch": 4, "gpu": "h100", **tiny.ONE_CANDIDATE}


def row(processes, speed, *, card="h100", price=None, is_sure=True, speed_range=None):
    """Return a row for a run of 360 million tokens. `price` is of one card."""
    best = None
    if speed:
        hours = 100_000 / speed
        best = Trial(
            knobs=Candidate(method="qlora", parallel="fsdp" if processes > 1 else None).knobs(),
            evidence="predicted",
            outcome="fits",
            tokens_per_second=speed,
            speed_range=speed_range,
            run_seconds=3600 * hours,
            run_cost=price and hours * price * processes,
            prediction=Prediction(card=card, budget_bytes=1, is_uncertain=not is_sure),
        )
    return CardCount(card=card, processes=processes, effective_batch=32, price=price and price * processes, best=best)


def counts(rows):
    return [each.processes for each in rows]


def account_of(rows):
    return render_text(plan_account(read_run(SAVED_PLAN).model_copy(update={"card_counts": tuple(rows)})))


def in_one_line(text):
    return " ".join(str(text).split())


def test_the_cheapest_is_named_only_where_no_range_overlaps_its_own():
    """With 22% either way, $1,000 is at most $1,220, $1,250 is at least $975, and $2,000 at least $1,560."""
    close = in_one_line(account_of([row(1, 100, price=1), row(2, 160, price=1)]))
    assert "the ranges of cost overlap" in close and "cheapest is" not in close
    assert "$780-1,300" in close and "$970-1,600" in close
    assert "the cheapest is 1 x h100." in in_one_line(account_of([row(1, 100, price=1), row(4, 200, price=1)]))


def test_a_lead_that_another_host_would_reverse_names_no_cheapest():
    """On a fast host the second runs at 500 tokens a second, for $800."""
    text = in_one_line(account_of([row(1, 100, price=1), row(4, 200, price=1, speed_range=(150, 500))]))
    assert "the ranges of cost overlap" in text and "$800-2,700" in text


def test_kinds_of_card_compare_in_cost_only_with_their_prices():
    """The runs cost $4,000 and $2,000."""
    priced = [row(1, 100, price=4), row(4, 100, card="l4", price=0.5), row(2, 900, card="t4")]
    assert count_to_report(priced) == 4
    assert "the cheapest is 4 x l4. No price was given for t4." in in_one_line(account_of(priced))


def test_a_count_that_may_not_fit_says_so_and_is_not_the_result():
    rows = [row(1, None), row(2, 100, is_sure=False), row(4, 200), row(8, 400, is_sure=False)]
    assert count_to_report(rows) == 4
    assert "2 x h100 FSDP maybe" in in_one_line(account_of(rows))


def test_the_widest_table_fits_80_columns():
    rows = [row(count, speed, card="rtx-pro-6000", price=12.5) for count, speed in ((1, 50), (16, 12_345))]
    rows.append(row(64, 5000, card="rtx-pro-6000", price=12.5, is_sure=False))
    text = account_of(rows)
    assert "$800.00" in text and max(map(len, text.splitlines())) <= 80


def test_counts_are_sorted_and_repeats_dropped():
    request = request_from({"model": "m", "seq": 64, "processes": "4,1,2,2", "parallel": "fsdp"})
    requests = [request, *request.on_more_cards]
    assert [each.settings.processes for each in requests] == [1, 2, 4]
    assert [each.choices.get("parallel") for each in requests] == [None, ("fsdp",), ("fsdp",)]
    alone = request_from({"model": "m", "seq": "64,32", "processes": [2, 2]})
    assert (alone.settings.processes, alone.on_more_cards, len(alone.longer)) == (2, (), 1)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("plan seq=64 processes=1,3,4", "among 3 processes. Use batch=24 or 36, or processes=1,4."),
        ("plan seq=64 processes=3,5 batch=4", "among 3 or 5 processes. Use batch=15, or processes=1."),
        ("plan seq=64 processes=0,2", "processes=0 is not a whole number from 1"),
        ("plan seq=64 processes=1,8 micro_batch=8", "on 8 processes. Use micro_batch=4, or batch=64."),
        ("plan seq=64 processes=1,2,3,4,5,6,7,8,9", "Give up to 8."),
        ("plan seq=512,64 processes=1,2", "as in seq=512, or one number of cards, as in processes=2."),
        ("plan seq=max processes=1,2", "processes=1,2 is compared at one length."),
        ("search seq=64 processes=1,2", "as in processes=2, or compare them with `autofit plan ... processes=1,2`."),
    ],
)
def test_a_list_that_cannot_be_compared_says_what_to_type(arguments, message, capsys):
    assert main([*arguments.split(), "model=smollm2-135m"]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("damage", [{"card": "unknown"}, {"processes": 0}, {"price": -1}, {"card": "t4"}])
def test_a_damaged_row_is_refused(damage, tmp_path):
    saved = json.loads(SAVED_PLAN.read_text())
    sound = row(2, 100).model_dump(mode="json")
    file = tmp_path / "result.json"
    file.write_text(json.dumps(saved | {"card_counts": [sound]}))
    assert counts(read_run(file).card_counts) == [2]
    file.write_text(json.dumps(saved | {"card_counts": [sound | damage]}))
    with pytest.raises(BadInput, match=r"card_counts\.0"):
        read_run(file)


@pytest.fixture
def model_here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tiny.tokenizer().save_pretrained(tiny.folder(tmp_path))
    return "tiny-llama"


@pytest.fixture
def traces(monkeypatch):
    """Hold an entry for each step that is traced."""
    traced = []
    run = Step.run
    monkeypatch.setattr(Step, "run", lambda *arguments: traced.append(run(*arguments)))
    return traced


@pytest.mark.slow
def test_each_row_is_the_plan_for_its_count_alone(model_here, tmp_path):
    rows = [{"text": tiny.words(length)} for length in (5, 9, 20, 30)]
    keys = QUICK | {"gpu": "l4,h100", "price": "0.5,3", "rows": 10**6, "micro_batch": "any"}
    result = autofit.plan(model_here, processes=[1, 2, 4], data=iter(rows), **keys)  # It can be read only once.
    assert [each.price for each in result.card_counts] == [0.5, 1, 2, 3, 6, 12]
    for count in (1, 2, 4):
        alone = autofit.plan(model_here, processes=count, data=rows, out=tmp_path / "alone", **keys)
        for each in result.card_counts:
            if each.processes == count:
                assert each.best == alone.best_for(gpu=each.card)
                assert each.best.run_cost == pytest.approx(each.best.run_seconds / 3600 * each.price)
        if count == result.workload.processes:
            assert (result.best, result.trials) == (alone.best, alone.trials)
    assert "$12.00" in str(alone)  # Four of the cards, in that plan's table too.


@pytest.mark.slow
def test_more_counts_need_no_more_traces_and_another_price_needs_none(model_here, traces):
    autofit.plan(model_here, **QUICK)
    for_one = len(traces)
    shutil.rmtree(huggingface_hub.cached_assets_path("autofit", "plans").parent)
    autofit.plan(model_here, processes=[1, 2, 4], **QUICK)
    assert len(traces) == 2 * for_one > 0
    again = autofit.plan(model_here, processes=[1, 2, 4], rows=1000, price=2, **QUICK)
    assert len(traces) == 2 * for_one and [each.price for each in again.card_counts] == [2, 4, 8]


@pytest.mark.slow
def test_the_table_is_printed_saved_and_shown(model_here, capsys):
    keys = [f"{key}={value}" for key, value in (QUICK | {"model": model_here}).items()]
    assert main(["plan", *keys, "processes=1,4", "parallel=ddp", "rows=1M", "price=2.5", "out=run"]) == 0
    printed = capsys.readouterr().out
    table = printed.splitlines()[2:4]
    assert table[0].split()[:6] == ["full", "1", "x", "h100", "yes", "$2.50"]
    assert table[1].split()[:6] == ["4", "x", "h100", "DDP", "yes", "$10.00"]
    assert printed.startswith("PREDICTED") and max(map(len, printed.splitlines())) <= 80

    assert counts(autofit.load("run").card_counts) == [1, 4]
    assert main(["show", "run"]) == 0
    assert "\n".join(table) in capsys.readouterr().out
    unfolded = Path("run/report.html").read_text(encoding="utf-8").partition("<summary>More")[0]
    assert "4 x h100" in unfolded and "$10.00" in unfolded


@pytest.mark.slow
def test_a_model_too_large_for_one_card_is_planned_on_the_fewest_that_may_fit(tmp_path):
    """7.2 billion parameters take 16 bytes each: 108 GiB on one card of 80, and 13.5 on each of eight."""
    keys = QUICK | {"batch": 8, "out": tmp_path}
    result = autofit.plan("mistral-7b", processes=[1, 8], **keys)
    one, eight = result.card_counts
    assert one.best is None and eight.best.knobs["parallel"] == "fsdp"
    assert (result.workload.processes, result.best) == (8, eight.best)
    assert "full 1 x h100 no 8 x h100 FSDP maybe" in in_one_line(result)
    with pytest.raises(autofit.NothingFits) as failure:
        autofit.plan("mistral-7b", processes=1, **keys)
    assert failure.value.result.diagnosis  # Though the list left this count in the cache without one.


@pytest.mark.slow
def test_when_no_count_fits_the_most_cards_are_diagnosed(model_here):
    with pytest.raises(autofit.NothingFits) as failure:
        autofit.plan(model_here, processes=[1, 2], memory="100MiB", **QUICK)
    result = failure.value.result
    assert "does not fit on 2 x h100" in in_one_line(result)
    assert result.workload.processes == 2 and result.diagnosis


@pytest.mark.slow
def test_a_method_that_cannot_run_on_several_cards_names_the_count(model_here):
    with pytest.raises(BadInput, match=r"With processes=2: .*LISA.* use processes=1\."):
        autofit.plan(model_here, processes=[1, 2], **QUICK | {"method": "lisa"})


@pytest.mark.slow
@pytest.mark.parametrize(("given", "batches"), [({}, [6, 12]), ({"batch": 4}, [4, 4])])
def test_a_configs_batch_grows_with_the_cards_unless_one_is_given(given, batches, model_here):
    split = "per_device_train_batch_size: 2\ngradient_accumulation_steps: 3\n"
    file = config_files.write(config_files.TRL + split + "max_length: 32\n")
    result = autofit.plan(from_config=file, gpu="h100", processes=[1, 2], micro_batch=1, checkpointing="none", **given)
    assert [each.effective_batch for each in result.card_counts] == batches
    assert ("batches of 6 and 12" in in_one_line(result)) == (not given)
