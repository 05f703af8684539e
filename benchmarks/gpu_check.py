"""Everything that only a GPU can prove, offline, with its figures in one file.

    python benchmarks/gpu_check.py [device=cuda|cpu] [out=gpu-check.json] [only=NAME,...]

With device=cpu it runs at toy size, so that CI keeps it working. That says nothing about a GPU.
It writes the file after each check, and in the first after each trial and training step.
It goes on after a failure, and exits 1 unless every check passed.
"""

import contextlib
import functools
import json
import os
import signal
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from pathlib import Path

os.environ["HF_HUB_OFFLINE"] = "1"
sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "tests"))

import capped
import device_contract
import headline
import own_script
import tiny

from autofit.api.search import search_in
from autofit.knobs.candidate import Candidate
from autofit.knobs.request import read_request
from autofit.predict.cards import gpu_like
from autofit.predict.predictor import predict
from autofit.predict.tracer import Tracer
from autofit.records.ranking import is_sure_fit
from autofit.records.trial import Trial
from autofit.result import Result
from autofit.runner.local import LocalRunner
from autofit.values import GIB, MIB
from autofit.workload.facts import SearchContext
from autofit.workload.settings import resolve_workload

SECONDS = {"cuda": 555, "cpu": 1800}
"""Whatever is running then is stopped. On a card, that leaves time within 10 minutes to install the wheels first."""


class OutOfTime(BaseException):
    pass


def stop(*_: object) -> None:
    raise OutOfTime


class Checks:
    def __init__(self, device: str, scratch: Path, runner: LocalRunner) -> None:
        self.device, self.runner, self.scratch = device, runner, scratch
        self.on_cuda = device == "cuda"
        self.elsewhere = capped.Elsewhere(device)
        if self.on_cuda:
            self.settings = {"model": "llama-3.2-1b", "seq": 2048, "batch": 8, "memory": 8 * GIB}
        else:
            self.settings = {"model": tiny.folder(scratch, **tiny.DEEP), "seq": 256, "batch": 8, "memory": 80 * MIB}
        self.settings |= {"device": device, "weights": "random"}
        self.found = runner.probe(resolve_workload(read_request(self.settings).settings))
        half = "bf16" if self.found.device.supports_bf16 else "fp16"
        self.precision = {"dtype": half, "autocast": half} if self.on_cuda else {}

    def screen(
        self, memory: int | None = None, allow_spill: bool = False, kind: str = "screen", **knobs: object
    ) -> Trial:
        """Of LoRA at one row, fully checkpointed, with the chunked loss, unless the knobs say otherwise."""
        facts = {"workload": self.found.workload, "model": self.found.model, "device": self.found.device}
        context = SearchContext(**facts, budget_bytes=memory or self.settings["memory"], allow_spill=allow_spill)
        lean = {"method": "lora", "adapter_dtype": "fp32", "accumulation": 8, "loss": "chunked", **self.precision}
        lean |= {"checkpointing": "non-reentrant", "checkpoint_layers": "all"}
        return self.runner.measure(context, Candidate(**lean | knobs), kind)

    def search(self, name: str, **more: object) -> Result:
        request = read_request(self.settings | more | {"out": self.scratch / name})
        return search_in(self.runner, request, resolve_workload(request.settings), time.monotonic())

    def contract(self) -> dict:
        for check in device_contract.CHECKS:
            self.elsewhere(check, self.device)
        return {"held": [check.__name__ for check in device_contract.CHECKS]}

    def ooms(self) -> dict:
        before, worker = self.screen(), self.runner.worker_pid
        too_much = {"micro_batch": 8, "accumulation": 1, "checkpointing": "none", "checkpoint_layers": None}
        outcomes = [self.screen(**too_much).outcome for _ in range(5)]
        after = self.screen()
        assert outcomes == ["oom"] * 5, outcomes
        assert before.fits and after.fits, (before, after)
        assert self.runner.worker_pid == worker, "the worker was replaced, so its reset was not clean"
        return {"before": figures(before), "after": figures(after)}

    def search_and_train(self) -> dict:
        limit = {"time": "75s", "compile": False} if self.on_cuda else {"trials": 3}
        result = self.search("lora", strategy="lora", **limit)
        run = self.elsewhere(capped.train_winner, self.settings["memory"], result.folder, steps=3)
        reported = result.best.peak_allocated_bytes
        assert not run["ran_out"] and run["rows"] == [8] * 3, run
        assert abs(max(run["peaks"]) - reported) <= max(0.05 * reported, 10 * MIB), (run["peaks"], reported)
        return {"trials": [figures(trial) for trial in result.trials], "allocated_in_training": max(run["peaks"])}

    def qlora(self) -> dict:
        plain, quantized = self.screen(), self.screen(method="qlora", upcast=False, double_quant=True)
        assert quantized.fits, quantized
        assert quantized.breakdown.weights_bytes < 0.7 * plain.breakdown.weights_bytes
        return {"lora": figures(plain), "qlora": figures(quantized)}

    def paged_state(self) -> dict:
        lisa = {"method": "lisa", "lisa_layers": 2, "adapter_dtype": None, "dtype": self.trainable_dtype}
        unpaged = self.screen(self.roomy, **lisa, optim="adamw_bnb_8bit", kind="confirmation")
        paged = self.screen(self.roomy, **lisa, optim="paged_adamw_8bit", kind="confirmation")
        spilled = self.screen(self.roomy, allow_spill=True, **lisa, optim="paged_adamw_8bit")
        assert unpaged.fits and paged.fits and spilled.fits, (unpaged, paged, spilled)
        assert (paged.paged_bytes > 0) == (spilled.spilled_bytes > 0) == self.on_cuda
        # The same state, wherever it lives. It would be more if LISA's draws had asked for new paged memory.
        assert abs(paged.needed_bytes - unpaged.needed_bytes) <= max(0.05 * unpaged.needed_bytes, 10 * MIB)
        return {"unpaged": figures(unpaged), "paged": figures(paged), "allow_spill": figures(spilled)}

    @property
    def trainable_dtype(self) -> str:
        return "bf16" if self.precision.get("dtype") == "bf16" else "fp32"

    @property
    def roomy(self) -> int:
        return min(2 * self.settings["memory"], int(0.9 * self.found.device.available_bytes))

    def lisa_stays_flat(self) -> dict:
        pins = tiny.ONE_CANDIDATE | self.precision | {"dtype": self.trainable_dtype, "method": "lisa", "lisa_layers": 2}
        pins |= {"compile": False, "allocator": "default", "kernels": "stock", "memory": self.roomy}
        result = self.search("lisa", **pins, seq=128, batch=1, lisa_interval=2)
        run = self.elsewhere(capped.train_winner, self.roomy, result.folder, steps=40)
        assert not run["ran_out"]
        peaks = [max(run["peaks"][step : step + 2]) for step in range(0, 40, 2)]
        assert max(peaks) - min(peaks) <= max(0.02 * min(peaks), 3 * MIB), peaks
        return {"peak_of_each_draw": peaks}

    def extras(self) -> dict:
        """Each must run, and pass the trial's own audit. torch.compile takes minutes, so it has a check of its own."""
        facts = self.found.device
        wanted = {"offload": True, "allocator": "expandable"} if self.on_cuda else {"checkpointing": "reentrant"}
        wanted |= {"attention": "flash_attention_2"} if "flash-attn" in facts.packages else {}
        trials = {knob: self.screen(**{knob: value}) for knob, value in wanted.items()}
        trials |= {"kernels": self.screen(kernels="liger", loss="standard")} if "liger-kernel" in facts.packages else {}
        assert all(trial.fits for trial in trials.values()), trials
        return {knob: figures(trial) for knob, trial in trials.items()}

    def predictions(self) -> dict:
        """Cases that no published measurement covers. A prediction may miss, but not by calling an OOM a sure fit."""
        plain = {"checkpointing": "none", "checkpoint_layers": None}
        cases = {
            "LISA on adapters": {"method": "lisa-lora", "lisa_layers": 2, "checkpoint_layers": 4},
            "a padded step": {"micro_batch": 4, "accumulation": 2, "checkpoint_layers": 12 if self.on_cuda else 5},
            "near the budget": plain,
            "over the budget": plain | {"loss": "standard"},
        }
        if self.on_cuda:
            cases["offload"] = {"offload": True}
            cases["fp16 autocast"] = {"dtype": "fp16", "autocast": "fp16"}
        rows = {}
        for name, knobs in cases.items():
            trial = self.screen(**knobs)
            gpu = gpu_like(self.found.device)
            guess = predict(Tracer(self.found.workload), trial.candidate, gpu, self.settings["memory"])
            assert trial.fits or trial.ran_out, trial
            assert trial.fits or not (self.on_cuda and is_sure_fit(guess)), (trial, guess)
            rows[name] = {"measured": figures(trial), "predicted": figures(guess)}
        return rows

    def tune(self) -> dict:
        return self._tuned(is_sft=False)

    def tune_sft(self) -> dict:
        return self._tuned(is_sft=True)

    def _tuned(self, is_sft: bool) -> dict:
        memory = 12 * GIB if self.on_cuda else 200 * MIB
        run = self.elsewhere(own_script.tuned, self.found.workload, self.found.device, memory, self.scratch, is_sft)
        assert run["weights_are_as_before"] and not run["after"]["ran_out"] and run["after"]["rows"] == [32] * 2, run
        assert not run["before_fitted"] and run["allocated_during_trials"] < 64 * MIB, run
        return run

    def tune_dpo(self) -> dict:
        import pairs_and_images

        row = pairs_and_images.rescue(
            "dpo-lora", self.device, self.elsewhere, str(self.scratch / "dpo"), 2, max_steps=3
        )
        assert row["rescued"], row
        return row

    def compile(self) -> dict:
        trial = self.screen(8 * GIB, compile="regional")  # On a CPU, the compiler counts against the cap too.
        assert trial.fits and trial.compile_seconds > 0, trial
        return figures(trial)

    def planned_steps(self) -> dict:
        import planned_steps

        report = planned_steps.run(self.device, short=True)
        assert all(row["trained"] for row in report["rows"]), report
        return report

    def lean_step(self) -> dict:
        """Each saving's speed and peak, beside stock's and Liger's."""
        import lean_step

        report = lean_step.run(self.device, short=True)
        assert all(row["peak_bytes"] for row in report["rows"]), report
        return report

    def peers(self) -> dict:
        import peers

        return peers.run(self.device, short=True)

    def repeats(self) -> dict:
        import repeats

        return repeats.run(self.device, short=True)


DEFAULT = ("headline", "planned_steps", "lean_step", "contract", "ooms", "qlora", "extras")
LONGER = ("predictions", "search_and_train", "paged_state", "lisa_stays_flat", "tune", "tune_sft", "tune_dpo")
LONGER += ("repeats", "peers")
"""On a card, these would not end within the limit after the others. They run when named, and at toy size."""


def figures(trial: Trial) -> dict:
    return trial.model_dump(mode="json", exclude_defaults=True)


def attempt(check: Callable[[], dict], deadline: float) -> dict:
    started = time.monotonic()
    signal.signal(signal.SIGALRM, stop)
    try:
        if started >= deadline:
            raise OutOfTime
        signal.setitimer(signal.ITIMER_REAL, deadline - started)
        outcome = {"status": "passed", **check()}
    except OutOfTime:
        outcome = {"status": "not finished: out of time"}
    except Exception:
        traceback.print_exc()
        outcome = {"status": "failed", "error": traceback.format_exc()}
    signal.setitimer(signal.ITIMER_REAL, 0)
    return outcome | {"seconds": round(time.monotonic() - started, 1)}


class Report:
    """The file of figures. Each change replaces it in one step, so a run that is cut off leaves a whole one."""

    def __init__(self, file: Path) -> None:
        self.file, self.environment, self.checks = file, {}, {}

    def add(self, check: str, **found: object) -> None:
        self.environment = found.pop("environment", self.environment)
        self.checks.setdefault(check, {}).update(found)
        partial = self.file.with_name(f"{self.file.name}.partial")
        partial.write_text(json.dumps({"environment": self.environment, "checks": self.checks}, indent=1))
        partial.replace(self.file)


def main(arguments: list[str]) -> int:
    given, started = dict(argument.partition("=")[::2] for argument in arguments), time.monotonic()
    device, report = given.get("device", "cuda"), Report(Path(given.get("out", "gpu-check.json")))
    names = given["only"].split(",") if "only" in given else (*DEFAULT, *LONGER * (device == "cpu"))
    known = (*DEFAULT, *LONGER, "compile")
    if device not in SECONDS or set(given) - {"device", "out", "only"} or set(names) - set(known):
        sys.exit(f"Give device=cuda or cpu, out=FILE, and only= with any of {','.join(known)}.")
    with tempfile.TemporaryDirectory() as scratch, contextlib.ExitStack() as stack:

        @functools.cache
        def checks() -> Checks:  # Not sooner: the headline has the machine to itself, as a user's command would.
            return Checks(device, Path(scratch), stack.enter_context(LocalRunner(device)))

        def run(name: str) -> dict:
            if name == "headline":
                return headline.run(device, Path(scratch), functools.partial(report.add, name))
            report.add(name, environment=checks().found.environment.model_dump())
            return getattr(checks(), name)()

        for name in names:
            report.add(name, status="not finished: cut off")
            outcome = attempt(functools.partial(run, name), started + SECONDS[device])
            report.add(name, **outcome)
            print(f"{name}: {outcome['status']} ({outcome['seconds']} s)", flush=True)
    print(f"Figures: {report.file}")
    return int(any(outcome["status"] != "passed" for outcome in report.checks.values()))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
