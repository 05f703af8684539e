"""A run's winner as a framework's file. What is written is read back, and must be what was measured."""

import os
from dataclasses import replace
from typing import Any

from autofit.configs import adapters, fsdp, mirrored, pairs
from autofit.configs.command import search_for
from autofit.configs.document import Document, read_document
from autofit.configs.editing import Changes, edited, new_document
from autofit.configs.format import LORA_SETTINGS, Context, Parsed, Precision
from autofit.configs.formats import FORMATS, is_for_v1, key_notes, keys_by_kind, read_config
from autofit.configs.keys import Keys
from autofit.configs.llama_factory_v1 import LlamaFactoryV1
from autofit.configs.stand_ins import with_stand_ins
from autofit.errors import BadInput
from autofit.knobs import KNOBS, Choices
from autofit.records.run import Run
from autofit.records.trial import Trial
from autofit.values import format_setting
from autofit.workload.settings import KEYS

_PASSES = 4
"""One key can change what another means, as the method does to the precision."""
_SAID_WHEN_OFF = ("bf16", "gradient_checkpointing", "activation_checkpointing", "disable_gradient_checkpointing")
_UNSAID = {"packing": False, "padding_free": False, "unfrozen_parameters": (), "adapts_experts": True}
_ON_BY_DEFAULT = ("double_quantization", "peft_autocast_adapter_dtype", "pad_to_sequence_len", "tf32")
_ASSISTANT_ONLY = {
    "json": "Your script must mask the other turns too.",
    "trl": "Add `assistant_only_loss: true` to do the same.",
    "axolotl": "axolotl does so with `type: chat_template` and `train_on_inputs: false`.",
    "llama-factory": "LLaMA-Factory does so unless `train_on_prompt` is on.",
}


class ConfigWriter:
    def __init__(self, target: str, run: Run, winner: Trial) -> None:
        self.run, self.winner, self.workload, self.candidate = run, winner, run.workload, winner.candidate
        self.wants_json = target == "json"
        self.format = FORMATS["trl" if self.wants_json and run.workload.in_trl else target]  # TRL reads JSON too.
        self.original: Document | None = None
        """The file that the run began from, if the export is a copy of it."""
        self.context = Context.of(
            run.workload,
            layers=run.layers,
            supports_bf16=run.origin.supports_bf16 if run.origin else True,
            has_renamed_checkpointing=run.environment.has_renamed_checkpointing,
            is_gpu=run.environment.type.is_gpu,
            is_sharded=self.candidate.parallel == "fsdp",
        )
        self.eval_batch = winner.evaluation.batch if winner.evaluation else self.candidate.micro_batch
        ddp_keys = KNOBS["parallel"].arguments(self.candidate, run.workload, 0)
        self.ddp_keys = dict(ddp_keys) if self.candidate.parallel == "ddp" else {}

    def text_and_remarks(self) -> tuple[str, list[str]]:
        remarks = self._find_original()
        format, workload = self.format, self.workload
        self._check_limits()
        document = self._copy_of(self.original) if self.original else self._new_file()
        parsed, keys = self._read(document)
        elsewhere = format.left_to_the_script(keys)
        self._refuse({name: value for name, value in self._differing(parsed).items() if name not in elsewhere})
        self._refuse({key: keys.peek(key) for key in keys.replaced})
        self._check_padded_rows_fit(parsed)
        mirrored.check(format.title, parsed.settings, workload, self.candidate, self.context)
        if workload.trust_remote_code:
            remarks.append(f"The file lets its trainer run the code in {workload.location}. Read that code first.")
        remarks += [
            f"The file keeps its {format_setting(knob, asked)}. The trials ran {format_setting(knob, measured)}."
            for knob, (asked, measured) in self._stand_ins(self._read_as_written(document)[0]).items()
        ]
        remarks += [*parsed.loss_notes(self.candidate), *parsed.fsdp_notes]
        remarks += [*parsed.notes, *format.differences(workload, self.candidate, self.context)]
        remarks += key_notes(keys_by_kind(format, keys), "the file")
        if parsed.data is None and format.data_keys:
            remarks.append(f"The file names no data yet. Add {format.data_keys} to it.")
        if workload.data and not workload.data.judged_at and format.trainer != "trl":
            remarks.append(format.formatting_note())
        if workload.data and parsed.eval_batch and not workload.eval_data:
            remarks.append("The file evaluates, and the trials had no eval_data. Longer rows there may not fit.")
        if workload.assistant_only:
            remarks.append(f"The search trained on the assistant's turns alone. {_ASSISTANT_ONLY[format.name]}")
        if workload.tokenizer:
            remarks.append(f"The rows were measured with tokenizer={workload.tokenizer}, which the file does not name.")
        return document.text, remarks

    def _find_original(self) -> list[str]:
        if (origin := self.run.origin) is None:
            return []
        only_measured = "This is a new file with the measured settings alone, so bring your learning rate and the like."
        only_measured += " It has the default loss." * self.workload.has_pairs
        if origin.format != self.format.name or (self.wants_json and not origin.path.lower().endswith(".json")):
            return [only_measured]
        if not os.path.isfile(origin.path):
            return [f"{origin.path} is no longer there. {only_measured}"]
        self.original = read_document(origin.path)
        if self.format.name == LlamaFactoryV1.name and is_for_v1(self.original):
            self.format = LlamaFactoryV1()
        has_changed = self.original.sha256 != origin.sha256
        return [f"{origin.path} has changed since the search. This copies it as it is now."] * has_changed

    def _read_as_written(self, document: Document) -> tuple[Parsed, Keys]:
        return read_config(self.format, document, self.context, (*KNOBS, *KEYS))

    def _read(self, document: Document) -> tuple[Parsed, Keys]:
        """With the stand-ins that were measured, so that the keys which they stood for do not count as different."""
        parsed, keys = self._read_as_written(document)
        measured = {knob: pair[1] for knob, pair in self._stand_ins(parsed).items()}
        parsed.own = with_stand_ins(parsed.own, measured, self.format, self.context)
        return parsed, keys

    def _stand_ins(self, parsed: Parsed) -> dict[str, tuple[Any, Any]]:
        """Those that still hold: the file may have changed."""
        recorded = self.run.origin.stand_ins if self.run.origin and self.original else {}
        pairs = {knob: (getattr(parsed.own, knob), getattr(self.candidate, knob)) for knob in recorded if knob in KNOBS}
        return {knob: pair for knob, pair in pairs.items() if pair == recorded[knob]}

    def _new_file(self) -> Document:
        nothing = Keys(Document(name="", text="", is_json=self.wants_json))
        groups = self.format.write(self.workload, self.candidate, nothing, self.context).values()
        changes = {key: value for group in groups for key, value in group.items() if _is_worth_saying(key, value)}
        changes |= self.ddp_keys | self._precomputing_keys() | {self.format.eval_batch_key: self.eval_batch}
        changes |= self.format.new_file_keys(self.workload, self.run.environment.type)
        return new_document("the export", changes, is_json=self.wants_json)

    def _copy_of(self, document: Document) -> Document:
        for _ in range(_PASSES):
            parsed, keys = self._read(document)
            names = {*self._differing(parsed), *parsed.unclear, "trust_remote_code"}
            names |= set() if _names_the_data(parsed, self.run) else {"data"}
            # The reentrant mode is always written out: its default has changed between releases.
            names |= set() if self.candidate.checkpointing == "none" else {"checkpointing"}
            groups = self.format.write(self.workload, self.candidate, keys, self.context)
            if fsdp.checkpoints(keys):
                is_alike = not {"checkpointing", "checkpoint_layers", "offload"} & self._differing(parsed).keys()
                groups["checkpointing"] = {} if is_alike else groups["checkpointing"] | fsdp.without_checkpointing(keys)
            changes: Changes = dict(keys.replaced)
            for name, its_keys in groups.items():
                changes |= its_keys if name in names else {}
            if self.context.is_sharded:
                changes |= {} if keys.replaced else fsdp.as_measured(keys, self.workload.processes)
            elif "parallel" in names:
                changes |= fsdp.turned_off(keys)
            document = edited(document, changes)
        parsed, _ = self._read_as_written(document)
        if (parsed.eval_batch or 0) > self.eval_batch:
            document = edited(document, {self.format.eval_batch_key: self.eval_batch})
        document = edited(document, self._precomputing_keys())
        return edited(document, self.ddp_keys if self.format.has_ddp_keys and not parsed.own.parallel else {})

    def _precomputing_keys(self) -> Changes:
        """Only TRL's file has the key. axolotl takes the micro-batch, which is never more."""
        if not (self.candidate.precompute_ref_log_probs and self.format.trainer == "trl"):
            return {}
        return {pairs.PRECOMPUTE_BATCH: self.winner.precompute_batch or self.candidate.micro_batch}

    def _differing(self, parsed: Parsed) -> dict[str, Any]:
        """The measured value of each setting and knob for which the file has another."""
        workload, candidate, has_experts = self.workload, self.candidate, self.context.has_experts
        names = ["revision", "seq", "target_seq", "packing", "padding_free"]
        names += LORA_SETTINGS if candidate.has_adapters else ["unfrozen_parameters"]
        names += ["load_in_8bit", *["quantize_experts"] * has_experts] * (candidate.method == "qlora")
        measured = {name: getattr(workload, name) for name in names}
        measured |= {knob: value for knob, value in candidate._asdict().items() if knob in self.format.writes}
        said = _UNSAID | parsed.settings | parsed.own._asdict()
        said["parallel"] = said["parallel"] or (
            None if self.context.is_sharded else candidate.parallel
        )  # The launcher's.
        if said["model"] not in (workload.model, workload.location):
            measured["model"] = workload.location
        if "device" in said:
            measured["device"] = self.run.environment.device
        if has_experts and candidate.has_adapters and adapters.has_all_linear(workload) and not workload.adapts_experts:
            measured["adapts_experts"] = False
        if set(said.get("lora_targets") or ()) == set(workload.lora_targets):
            measured.pop("lora_targets", None)
        alike = {name: (value, self.format.reads_as(name, value)) for name, value in measured.items()}
        return {name: value for name, value in measured.items() if said.get(name) not in alike[name]}

    def _check_limits(self) -> None:
        format, workload, origin = self.format, self.workload, self.run.origin
        measuring = format.trainer_and_task(workload.objective)
        if measuring["task"] not in (None, workload.task):
            raise BadInput(
                f"{format.title} trains causal language models, and this is task={workload.task}. Use to=script."
            )
        parsed = self._read(self.original)[0] if self.original else None
        kept: Choices = {knob: (getattr(parsed.own, knob),) for knob in ("loss", "attention")} if parsed else {}
        limits = format.limits(replace(self.context, kept=kept, limits=parsed.limits if parsed else {}))
        limits["parallel"] = ("ddp", "fsdp") if parsed and parsed.own.parallel == "fsdp" else ("ddp",)
        wrong = {knob: value for knob, value in self.winner.knobs.items() if value not in limits.get(knob, (value,))}
        unsaid = format.cannot_say(workload, [self.candidate.method], self.context, parsed.settings if parsed else {})
        wrong |= {name: getattr(workload, name) for name in unsaid}
        if workload.trainer != measuring["trainer"] and not workload.has_pairs:
            wrong["trainer"] = workload.trainer
        precision, kind = Precision.of(self.candidate), (self.candidate.method, self.candidate.attention)
        is_inexact = format.is_only_a_bound(precision) and not (origin and origin.format == format.name)
        if "method" not in wrong and (is_inexact or precision not in format.precisions(*kind, self.context)):
            wrong |= precision.knobs()
        self._refuse(wrong)

    def _refuse(self, unwritable: dict[str, Any]) -> None:
        if unwritable:
            title, why = self.format.title, self.format.why_not_lisa * bool(self.candidate.lisa_layers)
            settings = " ".join(format_setting(*pair) for pair in unwritable.items())
            search = search_for(self.format, self.run, self.candidate, replace(self.context, is_sharded=False))
            raise BadInput(
                f"A file for {title} cannot say what this winner was measured with: {settings}.{why}\n"
                f"to=script can. For a winner that {title} can run, search again:\n"
                f"  {search}"
            )

    def _check_padded_rows_fit(self, parsed: Parsed) -> None:
        if self.workload.has_pairs or (self.workload.packs_without_mask and parsed.settings.get("packs_without_mask")):
            return
        pads_rows = self.format.pads_rows or (self.workload.packing and not self.workload.is_sft)
        had_no_mask = self.candidate.micro_batch == 1 or self.workload.packs_without_mask
        is_untried = self.winner.padding_fits is None and had_no_mask
        if pads_rows and (self.winner.padding_fits is False or is_untried):
            raise BadInput(
                f"{self.format.title} pads even a single row, which needs a full attention mask, and this winner "
                f"{'was not tried' if is_untried else 'ran out of memory'} with one. "
                f"Search again from a file for {self.format.title}, as in `autofit search from_config=FILE`."
            )


def _is_worth_saying(key: str, value: Any) -> bool:
    is_off = value is None or value is False
    return not is_off or key in (*_SAID_WHEN_OFF, *_ON_BY_DEFAULT) or "." in key or "reentrant" in key


def _names_the_data(parsed: Parsed, run: Run) -> bool:
    if run.workload.data is None or parsed.data is None:
        return run.workload.data is None
    named, measured = parsed.data, run.workload.data
    start = run.origin.working_folder if run.origin else ""
    path = os.path.abspath(os.path.join(start, os.path.expanduser(named.source)))
    return measured.source in (named.source, path) and (measured.subset, measured.split) == (named.subset, named.split)
