"""Runs `plan` and a one-trial search on a tiny model of every causal type in the installed transformers.

python benchmarks/model_coverage.py [strategy=lora] [only=TYPE,TYPE] [out=FILE.json]
"""

import contextlib
import io
import json
import os
import sys
import tempfile
import time
import warnings
from collections import Counter
from collections.abc import Callable
from pathlib import Path

os.environ.setdefault("OMP_NUM_THREADS", "1")

import torch
import transformers
from harness import say, table, target_line
from tiny_configs import MOST_PARAMETERS, tiny_configs
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import autofit
from autofit.api.requests import request_from
from autofit.api.search import search_in
from autofit.runner.local import LocalRunner
from autofit.spec.settings import resolve_workload

TARGET = 0.9
SETTINGS = {"seq": 32, "batch": 2, "micro_batch": 1, "optim": "adamw_torch_fused"}


def save_tiny_model(model_type: str, folder: Path) -> str | None:
    """The first shrunken configuration on which stock transformers takes a gradient, or why there is none."""
    reasons = []
    with contextlib.suppress(Exception):  # Some types have no default configuration.
        for config in tiny_configs(model_type):
            try:
                config.save_pretrained(folder)
                _train_in_stock_transformers(folder)
                return None
            except Exception as error:
                reasons.append(_line(error))
    return next(iter(reasons), "no configuration can be built from its defaults")


def _train_in_stock_transformers(folder: Path) -> None:
    def build() -> torch.nn.Module:
        config = transformers.AutoConfig.from_pretrained(folder)
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)

    with torch.device("meta"):
        if (count := build().num_parameters()) > MOST_PARAMETERS:
            raise ValueError(f"it still has {count:,} parameters")
    ids = torch.randint(256, 448, (2, SETTINGS["seq"]))
    mask = torch.arange(SETTINGS["seq"]) < torch.tensor([[SETTINGS["seq"]], [SETTINGS["seq"] // 2]])
    loss = build().train()(input_ids=ids, attention_mask=mask.long(), labels=ids, use_cache=False).loss
    loss.backward()
    if not loss.isfinite():
        raise ValueError("its loss is not finite")


def check(model_type: str, folder: Path, runner: LocalRunner, strategy: str) -> dict[str, str | None]:
    if reason := save_tiny_model(model_type, folder):
        return {"stock": reason}
    given = SETTINGS | {"model": folder, "task": "causal-lm", "strategy": strategy}

    def search() -> None:
        request = request_from(given | {"device": "cpu", "trials": 1, "memory": "2GiB", "out": folder / "run"})
        search_in(runner, request, resolve_workload(request.settings), time.monotonic())

    return {
        "plan": _failure(lambda: autofit.plan(**given, gpu="h100", out=folder / "plan")),
        "search": _failure(search),
    }


def _failure(call: Callable[[], object]) -> str | None:
    try:
        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
            call()
    except autofit.AutofitError as error:
        return f"refused: {_line(error)}"
    except Exception as error:
        return f"CRASHED: {type(error).__name__}: {_line(error)}"
    return None


def _line(error: Exception) -> str:
    return " ".join(str(error).split())[:400]


def markdown(results: dict[str, dict[str, str | None]]) -> str:
    tried = {name: each for name, each in results.items() if "stock" not in each}
    passed = Counter(part for each in tried.values() for part, failure in each.items() if failure is None)
    both = sum(not any(each.values()) for each in tried.values())
    counts = [len(results), len(tried), passed["plan"], passed["search"], both]
    share = both / len(tried) if tried else None
    failures = [(name, part, why) for name, each in results.items() for part, why in each.items() if why]
    return "\n\n".join(
        [
            f"transformers {transformers.__version__}, torch {torch.__version__}",
            table(["causal types", "train in stock", "plan", "search", "both"], [counts]),
            target_line("Pass both", share, ".0%", f"{TARGET:.0%}", share is not None and share >= TARGET),
            table(["type", "fails in", "why"], failures),
        ]
    )


def main() -> None:
    given = {key: value for key, _, value in (word.partition("=") for word in sys.argv[1:])}
    types = given["only"].split(",") if "only" in given else list(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
    if given.keys() - {"strategy", "only", "out"} or set(types) - MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.keys():
        sys.exit(__doc__)
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    results = {}
    with LocalRunner("cpu") as runner:
        for model_type in types:
            with tempfile.TemporaryDirectory(prefix="autofit-benchmark-") as folder:
                results[model_type] = check(model_type, Path(folder), runner, given.get("strategy", "lora"))
            say(f"{model_type}: {results[model_type]}")
    print(markdown(results))
    if "out" in given:
        Path(given["out"]).write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    main()
