"""A knob or a kind of trainer stays cheap to add and to change only while few files know of it."""

import ast
import re
import tomllib
from pathlib import Path

import pytest

SOURCE = Path(__file__).parent.parent / "autofit"


def test_the_wheel_lists_every_package():
    listed = tomllib.loads((SOURCE.parent / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    assert {".".join(file.parent.relative_to(SOURCE.parent).parts) for file in SOURCE.rglob("*.py")} <= set(listed)


@pytest.mark.parametrize("name", ["liger", "expandable", "double[-_ ]quant|nested quant"])
def test_a_knob_is_named_in_at_most_five_files_outside_configs(name):
    files = [file.relative_to(SOURCE) for file in SOURCE.rglob("*.py") if re.search(name, file.read_text(), re.I)]
    assert 1 <= len([file for file in files if file.parts[0] != "configs"]) <= 5, sorted(map(str, files))


KIND_WORDS = {"sft", "dpo", "reward", "kto", "pairs"}
KIND_VALUES = (
    r"(\b(objective|row_format|row_noun)|kind\.(sequences|trainer|task)"
    r"|(workload|settings)\.(trainer|trainer_kind|owner))$"
)
KIND_CLASSES = r"\b(Sft|Dpo|Reward|Kto|Users(Trainer|Arguments)|\w*Builder|(Built)?Script)\b"
KIND_FLAGS = r"(is_built|has_pairs|in_trl|is_(sft|dpo|reward|kto|script|search|tuning))$"


def names_a_kind(operand):
    if isinstance(operand, ast.Tuple | ast.Set):
        return any(map(names_a_kind, operand.elts))
    if isinstance(operand, ast.Constant):
        return operand.value in KIND_WORDS
    return re.search(f"{KIND_VALUES}|^SUPERVISED$", ast.unparse(operand))


def asks_about_the_trainer(node):
    """Whether a piece of syntax tells trainers apart: by a flag, a comparison, a class, or a table of its own."""
    match node:
        case ast.Attribute(value=owner, attr="script"):
            return ast.unparse(owner).endswith(("workload", "self"))
        case ast.Attribute(attr=name) | ast.Name(id=name):
            return re.match(KIND_FLAGS, name.lstrip("_")) and not ast.unparse(node).startswith(("torch.", "sys."))
        case ast.If(test=test) | ast.IfExp(test=test):
            return re.search(r"inputs\.script|script\.trainer\b", ast.unparse(test))
        case ast.Compare(left=left, comparators=others):
            return any(map(names_a_kind, (left, *others)))
        case ast.Call(func=ast.Name(id="isinstance" | "issubclass"), args=[_, classes]):
            return re.search(KIND_CLASSES, ast.unparse(classes))
        case (
            ast.Subscript(slice=key) | ast.Call(func=ast.Attribute(attr="get"), args=[key, *_]) | ast.Match(subject=key)
        ):
            return re.search(KIND_VALUES, ast.unparse(key))
    return False


def asks_in(source):
    return [node for node in ast.walk(ast.parse(source)) if asks_about_the_trainer(node)]


@pytest.mark.parametrize(
    "code",
    [
        "run.workload.script is None",
        "if job.inputs.script: pass",
        "facts.is_built",
        "workload.objective != other",
        "settings.trainer == 'trl'",
        "stage in ('dpo', 'reward')",
        "workload.trainer_kind.sequences == 2",
        "kind is not SUPERVISED",
        "isinstance(builder, OwnBuilder)",
        "COSTS[workload.objective]",
        "READERS.get(kind.row_format)",
    ],
)
def test_each_way_to_ask_about_the_trainer_is_noticed(code):
    assert asks_in(code)


@pytest.mark.slow
def test_at_most_ten_files_ask_whose_or_which_kind_of_trainer_it_is():
    """The others read a value of `workload.trainer_kind` or `workload.owner`, or call the builder."""
    files = [str(file.relative_to(SOURCE)) for file in SOURCE.rglob("*.py") if asks_in(file.read_text())]
    assert 1 <= len(files) <= 10, sorted(files)


ASKS_WHICH_DEVICE = re.compile(
    r"""
    \b((is|needs|on)_(gpu|cuda)|is_cpu)\b
    | ([=!]=|\bis|\bis\ not|\bin|startswith)\ ?[({\[]?("(cpu|cuda)|(CPU|CUDA)(\.kind)?([:,)]|\ (and|or|else)\b))
    | ("cpu"|"cuda"|\bCPU|\bCUDA)\ [=!]=
    | isinstance\(.*\b(Cpu|Cuda)\b
    """,
    re.VERBOSE,
)


@pytest.mark.parametrize(
    "line",
    ["if device.is_gpu:", 'kind == "cuda"', 'kind in ("cpu", "mps")', "if device is CPU:", "isinstance(device, Cpu)"],
)
def test_the_ways_to_ask_which_device_it_is_are_known(line):
    assert ASKS_WHICH_DEVICE.search(line)


def test_nothing_outside_devices_asks_which_device_it_is():
    asking = {}
    for file in SOURCE.rglob("*.py"):
        if file.parent.name != "devices" and (found := ASKS_WHICH_DEVICE.search(file.read_text())):
            asking[str(file.relative_to(SOURCE))] = found[0]
    assert not asking, "Read a value of DeviceType instead, or add one in devices/types.py."
