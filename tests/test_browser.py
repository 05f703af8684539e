"""The report in Chromium, on saved real runs. What is expected is read from their JSON, not through autofit."""

import ast
import functools
import itertools
import json
import re
import shlex
from pathlib import Path

import pytest
from browsing import PHONE, Report, desktop_and_phone, overlap
from playwright.sync_api import expect

from autofit.records.run import Run
from autofit.report.html.page import render_page

pytestmark = [pytest.mark.slow, pytest.mark.browser]

FIXTURES = Path(__file__).parent / "fixtures"
FILES = {name: FIXTURES / "reports" / f"{name}.json" for name in ("measured", "plan", "no-winner", "tuned")}
SAVED = {name: json.loads(file.read_text()) for name, file in FILES.items()}
MARKUP = '</script><img src=x onerror="document.title=1">'
SAVED["markup"] = json.loads(FILES["measured"].read_text().replace('"adamw_bnb_8bit"', json.dumps(MARKUP)))
SAVED["markup"]["workload"]["model"] = MARKUP
SAVED["far-too-large"] = SAVED["no-winner"] | {"budget_bytes": 8 * 2**20}
every_run = pytest.mark.parametrize("name", FILES)
every_phone = pytest.mark.parametrize("width", [375, 320])


@pytest.fixture(scope="module")
def opened(tmp_path_factory):
    """Each page is loaded once for each kind of screen, because plotly takes seconds to start."""
    folder = tmp_path_factory.mktemp("reports")

    @functools.cache
    def report(name, on_phone):
        file = folder / f"{name}.html"
        file.write_text(render_page(Run.model_validate(SAVED[name]), folder), encoding="utf-8")
        return Report(phone if on_phone else desktop, file)

    with desktop_and_phone() as (desktop, phone):
        yield report


@pytest.fixture
def visit(opened):
    visited = []

    def report(name, on_phone=False, width=PHONE["viewport"]["width"]):
        visited.append(opened(name, on_phone))
        if on_phone:
            visited[-1].resize(width)
        return visited[-1]

    yield report
    for each in visited:
        if each.page.locator("select.set").count():
            each.page.locator("#filters").get_by_role("button", name="Reset").click()
            expect(each.page.locator("select.set")).to_have_count(0)
        if each.page.locator("#filters.open").count():
            each.page.locator("#unfold").click()
        assert not each.problems


def trials(name, keep=lambda _: True):
    return {number: trial for number, trial in enumerate(SAVED[name]["trials"], start=1) if keep(trial)}


def fits(trial):
    return trial["outcome"] == "fits"


@pytest.mark.parametrize("name", ["measured", "plan"])
def test_the_table_sorts_by_speed_either_way_with_the_speedless_last(visit, name):
    report = visit(name)
    timed = trials(name, lambda trial: trial["tokens_per_second"] and (fits(trial) or name == "measured"))
    speeds = {number: trial["tokens_per_second"] for number, trial in timed.items()}
    report.show_all()
    for falls in (True, False):
        report.sort_by("tokens/s")
        expected = sorted(speeds.values(), reverse=falls) + [None] * (len(trials(name)) - len(speeds))
        assert list(map(speeds.get, report.numbers())) == expected


def test_memory_sorts_by_size_whatever_its_unit(visit):
    report = visit("plan")
    report.show_all()
    report.sort_by("needs")
    needs = {n: t["peak_allocated_bytes"] + t["context_bytes"] + t["paged_bytes"] for n, t in trials("plan").items()}
    assert list(map(needs.get, report.numbers())) == sorted(needs.values())


@every_run
def test_the_table_sorts_by_number_on_a_phone(visit, name):
    report = visit(name, on_phone=True)
    report.sort_by("#")
    report.sort_by("#")
    assert report.numbers() == sorted(trials(name), reverse=True)[:8]


@pytest.mark.parametrize(
    ("name", "knob", "value"),
    [("measured", "method", "lora"), ("plan", "method", "qlora"), ("no-winner", "checkpointing", "reentrant")],
)
def test_a_filter_narrows_the_table_and_the_charts(visit, name, knob, value):
    report, having = visit(name), set(trials(name, lambda trial: trial["knobs"][knob] == value))
    report.choose(**{knob: value})
    report.show_all()
    assert set(report.numbers()) == having != set(trials(name))
    expect(report.page.locator("#count")).to_contain_text(f"{len(having)} of {len(trials(name))}")
    if name != "no-winner":
        assert report.drawn("frontier") == having
        assert set() < report.drawn("memory") <= having


def test_filters_that_match_nothing_say_so_and_can_be_reset(visit):
    report = visit("measured")
    report.choose(method="full", micro_batch="2")
    expect(report.page.get_by_text("Nothing matches")).to_be_visible()
    expect(report.page.locator(".plot:visible")).to_have_count(0)
    report.page.get_by_role("button", name="Reset them").click()
    expect(report.page.locator(".plot:visible")).to_have_count(3)
    report.choose(outcome="out of memory")
    expect(report.page.locator("#memory")).to_contain_text("Nothing that matches the filters is in this chart")
    expect(report.page.locator("#memory .plot")).to_be_hidden()


def test_a_card_that_is_filtered_out_leaves_the_chart_and_only_a_misfit_has_a_cross(visit):
    report, on_card = visit("plan"), trials("plan", lambda trial: trial["prediction"]["card"] == "rtx-4090")
    report.choose(card="rtx-4090")
    expect(report.page.locator("#frontier .xtick")).to_have_text([re.compile("rtx-4090")])
    fitting = sum(map(fits, on_card.values()))
    expect(report.page.locator("#frontier .barlayer .point")).to_have_count(fitting)
    expect(report.page.locator("#frontier .scatterlayer .point")).to_have_count(len(on_card) - fitting)


def test_a_plans_memory_chart_says_how_much_of_it_is_shown(visit):
    report = visit("plan")
    expect(report.page.locator("#memory")).to_contain_text(f"The first 14 of {len(trials('plan'))} are shown")
    assert len(report.drawn("memory")) == 14
    report.show_all("#memory")
    assert report.drawn("memory") == set(trials("plan"))


def test_a_legend_entry_hides_its_own_points_alone(visit):
    report = visit("measured")
    before, entry = report.drawn("frontier"), report.page.locator("#frontier").get_by_role("button", name="ruled out")
    entry.click()
    hidden = before - report.drawn("frontier")
    entry.click()
    failed = [trial["knobs"] for trial in SAVED["measured"]["trials"] if not fits(trial)]
    assert hidden and all(trials("measured")[number]["knobs"] in failed for number in hidden)
    assert report.drawn("frontier") == before


def copied(report):
    report.page.bring_to_front()
    report.page.get_by_role("button", name="Copy").click()
    expect(report.page.locator(".code button")).to_have_text("Copied")
    return report.page.evaluate("navigator.clipboard.readText()")


def test_the_copied_code_is_python_with_the_winners_split(visit):
    arguments = {
        node.arg: node.value for node in ast.walk(ast.parse(copied(visit("measured")))) if type(node) is ast.keyword
    }
    assert arguments["gradient_accumulation_steps"].value == SAVED["measured"]["best"]["knobs"]["accumulation"]


def test_a_plans_copied_command_is_its_search_even_with_no_clipboard_object(visit):
    report, best = visit("plan"), SAVED["plan"]["best"]["prediction"]["card"]
    report.page.evaluate("void (navigator.clipboard.writeText = undefined)")
    command = next(card["command"] for card in SAVED["plan"]["cards"] if card["name"] == best)
    assert shlex.split(copied(report).replace("\\\n", "")) == shlex.split(command)


def test_a_run_with_no_winner_has_nothing_to_copy_and_gives_no_estimate_as_its_shortfall(visit):
    page = visit("no-winner").page
    expect(page.get_by_role("button", name="Copy")).to_have_count(0)
    expect(page.locator("#tiles div", has_text="Short by").locator("b")).to_have_text("Not measured")
    expect(page.locator(".chart:visible h2")).to_have_text(["What holds the memory (estimated)"])


def test_the_theme_follows_the_system_and_the_button_in_the_charts_too(visit):
    page = visit("no-winner").page

    def is_dark():
        colours = page.evaluate(
            "[getComputedStyle(document.body).backgroundColor, document.querySelector('.main-svg').style.background]"
        )
        return [int(re.search(r"\d+", colour)[0]) < 128 for colour in colours]

    assert is_dark() == [False, False]
    page.emulate_media(color_scheme="dark")
    expect(page.locator("#theme")).to_have_text("Light theme")
    assert is_dark() == [True, True]
    page.locator("#theme").click()
    assert is_dark() == [False, False]


@every_phone
@every_run
def test_on_a_phone_nothing_is_wider_than_the_screen_and_no_labels_overprint(visit, name, width):
    report = visit(name, on_phone=True, width=width)
    assert report.page.evaluate("document.documentElement.scrollWidth") <= width
    labels = report.boxes(".plot :is(.xtick, .x2tick, .ytick, .annotation) text:visible")
    assert labels and all(box["left"] >= 0 and box["right"] <= width for box in labels)
    assert not [pair for pair in itertools.combinations(labels, 2) if overlap(*pair)]


def test_on_a_phone_the_knob_charts_panels_share_the_whole_width(visit):
    panels = visit("measured", on_phone=True).boxes("#knobs .nsewdrag")
    assert len(panels) == 2 and all(panel["width"] > 130 for panel in panels)


def test_on_a_phone_the_filters_unfold(visit):
    report = visit("plan", on_phone=True)
    expect(report.page.locator("select[name=card]")).to_be_hidden()
    report.page.get_by_role("button", name="Filters").tap()
    report.choose(card="t4")
    assert set(report.numbers()) == set(trials("plan", lambda trial: trial["prediction"]["card"] == "t4"))


@every_phone
def test_on_a_phone_the_filters_open_where_the_reader_is_and_are_large_enough_to_tap(visit, width):
    report = visit("measured", on_phone=True, width=width)
    page = report.page
    page.locator("#memory").evaluate("each => each.scrollIntoView()")
    page.get_by_role("button", name="Filters").tap()
    expect(page.locator("select[name=method]")).to_be_in_viewport(ratio=1)
    assert report.boxes("#filters")[0]["height"] < 0.6 * page.viewport_size["height"]
    assert all(box["height"] >= 44 for box in report.boxes("#filters :is(select, button):visible"))

    report.choose(method="full", micro_batch="2")  # Nothing matches, so the page shrinks.
    expect(page.get_by_text("Nothing matches")).to_be_in_viewport()
    expect(page.get_by_role("button", name="Done")).to_be_in_viewport(ratio=1)


def test_on_a_phone_folded_filters_name_what_is_set_and_clear_one_at_a_time(visit):
    report = visit("plan", on_phone=True)
    report.page.get_by_role("button", name="Filters").tap()
    report.choose(card="t4", method="qlora")
    report.page.get_by_role("button", name="Done").tap()
    expect(report.page.locator("#chosen button:visible")).to_have_text(["method: qlora", "card: t4"])
    report.page.get_by_role("button", name="method: qlora").tap()
    assert set(report.numbers()) == set(trials("plan", lambda trial: trial["prediction"]["card"] == "t4"))


@every_phone
@pytest.mark.parametrize("name", ["plan", "tuned"])
def test_on_a_phone_every_cell_of_the_answers_tables_is_on_the_screen(visit, name, width):
    report = visit(name, on_phone=True, width=width)
    report.page.locator("details").evaluate("each => each.open = true")
    report.resize(width)
    cells, frame = report.boxes(".table td:visible"), report.boxes(".table")[0]
    assert cells and all(cell["right"] <= frame["right"] + 1 for cell in cells)


def test_on_a_phone_a_figure_of_a_wide_table_keeps_its_heading(visit):
    row = visit("plan", on_phone=True, width=320).page.locator(".table tbody tr").first
    shown = row.locator("td").evaluate_all("all => all.map(each => getComputedStyle(each, '::before').content)")
    headings = row.evaluate("each => [...each.closest('table').rows[0].cells].map(cell => cell.textContent)")
    assert shown == [f'"{heading}"' for heading in headings]


@every_phone
@pytest.mark.parametrize("name", ["measured", "plan", "no-winner", "far-too-large"])
def test_on_a_phone_the_memory_chart_runs_from_zero_to_past_its_bars_and_the_budget(visit, name, width):
    report = visit(name, on_phone=True, width=width)
    area = report.boxes("#memory .nsewdrag")[0]
    bars = report.boxes("#memory .barlayer .point")
    marks = bars + report.boxes("#memory .shapelayer path")
    assert min(bar["left"] for bar in bars) == pytest.approx(area["left"], abs=1)
    assert 5 < area["right"] - max(mark["right"] for mark in marks) < 0.1 * area["width"]
    assert all(label["left"] >= area["left"] - 1 for label in report.boxes("#memory .annotation text"))
    expect(report.page.locator("#memory .xtick text:visible").first).to_have_text("0")


def test_the_shares_of_tokens_are_drawn_on_one_scale(visit):
    report, before = visit("tuned", on_phone=True), SAVED["tuned"]["best"]["plan"]["before"]
    whole = report.boxes("#shares figure div")[0]["width"]
    for kind in ("padding", "shared"):
        assert report.boxes(f"#shares figure .{kind}")[0]["width"] == pytest.approx(before[kind] * whole, abs=1)
    fixed, dynamic = report.boxes("#shares figure .distinct")
    assert dynamic["width"] == pytest.approx(fixed["width"], abs=1)


def test_on_a_phone_a_tooltip_shows_all_of_its_figures(visit):
    page = visit("measured", on_phone=True).page
    star = page.locator("#frontier .scatterlayer .point[style*='fill: rgb(242, 176, 30)']")
    star.evaluate("each => each.scrollIntoView({block: 'center'})")
    star.tap(force=True)
    expect(page.locator("#tooltip")).to_contain_text(f"{SAVED['measured']['best']['tokens_per_second']:,.0f} tokens/s")
    expect(page.locator("#tooltip")).to_be_in_viewport(ratio=1)


@pytest.mark.parametrize(("name", "chart"), [("measured", "frontier"), ("plan", "frontier"), ("no-winner", "memory")])
def test_on_a_phone_a_swipe_over_a_chart_scrolls_the_page(visit, name, chart):
    assert visit(name, on_phone=True).swipe_up(f"#{chart} .plot") > 30


def test_the_step_is_drawn_to_scale_with_the_same_rows_both_ways(visit):
    report, plan = visit("measured"), SAVED["measured"]["best"]["plan"]
    scales = []
    for place, side in enumerate(("before", "after"), start=1):
        lengths = [length for batch in plan[side]["example"] for length in batch["lengths"]]
        boxes = report.boxes(f"#step figure:nth-child({place}) .row")
        assert len({box["top"] for box in boxes}) == len(plan[side]["example"])
        scales += [box["width"] / length for box, length in zip(boxes, lengths, strict=True)]
    assert len(scales) == 2 * SAVED["measured"]["workload"]["effective_batch"]
    assert max(scales) == pytest.approx(min(scales), rel=0.01)


def test_markup_in_a_run_stays_text_in_titles_and_tooltips(visit):
    page = visit("markup").page
    expect(page.locator("#frontier .note")).to_contain_text(MARKUP)
    point = page.locator("#frontier .scatterlayer .point").first
    page.locator("select[name=optim]").select_option(label=MARKUP)
    point.hover(force=True)
    expect(page.locator("#tooltip")).to_contain_text("<img")
    assert page.locator("img").count() == 0 and page.title() == f"autofit: {MARKUP}"
