"""One document, as text for a terminal and as HTML, and the code and commands that it holds."""

import ast
import re
import subprocess

import pytest
from test_report import FOLDER, MARKUP, SMALL, Page, run_of, terminal
from test_verdicts import saved

from autofit import python_text, shell_text
from autofit.records.run import Run
from autofit.report.accounts.run import run_account
from autofit.report.document import Bullets, Code, Command, Definitions, Inset, Item, Lines, Notes, Paragraph, Table
from autofit.report.html.account import render_html
from autofit.report.terminal.text import render_text

AWKWARD = ["two words", 'it\'s "quoted"', "a\nb()", "$(b) `b`; b", "ends in \\"]


def every_block(text):
    return [
        Paragraph(text),
        Inset(text),
        Bullets([Item(text, text)]),
        Lines([text]),
        Definitions([(text, text)], name_width=8),
        Table(heading=[text], rows=[[text]], legend=text),
        Notes([text]),
        Command(title=text, line=shell_text.command(text)),
        Code(title=text, source=text),
    ]


def test_every_kind_of_block_keeps_markup_as_text():
    for block, harmless in zip(every_block(MARKUP), every_block("text"), strict=True):
        page, expected = (Page("".join(render_html([[each]], may_fold=False))) for each in (block, harmless))
        assert page.elements == expected.elements and MARKUP in page.text


def test_no_kind_of_block_lets_a_control_character_reach_the_terminal():
    for block in every_block("a\x1b[2J\r\0\u202eb"):
        text = render_text([[block]])
        assert "[2J" in text and text.replace("\n", "").isprintable()


@pytest.mark.parametrize("width", [30, 80])
def test_a_command_in_a_note_stays_on_one_line_wherever_it_falls(width):
    command = "`pip install causal-conv1d flash-linear-attention`"
    for words in range(20):
        text = render_text([[Notes([f"{'word ' * words}first run {command}, and search again."])]], width)
        assert command in text


def test_a_plans_cards_are_a_table_on_the_page():
    plan = saved("plan")
    prose = render_html(run_account(Run.model_validate(plan), FOLDER), may_fold=False).prose
    speeds = prose.partition("tokens a second")[2].partition("</table>")[0]
    assert re.findall("<tr><td>(.*?)</td>", speeds) == [card["name"] for card in plan["cards"]]


def test_prose_that_looks_like_a_note_or_a_command_stays_prose_on_the_page():
    html = render_html([[Paragraph("Note: a card's name"), Lines(["autofit search model=x"])]], may_fold=False)
    assert (html.code, html.notes) == ("", "")


def test_an_interrupted_tuning_offers_no_code_that_needs_a_winner():
    run = run_of(SMALL).model_dump() | {"complete": False}
    run["workload"]["script"] = {"trainer_class": "Trainer"}
    text = terminal(Run.model_validate(run))
    assert "UNCONFIRMED" in text and ".apply(trainer)" not in text


def test_a_continued_command_gives_a_shell_its_words():
    command = shell_text.continued(shell_text.command("printf", "%s|", *AWKWARD), width=20, indent="  ")
    printed = subprocess.run(["sh", "-c", command], capture_output=True, text=True, check=True).stdout
    assert command.count(" \\\n") > 2 and printed.split("|")[:-1] == AWKWARD


@pytest.mark.parametrize("text", AWKWARD)
def test_text_in_written_python_stays_a_value_or_a_comment(text):
    code = python_text.long_call("dict", [python_text.Keyword("key", text, remark=text)])
    code = f"{python_text.wrapped_comment(text)}\n{code}"
    assert len(ast.parse(code).body) == 1 and eval(code) == {"key": text}
