import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.slow
def test_a_script_that_uses_every_public_name_of_earlier_releases_runs(tmp_path):
    script = Path(__file__).with_name("script_with_every_public_name.py")
    done = subprocess.run([sys.executable, script], cwd=tmp_path, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0 and done.stdout.endswith("Every public name works.\n"), done.stderr[-3000:]
