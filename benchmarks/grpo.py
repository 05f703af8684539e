"""GRPO under a cap that its script exceeds: autofit against TRL at its best settings that fit.

    python benchmarks/grpo.py [device=cpu|cuda] [short=true] [out=FILE.json]

The script trains adapters on a random Llama, with 8 completions for each long prompt and every other group tied. It
has 8 rows in a micro-batch and no checkpointing. Completions are really generated, and nearly all reach their limit.

Peers. TRL keeps the generation batch, and runs at each power of two as its micro-batch, with checkpointing off and on.
From the largest down, each trains a step in a new process under the cap. The largest that fits with no checkpointing
goes on, and so does its half. So does the largest with checkpointing, if that is larger.

autofit. `tune_trainer` gets the script under the same cap, and trains two steps there, with no OOM to recover from.

Speed. The peers and the winner then take the same steps in turn, in one process with no cap. The update is a whole
step less its calls of `generate`, so it has the rewards, the scoring and the optimizer. TRL is credited with its best
median for each of the two figures, and with its least matrix work. The counts are of one update: see op_counts.py.
On a CPU, TRL's head also scores the prompts, which on a card it does not. The vocabulary is small for that reason.
"""

import contextlib
import functools
import gc
import io
import os
import random
import statistics
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "tests"))

import capped
import harness
import tiny

from autofit.values import GIB, MIB, format_bytes

GENERATIONS = 8
SPEED_TARGET, WORK_TARGET = 3, 0.5
_TOY_CAP_BYTES = {"cpu": 130 * MIB, "cuda": 160 * MIB}
_TOY_SEARCH = {"trials": 2, "checkpointing": "none", "micro_batch": 1, "batching": "flat", "share_prefixes": True}


class Case(NamedTuple):
    shape: dict[str, int]
    prompt: int
    completion: int
    rows: int
    cap_bytes: int
    """On a card, it is for tensors alone."""
    rounds: int


class Setting(NamedTuple):
    micro_batch: int
    checkpoints: bool

    def __str__(self) -> str:
        return f"TRL, micro-batch {self.micro_batch}, checkpointing {'on' if self.checkpoints else 'off'}"


SCRIPT = Setting(micro_batch=8, checkpoints=False)


def case_for(device: str, short: bool) -> Case:
    if device == "cuda":
        shape = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "head_dim": 64}
        shape |= {"num_attention_heads": 32, "num_key_value_heads": 8, "vocab_size": 128256}
        shape |= {"max_position_embeddings": 4096}
        return Case(shape, 2048, 64 if short else 256, rows=32, cap_bytes=16 * GIB, rounds=2 if short else 4)
    shape = {"hidden_size": 256, "intermediate_size": 768, "num_hidden_layers": 1 if short else 3, "head_dim": 64}
    return Case(shape, 384, 48, rows=16, cap_bytes=(440 if short else 600) * MIB, rounds=2 if short else 3)


def rescue(device: str, elsewhere: capped.Elsewhere, folder: str, **fields: Any) -> dict:
    """Have the one line rescue a toy script, for the soak and the GPU check."""
    return elsewhere(_rescue_here, device, folder, fields)


def _rescue_here(device: str, folder: str, fields: dict[str, Any]) -> dict:
    import rollouts

    return rollouts.rescue(device, _TOY_CAP_BYTES[device], folder, _TOY_SEARCH, **fields)


def _trainer(case: Case, device: str, setting: Setting, steps: int = 1) -> Any:
    import peft
    import rollouts
    import torch

    with torch.device(device):
        model = tiny.model(**case.shape)
    return rollouts.build(
        model=model.to(torch.bfloat16) if device == "cuda" else model,
        data=rollouts.prompts(4 * case.rows // GENERATIONS, case.prompt),
        more={"peft_config": peft.LoraConfig(r=16, target_modules="all-linear")},
        device=device,
        per_device_train_batch_size=setting.micro_batch,
        gradient_accumulation_steps=case.rows // setting.micro_batch,
        gradient_checkpointing=setting.checkpoints,
        num_generations=GENERATIONS,
        max_completion_length=case.completion,
        shuffle_dataset=False,  # So that half of each step's groups are tied.
        optim="adamw_torch_fused",
        learning_rate=1e-5,
        bf16=device == "cuda",
        max_steps=steps,
    )


def _cap(case: Case, device: str) -> None:
    """Cap this process, once a toy run has imported and started all that the script needs."""
    toy = case._replace(shape={"num_hidden_layers": 1}, prompt=16, completion=2)
    _trainer(toy, device, SCRIPT).train()
    capped.Cap(case.cap_bytes, device)


def _fits(case: Case, device: str, setting: Setting) -> bool:
    import rollouts

    _cap(case, device)
    return not rollouts.runs_out(lambda: _trainer(case, device, setting))


def _tune(case: Case, device: str, folder: str, trials: int) -> harness.Report:
    import autofit

    _cap(case, device)
    trainer = _trainer(case, device, SCRIPT, steps=2)
    with contextlib.redirect_stderr(io.StringIO()):
        result = autofit.tune_trainer(trainer, out=folder, trials=trials)
    trainer.train()
    return {
        "text": str(result),
        "knobs": result.best.knobs,
        "generation_batch": result.best.rollout.generation_batch,
        "trained": not capped.has_recovered(trainer),
        "environment": result.environment.model_dump(mode="json"),
    }


def _peers(case: Case, fits: Callable[[Setting], bool]) -> list[Setting]:
    sizes = [2**power for power in reversed(range(case.rows.bit_length()))]
    plain = next((rows for rows in sizes if fits(Setting(rows, False))), 0)
    checkpointed = next((rows for rows in sizes if rows > plain and fits(Setting(rows, True))), 0)
    peers = [Setting(plain, False), Setting(plain // 2, False), Setting(checkpointed, True)]
    return [peer for peer in peers if peer.micro_batch]


def _take_step(trainer: Any, read: Callable[[], Counter]) -> dict[str, Counter]:
    """Train one step. Return how far `read` has moved in all of it, and outside `generate`."""
    import transformers

    whole, generating = Counter(), Counter()
    own_generate = transformers.GenerationMixin.generate

    class Meter(transformers.TrainerCallback):
        def on_step_begin(self, *_: Any, **__: Any) -> None:
            whole.subtract(read())

        def on_step_end(self, *_: Any, **__: Any) -> None:
            whole.update(read())

    def generate(*args: Any, **kwargs: Any) -> Any:
        generating.subtract(read())
        output = own_generate(*args, **kwargs)
        generating.update(read())
        return output

    trainer.add_callback(Meter())
    with mock.patch.object(transformers.GenerationMixin, "generate", generate):
        trainer.train()
    assert trainer.state.log_history[0]["frac_reward_zero_std"] == 0.5
    return {"step": whole, "update": whole - generating}


def _race(case: Case, device: str, peers: list[Setting], folder: str) -> dict[str, harness.Report]:
    import torch
    from op_counts import OpCounter

    import autofit

    def clock() -> Counter:
        if device == "cuda":
            torch.cuda.synchronize()
        return Counter(seconds=time.perf_counter())

    def trainer_of(peer: Setting | None) -> Any:
        gc.collect()
        trainer = _trainer(case, device, peer or SCRIPT)
        if peer is None:
            autofit.load(folder).apply(trainer)
        return trainer

    entrants = [None, *peers]
    found: dict[Setting | None, harness.Report] = {}
    for entrant in entrants:  # These steps also warm it up.
        counter = OpCounter(device)
        trainer = trainer_of(entrant)
        with counter.running():
            found[entrant] = dict(_take_step(trainer, counter.counts.copy)["update"]) | {"step": [], "update": []}
    for number in range(case.rounds):
        for entrant in random.Random(number).sample(entrants, len(entrants)):
            for part, spent in _take_step(trainer_of(entrant), clock).items():
                found[entrant][part].append(spent["seconds"])
    return {str(entrant or "autofit"): figures for entrant, figures in found.items()}


@contextlib.contextmanager
def _heap_as_for_a_cap() -> Iterator[None]:
    """A CPU's peak repeats only with a fixed mmap threshold. Workers read it from the environment."""
    import ctypes

    ctypes.CDLL(None).mallopt(-3, 131072)
    with mock.patch.dict(os.environ, MALLOC_MMAP_THRESHOLD_="131072"):
        yield


def measure(device: str, short: bool, folder: Path) -> harness.Report:
    import rollouts  # noqa: F401  Imported once for every fork, and outside any cap.
    import trl.trainer.grpo_trainer  # noqa: F401

    case, run = case_for(device, short), str(folder / "run")

    def under_the_cap(function: Callable[..., Any], *arguments: Any) -> Any:
        return harness.in_child(device, _heap_as_for_a_cap()(function), case, device, *arguments)

    @functools.cache
    def fits(setting: Setting) -> bool:
        try:
            return bool(under_the_cap(_fits, setting))
        except harness.RanOut:
            return False

    harness.say("finding TRL's settings that fit")
    peers = _peers(case, fits)
    harness.say(f"tuning, against {len(peers)} of them")
    tuned = under_the_cap(_tune, run, 2 if short else 3)
    harness.say(tuned.pop("text"))
    entrants = harness.in_child(device, _race, case, device, peers, run)
    return tuned | {"case": case._asdict(), "script_fits": fits(SCRIPT), "entrants": entrants}


def run(device: str, short: bool) -> harness.Report:
    return harness.measure_apart("grpo", device, short)


def markdown(report: harness.Report) -> str:
    case, entrants = report["case"], report["entrants"]
    medians = {
        name: each | {part: statistics.median(each[part]) for part in ("update", "step")}
        for name, each in entrants.items()
    }
    heads = ("who", "update, s", "whole step, s", "matrix work, GFLOP", "kernel calls", "reads")
    rows = [
        (
            name,
            f"{e['update']:.2f}",
            f"{e['step']:.2f}",
            f"{e['matrix_work'] / 1e9:,.1f}",
            e["kernel_calls"],
            e["reads"],
        )
        for name, e in medians.items()
    ]
    winner = " ".join(f"{name}={str(value).lower()}" for name, value in report["knobs"].items())
    lines = [
        f"{case['rows']} completions of up to {case['completion']} tokens on prompts of up to {case['prompt']}, under "
        f"{format_bytes(case['cap_bytes'])}. The script {'FITS' if report['script_fits'] else 'runs out of memory'}, "
        f"and the winner {'trains' if report['trained'] else 'DID NOT TRAIN'} under it: {winner}.\n",
        harness.table(heads, rows) + "\n",
    ]
    ours = medians.pop("autofit")
    if medians:
        over = {part: min(each[part] for each in medians.values()) / ours[part] for part in ("update", "step")}
        work = ours["matrix_work"] / min(each["matrix_work"] for each in medians.values())
        lines += [
            harness.target_line(
                "The update's speed", over["update"], ".2f", f"at least {SPEED_TARGET}", over["update"] >= SPEED_TARGET
            ),
            harness.target_line("Its matrix work", work, ".2f", f"under {WORK_TARGET}", work < WORK_TARGET),
            harness.target_line("The whole step's speed", over["step"], ".2f", "at least 1", over["step"] >= 1),
        ]
    else:
        lines.append("No setting of TRL's fits.")
    return "\n".join([*lines, "", harness.machine_line(report)])


if __name__ == "__main__":
    finished = harness.command_line(run, markdown)
    sys.exit(finished["script_fits"] or not finished["trained"])
