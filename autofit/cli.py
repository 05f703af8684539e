"""The `autofit` command: arguments in, exit status out. It imports nothing slow until the settings have been read."""

import argparse
import contextlib
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

from autofit.errors import AutofitError, BadInput, NoWinner, TooSlowToMeasure, explaining_a_full_disk, nearest
from autofit.files import write_output
from autofit.quiet import quiet_libraries
from autofit.safe_text import without_secrets

if TYPE_CHECKING:
    from autofit.result import Result
    from autofit.spec.knobs.request import Request

REGRESSION = 4
INTERRUPTED = 130
_FLAGS = ("--help", "--json", "--quiet", "--verbose", "--")
_EXIT_STATUS = "exit status: 0 found, 1 unexpected failure, 2 bad input, 3 nothing fits,\n4 regression, 130 interrupted"
_USAGE = f"""\
usage: autofit COMMAND ...

Find the fastest fine-tuning configuration that fits, by running real trials.

  autofit search model=mistral-7b seq=8192    measure on this machine
  autofit plan model=mistral-7b seq=8192      predict, with no GPU or weights
  autofit plan model=mistral-7b seq=max       the longest context on each card
  autofit show RUN                            table and HTML report of a run
  autofit export RUN to=script                the winner, in a trainer's format
  autofit check RUN                           does the winner still hold today?

`autofit COMMAND --help` says more.

{_EXIT_STATUS}"""


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise BadInput(f"{message}. See `{self.prog} --help`.")


def main(arguments: Sequence[str] | None = None) -> int:
    try:
        with explaining_a_full_disk(), _flushing_output():
            return _dispatch(list(sys.argv[1:] if arguments is None else arguments))
    except AutofitError as error:
        print(f"autofit: {error}", file=sys.stderr)
        return error.exit_status
    except BrokenPipeError:  # As in `autofit show RUN | head`.
        return 0
    except KeyboardInterrupt:
        return INTERRUPTED


@contextlib.contextmanager
def _flushing_output() -> Iterator[None]:
    """Flush standard output on the way out, while a failure can still be explained."""
    try:
        yield
    finally:
        try:
            sys.stdout.flush()
        except OSError:  # What cannot be written is dropped, or Python would try again as it exits.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            raise


def _dispatch(arguments: list[str]) -> int:
    commands = {"search": _search, "plan": _plan, "show": _show, "export": _export, "check": _check}
    if arguments and arguments[0] in commands:
        return commands[arguments[0]](arguments[1:])
    if arguments[:1] == ["--version"]:
        from importlib.metadata import version

        print(f"autofit {version('autofit-train')}")
        return 0
    if arguments and arguments[0] not in ("-h", "--help", "help"):
        close = "search" if "=" in arguments[0] else nearest(arguments[0], commands)
        advice = f"Did you mean `autofit {close}`?" if close else f"The commands are {', '.join(commands)}."
        raise BadInput(f"{without_secrets(arguments[0])[:80]} is not a command. {advice}")
    print(_USAGE)
    return 0 if arguments else BadInput.exit_status


def _parser(command: str, description: str, epilog: str = "") -> _Parser:
    formatter = argparse.RawDescriptionHelpFormatter
    return _Parser(prog=f"autofit {command}", description=description, epilog=epilog, formatter_class=formatter)


@quiet_libraries()
def _search(arguments: list[str]) -> int:
    request, options = _request("search", "Measure, and print the fastest configuration that fits.", arguments)

    from autofit.api.plan import plan_in_place_of_search
    from autofit.api.search import run_search

    try:
        return _print_result(run_search, request, options)
    except TooSlowToMeasure as refusal:
        why = str(refusal)
    return _print_result(lambda request: plan_in_place_of_search(request, why), request, options)


@quiet_libraries()
def _plan(arguments: list[str]) -> int:
    request, options = _request("plan", "Predict what fits on a card, and how fast. Measures nothing.", arguments)

    from autofit.api.plan import run_plan

    return _print_result(run_plan, request, options)


def _request(command: str, description: str, arguments: list[str]) -> tuple["Request", argparse.Namespace]:
    """Parse the arguments of `search` or `plan`. Return the request, and the options for what is printed."""
    from autofit.api.requests import request_from
    from autofit.help_text import short_help, whole_help

    keys_help = whole_help() if "--verbose" in arguments else short_help()
    parser = _parser(command, description, f"{keys_help}\n\n{_EXIT_STATUS}")
    parser.add_argument("settings", nargs="*", metavar="key=value", help="such as model=mistral-7b, or --seq 8192")
    parser.add_argument("--verbose", action="store_true", help="also print why the winner won, and code to paste")
    parser.add_argument("--quiet", action="store_true", help="print no progress")
    parser.add_argument("--json", action="store_true", help="print result.json alone on standard output")
    options = parser.parse_intermixed_args(_without_dashes(arguments))
    return request_from(_pairs(options.settings, first_key="model")), options


def _print_result(run: Callable[["Request"], "Result"], request: "Request", options: argparse.Namespace) -> int:
    from autofit.report.terminal.answer import answer_text
    from autofit.report.terminal.progress import without_progress

    try:
        with without_progress() if options.quiet else contextlib.nullcontext():
            result = run(request)
    except NoWinner as error:
        if options.json:
            print(error.result.to_json())
        if options.verbose and error.result._run.cards:
            raise type(error)(str(error.result), error.result) from None
        raise
    text = str(result) if options.verbose else answer_text(result._run, result.folder)
    print(text, file=sys.stderr if options.json else sys.stdout)
    if options.json:
        print(result.to_json())
    return 0


def _show(arguments: list[str]) -> int:
    parser = _parser("show", "Print a saved run's trials, and write its HTML report. Needs no torch and no GPU.")
    run_name, given, as_json = _run_and_settings(parser, arguments, {"out": "the report's file (RUN/report.html)"})

    from autofit.records.file import read_run, result_file
    from autofit.report.html.page import render_page
    from autofit.report.terminal.console import plain_console
    from autofit.report.terminal.saved_run import print_run

    run = read_run(run_name)
    folder = result_file(run_name).parent
    if as_json:
        print(run.model_dump_json(indent=1))
        return 0
    report = Path(given.get("out") or folder / "report.html").expanduser()
    if report.suffix.lower() not in (".html", ".htm"):
        raise BadInput(f"out={report} is not an HTML file. Try out=report.html.")
    print_run(run, folder, plain_console(stderr=False))
    write_output(report, render_page(run, folder), folder)
    print(f"\nReport: {report}")
    return 0


def _export(arguments: list[str]) -> int:
    from autofit.api.exporting import EXPORT_KEYS, export

    parser = _parser("export", "Write a saved winner in a trainer's own format, to standard output or to a file.")
    run_name, given, as_json = _run_and_settings(parser, arguments, EXPORT_KEYS)
    if as_json:
        given = {"to": "json"} | given
    export(run_name, given)
    return 0


def _check(arguments: list[str]) -> int:
    parser = _parser("check", "Measure a saved winner again on today's software. Exits 4 on a regression.")
    keys = {"device": "cuda:N, to choose among cards", "trust_remote_code": "true runs the code that the run names"}
    run_name, given, as_json = _run_and_settings(parser, arguments, keys)

    from autofit.api.saved import check
    from autofit.report.accounts.check import check_account
    from autofit.report.terminal.text import render_text
    from autofit.values import boolean, device_name

    device = device_name("device", given["device"]) if "device" in given else None
    trust_remote_code = boolean("trust_remote_code", given.get("trust_remote_code", False))
    outcome = check(run_name, device, trust_remote_code)
    print(outcome.model_dump_json(indent=1) if as_json else render_text(check_account(outcome)))
    return REGRESSION if outcome.regressions else 0


def _run_and_settings(parser: _Parser, arguments: list[str], keys: dict[str, str]) -> tuple[str, dict[str, str], bool]:
    """Parse the arguments of a command on a saved run. Return the run, the settings, and whether to print JSON.

    `keys` maps each setting that the command takes to its help.
    """
    keys_help = "; ".join(f"{key}: {summary}" for key, summary in keys.items())
    parser.add_argument("run", metavar="RUN", help="the run's folder, or its result.json")
    parser.add_argument("settings", nargs="*", metavar="key=value", help=keys_help)
    parser.add_argument("--json", action="store_true", help="print JSON alone on standard output")
    options = parser.parse_intermixed_args(_without_dashes(arguments))
    given = _pairs(options.settings, first_key=None)
    for key in given:
        if key not in keys:
            raise BadInput(f"{key} is not a setting of `{parser.prog}`. It takes {', '.join(keys)}.")
    return options.run, given, options.json


def _without_dashes(arguments: list[str]) -> list[str]:
    """Rewrite `--seq 8192` and `--seq=8192` as seq=8192. With no value, as in `--bf16`, a key is true."""
    words: list[str] = []
    waiting = list(arguments)
    while waiting:
        word = waiting.pop(0)
        if not word.startswith("--") or word in _FLAGS:
            words.append(word)
        elif "=" in word:
            words.append(word.removeprefix("--"))
        else:
            has_value = waiting and not _is_a_setting(waiting[0])
            words.append(f"{word.removeprefix('--')}={waiting.pop(0) if has_value else 'true'}")
    return words


def _is_a_setting(word: str) -> bool:
    key, equals, _ = word.partition("=")
    return word.startswith("--") or bool(equals and key.isidentifier())


def _pairs(words: list[str], first_key: str | None) -> dict[str, str]:
    """Read key=value words. `first_key` is the key to suggest if the first word has none."""
    pairs: dict[str, str] = {}
    for word in words:
        key, equals, value = word.partition("=")
        if not equals or not key:
            is_first = first_key and not pairs and not equals
            hint = f"Did you mean {first_key}={word}?" if is_first else "Write key=value, with no spaces."
            raise BadInput(f"`{without_secrets(word)[:80]}` is not a setting. {hint}")
        if key in pairs and pairs[key] != value:
            raise BadInput(f"{key} is given twice. Keep one; a knob takes a list, as in {key}={pairs[key]},{value}.")
        pairs[key] = value
    return pairs
