"""The command and the user's script, each in a real process."""

import json
import shutil
import signal
import subprocess
import sys
import time

import psutil
import pytest
import tiny
from tiny import ONE_CANDIDATE

from autofit.records.file import save_run
from autofit.records.folder import claim_folder, finished_answer
from autofit.records.run import Run, Unmeasured
from autofit.records.trial import Trial
from autofit.spec.workload import Workload

AUTOFIT = [sys.executable, "-m", "autofit"]


def autofit(*arguments, cwd=None):
    return subprocess.run([*AUTOFIT, *map(str, arguments)], capture_output=True, text=True, cwd=cwd, timeout=300)


def typed(settings):
    return [f"{key}={value}" for key, value in settings.items()]


@pytest.mark.parametrize(
    ("arguments", "advice"),
    [
        ("search model=mistrl-7b seq=8", "Did you mean model=mistral-7b?"),
        ("search model=./nowhere seq=8", "does not exist"),
        ("search mistral-7b seq=8", "Did you mean model=mistral-7b?"),
        ("search --model mistrl-7b --seq=8", "Did you mean model=mistral-7b?"),
        ("search model=mistral-7b --seq --json", "seq=true"),
        ("search model=mistral-7b seq=8 --batch-size 4", "Use batch= for the rows in an optimizer step"),
        ("search model=mistral-7b seq=8 deepspeed=zero3.json", "does not measure DeepSpeed"),
        ("plan model=mistral-7b seq=8 gpus=4", "Use processes= for how many"),
        ("plan model=mistral-7b seq=8 max_steps=100", "give rows= as the steps times the batch"),
        ("search model=mistral-7b seq=8 seq=9", "given twice"),
        ("serach", "Did you mean `autofit search`?"),
        ("show nowhere", "No saved run at nowhere"),
        ("check nowhere", "No saved run at nowhere"),
    ],
)
def test_bad_input_exits_2_with_one_line_and_leaves_nothing(arguments, advice, tmp_path):
    done = autofit(*arguments.split(), cwd=tmp_path)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1)
    assert advice in done.stderr
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("arguments", ["--help", "search --help", "search model=x seq=8 lora_rr=1", "show run"])
def test_help_typos_and_show_import_nothing_slow(arguments, tmp_path, request):
    shutil.copytree(request.path.parent / "fixtures" / "format-1", tmp_path / "run")
    command = [sys.executable, "-X", "importtime", "-m", "autofit", *arguments.split()]
    done = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert done.returncode == (2 if "lora_rr" in arguments else 0) and "autofit.cli" in imported
    assert not imported & {"torch", "transformers", "optuna", "pandas"}
    assert (tmp_path / "run" / "report.html").exists() == (arguments == "show run")


@pytest.mark.slow
def test_nothing_fitting_exits_3_and_still_prints_the_json(tmp_path):
    done = autofit("search", "model=llama-2-70b", "seq=8k", "device=cpu", "memory=2GiB", "--json", cwd=tmp_path)
    assert done.returncode == 3 and "Nothing fits" in done.stderr and "Traceback" not in done.stderr
    printed = json.loads(done.stdout)
    assert printed["best"] is None
    assert printed == json.loads((tmp_path / "autofit-runs/llama-2-70b-8192/result.json").read_text())


@pytest.mark.slow
def test_without_a_gpu_a_large_model_is_predicted_instead(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    done = autofit("search", "model=mistral-7b", "seq=8192", "strategy=lora", cwd=tmp_path)
    assert done.returncode == 0 and "Nothing was measured" in done.stderr and "PREDICTED" in done.stdout


@pytest.mark.slow
def test_a_script_without_a_main_guard_runs_once_and_stays_free_of_torch(tmp_path):
    (tmp_path / "transformers.py").write_text("raise SystemExit('the current folder is not on sys.path')")
    (project := tmp_path / "project").mkdir()
    (project / "sitecustomize.py").write_text(f"open({str(tmp_path / 'a-worker-saw-the-project')!r}, 'w')")
    (script := project / "script.py").write_text(
        "import sys, autofit\n"
        "print('started')\n"
        f"result = autofit.search({str(tiny.folder(tmp_path))!r}, seq=16, batch=2, device='cpu', **{ONE_CANDIDATE!r})\n"
        "print(result.best.confirmed, 'torch' in sys.modules)\n"
    )
    done = subprocess.run([sys.executable, script], capture_output=True, text=True, cwd=tmp_path, timeout=300)
    assert done.stdout == "started\nTrue False\n", done.stderr
    assert (tmp_path / "a-worker-saw-the-project").exists()


@pytest.mark.slow
def test_a_search_outlives_its_worker_and_resumes_after_a_kill_and_an_interrupt(tmp_path):
    pins = ONE_CANDIDATE | {"micro_batch": "1,2,4", "checkpointing": "none,reentrant", "checkpoint_layers": "0,all"}
    settings = pins | {"model": tiny.folder(tmp_path, **tiny.DEEP), "seq": 64, "batch": 4, "device": "cpu"}
    command = [*AUTOFIT, "search", *typed(settings | {"sampler": "grid", "out": tmp_path / "run"}), "--json"]

    def saved():
        file = tmp_path / "run" / "result.json"
        return json.loads(file.read_text()) if file.exists() else {"trials": []}

    def wait_for(count, process):
        while len(saved()["trials"]) < count:
            assert process.poll() is None, process.stderr.read()
            time.sleep(0.02)

    def start():
        # A shell's background job ignores Ctrl-C, and so would its children.
        handler = signal.signal(signal.SIGINT, signal.default_int_handler)
        try:
            return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
        finally:
            signal.signal(signal.SIGINT, handler)

    with start() as first:
        wait_for(1, first)
        (server,) = psutil.Process(first.pid).children()
        while not (workers := server.children()):
            time.sleep(0.01)
        workers[0].kill()
        wait_for(3, first)
        while len(family := psutil.Process(first.pid).children(recursive=True)) < 2:
            time.sleep(0.01)  # Between two workers.
        first.kill()
    _, alive = psutil.wait_procs(family, timeout=5)
    assert all(process.status() == psutil.STATUS_ZOMBIE for process in alive)
    finished = saved()["trials"]

    with start() as second:
        wait_for(len(finished) + 1, second)
        second.send_signal(signal.SIGINT)
        said = second.communicate()[1]
    assert second.returncode == 130 and "UNCONFIRMED" in said and "Traceback" not in said
    assert (saved()["best"], saved()["complete"]) == (None, False)

    with start() as third:
        result = json.loads(third.communicate()[0])
    assert third.returncode == 0 and result["complete"] and result["best"]["confirmed"]
    assert [t["peak_bytes"] for t in result["trials"][: len(finished)]] == [t["peak_bytes"] for t in finished]
    assert sum(trial["outcome"] == "fits" and not trial["confirmed"] for trial in result["trials"]) == 6


def test_two_searches_never_share_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run = Run(budget_bytes=1, workload=Workload(model="org/Model", seq=8))
    with claim_folder(None, run, True) as (first, _), claim_folder(None, run, True) as (second, _):
        assert (first.name, second.name) == ("model-8", "model-8-2")
        with pytest.raises(ValueError, match="Another search is using"), claim_folder(str(first), run, True):
            pass


@pytest.mark.parametrize("field", ["trials", "stock_trials"])
@pytest.mark.parametrize(("budget_now", "resumes"), [(990, True), (700, False), (2000, False)])
def test_a_run_resumes_under_other_free_memory_only_if_its_verdicts_hold(
    budget_now, resumes, field, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    trials = [Trial(knobs={}, outcome="fits", peak_bytes=800), Trial(knobs={"micro_batch": 2}, outcome="oom")]
    earlier = Run(budget_bytes=1000, workload=Workload(model="m", seq=8), **{field: trials})
    with claim_folder(None, earlier, False) as (folder, _):
        save_run(earlier, folder)
        (folder / "study.log").touch()
    with claim_folder(None, Run(budget_bytes=budget_now, workload=earlier.workload), False) as (_, resumed):
        assert resumed == (earlier if resumes else None)


@pytest.mark.parametrize(
    "then",
    [
        {"best": None},
        {"unmeasured": (Unmeasured(what="the baseline", seconds=1),)},
        {"steering": "another"},
        {"budget_bytes": 500, "too_large": Trial(knobs={"micro_batch": 2}, outcome="oom")},
        {"trials": (Trial(knobs={"micro_batch": 2}, kind="confirmation", outcome="crashed"),)},
        {"stock_trials": (Trial(knobs={"micro_batch": 2}, outcome="crashed", worker_lost=True),)},
    ],
    ids=lambda then: next(iter(then)),
)
def test_a_search_goes_on_if_it_was_cut_short_had_an_accident_has_more_room_or_is_steered_otherwise(then):
    fresh = Run(budget_bytes=990, workload=Workload(model="m", seq=8), steering="one")
    ended = fresh.model_copy(update={"budget_bytes": 1000, "best": Trial(knobs={}, outcome="fits", confirmed=True)})
    answer = finished_answer(ended, fresh)
    assert (answer.best, answer.budget_bytes) == (ended.best, 990)
    assert finished_answer(ended.model_copy(update=then), fresh) is None


@pytest.mark.slow
def test_a_plan_shows_no_warning_of_a_library_and_leaves_logging_as_it_was(tmp_path):
    model = tiny.folder(tmp_path, eos_token_id=999)  # transformers warns of a token outside the vocabulary.
    tiny.tokenizer().save_pretrained(model)
    (tmp_path / "rows.txt").write_text(tiny.words(9))
    script = f"""
import logging, sys, autofit
logging.basicConfig(format="LOGGED %(message)s")
logging.disable(logging.DEBUG)
autofit.plan({str(model)!r}, seq=16, batch=1, gpu="t4", data="rows.txt", **{ONE_CANDIDATE | {"method": "qlora"}!r})
assert logging.root.manager.disable == logging.DEBUG
print("planned", file=sys.stderr)
import transformers
transformers.AutoConfig.for_model("llama", vocab_size=9, eos_token_id=777)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, cwd=tmp_path, timeout=300)
    during, _, afterwards = done.stderr.partition("planned\n")
    assert done.returncode == 0 and "777" in afterwards, done.stderr
    assert "LOGGED" not in during and "999" not in during and "Warning" not in during
