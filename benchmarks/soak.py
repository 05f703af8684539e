"""Does every confirmed winner train?

    python benchmarks/soak.py [device=cpu|cuda] [short=true] [workloads=0,7,41] [out=FILE.json]

It searches 40 seeded workloads under tight caps: every method and task, rows of mixed length, both trainers.
In 14 of the causal ones, rows begin with one of two preambles, so that they can share them.
The code that each search prints then trains for 30 steps in a fresh process under the same cap, evaluating and saving
twice on the way. So do its bare `training_arguments()`, in a stock Trainer on a stock model, unless they are refused.
Four more are scripts on pairs and on images, which `tune_trainer` must rescue under a cap, with their gradient.
So are the last two: a GRPO script that generates, and an embedding model with in-batch negatives.
It exits 1 unless all of them do. Speed is not judged, so the finalists are timed only once,
and dynamic batching and sharing are taken whenever they are confirmed.
It also exits 1 if some rows had preambles and no winner shares them.
"""

import contextlib
import functools
import io
import json
import os
import random
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "tests"))

import capped
import embedders
import grpo
import harness
import own_trainers
import pairs_and_images
import tiny

import autofit
from autofit.api import alternative_search
from autofit.api.context import search_context
from autofit.api.search import search_in
from autofit.errors import AutofitError, BadInput, NothingFits
from autofit.runner.local import LocalRunner
from autofit.searching import loop
from autofit.searching.refining import dynamic_batching as planning
from autofit.searching.space import Space
from autofit.spec.knobs import METHODS
from autofit.spec.knobs.request import read_request
from autofit.spec.settings import resolve_workload
from autofit.values import MIB, items, whole_number

WORKLOADS, STEPS = 40, 30
GRPO = WORKLOADS + len(own_trainers.CASES)
EMBEDDING = GRPO + 1
"""The numbers of the last two workloads."""
_SLACK_BYTES = 24 * MIB
"""About what a CPU run spends on the tokenizer and the rows, which a cap must leave room for."""
_KINDS = (
    ("llama", "causal-lm", "transformers"),
    ("t5", "seq2seq", "transformers"),
    ("qwen3", "causal-lm", "transformers"),
    ("bert", "classification", "transformers"),
    ("llama", "causal-lm", "trl"),
    ("gpt2", "causal-lm", "transformers"),
    ("bert", "masked-lm", "transformers"),
    ("mistral", "causal-lm", "transformers"),
)


def describe(number: int) -> dict:
    """Eight kinds and five methods have no common factor, so 40 workloads hold every pair."""
    draw = random.Random(number)
    (model_type, task, trainer), width = _KINDS[number % len(_KINDS)], draw.choice([64, 128])
    layers, vocabulary, seq = draw.choice([3, 4]), draw.choice([512, 2048, 4096]), draw.choice([256, 384, 512])
    sizes = {
        "t5": {"d_model": width, "d_ff": 4 * width, "num_layers": 2},
        "gpt2": {"n_embd": width, "n_layer": layers, "n_positions": 512},
    }.get(model_type, {"hidden_size": width, "intermediate_size": 4 * width, "num_hidden_layers": layers})
    settings = {"task": task, "trainer": trainer, "method": METHODS[number % len(METHODS)], "seq": seq}
    settings |= {"batch": draw.choice([4, 6, 8]), **({"target_seq": 64} if task == "seq2seq" else {})}
    return {
        "model_type": model_type,
        "sizes": sizes | {"vocab_size": vocabulary},
        "settings": settings,
        "median_length": seq // draw.choice([4, 8]),
        "tightness": draw.uniform(0.35, 0.9),
        "preamble_length": seq // 3 if task == "causal-lm" and number % 3 and number % 4 != 3 else 0,
    }


def _text_rows(count: int, median: int, preamble_length: int, draw: random.Random) -> list[dict]:
    """One row in five has no preamble, so that steps differ in what they share. The rest of a row begins anywhere."""
    preambles = [tiny.words(preamble_length, first) for first in (100, 200)]
    rows = []
    for number in range(count):
        length = max(int(draw.lognormvariate(0, 0.9) * median), 4)
        preamble = preambles[number % 2] if number % 5 else ""
        prompt = f"{preamble} {tiny.words(length // 3, number)} ".lstrip()
        rows.append({"prompt": prompt, "completion": tiny.words(length - length // 3, length)})
    return rows


def _token_rows(rows: list[dict], task: str, seq: int) -> list[dict]:
    """For the tasks whose labels the user must make."""
    tokenizer = tiny.tokenizer()
    ids = [tokenizer(row["prompt"] + row["completion"])["input_ids"][:seq] for row in rows]
    masked = [[-100 if place % 7 else token for place, token in enumerate(each)] for each in ids]
    labels = masked if task == "masked-lm" else [len(each) % 2 for each in ids]
    return [{"input_ids": each, "labels": label} for each, label in zip(ids, labels, strict=True)]


def _soak(number: int, device: str, runner: LocalRunner, elsewhere: capped.Elsewhere, folder: Path) -> dict:
    case, draw = describe(number), random.Random(number)
    model = tiny.folder(folder, case["model_type"], **case["sizes"])
    tiny.tokenizer().save_pretrained(model)
    settings = case["settings"] | {"model": model, "device": device}
    lengths = case["median_length"], case["preamble_length"]
    rows = {key: _text_rows(count, *lengths, draw) for key, count in (("data", 240), ("eval_data", 24))}
    for key, each in rows.items():
        settings[key] = folder / f"{key}.jsonl"
        settings[key].write_text("".join(json.dumps(row) + "\n" for row in each))

    def search(name: str, **more: object):
        request = read_request(settings | more | {"out": folder / name})
        with contextlib.redirect_stderr(io.StringIO()):
            return search_in(runner, request, resolve_workload(request.settings), time.monotonic())

    # The cap is a share of what two full rows need with nothing checkpointed. It rises until something fits.
    request = read_request(settings | {"micro_batch": 2, "checkpointing": "none"})
    probed = runner.probe(resolve_workload(request.settings))
    space = Space(request, search_context(probed, probed.device.available_bytes, allow_spill=False))
    roomy = runner.measure(space.context, space.leanest(space.recipes[0]), "screen")
    memory = roomy.context_bytes + case["tightness"] * (roomy.peak_bytes - roomy.context_bytes) + _SLACK_BYTES
    batching = "flat" if settings["task"] == "causal-lm" and number % 3 else "sorted"
    for attempt in range(8):
        with contextlib.suppress(NothingFits):
            result = search(f"tight-{attempt}", memory=int(memory), trials=3, batching=["fixed", batching])
            break
        memory *= 1.2
    fields = {
        "max_steps": STEPS,
        "eval_strategy": "steps",
        "eval_steps": 13,
        "save_strategy": "steps",
        "save_steps": 13,
    }
    dataset = None
    if not result.workload.trains_on_its_data:
        dataset, fields["eval_dataset"] = (
            _token_rows(each, settings["task"], settings["seq"]) for each in rows.values()
        )
    try:
        run = elsewhere(capped.train_as_pasted, int(memory), str(result), folder, dataset, **fields)
    except Exception as error:
        run = {"peaks": [], "error": repr(error)}
    outcome = {
        "notes": [note for note in result._run.notes if "batching" in note or "planned" in note],
        "workload": f"{number}: {case['model_type']} {settings['task']} {settings['trainer']}",
        "knobs": result.best.knobs,
        "has_preambles": bool(case["preamble_length"]),
        "gradient": result.best.gradient.model_dump(exclude_none=True),
        "ruled_out": [check.changes for check in result._run.gradient_checks if not check.is_exact],
        "cap_mib": round(memory / MIB),
        "confirmed_mib": round(result.best.peak_bytes / MIB),
        "trained_mib": round(max(run["peaks"], default=0) / MIB),
        "steps": len(run["peaks"]),
        "trained": len(run["peaks"]) == STEPS and not run["ran_out"],
        "error": run.get("error"),
        "bare": _soak_bare_arguments(result, int(memory), elsewhere, case, dataset, fields),
    }
    harness.say(json.dumps(outcome))
    return outcome | {"environment": result.environment.model_dump()}


def _soak_bare_arguments(
    result: autofit.Result, memory: int, elsewhere: capped.Elsewhere, case: dict, dataset: list | None, fields: dict
) -> dict:
    """The outcome is `trained`, `failed`, `refused`, or `the same` where the printed code has just trained them."""
    try:
        with contextlib.redirect_stderr(io.StringIO()):
            setting = result._for_arguments(result.best)
    except AutofitError as error:
        # A refusal is an answer only if it is for lack of a setting, and says what to use.
        is_answer = "result.apply(trainer)" in str(error) and "cannot be measured" not in str(error)
        return {"outcome": "refused" if is_answer else "failed", "error": str(error)}
    # With adapters, autofit builds the model by its own code, and with such a head it adds to the Trainer.
    is_stock_code = not (setting.candidate.has_adapters or setting.corrects_accumulation)
    if setting.candidate == result.best.candidate and is_stock_code:
        return {"outcome": "the same"}
    weights = result.folder.parent / "weights"
    try:
        if setting.candidate.method == "qlora":
            elsewhere(_save_weights, case, result.workload.auto_class, weights)
        run = elsewhere(capped.train_bare_arguments, memory, result.folder, setting, weights, dataset, **fields)
    except Exception as error:
        return {"outcome": "failed", "knobs": setting.knobs, "error": repr(error)}
    return {
        "outcome": "trained" if len(run["peaks"]) == STEPS and not run["ran_out"] else "failed",
        "knobs": setting.knobs,
        "confirmed_mib": round(setting.peak_bytes / MIB),
        "trained_mib": round(max(run["peaks"], default=0) / MIB),
    }


def _save_weights(case: dict, auto_class: str, folder: Path) -> None:
    tiny.model(case["model_type"], auto_class, **case["sizes"]).save_pretrained(folder)


def _soak_script(number: int, device: str, elsewhere: capped.Elsewhere, folder: str) -> dict:
    case = own_trainers.CASES[number - WORKLOADS]
    saving = {"max_steps": STEPS, "save_strategy": "steps", "save_steps": 13, "output_dir": folder}
    row = pairs_and_images.rescue(case, device, elsewhere, f"{folder}/run", 3, **saving)
    sizes = {"cap_mib": pairs_and_images.CAP_BYTES[device] // MIB}
    sizes["confirmed_mib"] = round(autofit.load(f"{folder}/run").best.peak_bytes / MIB)
    harness.say(json.dumps(row))
    return row | sizes | {"workload": f"{number}: {case}", "trained": row["rescued"], "bare": {"outcome": "none"}}


def _soak_grpo(device: str, elsewhere: capped.Elsewhere, folder: str) -> dict:
    saving = {"max_steps": STEPS, "save_strategy": "steps", "save_steps": 13, "output_dir": folder}
    row = grpo.rescue(device, elsewhere, f"{folder}/run", **saving)
    harness.say(json.dumps(row))
    return row | {"workload": f"{GRPO}: grpo", "trained": row["rescued"], "bare": {"outcome": "none"}}


def _soak_embedding(device: str, elsewhere: capped.Elsewhere, folder: str) -> dict:
    saving = {"max_steps": STEPS, "save_strategy": "steps", "save_steps": 13, "output_dir": folder}
    row = embedders.rescue(device, elsewhere, {"out": f"{folder}/run", **embedders.QUICK_SEARCH}, **saving)
    harness.say(json.dumps(row))
    return row | {"workload": f"{EMBEDDING}: embedding", "trained": row["rescued"], "bare": {"outcome": "none"}}


def _soak_each(numbers: list[int], device: str) -> list[dict]:
    loop.next_to_time = lambda *_: None
    planning.is_clear_gain = lambda _: True
    elsewhere, outcomes = capped.Elsewhere(device), []
    with LocalRunner(device) as runner:
        alternative_search.open_runners = lambda _: contextlib.nullcontext(runner)  # Spares the workers' imports.
        for number in numbers:
            with tempfile.TemporaryDirectory(prefix="autofit-soak-") as folder:
                if number < WORKLOADS:
                    outcomes.append(_soak(number, device, runner, elsewhere, Path(folder)))
                elif number == GRPO:
                    outcomes.append(_soak_grpo(device, elsewhere, folder))
                elif number == EMBEDDING:
                    outcomes.append(_soak_embedding(device, elsewhere, folder))
                else:
                    outcomes.append(_soak_script(number, device, elsewhere, folder))
    return outcomes


def run(device: str, short: bool, only: list[int] | None = None) -> harness.Report:
    """It takes no times, so a CPU's cores share the workloads."""
    os.environ["OMP_NUM_THREADS"] = "1"
    started, numbers = time.monotonic(), [*range(4 if short else WORKLOADS)]
    numbers += range(WORKLOADS, WORKLOADS + len(own_trainers.CASES))
    numbers = only or [*numbers, GRPO, EMBEDDING]
    if EMBEDDING in numbers and not embedders.is_installed():
        harness.say(f"Workload {EMBEDDING} is skipped, as sentence-transformers is not installed.")
        numbers.remove(EMBEDDING)
        if not numbers:
            sys.exit(0)
    width = min(len(os.sched_getaffinity(0)), len(numbers)) if device == "cpu" else 1
    with ProcessPoolExecutor(width, get_context("spawn")) as pool:
        shares = pool.map(_soak_each, [numbers[first::width] for first in range(width)], [device] * width)
        outcomes = sorted(
            (each for share in shares for each in share), key=lambda each: int(each["workload"].split(":")[0])
        )
    environment = [outcome.pop("environment") for outcome in outcomes][-1]
    return {"outcomes": outcomes, "environment": environment, "seconds": time.monotonic() - started}


def _shares(outcome: dict) -> bool:
    return bool(outcome["knobs"].get("share_prefixes"))


def has_passed(outcomes: list[dict]) -> bool:
    with_preambles = [each for each in outcomes if each.get("has_preambles")]
    if with_preambles and not any(map(_shares, with_preambles)):
        return False
    return all(each["trained"] and each["bare"]["outcome"] != "failed" for each in outcomes)


def markdown(report: harness.Report) -> str:
    outcomes = report["outcomes"]
    heads = (
        "workload",
        "method",
        "batching",
        "shares prefixes",
        "cap, MiB",
        "confirmed peak",
        "peak in training",
        "steps",
    )
    cells = ("cap_mib", "confirmed_mib", "trained_mib", "steps")
    rows = []
    for each in outcomes:
        knobs, figures = each["knobs"], (each[cell] for cell in cells)
        settings = knobs["method"], knobs["batching"], "yes" if _shares(each) else "no"
        rows.append((each["workload"], *settings, *figures, each["bare"]["outcome"]))
    trained = sum(each["trained"] for each in outcomes)
    bare = Counter(each["bare"]["outcome"] for each in outcomes)
    return (
        f"{harness.table((*heads, 'bare arguments'), rows)}\n\n{trained} of {len(outcomes)} trained. "
        f"{sum(map(_shares, outcomes))} winners share prefixes. Bare arguments: "
        f"{bare['trained']} trained, {bare['the same']} were the winner's own, {bare['refused']} were refused and "
        f"{bare['failed']} failed. {harness.machine_line(report)}"
    )


def _take_workloads_key() -> list[int] | None:
    """Removes `workloads=` from the command line, whose other keys are the harness's."""
    word = next((word for word in sys.argv if word.startswith("workloads=")), None)
    if word is None:
        return None
    sys.argv.remove(word)
    read = whole_number(0, EMBEDDING, 0)
    try:
        return sorted({read("workloads", item) for item in items("workloads", word.partition("=")[2])})
    except BadInput as error:
        sys.exit(str(error))


if __name__ == "__main__":
    soaked = harness.command_line(functools.partial(run, only=_take_workloads_key()), markdown)["outcomes"]
    sys.exit(not has_passed(soaked))
