"""What each kind of trainer is like, for the code that runs without torch. `workload.trainer_kind` gives one.

A new kind is a class here, and the module of `autofit.trainers` that its `builder` names.
"""

from __future__ import annotations

import importlib.util
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Literal

from autofit import values
from autofit.errors import BadInput
from autofit.hf.origin import library_class_names, trl_class_names

if TYPE_CHECKING:
    from autofit.spec.settings import Settings
    from autofit.spec.workload import Workload

MEANS_OVER_PAIRS = (
    *("sigmoid", "sigmoid_norm", "hinge", "ipo", "exo_pair", "nca_pair", "robust", "bco_pair", "sppo_hard"),
    *("apo_zero", "apo_down", "discopop", "udpo"),
)
"""TRL's losses that a split leaves alone. `aot` ranks a micro-batch's pairs, and `sft` is a mean over its tokens."""
USUAL_GENERATIONS = 8
"""TRL's default for the completions of each prompt."""
GENERATES = (
    "generates as it trains, and autofit does not measure that. To size its training half, search the same model with "
    "seq= at the longest prompt and completion together, and memory= less what generation takes."
)


class TrainerKind:
    """The defaults describe transformers' own Trainer, which learns from labelled rows."""

    objective = "sft"
    trainer = "transformers"
    """With `objective`, the settings that choose this kind."""
    builder = "autofit.trainers.supervised:SupervisedBuilder"
    own_builder: str | None = None
    """The builder for a user's trainer of this kind, if the owner's will not do."""
    built_script = "autofit.trainers.script:BuiltScript"
    """The class that carries such a trainer to the workers."""
    trainer_class = "Trainer"
    arguments_class = "TrainingArguments"
    title = "transformers' Trainer"
    config_format = "json"
    """The format of its own library's config files."""
    libraries: tuple[str, ...] = ()
    """The optional packages that it needs. A run records their versions."""

    row_format: Literal["examples", "pairs", "prompts"] = "examples"
    row_noun = "row"
    sequences = 1
    """How many sequences of one row pass through the model together."""
    text_columns = "text, messages, or prompt and completion"
    dataset_columns = "input_ids and labels"
    """What the trainer wants in its `train_dataset`."""
    prepared_shape = "input_ids"
    """What a run calls the shape of rows that the user's trainer has prepared."""
    random_row_source: str | None = None
    """For an exported script: a row's entries, made from the tokens `ids`. None leaves them to the task."""
    always_has_mask = False
    """Whether even one row is a padded batch, so that every trial has a full attention mask."""
    prepares_rows = False
    """Whether the trainer's constructor tokenizes and packs the rows, and brings a collator for them."""
    can_pack = True
    """Whether several rows can be packed into one sequence, by the trainer or by a framework around it."""

    task: str | None = None
    """The task that the kind implies. None leaves it to the user and the model."""
    num_labels: int | None = None
    uses_model_loss = True
    """Whether the loss is the model's own mean over labels, so that a split can be weighed by its labels."""
    has_logits = True
    """Whether a model that predicts no class scores each token against its vocabulary."""
    keeps_batches_whole = False
    """Whether the loss compares a batch's rows, so that none is ever split, in training or in evaluation."""
    chunks_loss = False
    """Whether the trainer keeps from holding all the logits by itself."""
    has_fused_head = False
    """Whether it scores tokens in a fused head, which on a small vocabulary can need more than whole logits."""
    casts_adapters = False
    """Whether the trainer casts QLoRA's adapters to bf16 under bf16 autocast."""
    has_reference = False
    """Whether a frozen model scores each row too."""
    can_precompute_reference = False
    generates = False
    """Whether it makes its rows, by completing prompts."""
    why_it_must_be_built = "prepares the pairs and the reference"

    whole_logit_bytes = 6
    """What `whole_logits` adds for each token and vocabulary entry."""
    keeps_language_head = False
    """Whether a framework leaves the language model's head in memory beside the one that trains."""
    trace_caveat: str | None = None
    """How a plan's trace, which is of the plain Trainer, differs from this trainer's step."""
    traced_settings: Mapping[str, object] = {}
    """Changes to the workload that leave only what a trace sees. The formula adds the rest."""
    traced_knobs: Mapping[str, str] = {}
    """Knob values that stand in, in a trace, for what the trainer does by itself."""

    def ruled_out(self) -> dict[tuple[str, Any], str]:
        """Return the reason for each knob and value that cannot work in this trainer."""
        return {}

    def fields(self, workload: Workload) -> dict[str, Any]:
        """Return the fields of the trainer's arguments that the workload decides."""
        return {}

    def check_settings(self, settings: Settings) -> None:
        """Refuse what was typed if it does not go with this kind."""
        for key in ("packing", "padding_free"):
            if getattr(settings, key):
                raise BadInput(f"{key} is a setting of TRL's SFTTrainer. Add trainer=trl.")
        _refuse_assistant_only_in_another_task(settings)
        if settings.assistant_only and settings.data is None:
            raise BadInput(
                "assistant_only chooses what is learned of the data. Add data=, or leave assistant_only out."
            )

    def with_defaults(self, settings: Settings) -> Settings:
        """Fill in the settings that only this kind has. Refuse those that only another has."""
        for key in ("num_generations", "generation_batch_size", "beta"):
            if getattr(settings, key) is not None:
                raise BadInput(f"{key} is for objective=grpo. Add that, or leave {key} out.")
        return settings

    def check_task(self, workload: Workload) -> None:
        """Refuse the task that the model turned out to have, if this kind cannot train it."""

    def check_arguments_class(self, arguments_class: type) -> None:
        """Refuse a user's arguments that are for another kind of trainer."""
        theirs = kind_of_class(arguments_class)
        if theirs is self:
            return
        if theirs is SUPERVISED:
            advice = f"Pass TRL's {self.arguments_class}"
        elif isinstance(theirs, Sft):
            advice = "Search with trainer=trl"
        else:
            advice = "Search for that one"
        raise BadInput(f"This run was measured in another trainer than these arguments are for. {advice}.")

    def warm_up_settings(self) -> dict[str, str]:
        """Return the settings of a toy workload that makes a worker import and start what this kind will use."""
        return {"objective": self.objective, "trainer": self.trainer}

    def loss_over_the_batch(self, args: object) -> str | None:
        """Name the setting in these arguments that makes the loss depend on which rows share a micro-batch."""
        return None

    def setting_that_fixes_the_split(self, args: object) -> str | None:
        """Name the setting in these arguments under which a loader with another micro-batch learns something else."""
        return self.loss_over_the_batch(args)


class _InTrl(TrainerKind):
    trainer = "trl"
    config_format = "trl"
    libraries = ("trl",)
    prepares_rows = True
    chunks_loss = True
    casts_adapters = True

    def __init__(self, name: str) -> None:
        self.trainer_class = f"{name}Trainer"
        self.arguments_class = f"{name}Config"
        self.title = f"TRL's {name}Trainer"
        self.trace_caveat = f"The plain Trainer was traced. {name}Trainer's loss and batches differ"

    def ruled_out(self) -> dict[tuple[str, Any], str]:
        reasons: dict[tuple[str, Any], str] = {("kernels", "liger"): "TRL has deprecated Liger"}
        if self.task != "classification":
            reasons["loss", "chunked"] = f"{self.trainer_class} brings its own chunked loss"
        return reasons


class Sft(_InTrl):
    builder = "autofit.trainers.sft:SftBuilder"

    def fields(self, workload: Workload) -> dict[str, Any]:
        fields = {"max_length": workload.seq, "packing": workload.packing, "padding_free": workload.padding_free}
        if workload.assistant_only:
            fields["assistant_only_loss"] = True
        return fields

    def check_settings(self, settings: Settings) -> None:
        _refuse_assistant_only_in_another_task(settings)
        _require_trl("trainer=trl")

    def check_task(self, workload: Workload) -> None:
        if not workload.task_type.is_causal:
            raise BadInput(
                f"SFTTrainer trains causal language models, and this is task={workload.task}. Leave trainer out."
            )


class _Preference(_InTrl):
    can_pack = False
    uses_model_loss = False

    def fields(self, workload: Workload) -> dict[str, Any]:
        fields: dict[str, Any] = {"max_length": workload.seq}
        if workload.keeps_dropout:
            fields["disable_dropout"] = False
        return fields

    def check_settings(self, settings: Settings) -> None:
        _check_implied(self, settings, num_labels=1)


class _Pairs(_Preference):
    builder = "autofit.trainers.preference:PreferenceBuilder"
    row_format = "pairs"
    row_noun = "pair"
    prepared_shape = "pairs"
    sequences = 2
    always_has_mask = True
    text_columns = dataset_columns = "prompt, chosen and rejected"
    # A reward model's rows are the same pairs, with no reference.
    traced_settings: Mapping[str, object] = {"objective": "reward", "whole_logits": False}

    def ruled_out(self) -> dict[tuple[str, Any], str]:
        return super().ruled_out() | {("parallel", "fsdp"): "pairs are not measured under FSDP"}


class Dpo(_Pairs):
    objective = "dpo"
    task = "causal-lm"
    has_reference = True
    can_precompute_reference = True
    has_fused_head = True
    whole_logit_bytes = 20
    random_row_source = '"prompt_ids": ids[:1], "chosen_ids": ids[1:], "rejected_ids": ids[:0:-1]'
    traced_knobs: Mapping[str, str] = {"loss": "chunked"}

    def loss_over_the_batch(self, args: object) -> str | None:
        losses = getattr(args, "loss_type", ())
        if isinstance(losses, str):
            losses = [losses]
        others = [loss for loss in losses if loss not in MEANS_OVER_PAIRS]
        return values.format_setting("loss_type", others) if others else None


class Reward(_Pairs):
    objective = "reward"
    task = "classification"
    num_labels = 1
    whole_logit_bytes = 12
    random_row_source = '"chosen_ids": ids, "rejected_ids": ids[::-1]'
    keeps_language_head = True


class Kto(_Preference):
    """Only a user's own KTOTrainer is measured. Its rows are single sequences, so it takes the default builder's."""

    objective = "kto"
    task = "causal-lm"
    has_reference = True
    whole_logit_bytes = 0

    def warm_up_settings(self) -> dict[str, str]:
        return {"objective": "sft", "trainer": "trl"}


class Rollouts(_InTrl):
    """GRPO and RLOO. A row is a prompt with one completion: `seq` is all of it, and `target_seq` the completion."""

    builder = "autofit.trainers.rollouts:RolloutBuilder"
    built_script = "autofit.trainers.rollout_script:RolloutScript"
    task = "causal-lm"
    row_noun = "completion"
    text_columns = dataset_columns = "prompt"
    prepared_shape = "prompts"
    generates = True
    why_it_must_be_built = "generates its own rows"
    always_has_mask = True
    prepares_rows = False
    can_pack = False
    uses_model_loss = False
    has_fused_head = True
    whole_logit_bytes = 0

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self.objective = name.lower()

    def ruled_out(self) -> dict[tuple[str, Any], str]:
        return super().ruled_out() | {
            ("parallel", "fsdp"): "generation is not measured under FSDP",
            ("balance_ranks", True): "a completion is logged by the rank that generated it",
        }

    def fields(self, workload: Workload) -> dict[str, Any]:
        return {"max_completion_length": workload.target_seq, "num_generations": workload.num_generations}

    def warm_up_settings(self) -> dict[str, str]:
        return {"objective": "sft", "trainer": "trl"}

    def loss_over_the_batch(self, args: object) -> str | None:
        quantile = getattr(args, "top_entropy_quantile", 1)
        return values.format_setting("top_entropy_quantile", quantile) if quantile < 1 else None


class Grpo(Rollouts):
    """GRPO, which a search can also build from a model's name."""

    builder = "autofit.trainers.grpo:GrpoBuilder"
    row_format = "prompts"
    traced_settings: Mapping[str, object] = {"beta": None}
    traced_knobs: Mapping[str, str] = {"loss": "chunked"}

    def with_defaults(self, settings: Settings) -> Settings:
        return settings.changed(num_generations=settings.num_generations or USUAL_GENERATIONS)

    def check_settings(self, settings: Settings) -> None:
        _check_implied(self, settings, columns=(), images=None, image_size=None)
        seq, target_seq = settings.seq, settings.target_seq
        if target_seq is None:
            raise BadInput(
                f"objective=grpo needs the longest completion. Add target_seq={seq // 2}: seq is the prompt and the "
                "completion together."
            )
        if target_seq >= seq:
            raise BadInput(
                f"seq={seq} is the prompt and the completion together, and target_seq={target_seq} leaves no room "
                f"for a prompt. Use seq={2 * target_seq}, or a lower target_seq."
            )
        batch, generated = settings.effective_batch, settings.generation_batch_size
        if generated and generated % batch:
            raise BadInput(
                f"generation_batch_size={generated} is no whole number of steps of batch={batch}. Use "
                f"generation_batch_size={generated - generated % batch + batch}, or your own trainer and "
                "autofit.tune_trainer."
            )
        key = "generation_batch_size" if generated else "batch"
        _check_whole_groups(key, generated or batch, settings.num_generations or USUAL_GENERATIONS)

    def setting_that_fixes_the_split(self, args: object) -> str | None:
        if getattr(args, "loss_type", None) == "bnpo":
            return "loss_type=bnpo"
        for name in ("entropy_coef", "use_adaptive_entropy", "router_aux_loss_coef"):
            if value := getattr(args, name, None):
                return values.format_setting(name, value)
        return self.loss_over_the_batch(args)


class Embedding(TrainerKind):
    """Only a user's own trainer is measured. Its rows are columns of text, and its loss compares them."""

    objective = "embedding"
    trainer = "sentence-transformers"
    own_builder = "autofit.trainers.embedding:EmbeddingBuilder"
    built_script = "autofit.trainers.embedding:EmbeddingScript"
    trainer_class = "SentenceTransformerTrainer"
    arguments_class = "SentenceTransformerTrainingArguments"
    title = "SentenceTransformerTrainer"
    libraries = ("sentence-transformers",)
    can_pack = False
    uses_model_loss = False
    why_it_must_be_built = "prepares the rows and the loss"
    has_logits = False
    keeps_batches_whole = True

    def ruled_out(self) -> dict[tuple[str, Any], str]:
        return {
            ("batching", "sorted"): "sorting a step's rows would give each other negatives",
            ("optim", "muon"): f"{self.trainer_class} builds its optimizer from the loss's weights too",
            ("compile", "regional"): f"compiled layers are not measured in {self.trainer_class}",
        }

    def check_arguments_class(self, arguments_class: type) -> None:
        if kind_of_class(arguments_class) is not self:
            raise BadInput(f"This run was measured in a {self.trainer_class}. Pass one, or tune this trainer.")

    def warm_up_settings(self) -> dict[str, str]:
        return SUPERVISED.warm_up_settings()

    def loss_over_the_batch(self, args: object) -> str:
        return "trainer.loss"


class CrossEncoding(Embedding):
    objective = "cross-encoder"
    built_script = "autofit.trainers.embedding:CrossEncoderScript"
    trainer_class = title = "CrossEncoderTrainer"
    arguments_class = "CrossEncoderTrainingArguments"


EMBEDDING = Embedding()
CROSS_ENCODING = CrossEncoding()
_EMBEDDING_KINDS = {kind.objective: kind for kind in (EMBEDDING, CROSS_ENCODING)}
SUPERVISED = TrainerKind()
TRL_KINDS: dict[str, TrainerKind] = {
    kind.objective: kind
    for kind in (Sft("SFT"), Dpo("DPO"), Reward("Reward"), Kto("KTO"), Grpo("GRPO"), Rollouts("RLOO"))
}


def kind_for(objective: str, trainer: str = "transformers") -> TrainerKind:
    """Return the kind that these two settings choose."""
    if (objective, trainer) == (SUPERVISED.objective, SUPERVISED.trainer):
        return SUPERVISED
    return _EMBEDDING_KINDS.get(objective) or TRL_KINDS[objective]


def is_known_objective(objective: str) -> bool:
    return objective in TRL_KINDS or objective in _EMBEDDING_KINDS


def kind_of_class(given: type) -> TrainerKind:
    """Return the kind that a class of trainers or of arguments belongs to, or derives from."""
    if embedding_names := library_class_names(given, "sentence_transformers"):
        is_cross_encoders = any(name.startswith("CrossEncoder") for name in embedding_names)
        return CROSS_ENCODING if is_cross_encoders else EMBEDDING
    names = trl_class_names(given)
    for kind in TRL_KINDS.values():
        if kind.trainer_class in names or kind.arguments_class in names:
            return kind
    return SUPERVISED


def loss_over_the_batch(args: object) -> str | None:
    """Name the setting in any trainer's arguments that makes its loss depend on which rows share a micro-batch."""
    return kind_of_class(type(args)).loss_over_the_batch(args)


def read_objective(key: str, value: object) -> str:
    word = str(value).strip().lower()
    if word == "kto":
        values.refuse(key, value, "is measured in your own KTOTrainer. Build it, and call autofit.tune_trainer.")
    if word == "rloo":
        trainer = TRL_KINDS[word].trainer_class
        values.refuse(key, value, f"is measured in your own {trainer}. Build it, and call autofit.tune_trainer.")
    if word == "ppo":
        values.refuse(key, value, GENERATES)
    return str(values.one_of("sft", "dpo", "reward", "grpo", spellings={"rm": "reward"})(key, value))


def _check_implied(kind: TrainerKind, settings: Settings, **others: object) -> None:
    """Refuse a setting that was typed with another value than the objective implies."""
    chosen = f"objective={kind.objective}"
    implied = {"trainer": "trl", "task": kind.task, "packing": False, "padding_free": False, **others}
    for key, value in implied.items():
        if key in settings.model_fields_set and getattr(settings, key) != value:
            given = values.format_setting(key, getattr(settings, key))
            raise BadInput(f"{given} does not go with {chosen}. Leave {key} out.")
    if settings.assistant_only:
        raise _assistant_only_error(chosen)
    _require_trl(chosen)


def _check_whole_groups(key: str, completions: int, group: int) -> None:
    if completions % group == 0:
        return
    below = completions - completions % group
    advice = f"{key}={' or '.join(str(size) for size in (below, below + group) if size)}"
    if divisors := [size for size in range(2, completions + 1) if completions % size == 0]:
        advice += f", or num_generations={min(divisors, key=lambda size: abs(size - group))}"
    raise BadInput(
        f"{key}={completions} counts completions, which come in groups of num_generations={group}. Use {advice}."
    )


def _refuse_assistant_only_in_another_task(settings: Settings) -> None:
    if settings.assistant_only and settings.task not in (None, "causal-lm"):
        raise _assistant_only_error(f"task={settings.task}")


def _assistant_only_error(other: str) -> BadInput:
    return BadInput(f"assistant_only=true is for a causal model's conversations, not {other}. Leave it out.")


def _require_trl(setting: str) -> None:
    if importlib.util.find_spec("trl") is None:
        raise BadInput(f"{setting} needs TRL. Install it with `pip install trl`.")
