"""How many of a framework's published example configs `from_config` accepts.

    python benchmarks/config_coverage.py axolotl-0.21.0/examples llamafactory-0.9.5/examples [--files]

Whether a file is in scope is decided from its keys by `out_of_scope`, which asks autofit nothing. A file is accepted
if it becomes a request for which a search has candidates. No model is fetched: each file gets the facts of a
Llama on an A100, so this judges the reading of the file, and not the model that it names.
"""

import argparse
import collections
import contextlib
import io
import json
import re
import tempfile
from pathlib import Path
from typing import Any

import yaml

from autofit.api.requests import on_this_machine, request_from
from autofit.devices.types import DeviceFacts
from autofit.errors import BadInput
from autofit.probing.optimizers import learn_optimizers
from autofit.searching.space import Space
from autofit.spec.facts import LayerFacts, ModelFacts, SearchContext
from autofit.spec.optimizers import SEARCHED
from autofit.spec.settings import resolve_workload

LAYERS, GIB = 32, 2**30
CONFIG = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "dtype": "bfloat16", "vocab_size": 320}
CONFIG |= {"hidden_size": 4096, "intermediate_size": 128, "num_attention_heads": 32, "num_hidden_layers": LAYERS}
PACKAGES = frozenset({"flash-attn", "bitsandbytes", "peft", "liger-kernel"})
SHARDS = 8
"""The `processes=` beside a file that asks for FSDP. The launcher decides that number, so few files hold it."""

_MODELS = ("base_model", "model_name_or_path", "model")
_OBJECTIVES = ("rl", "reward_model", "process_reward_model", "kd_trainer", "diffusion", "diffusion_lm")
_MEDIA = ("processor_type", "image_max_pixels", "video_max_pixels")
_SPLITS = r"(tensor|context|expert|sequence|pipeline)(_model)?_parallel_(size|degree)|cp_size"


def trains_on_pairs(config: Any) -> bool:
    """axolotl's `rl: dpo` and reward models, and LLaMA-Factory's stages dpo and rm."""
    keys = config if isinstance(config, dict) else {}
    return bool(keys.get("rl") in ("dpo", "ipo") or keys.get("reward_model") or keys.get("stage") in ("dpo", "rm"))


def out_of_scope(config: Any) -> str | None:
    """Why a file is not supervised or pairwise training on text, on one device, DDP or FSDP. Pretraining counts."""
    if not isinstance(config, dict) or not any(key in config for key in _MODELS):
        return "names no model"
    is_v1, is_axolotl = "train_dataset" in config, "base_model" in config
    if not (is_axolotl or is_v1 or config.get("do_train")):
        return "trains nothing"
    is_supervised = not any(map(config.get, _OBJECTIVES)) and config.get("stage", "sft") in ("sft", "pt")
    if not (is_supervised or trains_on_pairs(config)):
        return "reinforcement, diffusion or other training"
    if any(map(config.get, _MEDIA)):
        return "images or audio"
    spread = config.get("dist_config") or {}
    if config.get("deepspeed") or spread.get("name") == "deepspeed":
        return "DeepSpeed"
    sizes = [size for key, size in (config | spread).items() if re.fullmatch(_SPLITS, key)]
    sizes.append((config.get("context_parallel") or {}).get("size"))
    if any((size or 1) > 1 for size in sizes) or config.get("use_kt") or "use_distributed_optimizer" in config:
        return "tensor, context, expert or pipeline parallelism, Megatron or KTransformers"
    return None


def outcome(path: Path, config: dict[str, Any], model: Path) -> tuple[str, str]:
    """Accepted or refused, and how or why."""
    # autofit would refuse these once it had the model's config.json. Their names say as much.
    named = str(next(config[key] for key in _MODELS if key in config))
    if found := re.search("gptq|awq|aqlm|nvfp4|bitnet|prequantized", named.lower()):
        return "refused", f"the checkpoint is {found[0]}"
    given: dict[str, object] = {"from_config": str(path), "model": str(model)}
    if config.get("fsdp") or config.get("fsdp_config"):
        given["processes"] = (config.get("dp_shard_size") or 1) * (config.get("dp_replicate_size") or 1)
        given["processes"] = SHARDS if given["processes"] == 1 else given["processes"]
    if (config.get("dist_config") or {}).get("name") == "fsdp2":
        given["processes"] = min(SHARDS, config.get("global_batch_size") or SHARDS)
    device = DeviceFacts(
        kind="cuda", name="A100", available_bytes=80 * GIB, fp32_flops=1, half_flops=1, packages=PACKAGES
    )
    facts = _model_facts()
    try:
        with contextlib.redirect_stderr(io.StringIO()):
            request = on_this_machine(request_from(given), facts, device)
        workload = resolve_workload(request.settings)
        Space(request, SearchContext(workload=workload, model=facts, device=device, budget_bytes=76 * GIB))
    except BadInput as error:
        return "refused", re.split(r", which |\. ", re.sub(rf"{re.escape(str(path))}(, line \d+)?:? ", "", str(error)))[
            0
        ]
    if request.choices.get("parallel") == ("ddp",):
        return "accepted", "DDP stands in for FSDP"
    return "accepted", "under FSDP" if "parallel" in request.choices else "on one device"


def _model_facts() -> ModelFacts:
    layer = LayerFacts(**dict.fromkeys(LayerFacts.__dataclass_fields__, 0))
    sizes = {"parameters": 1, "embedding_parameters": 1, "hidden": 64, "heads": 4, "logits_width": 320}
    attention = ("sdpa", "sdpa-repeat", "flash_attention_2", "eager")
    return ModelFacts(
        architecture="LlamaForCausalLM",
        layers=(layer,) * LAYERS,
        attention=attention,
        can_chunk_loss=True,
        optimizers=learn_optimizers(SEARCHED),
        **sizes,
    )


def report(folder: Path, model: Path, lists_files: bool, of_pairs: bool) -> None:
    configs = {path: yaml.safe_load(path.read_bytes()) for path in sorted(folder.rglob("*.y*ml"))}
    paths = [path for path, config in configs.items() if trains_on_pairs(config) == of_pairs]
    kinds = {kind: collections.defaultdict(list) for kind in ("accepted", "refused", "out of scope")}
    for path in paths:
        config = configs[path]
        kind, reason = ("out of scope", why) if (why := out_of_scope(config)) else outcome(path, config, model)
        kinds[kind][reason].append(path)
    accepted, refused, _ = (sum(map(len, reasons.values())) for reasons in kinds.values())
    in_scope = accepted + refused
    which = f"{folder}, {'DPO and reward models' if of_pairs else 'all else'}: {len(paths)} files"
    print(f"{which}, {in_scope} in scope, {accepted} accepted ({accepted / max(in_scope, 1):.0%})")
    for title, reasons in kinds.items():
        print(f"  {title}:")
        for reason, files in sorted(reasons.items(), key=lambda pair: -len(pair[1])):
            print(f"  {len(files):5}  {reason}")
            for path in files if lists_files else ():
                print(f"           {path.relative_to(folder)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folders", nargs="+", type=Path, help="each is searched for YAML files")
    parser.add_argument("--files", action="store_true", help="name the files under each reason")
    arguments = parser.parse_args()
    if missing := [folder for folder in arguments.folders if not folder.is_dir()]:
        parser.error(f"{missing[0]} is not a folder")
    with tempfile.TemporaryDirectory() as model:
        Path(model, "config.json").write_text(json.dumps(CONFIG))
        for folder in arguments.folders:
            for of_pairs in (False, True):
                report(folder, Path(model), arguments.files, of_pairs)


if __name__ == "__main__":
    main()
