"""A run's winner as a framework's file. What is written is read back, and must be what was measured."""

import copy
import os
from dataclasses import replace
from typing import Any

from autofit.configs.common import adapters, fsdp
from autofit.configs.exporting import learning
from autofit.configs.exporting.command import search_for
from autofit.configs.format import LORA_SETTINGS, Context, Parsed, Precision
from autofit.configs.formats import FORMATS, format_named, key_notes, keys_by_kind, native_format, read_config
from autofit.configs.reading import mirrored
from autofit.configs.reading.stand_ins import with_stand_ins
from autofit.configs.text.document import Document, read_document
from autofit.configs.text.editing import Changes, edited, new_document
from autofit.configs.text.keys import Keys
from autofit.errors import BadInput
from autofit.records.run import Run
from autofit.records.target import stock_trainer_scales_wrongly
from autofit.records.trial import Trial
from autofit.records.trust import is_trusted, may_keep_trust, needs_trust
from autofit.spec.knobs import KNOBS, Candidate, Choices
from autofit.spec.settings import KEYS
from autofit.spec.workload import Workload
from autofit.values import format_setting

_PASSES = 4
"""How often a copy is edited and read again. One key can change what another means, as the method does."""
_SAID_WHEN_OFF = ("bf16", "gradient_checkpointing", "activation_checkpointing", "disable_gradient_checkpointing")
_UNSAID = {"packing": False, "padding_free": False, "unfrozen_parameters": (), "adapts_experts": True}
_ON_BY_DEFAULT = ("double_quantization", "peft_autocast_adapter_dtype", "pad_to_sequence_len", "tf32")
_OF_ADAPTERS = ("method", "adapter_dtype", *LORA_SETTINGS)


class Unwritable(BadInput):
    """The file cannot say this trial. It may be able to say another."""


class ConfigWriter:
    """Writes any trial of one run, for one target."""

    def __init__(self, target: str, run: Run, settings_only: bool = False) -> None:
        self.run = run
        self.settings_only = settings_only
        self.wants_json = target == "json"
        self.format = native_format(run.workload.trainer_kind) if self.wants_json else FORMATS[target]
        self.original = self._find_original()
        """The file that the run began from, if the export is a copy of it."""
        if self.original:
            self.format = format_named(self.format.name, self.original)

    def _find_original(self) -> Document | None:
        origin = self.run.origin
        if origin is None or origin.format != self.format.name or not os.path.isfile(origin.path):
            return None
        if self.wants_json and not origin.path.lower().endswith(".json"):
            return None
        return read_document(origin.path)

    def for_workload(self, workload: Workload) -> "ConfigWriter":
        other = copy.copy(self)
        other.run = self.run.model_copy(update={"workload": workload})
        return other

    @property
    def original_keys(self) -> Keys:
        return Keys(self.original or Document(name="", text="", is_json=self.wants_json))

    @property
    def context(self) -> Context:
        run = self.run
        return Context.of(
            run.workload,
            layers=run.layers,
            supports_bf16=run.origin.supports_bf16 if run.origin else True,
            has_renamed_checkpointing=run.environment.has_renamed_checkpointing,
            device=run.environment.type,
        )

    def limits(self) -> Choices:
        """Return the values that the file can say, for the knobs of which it cannot say all."""
        assert self.run.best is not None
        return _Writing(self, self.run.best).limits()

    def precisions(self, method: str, attention: str, is_sharded: bool = False) -> list[Precision]:
        """Return the precisions in which the framework would train as the trials did."""
        format = self.format
        context = replace(self.context, is_sharded=is_sharded)
        origin = self.run.origin
        options = format.precisions(method, attention, context)
        if not (origin and origin.format == format.name):
            options = [each for each in options if not format.is_only_a_bound(each)]
        if self.script_has_its_default("dtype"):
            options = [each for each in options if each.dtype == context.loaded_as_saved(each.autocast)]
        return options

    def script_has_its_default(self, knob: str) -> bool:
        """Whether the user's script decides this knob, and they did not pin it. It then has transformers' default."""
        is_the_scripts = knob in self.format.left_to_the_script(self.original_keys)
        return is_the_scripts and len(self.run.choices.get(knob, ())) > 1

    def mirroring(self, trial: Trial) -> dict[str, Any]:
        """Return the settings that would have had the trials hold what the framework holds."""
        writing = _Writing(self, trial)
        parsed, _ = writing.read(writing.draft())
        return mirrored.changes(self.format, parsed.settings, self.run.workload, trial.candidate, writing.context)

    def why_padding_may_not_fit(self, trial: Trial) -> str | None:
        return _Writing(self, trial).why_padding_may_not_fit(packs_without_mask=self.original is not None)

    def document(self, trial: Trial) -> Document:
        """Return the file with the trial's settings, and no word on its data yet."""
        document = _Writing(self, trial).checked()
        if self.settings_only:
            return document
        if self.original:
            return edited(document, learning.keys_for_copy(self.format, self.run))
        return edited(document, learning.keys_for_new_file(self.format, self.run))

    def text_and_remarks(self, trial: Trial, data_keys: Changes, has_tokens: bool) -> tuple[str, list[str]]:
        document = edited(self.document(trial), data_keys)
        remarks = [*self._remarks_on_origin(), *_Writing(self, trial).remarks(document, has_tokens)]
        processes = self.run.workload.processes
        # A copy that was searched for one process keeps the batch of one, on however many the user starts.
        is_counted = processes > 1 or (self.original is None and self.run.environment.type.has_own_memory)
        if self.format.processes_key and is_counted and not self.wants_json:
            document = edited(document, {self.format.processes_key: processes})
        return document.text, remarks

    def _remarks_on_origin(self) -> list[str]:
        workload = self.run.workload
        origin = self.run.origin
        remarks = []
        if origin and self.original and self.original.sha256 != origin.sha256:
            remarks.append(f"{origin.path} has changed since the search. This copies it as it is now.")
        had_trust = self.original_keys.is_on("trust_remote_code")
        if is_trusted(workload):
            remarks.append(f"The file lets its trainer run the code in {workload.location}. Read that code first.")
        elif needs_trust(workload) or (had_trust and not may_keep_trust(workload)):
            remarks.append(
                "The file does not let the model's own code run. Once you have read that code, export with "
                "trust_remote_code=true."
            )
        return remarks


class _Writing:
    """The work of writing one trial: a draft of the file, and the checks that it reads back as measured."""

    def __init__(self, writer: ConfigWriter, winner: Trial) -> None:
        self.writer = writer
        self.format = writer.format
        self.original = writer.original
        self.run = writer.run
        self.workload = writer.run.workload
        self.winner = winner
        self.candidate = winner.candidate
        self.context = replace(writer.context, is_sharded=self.candidate.parallel == "fsdp")
        self.eval_batch = winner.evaluation.batch if winner.evaluation else self.candidate.micro_batch
        if self.workload.trainer_kind.generates:  # TRL evaluates whole groups.
            self.eval_batch = self.workload.num_generations or self.eval_batch
        self.ddp_keys: Changes = {}
        if self.candidate.parallel == "ddp":
            self.ddp_keys = dict(KNOBS["parallel"].arguments(self.candidate, self.workload, 0))

    def draft(self) -> Document:
        return self._copy_of(self.original) if self.original else self._new_file()

    def checked(self) -> Document:
        self._check_generation()
        self._check_limits()
        self._check_accumulation()
        document = self.draft()
        parsed, keys = self.read(document)
        elsewhere = self.format.left_to_the_script(keys)
        if self._script_adds_lora():
            elsewhere += _OF_ADAPTERS
        self._refuse({name: value for name, value in self._differing(parsed).items() if name not in elsewhere})
        self._refuse({key: keys.peek(key) for key in keys.replaced})
        if problem := self.why_padding_may_not_fit(bool(parsed.settings.get("packs_without_mask"))):
            raise Unwritable(problem)
        if problem := mirrored.problem(self.format, parsed.settings, self.workload, self.candidate, self.context):
            raise Unwritable(problem)
        return document

    def remarks(self, document: Document, has_tokens: bool) -> list[str]:
        format = self.format
        workload = self.workload
        parsed, keys = self.read(document)
        as_written, _ = self._read_as_written(document)
        remarks = [
            f"The file keeps its {format_setting(knob, asked)}. The trials ran {format_setting(knob, measured)}."
            for knob, (asked, measured) in self._stand_ins(as_written).items()
        ]
        remarks += [*parsed.loss_notes(self.candidate), *parsed.fsdp_notes]
        remarks += [*parsed.notes, *format.differences(workload, self.candidate, self.context)]
        remarks += key_notes(keys_by_kind(format, keys), "the file")
        if workload.trainer_kind.generates:
            longest = workload.at_its_longest().seq - (workload.target_seq or 0)
            remarks.append(f"It was measured on prompts of up to {longest:,} tokens, and TRL cuts none.")
            if not keys.has("reward_funcs"):
                remarks.append("The file names no rewards yet. Add reward_funcs to it.")
        if parsed.data is None and format.data_keys:
            remarks.append(f"The file names no data yet. Add {format.data_keys} to it.")
        is_formatted_there = not (format.reads_rows_as_autofit or has_tokens)
        if workload.data and not workload.data.judged_at and is_formatted_there:
            remarks.append(format.formatting_note())
        if workload.data and parsed.eval_batch and not workload.eval_data:
            remarks.append("The file evaluates, and the trials had no eval_data. Longer rows there may not fit.")
        return remarks

    def _read_as_written(self, document: Document) -> tuple[Parsed, Keys]:
        return read_config(self.format, document, self.context, (*KNOBS, *KEYS))

    def read(self, document: Document) -> tuple[Parsed, Keys]:
        """Read a file with the measured stand-ins in it, so that the keys which they stood for do not differ."""
        parsed, keys = self._read_as_written(document)
        measured = {knob: stand_in for knob, (_, stand_in) in self._stand_ins(parsed).items()}
        parsed.own = with_stand_ins(parsed.own, measured, self.format, self.context)
        return parsed, keys

    def _stand_ins(self, parsed: Parsed) -> dict[str, tuple[Any, Any]]:
        """Return the file's value and the measured one, for each stand-in that still holds. The file may change."""
        recorded = self.run.origin.stand_ins if self.run.origin and self.original else {}
        pairs = {knob: (getattr(parsed.own, knob), getattr(self.candidate, knob)) for knob in recorded if knob in KNOBS}
        return {knob: pair for knob, pair in pairs.items() if pair == recorded[knob]}

    def _new_file(self) -> Document:
        groups = self.format.write(self.workload, self.candidate, self.writer.original_keys, self.context).values()
        changes = {key: value for group in groups for key, value in group.items() if _is_worth_saying(key, value)}
        changes |= self.ddp_keys | self._precomputing_keys() | {self.format.eval_batch_key: self.eval_batch}
        changes |= self.format.new_file_keys(self.workload, self.run.environment.type)
        return new_document("the export", changes, is_json=self.writer.wants_json)

    def _copy_of(self, document: Document) -> Document:
        for _ in range(_PASSES):
            document = edited(document, self._corrections(document))
        parsed, _ = self._read_as_written(document)
        if (parsed.eval_batch or 0) > self.eval_batch and not self.workload.trainer_kind.generates:
            document = edited(document, {self.format.eval_batch_key: self.eval_batch})
        document = edited(document, self._precomputing_keys())
        if self.format.has_ddp_keys and not parsed.own.parallel:
            document = edited(document, self.ddp_keys)
        return document

    def _corrections(self, document: Document) -> Changes:
        """Return the keys to change in a copy, for each setting that it does not yet say as it was measured."""
        parsed, keys = self.read(document)
        differing = self._differing(parsed)
        names = {*differing, *parsed.unclear, "trust_remote_code"}
        if self.candidate.checkpointing != "none":
            names.add("checkpointing")  # The reentrant mode is always written out: its default has changed.
        groups = self.format.write(self.workload, self.candidate, keys, self.context)
        if fsdp.checkpoints(keys):  # FSDP's own checkpointing stays only if it is what was measured.
            if differing.keys() & {"checkpointing", "checkpoint_layers", "offload"}:
                groups["checkpointing"] = groups["checkpointing"] | fsdp.without_checkpointing(keys)
            else:
                groups["checkpointing"] = {}

        changes: Changes = dict(keys.replaced)
        for name, its_keys in groups.items():
            if name in names:
                changes |= its_keys
        if self.context.is_sharded:
            if not keys.replaced:
                changes |= fsdp.as_measured(keys, self.workload.processes)
        elif "parallel" in names:
            changes |= fsdp.turned_off(keys)
        return changes

    def _precomputing_keys(self) -> Changes:
        """Return the batch that the reference is precomputed at. With no key it is the micro-batch, never more."""
        key = self.format.precompute_batch_key
        if not (key and self.candidate.precompute_ref_log_probs):
            return {}
        return {key: self.winner.precompute_batch or self.candidate.micro_batch}

    def _measured(self) -> dict[str, Any]:
        """Return the settings and knobs of the trial that the file must say."""
        names = ["revision", "seq", "target_seq", "packing", "padding_free"]
        if self.workload.trainer_kind.generates:  # No key limits a prompt.
            names = ["revision", "target_seq", "num_generations", "generation_batch_size"]
        names += LORA_SETTINGS if self.candidate.has_adapters else ["unfrozen_parameters"]
        if self.candidate.method == "qlora":
            names.append("load_in_8bit")
            if self.context.has_experts:
                names.append("quantize_experts")
        settings = {name: getattr(self.workload, name) for name in names}
        if self.workload.trainer_kind.generates:
            settings["beta"] = self.workload.beta or None
        return settings | {
            knob: value for knob, value in self.candidate._asdict().items() if knob in self.format.writes
        }

    def _differing(self, parsed: Parsed) -> dict[str, Any]:
        """Return the measured value of each setting and knob for which the file has another."""
        workload = self.workload
        said = _UNSAID | parsed.settings | parsed.own._asdict()
        if not (said["parallel"] or self.context.is_sharded):
            said["parallel"] = self.candidate.parallel  # DDP is up to the launcher.
        measured = self._measured()
        if said["model"] not in (workload.model, workload.location):
            measured["model"] = workload.location
        if "device" in said:
            measured["device"] = self.run.environment.device
        adapts_all_linear = self.candidate.has_adapters and adapters.has_all_linear(workload)
        if self.context.has_experts and adapts_all_linear and not workload.adapts_experts:
            measured["adapts_experts"] = False
        if set(said.get("lora_targets") or ()) == set(workload.lora_targets):
            measured.pop("lora_targets", None)
        return {
            name: value
            for name, value in measured.items()
            if said.get(name) not in (value, self.format.reads_as(name, value))
        }

    def _parsed_original(self) -> Parsed | None:
        if self.original is None:
            return None
        parsed, _ = self.read(self.original)
        return parsed

    def _script_adds_lora(self) -> bool:
        """Say whether the user pinned LoRA. They then have it in their own script, so arguments alone serve them."""
        is_the_scripts = "method" in self.format.left_to_the_script(self.writer.original_keys)
        searched = set(self.run.choices.get("method", ()))
        return is_the_scripts and "lora" in searched and searched.isdisjoint(self.format.methods)

    def limits(self) -> Choices:
        context = self.context
        parsed = self._parsed_original()
        if parsed:
            kept: Choices = {"loss": (parsed.own.loss,), "attention": (parsed.own.attention,)}
            context = replace(context, kept=kept, limits=parsed.limits)
        limits = self.format.limits(context)
        limits["parallel"] = ("ddp", "fsdp") if parsed and parsed.own.parallel == "fsdp" else ("ddp",)
        if self.writer.script_has_its_default("attention"):
            limits["attention"] = ("sdpa", "eager")
        if self._script_adds_lora():
            limits["method"] = ("lora",)
        for name, knob in KNOBS.items():
            searched = self.run.choices.get(name) or (getattr(self.candidate, name),)
            if name not in limits and (needing := knob.values_needing_trainer(searched)):
                limits[name] = tuple(value for value in searched if value not in needing)
        return limits

    def _check_limits(self) -> None:
        format = self.format
        workload = self.workload
        candidate = self.candidate
        if format.trainer_and_task(self.context)["task"] not in (None, workload.task):
            raise BadInput(
                f"{format.title} trains causal language models, and this is task={workload.task}. Use to=script."
            )
        limits = self.limits()
        wrong = {knob: value for knob, value in self.winner.knobs.items() if value not in limits.get(knob, (value,))}
        original = self._parsed_original()
        unsaid = format.cannot_say(workload, [candidate.method], self.context, original.settings if original else {})
        wrong |= {name: getattr(workload, name) for name in unsaid}
        if not format.has_trainer_of(workload, self.context):
            wrong["trainer"] = workload.trainer
        if "method" not in wrong:
            precision = Precision.of(candidate)
            if precision not in self.writer.precisions(candidate.method, candidate.attention, self.context.is_sharded):
                wrong |= precision.knobs()
        self._refuse(wrong)

    def _check_generation(self) -> None:
        """Refuse what no other trial would mend: a format with no keys for the objective, or generating in pieces."""
        title = self.format.title
        if not self.format.reads_objective(self.workload.objective) and self.workload.trainer_kind.generates:
            raise BadInput(f"autofit writes objective={self.workload.objective} for TRL, not {title}. Use to=trl.")
        rollout = self.winner.rollout
        if rollout and rollout.generation_batch:
            raise BadInput(
                f"The {rollout.completions} completions were generated {rollout.generation_batch} at a time, and "
                f"{title} alone generates them all at once, which may not fit. Use to=script."
            )

    def _check_accumulation(self) -> None:
        """Refuse a split that the stock Trainer scales wrongly, unless it is the file's own, and so changes nothing."""
        if not stock_trainer_scales_wrongly(self.winner):
            return
        original = self._parsed_original()
        if original and _split(original.own) == _split(self.candidate):
            return
        raise Unwritable(
            f"The stock Trainer scales this model's gradient wrongly when a batch is split, and a file for "
            f"{self.format.title} cannot correct that. Use to=script."
        )

    def _refuse(self, unwritable: dict[str, Any]) -> None:
        if unwritable:
            title = self.format.title
            why = self.format.why_not_lisa if self.candidate.lisa_layers else ""
            settings = " ".join(format_setting(*pair) for pair in unwritable.items())
            search = search_for(self.format, self.run, self.candidate, replace(self.context, is_sharded=False))
            raise Unwritable(
                f"A file for {title} cannot say what this winner was measured with: {settings}.{why}\n"
                f"to=script can. For a winner that {title} can run, search again:\n"
                f"  {search}"
            )

    def why_padding_may_not_fit(self, packs_without_mask: bool) -> str | None:
        """Return why the framework's attention mask may not fit, if so. `packs_without_mask` describes the file."""
        workload = self.workload
        kind = workload.trainer_kind
        if kind.always_has_mask:
            return None
        if workload.packs_without_mask and packs_without_mask:
            return None
        pads_rows = self.format.pads_rows or (workload.packing and not kind.prepares_rows)
        if not pads_rows:
            return None
        had_no_mask = self.candidate.micro_batch == 1 or workload.packs_without_mask
        if self.winner.padding_fits is False:
            outcome = "ran out of memory"
        elif self.winner.padding_fits is None and had_no_mask:
            outcome = "was not tried"
        else:
            return None
        title = self.format.title
        return (
            f"{title} pads even a single row, which needs a full attention mask, and this winner {outcome} with one. "
            f"Search again from a file for {title}, as in `autofit search from_config=FILE`."
        )


def _is_worth_saying(key: str, value: Any) -> bool:
    is_off = value is None or value is False
    return not is_off or key in (*_SAID_WHEN_OFF, *_ON_BY_DEFAULT) or "." in key or "reentrant" in key


def _split(candidate: Candidate) -> tuple[int, int]:
    return candidate.micro_batch, candidate.accumulation
