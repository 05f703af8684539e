"""A knob stays cheap to add and to change only while few files know of it."""

import re
from pathlib import Path

import pytest

SOURCE = Path(__file__).parent.parent / "autofit"


@pytest.mark.parametrize("name", ["liger", "expandable", "double[-_ ]quant|nested quant"])
def test_a_knob_is_named_in_at_most_five_files_outside_configs(name):
    files = [file.relative_to(SOURCE) for file in SOURCE.rglob("*.py") if re.search(name, file.read_text(), re.I)]
    assert 1 <= len([file for file in files if file.parts[0] != "configs"]) <= 5, sorted(map(str, files))
