"""GRPO and RLOO trainers on a tiny model, and winners for them that no search has found."""

import contextlib
import gc
import io
import tempfile
import warnings
from unittest import mock

import capped
import datasets
import tiny
import torch
import transformers
import trl
from capped import QUIET

import autofit
from autofit.devices.out_of_memory import find_in_error
from autofit.spec.dynamic_batching import DynamicBatching
from autofit.spec.knobs import Candidate
from autofit.spec.workload import ScriptFacts, Workload
from autofit.step.users_code import users_code_in
from autofit.trainers.builder import KeptSplit, builder_for
from autofit.trainers.user_run import equip_users_trainer

SMALL = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "head_dim": 8}
MEDIUM = {"hidden_size": 64, "intermediate_size": 2048, "num_hidden_layers": 2}
"""Its activations, about 100 MiB for 8 rows of 200 tokens, decide what fits."""
SHARED = {"batching": "flat", "share_prefixes": True, "micro_tokens": 60}
TIMES = ("step_time", "train_runtime", "train_samples_per_second", "train_steps_per_second", "total_flos")


class Reward:
    """Ties the groups of every other prompt, and counts the completions that it is asked about."""

    __name__ = "reward"

    def __init__(self):
        self.asked = 0

    def __call__(self, completion_ids, is_tied, **_):
        self.asked += len(completion_ids)
        return [1.0 if tied else float(sum(ids) % 5) for ids, tied in zip(completion_ids, is_tied, strict=True)]


def prompts(count=24, longest=20):
    texts = [tiny.words(longest - 3 * number % 11, first=7 * number) for number in range(count)]
    return datasets.Dataset.from_dict({"prompt": texts, "is_tied": [number % 2 == 1 for number in range(count)]})


def build(name="GRPO", model=None, data=None, kind=None, more=None, device="cpu", **fields):
    warnings.simplefilter("ignore")
    usual = {"optim": "sgd", "learning_rate": 0.05, "weight_decay": 0.01, "max_steps": 10, "bf16": False}
    usual |= {"logging_strategy": "steps", "logging_steps": 1, "gradient_checkpointing": False}
    usual |= {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 2, "num_generations": 4}
    usual |= {"max_completion_length": 8, "beta": 0.0, "output_dir": tempfile.mkdtemp()}
    args = getattr(trl, f"{name}Config")(use_cpu=device == "cpu", **QUIET | usual | fields)
    model = model or tiny.model(**SMALL)
    if args.beta and not (more or {}).get("peft_config"):  # TRL loads its reference by name.
        model.save_pretrained(args.output_dir)
        model.config._name_or_path = args.output_dir
    parts = {"reward_funcs": Reward(), "processing_class": tiny.tokenizer(), "train_dataset": data or prompts()}
    trainer = (kind or getattr(trl, f"{name}Trainer"))(model, args=args, **parts | (more or {}))
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer


@contextlib.contextmanager
def fixed_completions():
    """Completions depend on the random state alone, and not on the weights. Some end, and some reach the limit."""

    def generate(model, input_ids, generation_config, **_):
        shape = (len(input_ids), generation_config.max_new_tokens)
        completions = torch.randint(7, 300, shape).masked_fill(torch.rand(shape) < 0.15, 2)
        return torch.cat([input_ids, completions], dim=1)

    with mock.patch.object(transformers.GenerationMixin, "generate", generate):
        yield


class StandInEngine:
    """Answers as TRL's wrapper of vLLM does, with random completions. It shows nothing of vLLM itself."""

    return_sampling_mask = False

    def sync_weights(self):
        pass

    def sleep(self):
        pass

    def generate(self, prompts, **_):
        completions = [torch.randint(7, 300, (int(torch.randint(2, 9, ())),)).tolist() for _ in prompts]
        return prompts, completions, [[[-5.7]] * len(each) for each in completions], None, None


def with_stand_in_engine(trainer, mode="server"):
    for owner in (trainer, trainer.args):
        vars(owner).update(use_vllm=True, vllm_mode=mode)
    vars(trainer).update(vllm_generation=StandInEngine(), _last_loaded_step=-1)
    return trainer


def tuned(trainer, seq=28, rollout=None, **knobs):
    """Give the trainer these knobs as a winner, as if a search had cleared them and the usual fallbacks."""
    args, own_code = trainer.args, users_code_in(trainer)
    split = KeptSplit(args.per_device_train_batch_size, args.gradient_accumulation_steps)
    rows = split.micro_batch * split.accumulation
    script = ScriptFacts(trainer_class="GRPOTrainer", is_built=True, users_code=own_code, kept_micro_batch=split[0])
    sizes = {"seq": seq, "effective_batch": rows * args.world_size, "processes": args.world_size}
    workload = Workload(model="tiny", task="causal-lm", objective="grpo", trainer="trl", script=script, **sizes)
    layers = trainer.model.config.num_hidden_layers
    micro_batch = knobs.pop("micro_batch", split.micro_batch)
    budgets = [(0, 4 * (knobs.get("micro_tokens") or seq))]
    batching = DynamicBatching(budgets=budgets, spare_sizes=[0.1], safest_depth=layers, longest=seq, floor_tokens=50)
    builder = builder_for(
        workload=workload,
        candidate=Candidate(micro_batch=micro_batch, accumulation=rows // micro_batch, optim=args.optim.value, **knobs),
        device="cpu",
        layers=layers,
        kept_split=split,
        rollout=rollout,
        dynamic_batching=batching if "batching" in knobs else None,
        fallbacks=("checkpointing", "gradient_caching") if own_code else ("split", "checkpointing"),
    )
    equip_users_trainer(builder, trainer)
    return trainer


def outcome(trainer, **keywords):
    """Train, and return the weights and the logs, less the times."""
    trainer.train(**keywords)
    weights = torch.cat([weight.detach().flatten() for weight in trainer.model.state_dict().values()])
    history = trainer.state.log_history
    return weights.numpy(), [
        {
            name: value
            for name, value in logs.items()
            if name not in TIMES and "_per_second" not in name and "runtime" not in name
        }
        for logs in history
    ]


def runs_out(new_trainer):
    """Train, and return whether that ended in an OOM."""
    try:
        new_trainer().train()
    except Exception as error:
        if find_in_error(error) is None:
            raise
        return True
    finally:
        gc.collect()
    return False


class KeepGradient(transformers.TrainerCallback):
    """Keeps every 97th entry of the first step's, which takes next to nothing of a cap."""

    def on_pre_optimizer_step(self, args, state, control, model, **_):
        if not state.global_step:
            self.entries = torch.cat([weight.grad.flatten()[::97] for weight in model.parameters()]).cpu()


def rescue(device, cap_bytes, folder, settings, **fields):
    """Run a toy script with no cap, under the cap, and under it with the one line. Call it in a process of its own."""

    def new_trainer(**more):
        sizes = {"per_device_train_batch_size": 8, "gradient_accumulation_steps": 1, "max_grad_norm": 0}
        return build(data=prompts(16, 200), device=device, model=tiny.model(**MEDIUM), **sizes | fields | more)

    theirs, ours = KeepGradient(), KeepGradient()
    original = new_trainer(max_steps=1, more={"callbacks": [theirs]})
    original.train()
    del original
    cap = capped.Cap(cap_bytes, device)
    untuned_ran_out = runs_out(lambda: new_trainer(max_steps=1))
    gc.collect()

    trainer = new_trainer()
    with contextlib.redirect_stderr(io.StringIO()):
        result = autofit.tune_trainer(trainer, out=folder, **settings)
    asked_by_trials = trainer.reward_funcs[0].asked
    trainer.add_callback(ours)
    cap.reset_peak()
    trainer.train()
    apart = float((ours.entries - theirs.entries).norm() / theirs.entries.norm())
    is_same_run = apart < 1e-4 and not (asked_by_trials or capped.has_recovered(trainer))
    return {
        "knobs": result.best.knobs,
        "environment": result.environment.model_dump(),
        "cap_mib": cap_bytes // tiny.MIB,
        "confirmed_mib": round(result.best.peak_bytes / tiny.MIB),
        "trained_mib": round(cap.peak() / tiny.MIB),
        "steps": trainer.state.global_step,
        "gradient_difference": apart,
        "untuned_ran_out": untuned_ran_out,
        "rescued": untuned_ran_out and is_same_run,
    }
