"""The checks of gpu_check.py, which starts this file as a process and ends it when its time is up."""

import contextlib
import functools
import os
import sys
import time
import traceback
from collections.abc import Callable
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "tests"))

import capped
import device_contract
import distinct_tokens
import embedders
import gpu_check
import gpu_report
import headline
import lean_step
import own_script
import peers
import pinned_memory
import recovery
import repeats
import tiny

from autofit.api.search import search_in
from autofit.predict.cards import gpu_like
from autofit.predict.planning.predictor import predict
from autofit.predict.tracing.tracer import Tracer
from autofit.records.ranking import is_sure_fit
from autofit.records.trial import Trial
from autofit.result import Result
from autofit.runner.local import LocalRunner
from autofit.spec.facts import SearchContext
from autofit.spec.knobs.candidate import Candidate
from autofit.spec.knobs.request import read_request
from autofit.spec.settings import resolve_workload
from autofit.values import GIB, MIB
from autofit.worker.server import die_with


class Checks:
    """The cheap checks. They share a small model, and one runner's imports."""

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
        return self.runner.measure(self.context(memory, allow_spill), self.candidate(**knobs), kind)

    def context(self, memory: int | None = None, allow_spill: bool = False) -> SearchContext:
        return SearchContext(
            workload=self.found.workload,
            model=self.found.model,
            device=self.found.device,
            budget_bytes=memory or self.settings["memory"],
            allow_spill=allow_spill,
        )

    def candidate(self, **knobs: object) -> Candidate:
        """Return LoRA at one row, fully checkpointed, with the chunked loss, unless the knobs say otherwise."""
        lean = {"method": "lora", "adapter_dtype": "fp32", "accumulation": 8, "loss": "chunked", **self.precision}
        lean |= {"checkpointing": "non-reentrant", "checkpoint_layers": "all"}
        return Candidate(**lean | knobs)

    def search(self, name: str, **more: object) -> Result:
        request = read_request(self.settings | more | {"out": self.scratch / name})
        return search_in(self.runner, request, resolve_workload(request.settings), time.monotonic())

    def contract(self) -> dict:
        for check in device_contract.CHECKS:
            self.elsewhere(check, self.device)
        return {"held": [check.__name__ for check in device_contract.CHECKS]}

    def pinned_memory(self) -> dict:
        # Three rows, so that torch rounds their blocks up.
        candidate = self.candidate(offload=True, micro_batch=3, loss="standard")
        found = self.elsewhere(pinned_memory.measure, self.context(), candidate)
        assert abs(found["pinned_bytes"] - found["estimated_bytes"]) <= MIB, found
        assert found["left_after_release_bytes"] <= MIB, found
        assert found["refusal"]["outcome"] != "oom", found
        return found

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
        wanted |= {"recompute": "except-attention"}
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
        folder = self.scratch / ("tune_sft" if is_sft else "tune")
        run = self.elsewhere(own_script.tuned, self.found.workload, self.found.device, memory, folder, is_sft)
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

    def tune_grpo(self) -> dict:
        import grpo

        row = grpo.rescue(self.device, self.elsewhere, str(self.scratch / "grpo"), max_steps=3)
        assert row["rescued"], row
        return row

    def tune_embedding(self) -> dict:
        if not embedders.is_installed():
            print("tune_embedding is skipped, as sentence-transformers is not installed.")
            return {"skipped": "sentence-transformers is not installed"}
        tuning = {"out": self.scratch / "embedding", **embedders.QUICK_SEARCH}
        row = embedders.rescue(self.device, self.elsewhere, tuning, max_steps=3)
        assert row["rescued"], row
        return row

    def compile(self) -> dict:
        trial = self.screen(8 * GIB, compile="regional")  # On a CPU, the compiler counts against the cap too.
        assert trial.fits and trial.compile_seconds > 0, trial
        return figures(trial)


def check_distinct_tokens(device: str) -> dict:
    """Time and count rows of mixed length on shared documents, and train the winner under its cap."""
    report = distinct_tokens.run(device, short=True, cases=distinct_tokens.chosen_cases(device, short=True))
    assert not distinct_tokens.failures(report), report
    return report


def check_lean_step(device: str) -> dict:
    """Measure each saving's speed and peak, beside stock's and Liger's."""
    report = lean_step.run(device, short=True)
    assert all(row["peak_bytes"] for row in report["rows"]), report
    return report


def check_recovery(device: str) -> dict:
    """Meet each surprise under a real cap, and end at the weights of a run that had none."""
    report = recovery.run(device, short=True, runs=recovery.chosen_runs(device, short=True))
    assert not recovery.failures(report), report
    return report


BENCHMARKS = {
    "lean_step": check_lean_step,
    "distinct_tokens": check_distinct_tokens,
    "recovery": check_recovery,
    "repeats": functools.partial(repeats.run, short=True),
    "peers": functools.partial(peers.run, short=True),
}
"""Each starts its own processes, and names its environment in its figures."""


def figures(trial: Trial) -> dict:
    return trial.model_dump(mode="json", exclude_defaults=True)


def attempt(check: Callable[[], dict]) -> dict:
    started = time.monotonic()
    try:
        outcome = {**check(), "status": "passed"}
    except Exception:
        traceback.print_exc()
        outcome = {"status": "failed", "error": traceback.format_exc()}
    return outcome | {"seconds": round(time.monotonic() - started, 1)}


def main(call: gpu_report.Call, device: str, work: Path) -> None:
    with contextlib.ExitStack() as stack:

        @functools.cache
        def cheap_checks() -> Checks:
            runner = stack.enter_context(LocalRunner(device))
            stack.enter_context(runner.working_in(work))  # It keeps workers.log for the trials outside any search.
            checks = Checks(device, work, runner)
            call.add(environment=checks.found.environment.model_dump())
            return checks

        def run(name: str) -> dict:
            if name == "headline":
                return headline.run(device, work, functools.partial(call.add_to_check, name))
            if name in BENCHMARKS:
                return BENCHMARKS[name](device)
            return getattr(cheap_checks(), name)()

        for name in call.checks:
            call.add_to_check(name, status=gpu_check.RUNNING)
            outcome = attempt(functools.partial(run, name))
            call.add_to_check(name, **outcome)
            print(f"{name}: {outcome['status']} ({outcome['seconds']} s)")


if __name__ == "__main__":
    die_with(os.getppid())
    report_folder, call_name, device_kind, work_folder = sys.argv[1:]
    main(gpu_report.Call(Path(report_folder), call_name), device_kind, Path(work_folder))
