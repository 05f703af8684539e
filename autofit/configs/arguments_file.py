"""transformers' JSON: TrainingArguments, with the model and length keys of its example scripts if it has them."""

from autofit.configs.common import trainer_keys
from autofit.configs.common.learning_keys import TRANSFORMERS
from autofit.configs.format import TORCH_DTYPES, ConfigFormat, Context, Groups, NamedData, Parsed, Precision
from autofit.configs.text.keys import Keys
from autofit.spec.knobs import Candidate
from autofit.spec.workload import Workload

_SCRIPT_KEYS = {
    "model": ("model_name_or_path",),
    "revision": ("model_revision",),
    "seq": ("block_size", "max_seq_length", "max_source_length", "max_length"),
    "target_seq": ("max_target_length",),
    "dtype": ("dtype", "torch_dtype"),
    "attention": ("attn_implementation",),
}
_OWN_SCRIPTS: dict[str, str | tuple[str, str]] = {
    "use_peft|use_dora|lora_.*|load_in_[48]bit": ("adapters or quantized weights outside TRL", "method=full"),
    "packing": ("packing outside TRL", "packing=false"),
}


class ArgumentsFile(ConfigFormat):
    name = "json"
    title = "transformers"
    task = None
    has_checkpoint_stride = True
    methods = ("full",)
    writes = (*ConfigFormat.writes, "offload", "kernels")
    learning_keys = TRANSFORMERS
    unmodelled = f"{trainer_keys.UNMODELLED}|config_name|config_overrides|tokenizer_name|num_beams"
    irrelevant = (
        f"{trainer_keys.IRRELEVANT}|dataset_config_name|(validation|test)_.*|streaming|pad_to_max_length|"
        "line_by_line|keep_linebreaks|source_prefix|(source|target)_lang|.*_column(_name)?|task_name|mlm_probability"
    )

    def read(self, keys: Keys, context: Context) -> Parsed:
        keys.refuse_any(trainer_keys.REFUSED | _OWN_SCRIPTS)
        key_of = {name: keys.first(*synonyms) for name, synonyms in _SCRIPT_KEYS.items()}
        autocast = trainer_keys.read_autocast(keys)
        saved = context.loaded_as_saved(autocast)
        own = Candidate(
            **trainer_keys.read_basics(keys),
            **trainer_keys.read_checkpointing(keys, context, on_by_default=False),
            autocast=autocast,
            dtype=keys.knob(key_of["dtype"], "dtype", saved, {"auto": saved}),
            attention=keys.knob(key_of["attention"], "attention", "sdpa"),
            kernels="liger" if keys.flag("use_liger_kernel") else "stock",
        )
        settings = {name: keys.setting(key_of[name], name) for name in ("seq", "target_seq")}
        source = keys.get(keys.first("train_file", "dataset_name"))
        data = NamedData(str(source), obstacle="your script decides how its rows are made") if source else None
        return Parsed(
            settings=settings,
            own=own,
            data=data,
            eval_batch=trainer_keys.read_eval_batch(keys),
            kept=[] if keys.has("attn_implementation") else ["attention"],
        )

    def own_precisions(self, method: str, attention: str, context: Context) -> list[Precision]:
        adapters = "fp32" if method == "lora" else None  # As peft makes them, in the user's script.
        return [Precision(autocast, dtype, adapters) for autocast in ("none", "bf16", "fp16") for dtype in TORCH_DTYPES]

    def write(self, workload: Workload, candidate: Candidate, keys: Keys, context: Context) -> Groups:
        groups = trainer_keys.write_basics(candidate, keys)
        groups["checkpointing"] = trainer_keys.write_checkpointing(candidate, keys, context)
        for_the_script = {
            "model": workload.location,
            "revision": workload.revision,
            "seq": workload.seq,
            "target_seq": workload.target_seq,
            "attention": candidate.attention,
            "dtype": TORCH_DTYPES[candidate.dtype],
        }
        for name, value in for_the_script.items():  # Only a file that has such a key is for a script that takes it.
            groups[name] = keys.present({keys.first(*_SCRIPT_KEYS[name]): value})
        groups["kernels"] = {"use_liger_kernel": candidate.kernels == "liger"}
        return groups

    def differences(self, workload: Workload, candidate: Candidate, context: Context) -> list[str]:
        loading = f'dtype="{TORCH_DTYPES[candidate.dtype]}", attn_implementation="{candidate.attention}"'
        if candidate.has_adapters:
            loading += f", adds LoRA of rank {workload.lora_r} to {','.join(workload.lora_targets)}"
        return [
            f"The arguments hold for a script that loads the model with {loading}, keeps rows within "
            f"{workload.seq} tokens, and has no compute_metrics."
        ]

    def left_to_the_script(self, keys: Keys) -> tuple[str, ...]:
        return ("method", *(name for name, synonyms in _SCRIPT_KEYS.items() if not any(map(keys.has, synonyms))))
