"""A model that is kept between trials, and put back as it was loaded after each."""

from torch import nn

from autofit.devices.protocol import Device
from autofit.hf.accelerator import PREPARATION_MARKS
from autofit.hf.models import OUTPUT_HOOKS_MARK
from autofit.trainers.builder import TrialModel

_SET_BY_A_TRAINER = ("forward", "gradient_checkpointing", *PREPARATION_MARKS, OUTPUT_HOOKS_MARK)


class Loaded:
    def __init__(self, key: object, loaded: TrialModel, device: Device) -> None:
        """A later trial with an equal `key` can use this model."""
        self.key = key
        self.builder = loaded.builder
        self.model = loaded.model
        self.weigh_labels = self.builder.needs_label_weighting(self.model)
        self._trainable = [parameter for parameter in self.model.parameters() if parameter.requires_grad]
        self._as_loaded = [(module, _attributes_to_restore(module)) for module in self.model.modules()]
        self._hook_ids = {hook_id for module in self.model.modules() for hook_id in module._forward_hooks}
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
            for hook_id in module._forward_hooks.keys() - self._hook_ids:
                del module._forward_hooks[hook_id]
        self.builder.release_trainer()


def _attributes_to_restore(module: nn.Module) -> dict[str, object]:
    return {name: vars(module)[name] for name in _SET_BY_A_TRAINER if name in vars(module)}
