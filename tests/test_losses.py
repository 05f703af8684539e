"""The reason that is given for a loss, checked against the figures of invented trials."""

import math
import random
import re
import statistics
from collections import Counter

from test_report import FOLDER, run_of, trial

from autofit.records.ranking import choose
from autofit.records.trial import Trial
from autofit.report.accounts.run import run_account
from autofit.report.terminal.text import render_text
from autofit.report.trial_rows import rows_of
from autofit.report.won_or_lost import verdicts

LAYERS = 8
RUN_TOKENS = 400_000
ROUNDING = 0.0051
BATCHING = {"budgets": [[0, 64]], "gains": [1.5], "safest_depth": 0, "longest": 16, "floor_tokens": 0}
DEFAULTS = {"optim": "adamw_torch_fused", "loss": "standard", "attention": "sdpa", "compile": False}
DEFAULTS |= {"checkpointing": "none", "recompute": "layer", "gradient_caching": False}


def invented_knobs(draw):
    rows = draw.choice([2, 2, 4])
    knobs = {"micro_batch": rows, "accumulation": 8 // rows}
    others = {"optim": "adamw_bnb_8bit", "loss": "chunked", "attention": "eager", "compile": "regional"}
    for name, value in (others | {"gradient_caching": 1}).items():
        knobs[name] = value if draw.random() < 0.2 else DEFAULTS[name]
    if depth := draw.choice([0, 0, 2, 5, "all"]):
        recompute = draw.choice(["layer", "pointwise"])
        return knobs | {"checkpointing": "non-reentrant", "checkpoint_layers": depth, "recompute": recompute}
    return knobs | {"checkpointing": "none"}


def invented_search(seed):
    """Return some close trials, and the run that confirms their winner. It may go on to batch dynamically."""
    draw = random.Random(seed)
    noise = draw.choice([0.005, 0.05, 0.25])
    screens = []
    for knobs in {str(each): each for each in (invented_knobs(draw) for _ in range(6))}.values():
        speed = 1000 * math.exp(draw.gauss(0, 1.2 * max(noise, 0.02)))
        timings = [speed * math.exp(draw.gauss(0, noise)) for _ in range(3)]
        compiling = {"compile_seconds": draw.choice([4, 40]), "run_tokens": RUN_TOKENS} if knobs["compile"] else {}
        screens.append(trial(100, speed, knobs=knobs, timings=timings, **compiling))
    prefer = draw.choice(["speed", "speed", "quality"])

    is_cut_short = draw.random() < 0.1  # Only an earlier leader was confirmed.
    records = [Trial(**each) for each in screens]
    winner = screens[0 if is_cut_short else records.index(choose(records, prefer))]
    trials = [*screens, winner | {"confirmed": True}]
    if draw.random() < 0.3:
        dynamic = {"knobs": winner["knobs"] | {"batching": "sorted"}, "plan": BATCHING}
        trials.append(trials[-1] | dynamic | {"tokens_per_second": 1500, "timings": [1500] * 40})
    run = run_of(*trials, prefer=prefer, layers=LAYERS)
    return screens, winner, run.model_copy(update={"best": run.trials[-1]})


def net_speed(each):
    return RUN_TOKENS / (RUN_TOKENS / each["tokens_per_second"] + each.get("compile_seconds", 0))


def depth(each):
    count = each["knobs"].get("checkpoint_layers", 0)
    return LAYERS if count == "all" else count


def is_8_bit(each):
    return "8bit" in each["knobs"]["optim"]


def off_defaults(each):
    return sum(each["knobs"].get(name, value) != value for name, value in DEFAULTS.items())


def recomputes_more(each, other):
    apart = {name for name in each["knobs"] if each["knobs"][name] != other["knobs"].get(name)}
    return depth(each) > depth(other) and apart <= {"checkpointing", "checkpoint_layers", "recompute"}


def reasons_that_hold(loser, winner, screens, run):
    """Return each reason that could be given, and whether the figures bear it out."""
    ours, theirs = winner["knobs"], loser["knobs"]
    rivals = [each for each in screens if not any(recomputes_more(each, other) for other in screens)]
    return {
        "The winner changes learning less": is_8_bit(loser) and not is_8_bit(winner),
        "changes learning more, and prefer=quality": is_8_bit(loser) > is_8_bit(winner) and run.prefer == "quality",
        "The winner checkpoints fewer layers": depth(winner) < depth(loser),
        "The winner needs no gradient caching": theirs["gradient_caching"] and not ours["gradient_caching"],
        "less of each checkpointed layer": (ours.get("recompute"), theirs.get("recompute")) == ("pointwise", "layer"),
        "The winner runs fewer micro-batches": ours["accumulation"] < theirs["accumulation"],
        "The winner is nearer to the defaults": off_defaults(winner) < off_defaults(loser),
        "The winner comes first in a fixed order": off_defaults(winner) == off_defaults(loser),
        "it is the winner with more layers": recomputes_more(loser, winner),
        "it is another trial with more layers": loser not in rivals,
        "does not repay": theirs["compile"] and net_speed(loser) < net_speed(winner),
        "of the fastest count as a tie": net_speed(loser) < net_speed(winner)
        or (theirs["compile"] and ours["compile"]),
        "ended before it was confirmed": winner is screens[0],
    }


def check_figures(text, loser, winner, screens):
    ratio = loser["tokens_per_second"] / winner["tokens_per_second"]
    if "ounting the time to compile" in text:
        ratio = net_speed(loser) / net_speed(winner)
    if tie := re.search(r"peeds within (\d+)%", text):
        variance = statistics.fmean(statistics.variance(map(math.log, each["timings"])) for each in screens)
        if winner is not screens[0]:  # A search that was cut short ranks fewer trials.
            assert abs(int(tie[1]) / 100 - max(0.02, math.sqrt(variance * 2 / 3))) < ROUNDING
    if gap := re.search(r"(it is |the winner[^:%]*? is |^)(\d+)% (slower|faster)", text):
        share = int(gap[2]) / 100 * (1 if gap[3] == "faster" else -1)
        assert abs(share - ((1 / ratio if "winner" in gap[1] else ratio) - 1)) < ROUNDING
        assert not text.startswith("A tie") or int(gap[2]) <= int(tie[1])
    elif times := re.match(r"([\d.]+) times as fast", text):
        assert abs(float(times[1]) - ratio) < 0.051
    else:
        assert "as fast as" in text.lower() and abs(ratio - 1) < ROUNDING


def test_every_stated_reason_agrees_with_the_figures():
    given = Counter()
    for seed in range(400):
        screens, winner, run = invented_search(seed)
        said = [verdict.text for verdict in verdicts(run, rows_of(run)).values()]
        losers = [(each, text) for each, text in zip(screens, said, strict=False) if each is not winner]
        account = " ".join(render_text(run_account(run, FOLDER)).split())
        if rival := re.search(r"Runner-up with [^:]*: ([\d,]+) tokens/s ±\d+%\. (.*?) (Note:|import autofit)", account):
            alike = [each for each, _ in losers if f"{each['tokens_per_second']:,.0f}" == rival[1]]
            losers.append((max(alike, key=lambda each: each["tokens_per_second"]), rival[2]))
            given["runner-up"] += 1

        for loser, text in losers:
            check_figures(text, loser, winner, screens)
            holds = reasons_that_hold(loser, winner, screens, run)
            stated = [reason for reason in holds if reason in text]
            assert all(holds[reason] for reason in stated), (seed, text)
            assert stated or loser["tokens_per_second"] < winner["tokens_per_second"], (seed, text)
            given.update(stated)
    assert set(given) == {*holds, "runner-up"}
