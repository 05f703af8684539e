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
from autofit.spec.knobs.request import Request, request_for
from autofit.spec.knobs.strategy import read_strategy
from autofit.spec.optimizers import STOCK, UNFUSED
from autofit.spec.origin import Origin
from autofit.spec.settings import Settings

_CUDNN = "cudnn_attention"
_SYNC_NOTE = (
    f"The trials exchange gradients after each micro-batch, and an export adds {fsdp.SYNC_KEY}. "
    "Without it, each rank holds the whole gradient while it accumulates."
)


def on_this_machine(request: Request, model: ModelFacts, device: DeviceFacts) -> Request:
    """Settles what the file leaves to the model and the device, and keeps the search to what the file can say."""
    if not isinstance(request, ConfigRequest):
        return request
    assert request.origin is not None
    format, settings = request.format, request.settings
    context = Context.of(
        request.workload, layers=len(model.layers), supports_bf16=device.supports_bf16, is_gpu=device.type.is_gpu
    )
    if not model.can_checkpoint_single_layers or any(layer.reads_target for layer in model.layers):
        context = replace(context, has_uniform_layers=False)
    parsed, keys = read_config(format, request.document, context, request.overriding)
    said = (_of_the_strategy(settings) if "strategy" in request.overridden else {}) | request.named
    methods = said.get("method", (parsed.own.method,))
    context = replace(context, limits=parsed.limits | format.limits_under(methods, context))
    parallel, stand_ins = _parallel(request, parsed.own, said, device)
    stand_ins += stand_ins_for(parsed.own, request.workload, model, device, parallel)
    # Another value that the user names is what an export says. The search that a plan prints names the stand-ins.
    lasting = {knob: value for knob, value, _, is_kept in stand_ins if is_kept and said.get(knob, (value,)) == (value,)}
    in_the_file: Choices = {knob: (value,) for knob, value in ({"loss": parsed.own.loss} | lasting).items()}
    context = replace(context, is_sharded=parallel == "fsdp", kept=in_the_file)
    own = with_stand_ins(parsed.own, {each.knob: each.value for each in stand_ins}, format, context)
    own = own.with_knobs(parallel=parallel, double_quant=own.double_quant and not settings.load_in_8bit)

    held = (*filter(context.has_knob, parsed.kept), *lasting.keys() - {"parallel"}, "allocator")
    # A framework's own low-memory loss is not what the trials time, and it needs a GPU.
    held += ("loss",) * ("loss" in format.writes and (own.loss == "chunked" or not device.type.is_gpu))
    kept = _kept(own, held, said, settings, model)
    choices = request_for(settings, request.named).choices | kept
    choices |= {} if "compile" in said or "compile" in kept else {"compile": (False, True)}  # No file says regional.
    choices |= within_limits(format, context, choices, request.named)
    tied = precision_choices(format, context, own, choices, said)
    choices |= tied
    limited = [knob for knob in format.limits(context) if knob in choices and (knob != "compile" or own.compile)]
    named = _held(choices, (*kept, *tied, *limited))
    leader = own.with_knobs(**{knob: values[0] for knob, values in choices.items() if getattr(own, knob) not in values})
    if device.has_cudnn_attention and KNOBS[_CUDNN].applies(leader):  # No file can turn that kernel off.
        choices[_CUDNN] = named[_CUDNN] = (True,)
        own = own.changed(**{_CUDNN: True})
    group: Choices = {"parallel": (parallel,)} if parallel else {}

    notes = [each.note(getattr(parsed.own, each.knob)) for each in stand_ins]
    notes += [*parsed.loss_notes(own), *parsed.fsdp_notes * (context.is_sharded or "parallel" in lasting)]
    is_unsynced = context.is_sharded and not keys.flag(fsdp.SYNC_KEY)
    notes += [*[_SYNC_NOTE] * is_unsynced, *format.differences(request.workload, leader, context)]
    origin = request.origin.model_copy(
        update={
            "supports_bf16": device.supports_bf16,
            "limits": remedy_limits(format, context, leader, tied)
            | group
            | _of(choices, *lasting, "loss", "allocator"),
            "stand_ins": {knob: (getattr(parsed.own, knob), value) for knob, value in lasting.items()},
            "notes": (*request.origin.notes, *notes),
        }
    )
    origin = _with_its_meaning(origin, request)
    accumulation, rest = divmod(settings.effective_batch // settings.processes, own.micro_batch)
    can_run = not (keys.unreadable or rest or (own.autocast == "bf16" and not device.supports_bf16))
    can_run &= not parsed.keeps_split or own.micro_batch in choices["micro_batch"]
    # A trial would say that the file fits with less than it holds.
    can_run &= not (is_unsynced and accumulation > 1 and not own.has_adapters)
    first = own.with_knobs(accumulation=accumulation) if can_run else None
    return Request(settings=settings, named=named | request.named, choices=choices | group, own=first, origin=origin)


def _with_its_meaning(origin: Origin, request: ConfigRequest) -> Origin:
    """Record what decides the code that a report offers to paste."""
    meaning, settings = meaning_of(request.format, request.document, origin, request.workload), request.settings
    data = NamedData(settings.data, settings.subset, settings.split) if isinstance(settings.data, str) else None
    needs_rows = meaning.needs_other_rows(data, origin.working_folder)
    return origin.model_copy(update={"uncarried": meaning.uncarried, "needs_rows": needs_rows})


def _parallel(
    request: ConfigRequest, own: Candidate, said: Choices, device: DeviceFacts
) -> tuple[str | None, list[StandIn]]:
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


def _of(choices: Choices, *knobs: str) -> Choices:
    return {knob: choices[knob] for knob in knobs if knob != "parallel"}


def _held(choices: Choices, knobs: tuple[str, ...]) -> Choices:
    """As if the user had named them: that lifts the rules which only spare a trial, and holds them in a diagnosis."""
    idle = {"double_quant"} if "qlora" not in choices["method"] else set()
    idle |= {"attention"} if len(choices["attention"]) > 1 else set()
    idle |= {"checkpoint_layers"} if 0 not in choices["checkpoint_layers"] else set()
    return {knob: choices[knob] for knob in knobs if knob not in idle}


def _of_the_strategy(settings: Settings) -> Choices:
    """What a strategy that the user chose says: its methods, and wherever it departs from `auto`."""
    chosen, usual = read_strategy(settings.strategy), read_strategy("auto")
    return {knob: values for knob, values in chosen.items() if values != usual[knob] or knob == "method"}


def _kept(own: Candidate, held: tuple[str, ...], said: Choices, settings: Settings, model: ModelFacts) -> Choices:
    """Whatever would change learning stays as the file has it, unless the user says otherwise."""
    names = ["method", "optim", "double_quant", *held]
    names += ["attention"] * (own.attention == "eager")  # Some models are exact in no other.
    kept: Choices = {knob: (getattr(own, knob) or False,) for knob in names}
    if own.optim == UNFUSED:
        kept["optim"] += (STOCK,)
    # Trainer scales the gradient of other tasks by the accumulation.
    is_causal = "CausalLM" in model.architecture or "LMHead" in model.architecture
    if (
        not (is_causal or settings.objective == "reward")
        and "accumulation" not in said
        and own.micro_batch * own.accumulation * settings.processes == settings.effective_batch
    ):
        kept["micro_batch"] = (own.micro_batch,)
    return {knob: values for knob, values in kept.items() if knob not in said}
