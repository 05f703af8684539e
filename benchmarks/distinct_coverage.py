"""Which causal types in the installed transformers can drop padding and share beginnings, each on a tiny model.

python benchmarks/distinct_coverage.py [only=TYPE,TYPE]

A type passes if its layers ran on the distinct tokens alone, and its gradient in fp32 is the stock model's, with every
layer checkpointed. The rows are longer than the tiny models' windows. A search makes the same comparison on the user's
own model, and rules out what fails it.
"""

import contextlib
import sys
import tempfile
import warnings
from collections import Counter
from pathlib import Path

import torch
import transformers
from harness import say, table
from model_coverage import save_tiny_model
from torch.nn.utils.rnn import pad_sequence
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from autofit.errors import KnobHadNoEffect
from autofit.step.distinct.tokens import DistinctTokens
from autofit.worker.check.repeatable import without_dropout

PROMPT = list(range(260, 290))
ROWS = [[*PROMPT, *range(300, 310)], [*PROMPT, 320, 321], [*PROMPT[:6], *range(330, 350)], list(range(400, 409))]
TOLERANCE = 1e-4


def gradient(model: torch.nn.Module, distinct: DistinctTokens | None) -> torch.Tensor:
    ids = pad_sequence(list(map(torch.tensor, ROWS)), batch_first=True)
    labels = ids.masked_fill(ids == 0, -100)
    labels[:2, :25] = -100
    model.zero_grad()
    with distinct.running() if distinct else contextlib.nullcontext():
        model(input_ids=ids, attention_mask=ids.ne(0).long(), labels=labels, use_cache=False).loss.backward()
    return torch.cat([weight.grad.flatten() for weight in model.parameters() if weight.grad is not None])


def outcome(model: torch.nn.Module, expected: torch.Tensor, shares_prefixes: bool) -> str:
    facts = {"keeps_batches": False, "runs_users_code": False, "is_causal_lm": True, "packs_head": True}
    distinct = DistinctTokens([model], shares_prefixes=shares_prefixes, **facts)
    try:
        found = gradient(model, distinct)
        distinct.verify()
    except KnobHadNoEffect as reason:
        return str(reason)
    except Exception as error:
        say(f"{type(error).__name__}: {str(error)[:200]}")
        return "its code cannot take packed tokens"
    if found.shape != expected.shape or not (found - expected).norm() <= TOLERANCE * expected.norm():
        return "its gradient changes"
    if shares_prefixes and not distinct.seen.shared:
        return "its tokens see later ones"
    return "passes"


def check(model_type: str) -> tuple[str, str] | None:
    """Return the outcome without sharing and with it, or None if the type does not train in stock transformers."""
    with tempfile.TemporaryDirectory(prefix="autofit-benchmark-") as folder:
        if save_tiny_model(model_type, Path(folder)):
            return None
        config = transformers.AutoConfig.from_pretrained(folder)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32).train()
    if model.supports_gradient_checkpointing:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    with without_dropout(model):
        try:
            expected = gradient(model, None)
        except Exception:
            return None
        return outcome(model, expected, shares_prefixes=False), outcome(model, expected, shares_prefixes=True)


def main() -> None:
    given = {key: value for key, _, value in (word.partition("=") for word in sys.argv[1:])}
    types = given["only"].split(",") if "only" in given else list(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
    if given.keys() - {"only"} or set(types) - MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.keys():
        sys.exit(__doc__)
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    results = {}
    for model_type in types:
        if found := check(model_type):
            results[model_type] = found
            say(f"{model_type}: {found}")
    dropping, sharing = (Counter(column) for column in zip(*results.values(), strict=True))
    print(f"transformers {transformers.__version__}: {len(results)} of {len(types)} types train in stock\n")
    rows = [(name, dropping[name], sharing[name]) for name, _ in (dropping + sharing).most_common()]
    print(table(["", "dropping padding", "sharing beginnings"], rows))


if __name__ == "__main__":
    main()
