"""The cases of distinct_tokens.py: their rows, models, losses and budgets."""

from dataclasses import dataclass, replace

CUT = 2048
"""No real row is longer. A card takes them whole, and a CPU scales them down."""
_MIXED_SETS = ("chat", "instructions", "tools")
_MODELS_ON_A_CARD = {
    "narrow-llama": "qwen2.5-0.5b",
    "wide-llama": "mistral-7b",
    "small-llama": "tinyllama-1.1b",
    "small-mistral": "qwen2.5-0.5b",
    "shallow-llama": "smollm2-135m",
}


@dataclass(frozen=True, kw_only=True)
class Case:
    group: str
    """The target that it counts toward. The group `counts` is not timed."""
    rows: str
    """A name that `distinct_rows.rows_for` knows."""
    model: str
    """A catalogue name, or a key of `workloads.SMALL_MODELS`."""
    seq: int = 384
    batch: int = 16
    loss: str = "stock"
    """`stock`, `dpo`, or a class-weighted mean over the batch: of a label for each row (`classes`) or `tokens`."""
    method: str = "lora"
    top_layers: int | None = None
    """How many layers have adapters, if not all."""
    tightness: str = "tight"
    steps: int = 6
    trials: int = 4
    """A CPU's limit on the search's trials. A card has autofit's default."""
    is_optional: bool = False
    """Whether it runs only when it is named."""

    @property
    def starts_from_a_name(self) -> bool:
        return self.group in ("mixed", "equal")

    @property
    def has_own_loss(self) -> bool:
        return self.loss in ("classes", "tokens")


def _cases_on_a_cpu() -> dict[str, Case]:
    """The longest come first, so that the cores finish together."""
    narrow, wide = "narrow-llama", "wide-llama"
    # With room to spare, TRL is at its best: it need not checkpoint.
    dpo = Case(group="dpo", rows="pairs", model=wide, seq=342, batch=8, loss="dpo", tightness="loose")
    prompt = Case(group="shared", rows="system-prompt", model=wide, seq=256, tightness="loose")
    documents = replace(prompt, rows="two-documents", model="small-llama")
    cases = {
        "documents": documents,
        "documents-roomy": replace(documents, tightness="roomy"),
        "system-prompt": prompt,
        "system-prompt-roomy": replace(prompt, tightness="roomy"),
        "dpo": dpo,
        "dpo-tight": replace(dpo, tightness="tight", is_optional=True),
        "dpo-narrow": replace(dpo, model=narrow, is_optional=True),
        "tool-chats": Case(group="real", rows="tool-chats", model=wide, seq=342, steps=4, tightness="loose"),
        "own-narrow-chat": Case(group="own-loss", rows="chat", model=narrow, loss="classes", steps=4),
        "own-wide-tools": Case(group="own-loss", rows="tools", model=wide, loss="classes", steps=4),
        "own-tokens": Case(group="own-loss", rows="instructions", model=narrow, loss="tokens", steps=4),
    }
    for rows in _MIXED_SETS:
        cases[f"wide-{rows}"] = Case(group="mixed", rows=rows, model=wide, trials=8)
        cases[f"narrow-{rows}"] = Case(group="mixed", rows=rows, model=narrow, trials=8)
    cases["smollm2"] = Case(
        group="mixed", rows="chat", model="smollm2-135m", seq=256, batch=8, steps=3, trials=3, is_optional=True
    )
    # The workloads of peers.py on which autofit gains least.
    equal = Case(group="equal", rows="equal", model="small-mistral", seq=208, batch=4, steps=11, trials=12)
    cases["equal-tight"] = replace(equal, method="full")
    cases["equal-medium"] = replace(equal, model="small-llama", tightness="medium", is_optional=True)
    cases["equal-loose"] = replace(equal, model="shallow-llama", method="full", tightness="loose")

    counted = Case(group="counts", rows="four-documents", model="small-llama", seq=128)
    cases["count-documents"] = counted
    cases["count-own-loss"] = replace(counted, rows="chat", loss="classes")
    cases["count-top-layers"] = replace(counted, rows="equal", batch=4, top_layers=2)
    return cases


def _on_a_card(case: Case) -> Case:
    batch = case.batch if case.rows in ("equal", "two-documents", "four-documents") else 2 * case.batch
    return replace(case, model=_MODELS_ON_A_CARD.get(case.model, case.model), seq=CUT, batch=batch)


def cases_for(device: str, short: bool) -> dict[str, Case]:
    """In the short form, every case has a small model and few rows, and all but one are optional."""
    cases = _cases_on_a_cpu()
    if device == "cuda":
        cases = {name: _on_a_card(case) for name, case in cases.items()}
    if not short:
        return cases
    sizes = {"model": "llama-3.2-1b", "batch": 16}
    if device == "cpu":
        sizes = {"model": "narrow-llama", "seq": 320, "batch": 4}
    return {name: replace(case, **sizes, steps=2, is_optional=name != "documents") for name, case in cases.items()}
