"""What autofit relies on in other libraries that they do not promise, and that only autofit/hf/ knows of it.

When a new release of a library breaks autofit, the case that fails here names what it changed.
"""

import ast
import collections
import contextlib
import functools
import importlib.util
import inspect
import pkgutil
import re
import types
from pathlib import Path

import datasets
import peft
import pytest
import tiny
import torch
import transformers
import trl

from autofit.hf.arguments import CHECKPOINTING_FIELD, HAS_RENAMED_CHECKPOINTING
from autofit.hf.checkpointing import input_gradient_hooks
from autofit.hf.origin import library_of, trl_class_names, users_classes
from autofit.hf.versions import has_renamed_checkpointing
from autofit.models.mixers import keeps_a_recurrent_state

SOURCE = Path(__file__).parent.parent / "autofit"
LIBRARIES = ("accelerate", "bitsandbytes", "datasets", "peft", "transformers", "trl")

# Each key is the path of a module or class, or one of the objects that the fixture `built` makes.
# A name in it may be followed by the first parameters of that function, where autofit passes them.
CONTRACT = {
    "accelerate.state.AcceleratorState": ["_reset_state"],
    "accelerate.FullyShardedDataParallelPlugin": ["mixed_precision_policy"],
    "bitsandbytes.autograd": ["_functions"],
    "bitsandbytes.autograd._functions": ["MatMul8bitFp", "MatMul8bitLt"],
    "bitsandbytes.optim.GlobalOptimManager": ["get_instance()", "initialize(self)"],
    "bitsandbytes.optim.PagedAdamW8bit": ["get_state_buffer(self, p, dtype)"],
    "peft": ["prepare_model_for_kbit_training"],
    "peft.LoraModel": ["_check_target_module_compatiblity(self, peft_config, model, target_name)"],
    "peft.tuners.lora.bnb": ["Linear4bit", "Linear8bitLt"],
    "peft.tuners.lora.dora": ["dequantize_module_weight(module)"],
    "peft.tuners.lora.layer": ["Linear"],
    "transformers.AutoModelForCausalLM": ["_model_mapping"],
    "transformers.PreTrainedModel": [
        "_can_record_outputs",
        "_can_set_attn_implementation",
        "_keep_in_fp32_modules",
        "_keep_in_fp32_modules_strict",
        "_set_gradient_checkpointing(self, enable)",
        "_supports_flash_attn",
        "_supports_sdpa",
        "gradient_checkpointing_enable(self, gradient_checkpointing_kwargs)",
        f"{CHECKPOINTING_FIELD}_disable",
        f"{CHECKPOINTING_FIELD}_enable",
        "use_kernels",
    ],
    "transformers.Trainer": [
        "_get_collator_with_removed_columns(self, data_collator)",
        "_get_dataloader(self, dataset, description, batch_size, sampler_fn, is_training)",
        "_get_eval_sampler",
        "_get_output_dir(self, trial)",
        "_get_train_sampler",
        "_prepare_input(self, data)",
        "_prepare_inputs(self, inputs)",
        "_save_checkpoint(self, model, trial)",
        "_save_rng_state(self, output_dir)",
        "_set_signature_columns_if_needed(self)",
        "create_accelerator_and_postprocess(self)",
        "store_flos(self)",
    ],
    "transformers.integrations.hub_kernels": ["_PACKAGE_TO_DISTRIBUTION"],
    "transformers.integrations.sdpa_attention": ["use_gqa_in_sdpa"],
    "transformers.masking_utils.ALL_MASK_ATTENTION_FUNCTIONS": ["_local_mapping"],
    "transformers.modeling_utils.ALL_ATTENTION_FUNCTIONS": ["_local_mapping"],
    "transformers.quantizers.auto": ["AUTO_QUANTIZER_MAPPING"],
    "transformers.quantizers.quantizer_bnb_4bit.Bnb4BitHfQuantizer": [
        "_process_model_before_weight_loading(self, model)",
        "get_quantize_ops(self)",
        "param_needs_quantization(self, model, param_name)",
        "update_weight_conversions",
    ],
    "transformers.utils.output_capturing": ["_CAN_RECORD_REGISTRY", "_active_collector"],
    "trl.DPOTrainer": ["_precompute_ref_logps(self, dataset, name, batch_size)", "_prepare_dataset(self, dataset)"],
    "trl.GRPOTrainer": [
        "_compute_loss(self, model, inputs)",
        "_generate",
        "_generate_and_score_completions(self, inputs)",
        "_generate_single_turn",
        "_get_per_token_logps_and_entropies",
        "_tokenize_prompts",
        "_tool_call_loop",
    ],
    "trl.trainer.base_config": ["_BaseConfig"],
    "trl.trainer.base_trainer": ["_BaseTrainer"],
    "trl.trainer.dpo_trainer": ["add_fused_lm_head(model)", "hash_module(module)"],
    "trl.trainer.utils": ["_ChunkedLogProbFunction", "hash_module(module)"],
    "arguments": [
        "_process_fsdp_args()",
        "_setup_devices",
        "distributed_state",
        "mixed_precision",
        CHECKPOINTING_FIELD,
        f"{CHECKPOINTING_FIELD}_kwargs",
    ],
    "checkpointed_layer": ["_gradient_checkpointing_func", "gradient_checkpointing"],
    "config": ["_attn_implementation", "_attn_implementation_internal", "_experts_implementation"],
    "dataset": ["_fingerprint"],
    "dpo_trainer": [
        "_is_vision_dataset",
        "_metrics",
        "_precompute_model_hash",
        "_total_train_tokens",
        "precompute_ref_logps",
    ],
    "linear_4bit": ["compute_dtype", "compute_type_is_set", "support_avx512bf16_for_cpu"],
    "model_with_output_hooks": ["_output_capturing_hooks_installed"],
    "noisy_embeddings": ["neftune_noise_alpha"],
    "prepared_model": ["_is_accelerate_prepared", "_original_forward"],
    "trained_trainer": [
        "_created_lr_scheduler",
        "_eval_dataloaders",
        "_globalstep_last_logged",
        "_loss_shifts_labels",
        "_memory_tracker",
        "_signature_columns",
        "_tr_loss",
        "_train_batch_size",
        "_trial",
    ],
}
# What a trainer sets on itself only in some runs, or in a library that is slow to import, is looked for in its file.
IN_FILES = {
    "trl/trainer/grpo_trainer.py": [
        *("_async_tool_dicts", "_buffered_inputs", "_current_train_step_time", "_entropy_bonus_enabled"),
        *("_entropy_window_stats", "_logs", "_standalone_tools", "_sync_tool_dicts"),
    ],
    "sentence_transformers/base/trainer.py": ["_build_dataloader", "_train_dataloader"],
}
CASES = [f"{owner}:{entry}" for owner, entries in CONTRACT.items() for entry in entries]
LISTED = {entry.partition("(")[0] for entries in (CONTRACT | IN_FILES).values() for entry in entries}


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """Real objects, for the attributes that exist only once one is built or has run."""
    import bitsandbytes

    common = {"output_dir": str(tmp_path_factory.mktemp("contract")), "use_cpu": True, "bf16": True, "report_to": []}
    pairs = datasets.Dataset.from_dict({"prompt": ["w1"], "chosen": [" w2"], "rejected": [" w3"]})
    dpo_trainer = trl.DPOTrainer(
        model=peft.get_peft_model(tiny.model(num_hidden_layers=1), peft.LoraConfig()),
        args=trl.DPOConfig(**common),
        train_dataset=pairs,
        processing_class=tiny.tokenizer(),
    )

    model = tiny.model(num_hidden_layers=1)
    args = transformers.TrainingArguments(
        **common, **{CHECKPOINTING_FIELD: True}, max_steps=1, save_strategy="no", neftune_noise_alpha=1
    )
    rows = tiny.token_rows([4])
    trainer = transformers.Trainer(model=model, args=args, train_dataset=rows, eval_dataset=rows)
    embeddings = types.SimpleNamespace()  # Trainer takes NEFTune off them again when it ends.
    model.get_input_embeddings().register_forward_hook(lambda module, *_: vars(embeddings).update(vars(module)))
    trainer.train()
    model(input_ids=torch.tensor([[1, 2]]), output_hidden_states=True)
    args.dataloader_persistent_workers = True  # Only such a loader is kept. It starts no worker until it is read.
    args.dataloader_num_workers = 1
    trainer.get_eval_dataloader()

    return {
        "arguments": args,
        "checkpointed_layer": model.model.layers[0],
        "config": model.config,
        "dataset": pairs,
        "dpo_trainer": dpo_trainer,
        "linear_4bit": bitsandbytes.nn.Linear4bit(8, 8),
        "model_with_output_hooks": model.model,
        "noisy_embeddings": embeddings,
        "prepared_model": model,
        "trained_trainer": trainer,
    }


@pytest.mark.parametrize("case", CASES)
def test_the_library_has(case, request):
    path, _, entry = case.partition(":")
    name, has_parameters, parameters = entry.rstrip(")").partition("(")
    is_importable = path.partition(".")[0] in LIBRARIES
    owner = pkgutil.resolve_name(path) if is_importable else request.getfixturevalue("built")[path]

    assert hasattr(owner, name), f"{path} has no {name}. See what uses it in autofit/hf/."
    if has_parameters:
        expected = parameters.replace(",", " ").split()
        found = list(inspect.signature(getattr(owner, name)).parameters.values())
        assert [each.name for each in found[: len(expected)]] == expected


@pytest.mark.parametrize("file", IN_FILES)
def test_the_librarys_file_uses(file):
    package, _, inside = file.partition("/")
    source = Path(importlib.util.find_spec(package).origin).parent.joinpath(inside).read_text()
    assert [name for name in IN_FILES[file] if not re.search(rf"self\.{name}\b", source)] == []


def test_the_second_parameter_of_pefts_preparation_is_its_checkpointing():
    second = list(inspect.signature(peft.prepare_model_for_kbit_training).parameters)[1]
    assert second.endswith("_checkpointing")


def test_checkpointing_leaves_a_known_hook_on_the_embeddings(built):
    assert input_gradient_hooks(built["prepared_model"].get_input_embeddings())


def test_trainer_counts_operations_straight_after_it_filters_a_loss():
    """The step's mixin has the filter off from the end of `training_step` until that count."""
    loop = inspect.getsource(transformers.Trainer._run_epoch)
    between = loop[loop.index("self.training_step(") : loop.index("self.floating_point_ops(")]
    assert "self.args.logging_nan_inf_filter" in between
    assert "self._tr_loss / (1 + self.state.global_step - self._globalstep_last_logged)" in between
    assert "callback_handler" not in between


def test_the_version_of_transformers_tells_its_name_for_checkpointing():
    assert has_renamed_checkpointing(transformers.__version__) == HAS_RENAMED_CHECKPOINTING


def test_a_users_subclass_is_told_from_the_librarys_classes_behind_it():
    class Mine(trl.DPOTrainer):
        pass

    wrapped = type("Mine", (Mine,), {"__module__": "autofit.step.mixin"})
    libraries = [library_of(kind) for kind in (wrapped, Mine, trl.DPOTrainer, transformers.Trainer)]
    assert libraries == ["autofit", None, "trl", "transformers"]
    assert users_classes(wrapped) == [Mine]
    assert users_classes(trl.DPOTrainer) == []
    assert trl_class_names(wrapped) == ["DPOTrainer"]


OF_TORCH_AND_PYTHON = {
    *dir(torch.nn.Linear(1, 1)),
    *dir(torch.Tensor),
    *dir(torch.nn.modules.module),
    *dir(collections.namedtuple("Any", ())),
    *("_exit", "_getframe", "_init_scale", "_is_param", "_local_tensor", "_orig_mod", "_schema", "_sequence_nr"),
    *("_comm_hooks", "_get_default_store", "_get_sequence_number_for_group"),
}
"""Private names that may be used anywhere, beside those written out from `torch.`. Add to it if torch owns yours."""
TAKES_A_NAME = re.compile(r"(get|set|has|del)attr|mock\.patch(\.\w+)?|vars\(.*\)\.\w+")


def is_private(name):
    return re.fullmatch(r"_[A-Za-z]\w*", name) is not None


class PrivateNames(ast.NodeVisitor):
    """Collects the private attributes that one file defines, those that it uses, and those that it only spells."""

    def __init__(self, code):
        self.defined = set()
        self.used = set()
        self.spelled = set()
        self.visit(ast.parse(code))

    def use(self, dotted):
        self.used.update(filter(is_private, dotted.split(".")))

    def use_strings(self, nodes):
        for node in nodes:
            if isinstance(node, ast.Constant) and isinstance(node.value, str):
                self.use(node.value)

    def visit_Constant(self, node):
        if isinstance(node.value, str):
            self.spelled.update(filter(is_private, node.value.split(".")))

    def visit_Attribute(self, node):
        if is_private(node.attr):
            owner = ast.unparse(node.value)
            if owner in ("self", "cls") and isinstance(node.ctx, ast.Store):
                self.defined.add(node.attr)
            elif not re.fullmatch(r"(torch|aten)(\.\w+)*", owner):
                self.use(node.attr)
        self.visit(node.value)

    def visit_Subscript(self, node):
        if isinstance(node.value, ast.Call):  # As in vars(model)["name"].
            self.use_strings([node.slice])
        self.generic_visit(node)

    def visit_Call(self, node):
        self.use(".".join(keyword.arg or "" for keyword in node.keywords))
        strings = [each for each in node.args[:2] if isinstance(each, ast.Constant) and "_" in str(each.value)]
        if strings and TAKES_A_NAME.fullmatch(ast.unparse(node.func)):
            self.use_strings(strings)
        self.generic_visit(node)

    def visit_Import(self, node):
        for alias in node.names:
            if alias.name.startswith(LIBRARIES):
                self.use(alias.name)

    def visit_ImportFrom(self, node):
        if node.module.startswith(LIBRARIES):
            self.use(".".join([node.module, *(alias.name for alias in node.names)]))

    def visit_ClassDef(self, node):
        members = {each.name for each in node.body if isinstance(each, ast.FunctionDef)}
        for each in node.body:
            with contextlib.suppress(AttributeError):
                members.add((each.target if isinstance(each, ast.AnnAssign) else each.targets[0]).id)
        inherited = library_members() if re.search("Trainer|Quantizer", ast.unparse(node.bases)) else set()
        self.use(".".join(members & inherited))
        self.defined |= members - inherited
        self.generic_visit(node)


@functools.cache
def library_members():
    classes = (trl.DPOTrainer, trl.SFTTrainer, transformers.Seq2SeqTrainer, transformers.quantizers.HfQuantizer)
    return {name for kind in classes for name in dir(kind)}


def foreign_names(files):
    """Return, for each file, the private names in it that are neither the files' own, nor torch's or Python's."""
    found = {name: PrivateNames(code) for name, code in files.items()}
    own = set().union(*(each.defined for each in found.values()))
    return {
        name: (each.used - (own - LISTED) - each.defined - OF_TORCH_AND_PYTHON) | (each.spelled & LISTED)
        for name, each in found.items()
    }


def test_the_private_names_of_libraries_are_in_hf_alone_and_all_listed():
    files = {str(file.relative_to(SOURCE)): file.read_text() for file in SOURCE.rglob("*.py")}
    found = foreign_names(files)
    in_hf = set().union(*(names for file, names in found.items() if file.startswith("hf/")))
    # There a private name may stand in any string, such as a table of attributes.
    in_hf |= {name for file, code in files.items() if file.startswith("hf/") for name in PrivateNames(code).spelled}

    assert {file: names for file, names in found.items() if names and not file.startswith("hf/")} == {}
    suffixes = {"_kwargs", "_disable", "_enable", "_attention_mask", "_cu_seq_lens_q", "_input_ids"}
    assert in_hf - suffixes == set(filter(is_private, LISTED))


@pytest.mark.parametrize(
    ("code", "name"),
    [
        ("trainer._unheard_of", "_unheard_of"),
        ("getattr(trainer, '_unheard_of', None)", "_unheard_of"),
        ("vars(trainer)['_unheard_of']", "_unheard_of"),
        ("vars(trainer).pop('_unheard_of')", "_unheard_of"),
        ("vars(trainer).update(_unheard_of=1)", "_unheard_of"),
        ("mock.patch('trl._unheard_of.function')", "_unheard_of"),
        ("from peft.utils import _unheard_of", "_unheard_of"),
        ("NAMES = ['_original_forward']", "_original_forward"),
        ("class Mine(Trainer):\n    def _save(self): ...", "_save"),
    ],
)
def test_a_private_name_is_found_however_it_is_written(code, name):
    assert foreign_names({"file": code}) == {"file": {name}}


@pytest.mark.parametrize(("model_type", "expected"), [("llama", False), ("gpt2", False), ("bamba", True)])
def test_a_recurrent_state_is_told_by_the_models_layers(model_type, expected):
    assert keeps_a_recurrent_state(tiny.model(model_type)) == expected
