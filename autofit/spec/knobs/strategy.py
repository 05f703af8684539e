"""Strategy files: for each knob, the values to search."""

from importlib import resources
from pathlib import Path

import yaml

from autofit.errors import BadInput, nearest
from autofit.spec.knobs import KNOBS, Choices

BUILT_IN = ("auto", "full", "lisa", "lora", "qlora")
MAX_STRATEGY_BYTES = 64 * 1024
MAX_BRACKETS = 200


def read_strategy(name: str) -> Choices:
    """Read a built-in strategy or a file. Knobs that it leaves out keep their declared values."""
    declared = {key: knob.searched for key, knob in KNOBS.items() if knob.searched}
    return declared | _parse(_content(name), name)


def _content(name: str) -> bytes:
    if name.lower() in BUILT_IN:
        return resources.files("autofit.strategies").joinpath(f"{name.lower()}.yaml").read_bytes()
    try:
        with Path(name).expanduser().open("rb") as file:
            content = file.read(MAX_STRATEGY_BYTES + 1)
    except OSError as error:
        close = nearest(name, BUILT_IN)
        advice = f"Did you mean strategy={close}?" if close else f"Use {', '.join(BUILT_IN)} or a YAML file."
        raise BadInput(f"strategy={name} is not built in, nor a file to read ({error.strerror}). {advice}") from None
    if len(content) > MAX_STRATEGY_BYTES:
        raise BadInput(f"{name} is over {MAX_STRATEGY_BYTES // 1024} KiB, so it is not a strategy file.")
    if content.count(b"[") + content.count(b"{") > MAX_BRACKETS:  # The parser is quadratic in their depth.
        raise BadInput(f"{name} has over {MAX_BRACKETS} brackets, or is nested too deeply. Write `knob: [a, b]`.")
    return content


def _parse(content: bytes, name: str) -> Choices:
    # Nodes, not objects: they keep line numbers, repeated keys and the spelling of `off`, and expand no aliases.
    try:
        root = yaml.compose(content, Loader=yaml.SafeLoader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise BadInput(f"{name}, line {line}: not valid YAML: {error.problem}.") from None
    except yaml.YAMLError:
        raise BadInput(f"{name} is not UTF-8 text. Save it as UTF-8.") from None
    except RecursionError:
        raise BadInput(f"{name} is nested too deeply. A strategy has one level: `knob: [value, value]`.") from None
    if not isinstance(root, yaml.MappingNode):
        raise BadInput(f"{name} lists no knobs. Write a line for each, such as `method: [lora]`.")
    choices: Choices = {}
    for key, node in root.value:
        try:
            knob = _knob_name(key, choices)
            choices[knob] = KNOBS[knob].read_all(knob, _scalars(knob, node))
        except BadInput as error:
            raise BadInput(f"{name}, line {key.start_mark.line + 1}: {error}") from None
    return choices


def _knob_name(key: yaml.Node, seen: Choices) -> str:
    knob = key.value.strip().lower().replace("-", "_") if isinstance(key, yaml.ScalarNode) else "this key"
    if knob in seen:
        raise BadInput(f"{knob} is given twice. Keep one.")
    if knob not in KNOBS:
        close = nearest(knob, KNOBS)
        advice = f"Did you mean {close}?" if close else f"The knobs are {', '.join(KNOBS)}."
        raise BadInput(f"{knob} is not a knob. {advice}")
    return knob


def _scalars(knob: str, node: yaml.Node) -> object:
    if isinstance(node, yaml.ScalarNode):
        return node.value
    if not all(isinstance(item, yaml.ScalarNode) for item in node.value):
        raise BadInput(f"{knob} takes a value or a flat list, as in `{knob}: [a, b]`.")
    return [item.value for item in node.value]
