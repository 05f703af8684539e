"""A config's request once the model and the device are known: its own candidate, and what to search beside it."""

from dataclasses import replace

from autofit.configs.common import fsdp
from autofit.configs.format import Context, NamedData
from autofit.configs.formats import read_config
from autofit.configs.reading.limits import precision_choices, remedy_limits, within_limits
from autofit.configs.reading.meaning import meaning_of
from autofit.configs.reading.request import ConfigRequest
from autofit.configs.reading.stand_ins import StandIn, parallel_stand_in, stand_ins_for, with_stand_ins
from autofit.devices.types import DeviceFacts
from autofit.errors import BadInput
from autofit.spec.facts import ModelFacts
from autofit.spec.knobs import KNOBS, Candidate, Choices
from autofit.spec.knobs.knob import Value
from autofit.spec.knobs.request import Request, request_for
from autofit.spec.knobs.strategy import read_strategy
from autofit.spec.optimizers import STOCK, UNFUSED
from autofit.spec.origin import Origin
from autofit.spec.settings import Settings
from autofit.spec.tasks import TASKS, Task

_CUDNN = "cudnn_attention"
_SYNC_NOTE = (
    f"The trials exchange gradients after each micro-batch, and an export adds {fsdp.SYNC_KEY}. "
    "Without it, each rank holds the whole gradient while it accumulates."
)


def on_this_machine(request: Request, model: ModelFacts, device: DeviceFacts) -> Request:
    """Settle what the file leaves to the model and the device, and keep the search to what the file can say."""
    if not isinstance(request, ConfigRequest):
        return request
    return _FileOnMachine(request, model, device).as_request()


class _FileOnMachine:
    """A config, read again for one model and device, with stand-ins for what cannot be measured there."""

    def __init__(self, request: ConfigRequest, model: ModelFacts, device: DeviceFacts) -> None:
        self.request = request
        self.format = request.format
        self.settings = request.settings
        self.model = model
        self.device = device
        self.said = _said_by_the_user(request)

        context = _context(request, model, device)
        self.parsed, self.keys = read_config(self.format, request.document, context, request.overriding)
        as_written = self.parsed.own
        methods = self.said.get("method", (as_written.method,))
        limits = self.parsed.limits | self.format.limits_under(methods, context)

        self.parallel, self.stand_ins = _parallel(request, as_written, self.said, device)
        self.stand_ins += stand_ins_for(as_written, request.workload, model, device, self.parallel)
        self.lasting = _lasting(self.stand_ins, self.said)
        in_the_file: Choices = {"loss": (as_written.loss,)}
        in_the_file |= {knob: (value,) for knob, value in self.lasting.items()}
        self.context = replace(context, limits=limits, is_sharded=self.parallel == "fsdp", kept=in_the_file)

        measured = {each.knob: each.value for each in self.stand_ins}
        own = with_stand_ins(as_written, measured, self.format, self.context)
        double_quant = own.double_quant and not self.settings.load_in_8bit
        self.own = own.with_knobs(parallel=self.parallel, double_quant=double_quant)
        """The file's candidate, as the trials can run it."""

    def as_request(self) -> Request:
        kept = self._kept_choices()
        choices = request_for(self.settings, self.request.named).choices | kept
        if "compile" not in self.said and "compile" not in kept:
            choices["compile"] = (False, True)  # No file says regional.
        choices |= within_limits(self.format, self.context, choices, self.request.named)
        tied = precision_choices(self.format, self.context, self.own, choices, self.said)
        choices |= tied

        limited = [knob for knob in self.format.limits(self.context) if knob in choices]
        if "compile" in limited and not self.own.compile:
            limited.remove("compile")
        named = _held(choices, (*kept, *tied, *limited))
        leader = _moved_into(choices, self.own)
        own = self.own
        if self.device.has_cudnn_attention and KNOBS[_CUDNN].applies(leader):  # No file can turn that kernel off.
            choices[_CUDNN] = (True,)
            named[_CUDNN] = (True,)
            own = own.changed(**{_CUDNN: True})
        if self.parallel:
            choices["parallel"] = (self.parallel,)
        return Request(
            settings=self.settings,
            named=named | self.request.named,
            choices=choices,
            own=self._first_trial(own, choices),
            origin=self._origin(choices, tied, leader),
        )

    def _kept_choices(self) -> Choices:
        """Hold whatever would change learning, or what other keys rely on, as the file has it, unless it was named."""
        own = self.own
        names = ["method", "optim", "double_quant"]
        names += filter(self.context.has_knob, self.parsed.kept)
        names += [knob for knob in self.lasting if knob != "parallel"]
        names.append("allocator")
        # A framework's own low-memory loss is not what the trials time, and it needs Triton.
        if "loss" in self.format.writes and (own.loss == "chunked" or not self.device.type.supports("triton")):
            names.append("loss")
        if own.attention == "eager":  # Some models are exact in no other.
            names.append("attention")
        kept: Choices = {knob: (getattr(own, knob) or False,) for knob in names}
        if own.optim == UNFUSED:
            kept["optim"] += (STOCK,)
        if self._keeps_micro_batch():
            kept["micro_batch"] = (own.micro_batch,)
        return {knob: values for knob, values in kept.items() if knob not in self.said}

    def _keeps_micro_batch(self) -> bool:
        """Say whether the file's split stays, because Trainer scales other tasks' gradients by the accumulation."""
        architecture = self.model.architecture
        is_causal = "CausalLM" in architecture or "LMHead" in architecture
        implied_task = TASKS.get(self.settings.trainer_kind.task or "", Task())
        # A trainer that implies a classifier has a loss of its own for it.
        if is_causal or implied_task.predicts_class or "accumulation" in self.said:
            return False
        return self.own.micro_batch * self.own.accumulation * self.settings.processes == self.settings.effective_batch

    def _is_unsynced(self) -> bool:
        return self.context.is_sharded and not self.keys.flag(fsdp.SYNC_KEY)

    def _first_trial(self, own: Candidate, choices: Choices) -> Candidate | None:
        """Return the file's own candidate at the search's batch, or None if a trial would not show how it runs."""
        accumulation, rest = divmod(self.settings.effective_batch // self.settings.processes, own.micro_batch)
        if self.keys.unreadable or rest or (own.autocast == "bf16" and not self.device.supports_bf16):
            return None
        if self.parsed.keeps_split and own.micro_batch not in choices["micro_batch"]:
            return None
        if self._is_unsynced() and accumulation > 1 and not own.has_adapters:
            return None  # A trial would say that the file fits with less than it holds.
        return own.with_knobs(accumulation=accumulation)

    def _notes(self, leader: Candidate) -> list[str]:
        notes = [each.note(asked=getattr(self.parsed.own, each.knob)) for each in self.stand_ins]
        notes += self.parsed.loss_notes(self.own)
        if self.context.is_sharded or "parallel" in self.lasting:
            notes += self.parsed.fsdp_notes
        if self._is_unsynced():
            notes.append(_SYNC_NOTE)
        return notes + self.format.differences(self.request.workload, leader, self.context)

    def _origin(self, choices: Choices, tied: Choices, leader: Candidate) -> Origin:
        origin = self.request.origin
        assert origin is not None
        limits = remedy_limits(self.format, self.context, leader, tied)
        if self.parallel:
            limits["parallel"] = (self.parallel,)
        for knob in (*self.lasting, "loss", "allocator"):
            limits[knob] = choices[knob]
        settled = {
            "supports_bf16": self.device.supports_bf16,
            "limits": limits,
            "stand_ins": {knob: (getattr(self.parsed.own, knob), value) for knob, value in self.lasting.items()},
            "notes": (*origin.notes, *self._notes(leader)),
        }
        return _with_its_meaning(origin.model_copy(update=settled), self.request)


def _context(request: ConfigRequest, model: ModelFacts, device: DeviceFacts) -> Context:
    context = Context.of(
        request.workload, layers=len(model.layers), supports_bf16=device.supports_bf16, device=device.type
    )
    if not model.can_checkpoint_single_layers or any(layer.reads_target for layer in model.layers):
        return replace(context, has_uniform_layers=False)
    return context


def _said_by_the_user(request: ConfigRequest) -> Choices:
    """Return the knobs that the user named, by themselves or through a strategy."""
    if "strategy" in request.overridden:
        return _of_the_strategy(request.settings) | request.named
    return dict(request.named)


def _lasting(stand_ins: list[StandIn], said: Choices) -> dict[str, Value]:
    """Return the stand-ins whose knobs keep the file's value in an export.

    If the user names another value, an export says that one. The search that a plan prints names the stand-ins
    themselves, which changes nothing.
    """
    lasting = {}
    for each in stand_ins:
        names_another = each.knob in said and said[each.knob] != (each.value,)
        if each.is_kept and not names_another:
            lasting[each.knob] = each.value
    return lasting


def _moved_into(choices: Choices, candidate: Candidate) -> Candidate:
    moved = {knob: values[0] for knob, values in choices.items() if getattr(candidate, knob) not in values}
    return candidate.with_knobs(**moved)


def _with_its_meaning(origin: Origin, request: ConfigRequest) -> Origin:
    """Record what decides the code that a report offers to paste."""
    meaning = meaning_of(request.format, request.document, origin, request.workload)
    settings = request.settings
    data = NamedData(settings.data, settings.subset, settings.split) if isinstance(settings.data, str) else None
    needs_rows = meaning.needs_other_rows(data, origin.working_folder)
    return origin.model_copy(update={"uncarried": meaning.uncarried, "needs_rows": needs_rows})


def _parallel(
    request: ConfigRequest, own: Candidate, said: Choices, device: DeviceFacts
) -> tuple[str | None, list[StandIn]]:
    """Return the `parallel` knob's value, and its stand-in if the file's FSDP cannot be measured."""
    if request.settings.processes == 1:
        return None, []
    named = request.named.get("parallel")
    if own.parallel is None and named not in (None, ("ddp",)):
        raise BadInput("autofit adds no FSDP to a config. Use parallel=ddp, or turn FSDP on in the file.")
    if named and len(named) > 1:
        raise BadInput("A file's other keys depend on FSDP. Search one at a time, as in parallel=fsdp.")
    if own.parallel is None or named == ("fsdp",):
        return own.parallel or "ddp", []
    if stand_in := parallel_stand_in(said.get("method", (own.method,)), request.workload, device):
        return "ddp", [stand_in]
    return "ddp" if named else "fsdp", []


def _held(choices: Choices, knobs: tuple[str, ...]) -> Choices:
    """Return the choices to treat as named. That lifts the rules which spare a trial, and holds them in a diagnosis."""
    idle = set()
    if "qlora" not in choices["method"]:
        idle.add("double_quant")
    if len(choices["attention"]) > 1:
        idle.add("attention")
    if 0 not in choices["checkpoint_layers"]:
        idle.add("checkpoint_layers")
    return {knob: choices[knob] for knob in knobs if knob not in idle}


def _of_the_strategy(settings: Settings) -> Choices:
    """Return what the user's strategy says: its methods, and wherever it departs from `auto`."""
    chosen = read_strategy(settings.strategy)
    usual = read_strategy("auto")
    return {knob: values for knob, values in chosen.items() if values != usual[knob] or knob == "method"}
