"""Training in a separate process under a memory cap, as a user's own script would. The cap owes nothing to autofit."""

import contextlib
import gc
import multiprocessing
import multiprocessing.forkserver
import os
import re
import resource
import signal
import sys
import tempfile
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from unittest import mock


class Elsewhere:
    seconds = 400

    def __init__(self, device="cpu"):
        self._context = multiprocessing.get_context("forkserver")
        modules = ["transformers.trainer", "transformers.models.llama.modeling_llama", "peft"]
        self._context.set_forkserver_preload(modules + ["bitsandbytes"] * (device == "cpu"))
        variables = {
            "MALLOC_MMAP_THRESHOLD_": "131072",
            "PYTORCH_NVML_BASED_CUDA_CHECK": "1",
            "HF_DEACTIVATE_ASYNC_LOAD": "1",
        }
        with mock.patch.dict(os.environ, variables | ({"CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else {})):
            multiprocessing.forkserver.ensure_running()

    def __call__(self, function, *args, **kwargs):
        with ProcessPoolExecutor(1, mp_context=self._context) as pool:
            pid = pool.submit(os.getpid).result()
            try:
                return pool.submit(function, *args, **kwargs).result(self.seconds)
            except BaseException:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)  # Or leaving the pool would wait for it.
                raise


def _status(field):
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024


class Cap:
    """On a CPU: what training adds to the idle interpreter. On CUDA: all that the process holds on the card."""

    def __init__(self, memory_bytes, device, context_bytes=0):
        import torch

        self._cuda, self._context_bytes = torch.cuda if device == "cuda" else None, context_bytes
        warnings.simplefilter("ignore")
        torch.backends.mkldnn.enabled = False
        gc.freeze()
        toy = {"model_type": "llama", "hidden_size": 64, "intermediate_size": 256, "num_hidden_layers": 1}
        toy |= {"num_attention_heads": 2, "vocab_size": 256}
        _plain_trainer(toy, {"use_cpu": device == "cpu", "per_device_train_batch_size": 2}, 64, 2).train()
        gc.collect()
        if self._cuda:
            self._cuda.empty_cache()
            self._cuda.set_per_process_memory_fraction((memory_bytes - context_bytes) / self._cuda.mem_get_info()[1])
        else:
            self._idle = _status("VmRSS")
            resource.setrlimit(resource.RLIMIT_DATA, (_status("VmData") + memory_bytes, resource.RLIM_INFINITY))
        self.reset_peak()

    def reset_peak(self):
        self._cuda.reset_peak_memory_stats() if self._cuda else Path("/proc/self/clear_refs").write_text("5")

    def peak(self):
        """Allocated memory, on CUDA."""
        return self._cuda.max_memory_allocated() if self._cuda else _status("VmHWM") - self._idle

    def train(self, build_trainer):
        """Returns what happened, step by step."""
        from transformers import TrainerCallback

        cap, report = self, {"peaks": [], "rows": [], "active": [], "ran_out": False}

        class Watch(TrainerCallback):
            def on_step_begin(self, *_, **__):
                report["rows"].append(0)

            def on_pre_optimizer_step(self, *_, model, **__):
                names = (name for name, parameter in model.named_parameters() if parameter.grad is not None)
                report["active"].append({int(n[1]) for name in names if (n := re.search(r"layers\.(\d+)\.", name))})

            def on_step_end(self, *_, **__):
                report["peaks"].append(cap.peak())
                cap.reset_peak()

        def count_rows(model, inputs, *rest):
            report["rows"][-1] += len(inputs["input_ids"])
            return training_step(model, inputs, *rest)

        try:
            trainer = build_trainer()
            trainer.add_callback(Watch())
            training_step, trainer.training_step = trainer.training_step, count_rows
            report["loss"] = trainer.train().training_loss
            report["ran_out"] = has_recovered(trainer)
        except (RuntimeError, MemoryError) as error:
            resource.setrlimit(resource.RLIMIT_DATA, (resource.RLIM_INFINITY, resource.RLIM_INFINITY))
            if not isinstance(error, MemoryError) and not re.search("allocate memory|out of memory", str(error)):
                raise
            report["ran_out"] = True
        return report


def has_recovered(trainer):
    """A run that met an OOM goes on, and would hide a wrong "fits"."""
    return "oom_recoveries" in trainer.state.log_history[-1]


QUIET = {"report_to": "none", "save_strategy": "no", "disable_tqdm": True, "logging_strategy": "no"}


def rows(count, seq, target_seq=None, vocabulary=250):
    import torch

    def row():
        ids = torch.randint(5, vocabulary, (seq,))
        labels = torch.randint(5, vocabulary, (target_seq,)) if target_seq else ids
        return {"input_ids": ids, "attention_mask": torch.ones_like(ids), "labels": labels}

    return [row() for _ in range(count)]


def _plain_trainer(config, fields, seq, steps, target_seq=None, callbacks=(), loading=None):
    import transformers

    auto = transformers.AutoModelForSeq2SeqLM if target_seq else transformers.AutoModelForCausalLM
    model = auto.from_config(transformers.AutoConfig.for_model(**config), **loading or {})
    args = transformers.TrainingArguments(output_dir=tempfile.gettempdir(), max_steps=steps, **QUIET, **fields)
    batch = args.per_device_train_batch_size * args.gradient_accumulation_steps
    data = rows(batch * min(steps, 4), seq, target_seq)
    return transformers.Trainer(model=model, args=args, train_dataset=data, callbacks=list(callbacks))


def train_plain(memory_bytes, config, fields, seq, steps=3, target_seq=None, loading=None, padding=0):
    def build():
        trainer = _plain_trainer(config, fields, seq, steps, target_seq, (), loading)
        for row in trainer.train_dataset:
            row["attention_mask"][seq - padding :] = 0
        return trainer

    return Cap(memory_bytes, "cpu").train(build) | {"used_autofit": "autofit" in sys.modules}


def train_with_lisa_that_keeps_state(memory_bytes, config, fields, seq, steps, interval):
    """LISA as it is usually written: layers are frozen and thawed, and the optimizer is left alone."""
    import random

    from transformers import TrainerCallback

    class KeepsState(TrainerCallback):
        def on_step_begin(self, args, state, control, model, **_):
            if state.global_step % interval == 0:
                drawn = random.Random(state.global_step).sample(range(len(model.model.layers)), 2)
                for index, layer in enumerate(model.model.layers):
                    layer.requires_grad_(index in drawn)

    return Cap(memory_bytes, "cpu").train(lambda: _plain_trainer(config, fields, seq, steps, None, [KeepsState()]))


def train_winner(memory_bytes, folder, steps):
    import autofit
    import autofit.trainers.user_run

    result = autofit.load(folder)
    workload = result.workload
    cap = Cap(memory_bytes, result.environment.device, result.best.context_bytes + result.best.paged_bytes)
    data = rows(workload.effective_batch * min(steps, 4), workload.seq, workload.target_seq)
    fields = {"output_dir": tempfile.gettempdir(), "max_steps": steps, **QUIET}
    return cap.train(lambda: result.trainer(weights="random", train_dataset=data, **fields))


def train_as_pasted(memory_bytes, printed, folder, dataset=None, **fields):
    """Runs the code at the end of a search's output. `fields` are those that a user would add to it."""
    import autofit
    import autofit.models.weights
    import autofit.trainers.user_run

    os.chdir(folder)
    code, _, rest = printed[printed.index("import autofit\n") :].partition("trainer.train()")
    assert all(line.startswith("#") for line in rest.strip().splitlines())
    code = code.replace("result.trainer(", "result.trainer(**fields,")
    result = eval(re.search(r"autofit\.load\(.*\)", code)[0])
    autofit.models.weights.build_skeleton(result.workload)  # Imports are the idle interpreter's.
    if result.workload.trainer == "trl":
        from trl import SFTTrainer  # noqa: F401
    scope = {"dataset": dataset, "fields": QUIET | fields}

    def build():
        exec(code, scope)
        return scope["trainer"]

    device = result.environment.device
    return Cap(memory_bytes, device, result.best.context_bytes + result.best.paged_bytes).train(build)


def train_bare_arguments(memory_bytes, folder, setting, weights=None, dataset=None, **fields):
    """Trains `training_arguments()` in a stock Trainer, on a model that stock transformers and peft make.

    `setting` is the trial behind those arguments. Of autofit, only the rows, LISA's callback and the names of
    the heads that QLoRA leaves unquantized take part. `weights` is a folder of them, which QLoRA needs.
    """
    import peft
    import transformers

    import autofit
    import autofit.trainers.user_run
    from autofit.models.weights import build_skeleton
    from autofit.techniques.quantization import skipped_modules
    from autofit.trainers.searched_data import searched_data

    os.chdir(Path(folder).parent)
    result = autofit.load(folder)
    workload, candidate, device = result.workload, setting.candidate, result.environment.device
    heads = skipped_modules(build_skeleton(workload), workload)  # Here, as imports are the idle interpreter's.
    trainer_class = getattr(transformers, workload.task_type.trainer_class)
    if workload.trainer == "trl":
        from trl import SFTTrainer as trainer_class
    data = {} if dataset is None else {"train_dataset": dataset}
    if "eval_dataset" in fields:
        data["eval_dataset"] = fields.pop("eval_dataset")

    def build():
        auto = getattr(transformers, workload.auto_class)
        if candidate.method == "qlora":
            four_bits = transformers.BitsAndBytesConfig(
                load_in_4bit=True, bnb_4bit_quant_type="nf4", llm_int8_skip_modules=heads
            )
            model = auto.from_pretrained(weights, quantization_config=four_bits, device_map={"": device})
            for module in model.modules():  # On some CPUs, bitsandbytes cannot train again after an evaluation.
                if hasattr(module, "support_avx512bf16_for_cpu"):
                    module.support_avx512bf16_for_cpu = False
        else:
            model = auto.from_config(transformers.AutoConfig.from_pretrained(workload.location))
        if candidate.has_adapters:
            task = {"seq2seq": "SEQ_2_SEQ_LM", "classification": "SEQ_CLS", "causal-lm": "CAUSAL_LM"}.get(workload.task)
            adapters = peft.LoraConfig(r=workload.lora_r, target_modules="all-linear", task_type=task)
            model = peft.get_peft_model(model, adapters)
        callbacks = [autofit.LisaCallback(candidate.lisa_layers)] if candidate.lisa_layers else []
        args = result.training_arguments(output_dir="bare", **QUIET | fields)
        return trainer_class(
            model, args=args, callbacks=callbacks, **searched_data(workload, model.config, data) | data
        )

    return Cap(memory_bytes, device, setting.context_bytes + setting.paged_bytes).train(build)
