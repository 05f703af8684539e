"""The smallest config of each framework, and requests made from files as a search makes them."""

import dataclasses
from pathlib import Path

import pytest

from autofit.api.requests import on_this_machine, request_from
from autofit.cli import main
from autofit.configs.exporting.narrowing import narrower_target
from autofit.configs.exporting.writing import ConfigWriter, Unwritable
from autofit.devices.types import DeviceFacts
from autofit.records.file import read_run, save_run
from autofit.spec.facts import LayerFacts, ModelFacts
from autofit.spec.knobs import Candidate
from autofit.spec.settings import resolve_workload

SAVED = Path(__file__).parent / "fixtures" / "format-1"
AXOLOTL = "base_model: tiny-llama\n"
LLAMA_FACTORY = "model_name_or_path: tiny-llama\ndo_train: true\ntemplate: default\n"
TRL = "model_name_or_path: tiny-llama\n"

CPU = DeviceFacts(kind="cpu", name="a CPU", available_bytes=2**32, fp32_flops=1, half_flops=1)
T4 = dataclasses.replace(CPU, kind="cuda", name="T4", supports_bf16=False)
A100 = dataclasses.replace(CPU, kind="cuda", name="A100", packages=frozenset({"flash-attn"}))
_LAYER = LayerFacts(**{field.name: 0 for field in dataclasses.fields(LayerFacts)})
_SIZES = {"parameters": 1, "embedding_parameters": 1, "hidden": 64, "heads": 4, "logits_width": 320}
_ATTENTION = ("sdpa", "sdpa-repeat", "flash_attention_2", "eager")
_MODEL = ModelFacts(
    architecture="LlamaForCausalLM", layers=(_LAYER,) * 6, attention=_ATTENTION, can_chunk_loss=True, **_SIZES
)


def write(text, name="train.yaml"):
    Path(name).write_bytes(text.encode())
    return name


def request_for(text, name="train.yaml", device=A100, **given):
    return on_this_machine(request_from({"from_config": write(text, name), **given}), _MODEL, device)


def saved_run(workload=None, origin=None, name="run", padding_fits=True, on_a_gpu=False, searched=None, **knobs):
    """The saved run of the first format, with another winner. Its knobs count as pinned, but for those `searched`."""
    run = read_run(SAVED)
    knobs = run.best.knobs | {"method": "full", "lisa_layers": None} | knobs
    knobs = {key: value for key, value in knobs.items() if value is not None}
    best = run.best.model_copy(update={"knobs": knobs, "padding_fits": padding_fits})
    changes = {"best": best, "origin": origin, "workload": run.workload.model_copy(update=workload or {})}
    changes["choices"] = {knob: (value,) for knob, value in knobs.items() if knob != "accumulation"} | (searched or {})
    changes |= {"environment": run.environment.model_copy(update={"device": "cuda"})} if on_a_gpu else {}
    Path(name).mkdir(exist_ok=True)
    save_run(run.model_copy(update=changes), Path(name))
    return name


def run_of(request, workload=None, on_a_gpu=True, **knobs):
    """Save a run of the request, with the first value of each knob that the search keeps, as if that had won."""
    firsts = {knob: values[0] for knob, values in request.choices.items()}
    own = request.own.knobs() if request.own else {}
    kept = {knob: value for knob, value in own.items() if value in request.choices.get(knob, (value,))}
    winner = Candidate.from_knobs(firsts | kept | knobs)
    winner = winner.changed(accumulation=request.settings.effective_batch // request.settings.processes)
    winner = winner.with_knobs(accumulation=winner.accumulation // winner.micro_batch)
    workload = dict(resolve_workload(request.settings)) | (workload or {})
    return saved_run(workload, request.origin, on_a_gpu=on_a_gpu, **winner._asdict())


def export(capsys, request, *words, status=0, **knobs):
    name = run_of(request, **knobs)
    capsys.readouterr()
    assert main(["export", name, *words]) == status
    printed = capsys.readouterr()
    return printed.out, " ".join(printed.err.split())


def narrowed(run, to):
    """Return why the run's winner is not written as it is, and what its export would measure in its place."""
    run = read_run(run)
    writer = ConfigWriter(to, run, settings_only=True)
    with pytest.raises(Unwritable) as refusal:
        writer.document(run.best)
    return str(refusal.value), narrower_target(writer, run.best, refusal.value)


def notes_of(request):
    return " ".join(request.origin.notes)
