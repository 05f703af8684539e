"""The cards that a plan is for, with the user's prices and their own machine's pace."""

from pathlib import Path

from autofit.devices.gpus import Gpu, gpu_catalogue
from autofit.devices.prices import prices_by_card
from autofit.errors import BadInput
from autofit.predict.cards import catalogued_as
from autofit.records.file import read_run
from autofit.records.prediction import PlannedCard
from autofit.records.run import Run
from autofit.records.trust import as_opened
from autofit.spec.settings import Settings

ON_SEVERAL_CARDS = (
    "On several cards, memory is for each, and speed for all of them. Communication and sharding are a rough "
    "estimate, outside the error bands, so no fit with FSDP is called sure."
)


def with_cards(settings: Settings) -> Settings:
    """Fill in the cards, the smallest first, and each one's price.

    With no `gpu`, the cards are those that have a price, or the calibration's, or else the whole catalogue.
    """
    measured = _calibration_run(settings.calibration) if settings.calibration else None
    priced = [card for card, _ in settings.price if card]
    gpus = settings.gpu or tuple(_priced_card(name) for name in priced)
    if measured and not gpus:
        gpus = (_measured_card(measured, named=()),)
    prices = prices_by_card(settings.price, [gpu.name for gpu in gpus])
    by_size = sorted(gpus or gpu_catalogue().values(), key=lambda gpu: gpu.memory_bytes)
    return settings.changed(gpu=tuple(by_size), price=tuple(prices.items()))


def _priced_card(name: str) -> Gpu:
    if name not in gpu_catalogue():
        advice = f"It has {', '.join(gpu_catalogue())}. Describe any other with gpu=."
        raise BadInput(f"price names {name[:80]}, which is not in the catalogue. {advice}")
    return gpu_catalogue()[name]


def planned_card(gpu: Gpu, settings: Settings) -> PlannedCard:
    memory = min(gpu.memory_bytes, settings.memory or gpu.memory_bytes)
    budget = settings.budget_within(memory)
    return PlannedCard(
        name=gpu.name, memory_bytes=memory, budget_bytes=budget, source=gpu.source, has_flash=gpu.supports_bf16
    )


def calibrated(settings: Settings) -> tuple[tuple[Gpu, ...], list[str]]:
    """Return the cards at the pace that the calibration run measured, if there is one, and a note that says so."""
    from autofit.predict.planning.calibration import calibrate, usable

    if not settings.calibration:
        return settings.gpu, []
    run = _calibration_run(settings.calibration)
    trials = usable(run.trials)
    if not trials:
        raise BadInput(f"calibration={settings.calibration} has no trial that fitted and can be traced. Name another.")
    workload = as_opened(run.workload, settings.trust_remote_code)
    own = _measured_card(run, named=settings.gpu)
    found = calibrate(workload, trials, own)
    if found.host:
        host = f"its host is host={found.host:.1f}, which is taken for every card"
    else:
        host = "none waited for the host"
    note = (
        f"Speeds follow {found.trials} trials of {Path(settings.calibration).name}, within {found.error:.0%} at the "
        f"median: its {own.name} ran at {found.rate:.2f} times the usual pace, and {host}."
    )
    return tuple(found.applied_to(gpu, gpu.name == own.name) for gpu in settings.gpu), [note]


def _calibration_run(where: str) -> Run:
    run = read_run(where)
    advice = "Name the folder of an `autofit search` on your GPU."
    run.workload.owner.require_rebuilding(f"calibration={where}", advice)
    if run.evidence != "measured" or run.environment.type.is_fallback:
        what = "is a plan" if run.cards else "ran on a CPU"
        raise BadInput(f"calibration={where} {what}. {advice}")
    if run.workload.trainer_kind.generates:
        raise BadInput(f"calibration={where} ran GRPO, which is not traced. Name a search with objective=sft.")
    if run.workload.trainer_kind.has_reference:
        raise BadInput(f"calibration={where} ran a reference model, which is not traced. Name a search without one.")
    return run


def _measured_card(run: Run, named: tuple[Gpu, ...]) -> Gpu:
    """Return the card that a run was measured on. If the catalogue lacks it, it is the one that the user describes."""
    described = [gpu for gpu in named if gpu.name not in gpu_catalogue()]
    if known := catalogued_as(run.environment.device_name):
        return next((gpu for gpu in named if gpu.name == known.name), known)
    if len(described) != 1:
        raise BadInput(
            f"The calibration ran on {run.environment.device_name}, which is not in the catalogue. Describe that one "
            "card, as in gpu=mine:memory=24GiB:bandwidth=900:tflops=120."
        )
    return described[0]
