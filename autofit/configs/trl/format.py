"""The config of `trl sft`, `trl dpo` or `trl reward`, as TRL 1.20 reads it."""

from pathlib import Path
from typing import Any

from autofit.configs.common import adapters, pairs, trainer_keys
from autofit.configs.common.learning_keys import TRL
from autofit.configs.format import (
    ALL_LINEAR,
    LOADERS,
    TOKENS_FILE,
    TORCH_DTYPES,
    ConfigFormat,
    Context,
    Groups,
    NamedData,
    Parsed,
    Precision,
    loader_of,
)
from autofit.configs.text.editing import Changes
from autofit.configs.text.keys import Keys
from autofit.configs.trl import objective as trl_objective
from autofit.errors import BadInput
from autofit.spec.knobs import Candidate
from autofit.spec.lengths import DataFacts
from autofit.spec.workload import Workload

PEFT_DEFAULT_TARGETS = {
    **dict.fromkeys(("llama", "mistral", "mixtral", "qwen2", "qwen3", "opt", "gptj"), ("q_proj", "v_proj")),
    **dict.fromkeys(("gemma", "gemma2", "gemma3_text"), ("q_proj", "v_proj")),
    **dict.fromkeys(("gpt_neox", "falcon", "bloom"), ("query_key_value",)),
    "gpt2": ("c_attn",),
}

_REFUSED: dict[str, str | tuple[str, str]] = {
    "use_deepspeed|zero_stage|deepspeed_.*": ("DeepSpeed", "parallel=ddp"),
    "use_fsdp|fsdp_(?!config).*": ("FSDP by way of accelerate's launcher", "parallel=ddp"),
    "use_unsloth": ("Unsloth", "kernels=stock"),
}
_CHANGE_ROWS = ("chat_template", "chat_template_path", "eos_token", "dataset_kwargs", "pad_to_multiple_of")
_OLD_NAMES = {"max_seq_length": "max_length", "torch_dtype": "dtype"}


class Trl(ConfigFormat):
    name, title = "trl", "TRL"
    trainer = "trl"
    has_checkpoint_stride = True
    writes = (*ConfigFormat.writes, "offload", pairs.PRECOMPUTE)
    data_keys, launching = "dataset_name", "The `trl` command starts nproc_per_node of them."
    processes_key = "nproc_per_node"
    learning_keys = TRL
    unmodelled = (
        f"{trainer_keys.UNMODELLED}|model_init_kwargs|router_aux_loss_coef|pad_to_multiple_of|chat_template_path|"
        "nproc_per_node|nnodes|num_processes|num_machines|config_file|accelerate_config|env|eval_packing|packing_strategy"
    )
    irrelevant = (
        f"{trainer_keys.IRRELEVANT}|dataset_.*|streaming|test_split_size|shuffle_dataset|(eos|pad)_token|"
        "chat_template|(completion|assistant)_only_loss|truncation_mode|bnb_4bit_quant_(type|storage)|lora_.*|"
        "use_bnb_nested_quant|torch_dtype|max_seq_length|beta|label_smoothing|loss_weights|ld_alpha|f_.*|"
        "use_weighting|discopop_tau|ref_model_(mixup_alpha|sync_steps)|center_rewards_coefficient|precompute_ref_.*"
    )

    def read(self, keys: Keys, context: Context) -> Parsed:
        objective = trl_objective.read(keys, context)
        _refuse_other_training(keys)
        has_adapters, bits = keys.flag("use_peft"), next((n for n in (4, 8) if keys.flag(f"load_in_{n}bit")), None)
        if bits and not has_adapters:
            keys.refuse_unless(f"load_in_{bits}bit", "quantized weights that train, with no use_peft", "method=qlora")
        quantized, is_8bit = adapters.quantization(has_adapters, bits, keys.flag("use_bnb_nested_quant"), context)
        method = quantized["method"]
        autocast = trainer_keys.read_autocast(keys, bf16_by_default=True)
        dtype_key, seq_key = _loading_key(keys, "dtype", "torch_dtype"), keys.first("max_length", "max_seq_length")
        dtype = keys.knob(dtype_key, "dtype", "fp32", {"auto": context.loaded_as_saved(autocast)})
        if "max_length" in keys.document.values and not keys.has(seq_key):
            keys.cannot_measure("max_length", "seq", "left empty, it lets rows be of any length", 2048)
            keys.unreadable.discard("seq")
        own = Candidate(
            **trainer_keys.read_basics(keys),
            **trainer_keys.read_checkpointing(keys, context, on_by_default=True),
            **_precision(method, autocast, dtype)._asdict(),
            **quantized,
            attention=keys.knob(_loading_key(keys, "attn_implementation"), "attention", "sdpa"),
        )
        settings = {
            "seq": keys.setting(seq_key, "seq", None if "max_length" in keys.document.values else 1024),
            "objective": objective,
            "packing": keys.flag("packing") and objective == "sft",
            "padding_free": keys.flag("padding_free") and objective == "sft",  # DPOTrainer turns it off.
            "assistant_only": keys.flag("assistant_only_loss") and objective == "sft",
            "load_in_8bit": is_8bit,
            "quantize_experts": False,
            **(_adapter_settings(keys, context) if has_adapters else {}),
        }
        if trainer_keys.options_of(keys, "model_init_kwargs").keys() - {"dtype", "attn_implementation"}:
            keys.used.discard("model_init_kwargs")
        old = {name: key for name, key in (("seq", seq_key), ("dtype", dtype_key)) if key in _OLD_NAMES}
        passed_over = "TRL now passes over {}. It was read as {}, which an export adds."
        notes = tuple(passed_over.format(key, _OLD_NAMES[key]) for key in old.values())
        eval_batch = trainer_keys.read_eval_batch(keys)
        data = _named_data(keys, evaluates=eval_batch is not None)
        parsed = Parsed(settings=settings, own=own, data=data, eval_batch=eval_batch, unclear=tuple(old), notes=notes)
        trl_objective.add_pair_keys(parsed, keys)
        return parsed

    def own_precisions(self, method: str, attention: str, context: Context) -> list[Precision]:
        return [_precision(method, autocast, dtype) for autocast in ("none", "bf16", "fp16") for dtype in TORCH_DTYPES]

    def write(self, workload: Workload, candidate: Candidate, keys: Keys, context: Context) -> Groups:
        is_quantized, (modules, _) = candidate.method == "qlora", adapters.modules_and_parameters(workload.lora_targets)
        targets: Changes = {"lora_target_modules": modules[0] if modules == ALL_LINEAR else list(modules) or None}
        targets |= adapters.write_target_parameters(workload, keys)
        is_8bit = is_quantized and workload.load_in_8bit
        method = {"use_peft": candidate.has_adapters, "load_in_4bit": is_quantized and not is_8bit}
        method |= {"load_in_8bit": True} if is_8bit else keys.present({"load_in_8bit": False})
        return {
            **self.model_groups(workload, keys),
            "dtype": {_loading_key(keys, "dtype"): TORCH_DTYPES[candidate.dtype]},
            "attention": {_loading_key(keys, "attn_implementation"): candidate.attention},
            "seq": {"max_length": workload.seq},
            "packing": {"packing": workload.packing},
            "padding_free": {"padding_free": workload.padding_free},
            **trl_objective.write(workload, candidate),
            "method": method,
            "load_in_8bit": method,
            "double_quant": {"use_bnb_nested_quant": candidate.double_quant} if is_quantized else {},
            **(adapters.write_adapters(workload, targets) if candidate.has_adapters else {}),
            **trainer_keys.write_basics(candidate, keys),
            "checkpointing": trainer_keys.write_checkpointing(candidate, keys, context),
        }

    def source_keys(self, data: DataFacts, keys: Keys) -> Changes:
        source = str(data.source)
        if loader := loader_of(source):
            return _naming({"path": loader, "data_files": [source]}, keys)
        entry = {"path": source, "name": data.subset, "split": data.split or data.split_read}
        return _naming({key: value for key, value in entry.items() if value}, keys)

    def token_keys(self, folder: Path, keys: Keys) -> Changes:
        # The labels hold the mask, and TRL takes assistant_only_loss only for messages.
        unmasked = keys.present({"assistant_only_loss": False})
        return _naming({"path": "arrow", "data_files": [str(folder / TOKENS_FILE)]}, keys) | unmasked

    def masking_keys(self, workload: Workload, keys: Keys, has_own_rows: bool) -> Changes:
        if workload.assistant_only:
            return {"assistant_only_loss": True}
        return keys.present({"assistant_only_loss": False})

    def differences(self, workload: Workload, candidate: Candidate, context: Context) -> list[str]:
        trainer = f"the {workload.objective_type.trl_name}Trainer of `trl {workload.objective}`"
        return [f"These figures are for {trainer}. It multiplies the batch by the number of processes."]


def _refuse_other_training(keys: Keys) -> None:
    keys.refuse_any(_REFUSED | trainer_keys.REFUSED)
    if keys.has("model_init_kwargs.quantization_config"):
        keys.refuse_unless("model_init_kwargs.quantization_config", "a quantization of its own", "method=qlora")
    for key in ("accelerate_config", "config_file"):
        launcher = Path(str(keys.peek(key))).name.lower()
        if "zero" in launcher or "deepspeed" in launcher or "fsdp" in launcher:
            what = "FSDP by way of accelerate's launcher" if "fsdp" in launcher else "DeepSpeed"
            keys.refuse_unless(key, what, "parallel=ddp")


def _loading_key(keys: Keys, *names: str) -> str:
    """model_init_kwargs overrides the keys of the same name."""
    inner = f"model_init_kwargs.{names[0]}"
    return inner if keys.has(inner) else keys.first(*names)


def _precision(method: str, autocast: str, dtype: str) -> Precision:
    if method == "qlora":
        return Precision(autocast, dtype, "bf16" if autocast == "bf16" else "fp32", upcast=False)
    return Precision(autocast, dtype, "fp32" if method == "lora" else None)


def _adapter_settings(keys: Keys, context: Context) -> dict[str, Any]:
    model_type = context.config.get("model_type")
    named = (*(adapters.read_target_modules(keys) or ()), *adapters.read_target_parameters(keys))
    targets = named or PEFT_DEFAULT_TARGETS.get(model_type or "")
    if targets is None and model_type and "lora_targets" not in keys.overridden:
        raise BadInput(
            f"{keys.document.name} leaves lora_target_modules to peft, whose choice for {model_type} autofit does "
            "not know. Name them, as in lora_targets=all-linear."
        )
    return adapters.read_adapters(keys, 16, 32, 0.05) | {"lora_targets": targets}


def _named_data(keys: Keys, evaluates: bool) -> NamedData | None:
    if mixture := keys.get("datasets"):
        data = _from_mixture(mixture if isinstance(mixture, list) else [mixture])
    elif name := keys.get("dataset_name"):
        data = NamedData(
            str(name), keys.setting("dataset_config", "subset"), keys.setting("dataset_train_split", "split")
        )
    else:
        return keys.get("dataset_mixture") and NamedData("dataset_mixture", obstacle="it is a mixture of sets")
    changing = [key for key in _CHANGE_ROWS if keys.is_on(key) and keys.peek(key) != "auto"]
    usual = {"dataset_text_field": "text", "packing_strategy": "bfd"}
    changing += [key for key, value in usual.items() if keys.peek(key) not in (None, value)]
    changing += ["completion_only_loss"] * keys.has("completion_only_loss")
    obstacle = f"{changing[0]} changes its rows" if changing else "the rows of its evaluation may be longer" * evaluates
    return data._replace(obstacle=data.obstacle or obstacle or None)


def _from_mixture(mixture: list[Any]) -> NamedData:
    entry = mixture[0] if isinstance(mixture[0], dict) else {"path": mixture[0]}
    files = entry.get("data_files") or entry.get("path")
    files = files if isinstance(files, list) else [files]
    is_plain = len(mixture) == len(files) == 1 and isinstance(files[0], str)
    is_plain &= all(isinstance(entry.get(key) or "", str) for key in ("name", "split"))
    is_plain &= not (entry.get("columns") or entry.get("data_dir"))
    is_plain &= not entry.get("data_files") or entry.get("path") in LOADERS.values()
    split = None if entry.get("data_files") else entry.get("split")
    return NamedData(str(files[0]), entry.get("name"), split, None if is_plain else "it is mixed or picked from sets")


def _naming(entry: dict[str, Any], keys: Keys) -> Changes:
    others = {"dataset_name": None, "dataset_config": None, "dataset_train_split": "train"}
    return {"datasets": [entry]} | keys.present(others)
