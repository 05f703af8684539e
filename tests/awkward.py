"""Saved runs with one field changed to an awkward value, and what must hold for each of them.

`python tests/awkward.py` tries every field with every value, which takes far longer than the tests' seeded draw.
"""

import ast
import contextlib
import copy
import io
import json
import os
import random
import re
import sys
import tempfile
import traceback
from html.parser import HTMLParser
from pathlib import Path
from unittest import mock

import tiny

import autofit
from autofit.cli import main

FIXTURES = Path(__file__).parent / "fixtures"
TARGETS = ("script", "json", "trl", "axolotl", "llama-factory")
REMOVED = object()
LIVE = "live_code"
"""A name that must never end up as a name in Python, a command in a shell, a key in a config or a tag in the page."""
TEXTS = [
    "",
    "other",
    f"x\n{LIVE}()\n",
    f"x\r{LIVE}: 1\u2028{LIVE}()",
    f'\'); {LIVE}(); """; {LIVE}(); """ #',
    f"x; {LIVE} $({LIVE}) `{LIVE}`",
    f"autofit search x; {LIVE}",
    f"</script><{LIVE} src=x>{{0}}$a\\",
    "\x1b]0;title\x07\x9b2J\u202e",
    "a\0b",
    "\ud800",
    "/" + "long" * 2000,
    "../../outside/notes.txt",
    "https://reader:MADEUP@data.invalid/rows?token=MADEUP",
    "1e999",
]
VALUES = [
    REMOVED,
    None,
    True,
    False,
    0,
    -1,
    7,
    10**12,
    10**400,
    0.5,
    1e-320,
    1e308,
    float("nan"),
    [],
    [[]],
    {},
    {"a": 1},
]
VALUES += TEXTS


def saved_runs(folder):
    """Return real runs of several releases, cut to a few trials, and the kinds that no fixture has."""
    files = {name: FIXTURES / "reports" / f"{name}.json" for name in ("measured", "plan", "no-winner")}
    files["first"] = FIXTURES / "format-1" / "result.json"
    runs = {name: json.loads(file.read_text(encoding="utf-8")) for name, file in files.items()}
    for run in runs.values():
        run["trials"] = run["trials"][:2] + run["trials"][-2:] + ([run["best"]] if run["best"] else [])
        run["plan_trials"] = run.get("plan_trials", [])[:1]
    runs["config"] = _from_a_config(runs["first"], folder)
    runs["tuned"] = _tuned(runs["first"])
    return runs


def _from_a_config(run, folder):
    """Return a job of two processes that began from a TRL file, whose model has code that leaves a marker."""
    run, model = copy.deepcopy(run), folder / "model"
    model.mkdir(exist_ok=True)
    classes = dict.fromkeys(("AutoConfig", "AutoModelForCausalLM", "AutoModelForImageTextToText"), "own.Own")
    config = tiny.config(auto_map=classes, rope_parameters={"rope_type": "dynamic"}, dtype="float32")
    (model / "config.json").write_text(json.dumps(config))
    (model / "own.py").write_text(f"open({str(folder / 'ran')!r}, 'w').close()\n")
    (folder / "train.yaml").write_text(f"model_name_or_path: {model}\ntrust_remote_code: true\n")
    run["workload"] |= {"model": str(model), "location": str(model), "config": config, "trust_remote_code": True}
    run["workload"] |= {"processes": 2, "effective_batch": 16, "trainer": "trl", "tokenizer": str(model)}
    run["origin"] = {
        "path": str(folder / "train.yaml"),
        "format": "trl",
        "working_folder": str(folder),
        "uncarried": [],
    }
    run["origin"] |= {"stand_ins": {"optim": ["muon", "adamw_torch_fused"]}, "limits": {"loss": ["standard"]}}
    run["launch"] = {"command": "torchrun --standalone --nproc-per-node 2 train.py", "accelerate_config": {"a": 1}}
    run["best"]["knobs"] |= {"method": "full", "parallel": "ddp"}
    del run["best"]["knobs"]["lisa_layers"]
    run["trials"][-1] = copy.deepcopy(run["best"])
    run["lengths"] = [{"seq": 256, "best": copy.deepcopy(run["best"]), "folder": "runs/256"}]
    return run


def _tuned(run):
    run = copy.deepcopy(run)
    run["workload"]["script"] = {"trainer_class": "Trainer", "max_steps": 10, "fixed": {"dtype": "fp32"}}
    run["before"], run["too_large"] = copy.deepcopy(run["trials"][:2])
    run["offers"] = [{"settings": {"autocast": "bf16"}, "change": "it rounds", "tokens_per_second": 900.0}]
    return run


def places_in(value, place=()):
    """Yield the path of every field. Of a list, only the first and the last item are entered."""
    if isinstance(value, dict):
        keys = list(value)
    elif isinstance(value, list) and value:
        keys = sorted({0, len(value) - 1})
    else:
        keys = []
    for key in keys:
        yield (*place, key)
        yield from places_in(value[key], (*place, key))


def changes_of(runs):
    """Return every change: the run's name, the field's path, the new value, and whether it replaces the key instead."""
    changes = []
    for name, run in runs.items():
        for place in places_in(run):
            changes += [(name, place, value, False) for value in VALUES]
            if len(place) > 1 and place[-2] in ("knobs", "settings", "versions", "choices", "stand_ins", "config"):
                changes += [(name, place, text, True) for text in TEXTS]
    return changes


def changed(run, place, value, is_key):
    run = parent = json.loads(json.dumps(run))
    for key in place[:-1]:
        parent = parent[key]
    if is_key:
        parent[value] = parent.pop(place[-1])
    elif value is REMOVED:
        del parent[place[-1]]
    else:
        parent[place[-1]] = value
    return run


def command(*words):
    """Return the exit status, the output and the errors. An exception that would be a traceback is raised."""
    out, errors = (io.TextIOWrapper(io.BytesIO(), encoding="utf-8", newline="") for _ in range(2))
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(errors):
        status = main(list(map(str, words)))
    errors.flush()
    printed, said = out.buffer.getvalue().decode(), errors.buffer.getvalue().decode()
    assert "MADEUP" not in printed + said
    assert re.sub("[\n\u2028]", "", said).isprintable(), said
    assert status == 0 or re.search("^autofit: ", said, re.MULTILINE), said
    return status, printed, said


class WouldStartWorkers(Exception):
    pass


def _no_workers(settings):
    assert not settings.trust_remote_code
    raise WouldStartWorkers


class _Page(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.blocks = [], []
        self.feed(source)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        if tag == "code":
            self.blocks.append("")

    def handle_endtag(self, tag):
        self.tags.append(f"/{tag}")

    def handle_data(self, data):
        if self.tags[-1:] == ["code"]:
            self.blocks[-1] += data


def _check_code(code):
    assert "trust_remote_code=" not in code
    if code.startswith("autofit "):
        assert LIVE not in re.sub(r"""'[^']*'|"'\"""", "", code), code
    else:
        assert LIVE not in {node.id for node in ast.walk(ast.parse(code)) if isinstance(node, ast.Name)}, code


def _check_show(run):
    status, printed, _ = command("show", run)
    if status:
        return False
    assert printed.replace("\n", "").isprintable()
    assert not re.search(f"^{LIVE}\\(\\)$", printed, re.MULTILINE), printed
    if "\nimport autofit\n" in printed:
        _check_code(printed[printed.rindex("\nimport autofit\n") : printed.rindex("\nReport: ")])
    source = (run / "report.html").read_text(encoding="utf-8")
    page = _Page(source)
    assert LIVE not in page.tags and "MADEUP" not in source
    for block in page.blocks:
        _check_code(block)
    json.loads(command("show", run, "--json")[1])
    assert LIVE not in _Page(autofit.load(run)._repr_html_()).tags
    return True


def _check_export(run, target):
    import yaml

    status, text, said = command("export", run, f"to={target}")
    assert not re.search(r"autofit search .*trust_remote_code=true", said), said
    if status == 0 and target == "script":
        _check_code(text)
    elif status == 0:
        config = json.loads(text) if target == "json" else yaml.safe_load(text)
        assert LIVE not in config and not config.get("trust_remote_code"), text


@contextlib.contextmanager
def surroundings(folder):
    """Yield the folder for runs. Afterwards nothing beside it has changed, so no code has left its marker.

    `check` and `export` stop where they would start workers, and the page leaves out plotly's own 4 MB.
    """
    run = folder / "runs" / "run"
    run.mkdir(parents=True)
    (folder / "outside").mkdir()
    (folder / "outside" / "notes.txt").write_text("mine")

    def outside():
        return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file() and run not in file.parents}

    before = outside()
    with (
        contextlib.chdir(run),
        mock.patch("autofit.api.saved.open_runners", _no_workers),
        mock.patch("autofit.api.alternative_search.open_runners", _no_workers),
        mock.patch("autofit.report.html.page._plotly", str),
    ):
        yield run
    assert outside() == before


def check_run(run, saved, targets=TARGETS):
    """Show, export and check the run. Return whether it opened."""
    (run / "result.json").write_text(json.dumps(saved))
    (run / "report.html").unlink(missing_ok=True)
    (run / "report.html").symlink_to("../../outside/notes.txt")
    if not _check_show(run):
        return False
    for target in targets:
        with contextlib.suppress(WouldStartWorkers):
            _check_export(run, target)
    with contextlib.suppress(WouldStartWorkers):
        command("check", run)
    return True


def _try_many(folder, count):
    runs, faults, opened = saved_runs(folder), {}, 0
    changes = changes_of(runs)
    random.Random(int(os.environ.get("SEED", 0))).shuffle(changes)
    with surroundings(folder) as run:
        for name, *change in changes[:count]:
            try:
                opened += check_run(run, changed(runs[name], *change))
            except Exception as error:
                frame = traceback.extract_tb(error.__traceback__)[-1]
                if faults.setdefault((frame.filename, frame.lineno, change[0][-1]), error) is error:
                    print(name, f"{change!r:.150}\n   {frame.filename}:{frame.lineno} {error!r:.300}", flush=True)
    print(f"{len(changes[:count]):,} of {len(changes):,} changes: {opened:,} opened, {len(faults)} faults")
    return bool(faults)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(_try_many(Path(scratch), int(sys.argv[1]) if sys.argv[1:] else None))
