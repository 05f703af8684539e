"""The config of `trl sft`, `trl dpo`, `trl reward` or `trl grpo`, as TRL 1.20 reads it."""

from pathlib import Path
from typing import Any

from autofit.configs.common import adapters, trainer_keys
from autofit.configs.common.learning_keys import TRL
from autofit.configs.common.objectives import PRECOMPUTE, PRECOMPUTE_BATCH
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
from autofit.configs.trl.objective import COMMANDS, read_objective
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
    name = "trl"
    title = "TRL"
    trainer = "trl"
    objectives = COMMANDS
    has_checkpoint_stride = True
    reads_rows_as_autofit = True
    precompute_batch_key = PRECOMPUTE_BATCH
    writes = (*ConfigFormat.writes, "offload", PRECOMPUTE)
    data_keys = "dataset_name"
    launching = "The `trl` command starts nproc_per_node of them."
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
        "use_weighting|discopop_tau|ref_model_(mixup_alpha|sync_steps)|center_rewards_coefficient|precompute_ref_.*|"
        "reward_(funcs|weights)|vllm_.*|temperature|top_[pk]|min_p|repetition_penalty|epsilon(_high)?|delta|"
        "(sapo|vespo|entropy)_.*|use_adaptive_entropy|importance_sampling_level|multi_objective_aggregation|"
        "scale_rewards|mask_truncated_completions|off_policy_mask_threshold|use_bias_correction_kl|"
        "num_completions_to_print"
    )

    def read(self, keys: Keys, context: Context) -> Parsed:
        objective_name = read_objective(keys, context)
        _refuse_other_training(keys)
        has_adapters = keys.flag("use_peft")
        bits = _bits(keys, has_adapters)
        method_knobs, is_8bit = adapters.quantization(has_adapters, bits, keys.flag("use_bnb_nested_quant"), context)
        autocast = trainer_keys.read_autocast(keys, bf16_by_default=True)
        dtype_key = _loading_key(keys, "dtype", "torch_dtype")
        dtype = keys.knob(dtype_key, "dtype", "fp32", spellings={"auto": context.loaded_as_saved(autocast)})
        seq_key = keys.first("max_length", "max_seq_length")
        seq = _read_seq(keys, seq_key)
        own = Candidate(
            **trainer_keys.read_basics(keys),
            **trainer_keys.read_checkpointing(keys, context, on_by_default=True),
            **_precision(method_knobs["method"], autocast, dtype)._asdict(),
            **method_knobs,
            attention=keys.knob(_loading_key(keys, "attn_implementation"), "attention", "sdpa"),
        )
        settings = {
            "seq": seq,
            "objective": objective_name,
            "packing": keys.flag("packing"),
            "padding_free": keys.flag("padding_free"),
            "assistant_only": keys.flag("assistant_only_loss"),
            "load_in_8bit": is_8bit,
            "quantize_experts": False,
        }
        if has_adapters:
            settings |= _adapter_settings(keys, context)
        if trainer_keys.options_of(keys, "model_init_kwargs").keys() - {"dtype", "attn_implementation"}:
            keys.used.discard("model_init_kwargs")

        eval_batch = trainer_keys.read_eval_batch(keys)
        data = _named_data(keys, evaluates=eval_batch is not None)
        parsed = Parsed(settings=settings, own=own, data=data, eval_batch=eval_batch)
        for name, key in (("seq", seq_key), ("dtype", dtype_key)):
            if key in _OLD_NAMES:
                parsed.unclear.append(name)
                parsed.notes.append(
                    f"TRL now passes over {key}. It was read as {_OLD_NAMES[key]}, which an export adds."
                )
        COMMANDS[objective_name].finish_reading(parsed, keys)
        COMMANDS[objective_name].read_in_context(parsed, keys, context)
        return parsed

    def trainer_settings(self, workload: Workload) -> dict[str, Any]:
        padding_free = workload.padding_free and workload.trainer_kind.prepares_rows
        return {"trainer": self.trainer, "packing": workload.packing, "padding_free": padding_free}

    def own_precisions(self, method: str, attention: str, context: Context) -> list[Precision]:
        return [_precision(method, autocast, dtype) for autocast in ("none", "bf16", "fp16") for dtype in TORCH_DTYPES]

    def write(self, workload: Workload, candidate: Candidate, keys: Keys, context: Context) -> Groups:
        groups = self.model_groups(workload, keys)
        groups["dtype"] = {_loading_key(keys, "dtype"): TORCH_DTYPES[candidate.dtype]}
        groups["attention"] = {_loading_key(keys, "attn_implementation"): candidate.attention}
        groups["seq"] = {"max_length": workload.seq}
        groups["packing"] = {"packing": workload.packing}
        groups["padding_free"] = {"padding_free": workload.padding_free}
        groups |= self.objective_keys(workload).write(candidate)
        groups |= self.objective_keys(workload).write_workload(workload)
        groups |= dict.fromkeys(("method", "load_in_8bit"), _method_keys(workload, candidate, keys))
        if candidate.method == "qlora":
            groups["double_quant"] = {"use_bnb_nested_quant": candidate.double_quant}
        if candidate.has_adapters:
            groups |= adapters.write_adapters(workload, _target_keys(workload, keys))
        groups |= trainer_keys.write_basics(candidate, keys)
        groups["checkpointing"] = trainer_keys.write_checkpointing(candidate, keys, context)
        return groups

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
        kind = self.trainer_kind(context)
        trainer = f"the {kind.trainer_class} of `trl {kind.objective}`"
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


def _bits(keys: Keys, has_adapters: bool) -> int | None:
    for bits in (4, 8):
        key = f"load_in_{bits}bit"
        if keys.flag(key):
            if not has_adapters:
                keys.refuse_unless(key, "quantized weights that train, with no use_peft", "method=qlora")
            return bits
    return None


def _read_seq(keys: Keys, key: str) -> int | None:
    if keys.has(key) or "max_length" not in keys.document.values:
        seq: int | None = keys.setting(key, "seq", 1024)
        return seq
    keys.cannot_measure("max_length", "seq", "left empty, it lets rows be of any length", 2048)
    keys.unreadable.discard("seq")
    return None


def _method_keys(workload: Workload, candidate: Candidate, keys: Keys) -> Changes:
    is_quantized = candidate.method == "qlora"
    if is_quantized and workload.load_in_8bit:
        return {"use_peft": True, "load_in_4bit": False, "load_in_8bit": True}
    return {"use_peft": candidate.has_adapters, "load_in_4bit": is_quantized} | keys.present({"load_in_8bit": False})


def _target_keys(workload: Workload, keys: Keys) -> Changes:
    modules, _ = adapters.modules_and_parameters(workload.lora_targets)
    changes: Changes = {"lora_target_modules": list(modules) or None}
    if modules == ALL_LINEAR:
        changes["lora_target_modules"] = ALL_LINEAR[0]  # peft takes it only as text, not in a list.
    return changes | adapters.write_target_parameters(workload, keys)


def _loading_key(keys: Keys, *names: str) -> str:
    """Return the key that counts for an option of loading. model_init_kwargs overrides the key of the same name."""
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
    return adapters.read_adapters(keys, rank=16, alpha=32, dropout=0.05) | {"lora_targets": targets}


def _named_data(keys: Keys, evaluates: bool) -> NamedData | None:
    if mixture := keys.get("datasets"):
        data = _from_mixture(mixture if isinstance(mixture, list) else [mixture])
    elif name := keys.get("dataset_name"):
        subset = keys.setting("dataset_config", "subset")
        split = keys.setting("dataset_train_split", "split")
        data = NamedData(str(name), subset, split)
    elif keys.get("dataset_mixture"):
        return NamedData("dataset_mixture", obstacle="it is a mixture of sets")
    else:
        return None
    return data._replace(obstacle=data.obstacle or _why_rows_differ(keys, evaluates))


def _why_rows_differ(keys: Keys, evaluates: bool) -> str | None:
    """Return why TRL's rows may not be those that autofit makes of the file's data, if so."""
    changing = [key for key in _CHANGE_ROWS if keys.is_on(key) and keys.peek(key) != "auto"]
    usual = {"dataset_text_field": "text", "packing_strategy": "bfd"}
    changing += [key for key, value in usual.items() if keys.peek(key) not in (None, value)]
    if keys.has("completion_only_loss"):
        changing.append("completion_only_loss")
    if changing:
        return f"{changing[0]} changes its rows"
    return "the rows of its evaluation may be longer" if evaluates else None


def _from_mixture(mixture: list[Any]) -> NamedData:
    entry = mixture[0] if isinstance(mixture[0], dict) else {"path": mixture[0]}
    files = entry.get("data_files") or entry.get("path")
    files = files if isinstance(files, list) else [files]
    is_one_source = len(mixture) == 1 and len(files) == 1 and isinstance(files[0], str)
    has_plain_names = all(isinstance(entry.get(key) or "", str) for key in ("name", "split"))
    is_picked = entry.get("columns") or entry.get("data_dir")
    is_picked_by_file = entry.get("data_files") and entry.get("path") not in LOADERS.values()
    is_plain = is_one_source and has_plain_names and not (is_picked or is_picked_by_file)
    split = None if entry.get("data_files") else entry.get("split")
    obstacle = None if is_plain else "it is mixed or picked from sets"
    return NamedData(str(files[0]), subset=entry.get("name"), split=split, obstacle=obstacle)


def _naming(entry: dict[str, Any], keys: Keys) -> Changes:
    others = {"dataset_name": None, "dataset_config": None, "dataset_train_split": "train"}
    return {"datasets": [entry]} | keys.present(others)
