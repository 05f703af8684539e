"""A run in the terminal, in the HTML report, and in a notebook."""

import io
import json
import re
from html.parser import HTMLParser
from pathlib import Path

import pytest
from rich.cells import cell_len
from rich.console import Console

from autofit import AutofitError, Result
from autofit.cli import main
from autofit.records.run import Run
from autofit.report.html.page import render_page
from autofit.report.terminal.saved_run import print_run

MIB = 2**20
FOLDER = Path("runs/small")
VIEWS = ("frontier", "memory", "knobs")
MARKUP = '</script><img src=x onerror="f()"><a href="x">$x$</a>'
REAL = Run.model_validate_json((Path(__file__).parent / "fixtures/format-1/result.json").read_bytes())


def trial(mib=None, speed=None, *, knobs=(), **fields):
    """With only the fields that format 1 promises."""
    return {
        "knobs": {"method": "lora", "micro_batch": 1, "accumulation": 8, "optim": "adamw_torch", **dict(knobs)},
        "evidence": "measured",
        "confirmed": False,
        "outcome": "fits",
        "phase": None,
        "reason": None,
        "peak_bytes": mib and (mib + 10) * MIB,
        "peak_allocated_bytes": mib and mib * MIB,
        "peak_reserved_bytes": None,
        "tokens_per_second": speed,
        **fields,
    }


def run_of(*trials, model="small", **fields):
    best = next((each for each in trials if each["confirmed"]), None)
    workload = {"model": model, "seq": 16}
    return Run(complete=True, budget_bytes=500 * MIB, workload=workload, trials=trials, best=best, **fields)


SMALL = trial(100, 50, knobs={"optim": "adamw_bnb_8bit"})
BEATEN = trial(350, 40, knobs={"optim": "adamw_torch_fused"})
FAILED = trial(knobs={"micro_batch": 8, "accumulation": 1}, outcome="oom", phase="backward", reason="asked for 9 GiB")
WINNER = trial(300, 90, confirmed=True)
PREDICTED = trial(200, 70, knobs={"micro_batch": 2, "accumulation": 4}, evidence="predicted")
RUN = run_of(SMALL, BEATEN, FAILED, WINNER)


def run_holding(text):
    return run_of(
        trial(100, 50, knobs={"optim": text, text: 1}),
        trial(120, 60, knobs={text: 1}),
        trial(130, 20, knobs={"method": text}, breakdown={"weights_bytes": MIB}),
        FAILED | {"reason": text, "phase": text},
        trial(300, 90, knobs={"dtype": text}, confirmed=True),
        model=text,
        environment={"device_name": text, "versions": {text: text}},
        left_out=[text],
        notes=[text],
    )


def terminal(run, folder=FOLDER):
    console = Console(file=io.StringIO(), width=80, color_system=None)
    print_run(run, folder, console)
    return console.file.getvalue()


class Page(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.elements, self.text, self.scripts = [], "", []
        self.feed(source)

    def handle_starttag(self, tag, attributes):
        self.elements.append((tag, dict(attributes)))

    def handle_data(self, data):
        if self.cdata_elem == "script":
            self.scripts.append(data)
        else:
            self.text += data

    @property
    def data(self):
        return json.loads(self.scripts[0])


def test_the_table_marks_the_winner_and_the_frontier_and_says_why_a_trial_failed():
    text = terminal(RUN)
    marks = re.findall(r"^([*+]*) +(\d) LoRA", text, re.MULTILINE)
    assert marks == [("+", "1"), ("", "2"), ("", "3"), ("*+", "4")]
    assert "out of memory in backward: asked for 9 GiB" in text
    assert "per_device_train_batch_size=1" in text


def test_the_table_keeps_to_80_columns():
    everything = {"method": "lisa-lora", "lisa_layers": 16, "micro_batch": 128, "accumulation": 512, "dtype": "bf16"}
    everything |= {"checkpointing": "non-reentrant", "adapter_dtype": "fp32", "loss": "chunked", "compile": True}
    wide = run_of(
        trial(140_000, 1_234_567, knobs=everything), FAILED | {"reason": "内存" * 200}, WINNER, model="m" * 200
    )
    for run in (wide, REAL):
        assert max(map(cell_len, terminal(run).partition("import autofit")[0].splitlines())) <= 80


def test_the_code_to_paste_is_never_folded():
    folder = Path("/" + "a long name " * 10)
    code = "".join(terminal(RUN, folder).partition("import autofit")[1:])
    assert f"\nresult = autofit.load('{folder}')\n" in code and compile(code, "pasted", "exec")


def test_control_characters_do_not_reach_the_terminal():
    text = terminal(run_holding("[red]a\x1b[2J\x07\x9b\r\u202e"))
    assert "[red]a" in text
    assert text.replace("\n", "").isprintable()


def test_markup_in_a_run_stays_text_in_the_report_and_the_notebook():
    run, harmless = run_holding(MARKUP), run_holding("text")
    for render in (lambda run: render_page(run, FOLDER), lambda run: Result(run, FOLDER)._repr_html_()):
        page = Page(render(run))
        assert page.elements == Page(render(harmless)).elements
        assert MARKUP in page.text


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.slow
def test_markup_in_a_run_stays_text_in_the_charts(view):
    text = json.dumps(Result(run_holding(MARKUP), FOLDER).plot(view).to_plotly_json())
    assert "&lt;/script&gt;" in text
    assert set(re.findall(r"</?(\w+)", text)) <= {"b", "br"}
    assert "$" not in text


def test_the_report_refers_to_nothing_outside_itself():
    page = Page(render_page(REAL, FOLDER))
    links = [value for _, attributes in page.elements for name, value in attributes.items() if name in ("src", "href")]
    assert links == ["data:,"]
    assert any("plotly.js v" in script[:100] for script in page.scripts)


def test_the_report_holds_the_arguments_the_environment_and_what_was_left_out():
    text = Page(render_page(REAL, FOLDER)).text
    for expected in ("gradient_accumulation_steps=8", "2.13.0+cpu", "autocast=fp16 needs CUDA"):
        assert expected in text


def test_each_filter_lists_the_trials_of_each_value():
    filters = {each["name"]: dict(each["options"]) for each in Page(render_page(RUN, FOLDER)).data["filters"]}
    assert filters["outcome"] == {"fits": [1, 2, 4], "out of memory": [3]}
    assert filters["micro_batch"] == {"1": [1, 2, 4], "8": [3]}


def test_the_chart_has_the_frontier_the_winner_the_budget_and_failures_beside_it():
    figure = Result(RUN, FOLDER).plot()
    traces = {trace.name: trace for trace in figure.data}
    assert (traces["frontier"].x, traces["frontier"].y) == ((100, 300, 500), (50, 90, 90))
    assert (traces["winner"].x, traces["winner"].y) == ((300,), (90,))
    assert "90 tokens/s<br>needs 300 MiB, peak 310 MiB" in traces["winner"].hovertext[0]
    assert [shape.x0 for shape in figure.layout.shapes if shape.name == "budget"] == [500]
    assert traces["out of memory"].xaxis == "x2"
    assert "asked for 9 GiB" in traces["out of memory"].hovertext[0]


def test_a_prediction_is_told_from_a_measurement():
    run = run_of(SMALL, PREDICTED)
    traces = {trace.name: trace for trace in Result(run, FOLDER).plot().data}
    assert traces["LoRA"].marker.symbol != traces["LoRA, predicted"].marker.symbol
    assert "~210 MiB" in terminal(run)
    assert re.findall(r"~?\b[12]10 MiB", Page(render_page(run, FOLDER)).text.partition("verdict")[2]) == [
        "~210 MiB",
        "110 MiB",
    ]


def test_the_memory_view_stacks_up_to_the_winners_peak():
    bars = Result(REAL, FOLDER).plot("memory").data
    assert sum(bar.x[0] for bar in bars) * MIB == pytest.approx(REAL.best.peak_bytes)


def test_an_unknown_view_lists_the_known_ones():
    with pytest.raises(AutofitError, match="frontier, memory, knobs"):
        Result(RUN, FOLDER).plot("speed")


@pytest.mark.slow
def test_to_pandas_has_a_row_for_each_trial():
    table = Result(RUN, FOLDER).to_pandas()
    assert list(table.index) == [1, 2, 3, 4]
    assert list(table.micro_batch) == [1, 1, 8, 1]
    assert list(table.outcome) == ["fits", "fits", "oom", "fits"]
    assert list(table.on_frontier) == [True, False, False, True]
    assert list(table.tokens_per_second.dropna()) == [50, 40, 90]


@pytest.mark.parametrize(
    "run",
    [run_of(), run_of(FAILED), run_of(SMALL), run_of(trial()), run_of(PREDICTED | {"outcome": "over_budget"}), RUN],
    ids=["no-trials", "all-failed", "unconfirmed", "no-figures", "predicted-misfit", "minimal"],
)
def test_a_sparse_run_renders_everywhere(run):
    result = Result(run, FOLDER)
    assert "small" in terminal(run)
    assert "small" in result._repr_html_()
    assert sum("data-trial" in each for _, each in Page(render_page(run, FOLDER)).elements) == len(run.trials)
    assert len(result.to_pandas()) == len(run.trials)
    assert "speed_ratio" in result.knob_effects()
    assert all(result.plot(view).layout.title.text for view in VIEWS)


def test_the_table_shows_no_fixed_split_for_a_trial_with_dynamic_batching(tmp_path, capsys):
    (tmp_path / "result.json").write_text((Path(__file__).parent / "fixtures/reports/measured.json").read_text())
    main(["show", str(tmp_path)])
    (winner,) = [line for line in capsys.readouterr().out.splitlines() if re.match(r"\*\+? +\d", line)]
    assert "dynamic as needed" in " ".join(winner.split()) and " x " not in winner
