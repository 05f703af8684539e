"""A run's winner as a framework's file. What is written is read back, and must be what was measured."""

import os
from typing import Any

from autofit.configs.command import search_for
from autofit.configs.document import Document, read_document
from autofit.configs.editing import Changes, edited, new_document
from autofit.configs.format import LORA_SETTINGS, Context, Parsed, Precision
from autofit.configs.formats import FORMATS, key_notes, keys_by_kind, read_config
from autofit.configs.keys import Keys
from autofit.errors import BadInput
from autofit.knobs import KNOBS
from autofit.records.run import Run
from autofit.records.trial import Trial
from autofit.values import format_setting
from autofit.workload.settings import KEYS

_PASSES = 3
"""One key can change what another means, as the method does to the precision."""
_SAID_WHEN_OFF = ("bf16", "gradient_checkpointing", "activation_checkpointing", "disable_gradient_checkpointing")
_ON_BY_DEFAULT = ("double_quantization", "peft_autocast_adapter_dtype", "pad_to_sequence_len", "tf32")


class ConfigWriter:
    def __init__(self, target: str, run: Run, winner: Trial) -> None:
        self.run, self.winner, self.workload, self.candidate = run, winner, run.workload, winner.candidate
        self.wants_json = target == "json"
        self.format = FORMATS["trl" if self.wants_json and run.workload.is_sft else target]  # TRL reads JSON too.
        self.original: Document | None = None
        """The file that the run began from, if the export is a copy of it."""
        self.context = Context.of(
            run.workload,
            layers=run.layers,
            supports_bf16=run.origin.supports_bf16 if run.origin else True,
            has_renamed_checkpointing=run.environment.has_renamed_checkpointing,
        )
        self.eval_batch = winner.evaluation.batch if winner.evaluation else self.candidate.micro_batch
        ddp_keys = KNOBS["parallel"].arguments(self.candidate, run.workload, 0)
        self.ddp_keys = dict(ddp_keys) if self.candidate.parallel else {}

    def text_and_remarks(self) -> tuple[str, list[str]]:
        format, workload = self.format, self.workload
        remarks = self._find_original()
        self._check_limits()
        document = self._copy_of(self.original) if self.original else self._new_file()
        parsed, keys = self._read(document)
        elsewhere = format.left_to_the_script(keys)
        self._refuse({name: value for name, value in self._differing(parsed).items() if name not in elsewhere})
        self._check_padded_rows_fit()
        if workload.trust_remote_code:
            remarks.append(f"The file lets its trainer run the code in {workload.location}. Read that code first.")
        remarks += [*parsed.notes, *format.differences(workload, self.candidate, self.context)]
        remarks += key_notes(keys_by_kind(format, keys), "the file")
        if parsed.data is None and format.data_keys:
            remarks.append(f"The file names no data yet. Add {format.data_keys} to it.")
        if workload.data and not workload.is_sft:
            remarks.append(format.formatting_note())
        if workload.data and parsed.eval_batch and not workload.eval_data:
            remarks.append("The file evaluates, and the trials had no eval_data. Longer rows there may not fit.")
        return document.text, remarks

    def _find_original(self) -> list[str]:
        if (origin := self.run.origin) is None:
            return []
        only_measured = "This is a new file with the measured settings alone, so bring your learning rate and the like."
        if origin.format != self.format.name or (self.wants_json and not origin.path.lower().endswith(".json")):
            return [only_measured]
        if not os.path.isfile(origin.path):
            return [f"{origin.path} is no longer there. {only_measured}"]
        self.original = read_document(origin.path)
        has_changed = self.original.sha256 != origin.sha256
        return [f"{origin.path} has changed since the search. This copies it as it is now."] * has_changed

    def _read(self, document: Document) -> tuple[Parsed, Keys]:
        return read_config(self.format, document, self.context, (*KNOBS, *KEYS))

    def _new_file(self) -> Document:
        nothing = Keys(Document(name="", text="", is_json=self.wants_json))
        groups = self.format.write(self.workload, self.candidate, nothing, self.context).values()
        changes = {key: value for group in groups for key, value in group.items() if _is_worth_saying(key, value)}
        changes |= self.ddp_keys | {self.format.eval_batch_key: self.eval_batch}
        changes |= self.format.new_file_keys(self.workload, self.run.environment.type)
        return new_document("the export", changes, is_json=self.wants_json)

    def _copy_of(self, document: Document) -> Document:
        for _ in range(_PASSES):
            parsed, keys = self._read(document)
            names = {*self._differing(parsed), *parsed.unclear, "trust_remote_code"}
            names |= set() if _names_the_data(parsed, self.run) else {"data"}
            # The reentrant mode is always written out: its default has changed between releases.
            names |= set() if self.candidate.checkpointing == "none" else {"checkpointing"}
            changes: Changes = {}
            for name, its_keys in self.format.write(self.workload, self.candidate, keys, self.context).items():
                changes |= its_keys if name in names else {}
            document = edited(document, changes)
        if (self._read(document)[0].eval_batch or 0) > self.eval_batch:
            document = edited(document, {self.format.eval_batch_key: self.eval_batch})
        return edited(document, self.ddp_keys)

    def _differing(self, parsed: Parsed) -> dict[str, Any]:
        """The measured value of each setting and knob for which the file has another."""
        workload, candidate = self.workload, self.candidate
        names = ("revision", "seq", "target_seq", "packing", "padding_free", *LORA_SETTINGS * candidate.has_adapters)
        measured = {name: getattr(workload, name) for name in names}
        measured |= {knob: value for knob, value in candidate._asdict().items() if knob in self.format.writes}
        said = {"packing": False, "padding_free": False} | parsed.settings | parsed.own._asdict()
        del measured["parallel"]  # DDP comes from the launcher.
        if said["model"] not in (workload.model, workload.location):
            measured["model"] = workload.location
        if "device" in said:
            measured["device"] = self.run.environment.device
        return {name: value for name, value in measured.items() if said.get(name) != value}

    def _check_limits(self) -> None:
        format, workload, origin = self.format, self.workload, self.run.origin
        if format.task not in (None, workload.task):
            raise BadInput(
                f"{format.title} trains causal language models, and this is task={workload.task}. Use to=script."
            )
        limits = format.limits(self.context) | {"parallel": ("ddp",)}
        wrong = {knob: value for knob, value in self.winner.knobs.items() if value not in limits.get(knob, (value,))}
        if workload.trainer != format.trainer:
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
            raise BadInput(
                f"A file for {title} cannot say what this winner was measured with: {settings}.{why}\n"
                f"to=script can. For a winner that {title} can run, search again:\n"
                f"  {search_for(self.format, self.run, self.candidate, self.context)}"
            )

    def _check_padded_rows_fit(self) -> None:
        pads_rows = self.format.pads_rows or (self.workload.packing and not self.workload.is_sft)
        is_untried = self.winner.padding_fits is None and self.candidate.micro_batch == 1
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
