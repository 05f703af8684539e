"""A model that is kept between trials, and put back as it was loaded after each."""

from autofit.devices.protocol import Device
from autofit.hf.accelerator import PREPARATION_MARKS
from autofit.hf.models import OUTPUT_HOOKS_MARK
from autofit.trainers.builder import TrialModel

_SET_BY_A_TRAINER = ("forward", "gradient_checkpointing", *PREPARATION_MARKS, OUTPUT_HOOKS_MARK)


class Loaded:
    def __init__(self, key: object, loaded: TrialModel, device: Device) -> None:
        self.key = key
        self.builder = loaded.builder
        self.model = loaded.model
        self.weigh_labels = self.builder.needs_label_weighting(self.model)
        self._trainable = [parameter for parameter in self.model.parameters() if parameter.requires_grad]
        self._as_loaded = [
            (module, {name: vars(module)[name] for name in _SET_BY_A_TRAINER if name in vars(module)})
            for module in self.model.modules()
        ]
        self._hooks = {number for module in self.model.modules() for number in module._forward_hooks}
        self.peak = device.peak()
        self.held_bytes = device.release()

    def restore(self) -> None:
        """Put the model back as it was loaded, also after a Trainer that was stopped halfway."""
        self.model.zero_grad()
        for parameter in self._trainable:
            parameter.requires_grad_(True)
        for module, attributes in self._as_loaded:
            for name in _SET_BY_A_TRAINER:
                vars(module).pop(name, None)
            vars(module).update(attributes)
            for number in module._forward_hooks.keys() - self._hooks:
                del module._forward_hooks[number]
        self.builder.release_trainer()
