"""The settings of a search, beside its workload: how each is read, its default, and its line in `--help`."""

from pydantic import ConfigDict

from autofit import values
from autofit.devices.gpus import Gpu, read_gpus
from autofit.devices.prices import Prices, read_prices
from autofit.errors import BadInput
from autofit.spec.keys import MAX_DEVICES, WorkloadSettings, key
from autofit.spec.source import BITSANDBYTES, find_model, stored_quantization
from autofit.spec.workload import Workload
from autofit.values import Share

_STEERING = ("prefer", "sampler", "time", "trials", "frontier_trials", "rows", "epochs")


class Settings(WorkloadSettings):
    """Everything that the user asked for, but the knobs. `model_fields_set` holds the keys that were given."""

    model_config = ConfigDict(arbitrary_types_allowed=True)

    data: object = key(values.data_source, "a file, a folder or a hub id (full-length random rows)")
    eval_data: object = key(values.data_source, "the same, for the evaluation")
    subset: str | None = key(values.text, "of a hub data set")
    split: str | None = key(values.text, "of the data (train)")
    from_config: str | None = key(values.text, "an axolotl, LLaMA-Factory, TRL or transformers file")

    device: str = key(values.device_name, "auto, cuda, cuda:N, cpu", "auto")
    gpu: tuple[Gpu, ...] = key(read_gpus, "for plan: cards such as rtx-4090,h100 (common ones)", ())
    price: Prices = key(read_prices, "of a card for an hour: 2.5, or h100:2.5,l4:0.7 in a plan", ())
    calibration: str | None = key(values.text, "for plan: a search on your GPU, to take its speed from")
    memory: int | None = key(values.size, "24GiB, 24GB, 600MiB (what is free now)")
    headroom: Share | int = key(values.share_or_size, "memory kept unused: a share or a size (5%)", Share(0.05))
    allow_spill: bool = key(values.boolean, "leave paged state out of the budget (false)", False)

    strategy: str = key(values.text, "auto, full, lisa, lora, qlora, or a YAML file", "auto")
    prefer: str = key(values.one_of("speed", "quality"), "speed, or quality: least change to learning", "speed")
    sampler: str = key(values.one_of("guided", "grid", "tpe"), "guided, grid, tpe", "guided")
    time: float | None = key(
        values.duration, "a hard limit: 90s, 10m, none (a GPU search announces its time, 5m at least)"
    )
    trials: int | None = key(values.whole_number(1, 10**6, 12), "limit on the settings to try, beside the baseline's")
    frontier_trials: int = key(values.whole_number(0, 1000, 6), "extra trials below the budget (0)", 0)
    weights: str = key(values.one_of("auto", "real", "random"), "auto (real if on disk), real, random", "auto")
    out: str | None = key(values.text, "the run's folder; the same command resumes it")
    workers: int = key(values.whole_number(1, MAX_DEVICES, 2), "trials side by side, on devices of their own (1)", 1)
    cluster: str | None = key(values.text, "a Ray address: HOST:6379, ray://HOST:10001, auto")

    def changed(self, **settings: object) -> "Settings":
        return self.model_copy(update=settings)

    def steering(self) -> dict[str, object]:
        """Return the settings that choose the trials and the winner, and change no trial's figures."""
        return {name: getattr(self, name) for name in _STEERING}

    def budget_within(self, memory_bytes: int) -> int:
        """Return the memory less the headroom."""
        if isinstance(self.headroom, Share):
            return int(memory_bytes * (1 - self.headroom.fraction))
        if self.headroom >= memory_bytes:
            given = values.format_bytes(self.headroom).replace(" ", "")
            values.refuse("headroom", given, f"leaves nothing of {values.format_bytes(memory_bytes)}. Try headroom=5%.")
        return memory_bytes - self.headroom


KEYS = {name: each for name, field in Settings.model_fields.items() for each in field.metadata}


def resolve_workload(settings: Settings) -> Workload:
    """Find the model's configuration, and decide between real and random weights. Loads no weights."""
    source = find_model(settings.model, settings.revision)
    if settings.weights == "real" and source.is_folder and not source.weights_on_disk:
        raise BadInput(f"weights=real, but {source.location} holds no weights. Add them, or use weights=random.")
    real = settings.weights == "real" or (settings.weights == "auto" and source.weights_on_disk)
    given = {name: getattr(settings, name) for name in WorkloadSettings.model_fields}
    stored = stored_quantization(source.config)
    if stored.get("quant_method") == BITSANDBYTES:
        if settings.load_in_8bit and not stored.get("load_in_8bit"):
            raise BadInput(f"load_in_8bit=true, but model={settings.model} is stored in 4 bits. Leave it out.")
        given["load_in_8bit"] = bool(stored.get("load_in_8bit"))
    return Workload(**given, location=source.location, config=source.config, weights="real" if real else "random")
