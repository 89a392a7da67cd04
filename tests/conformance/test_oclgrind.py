"""The OpenCL kernels under Oclgrind, which finds races and accesses out of bounds."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.toolchain

PLANTED = """
import sys, hal
x = hal.zeros((64,), "int32", "opencl:0")
source = "__kernel void planted(__global int* x) { int i = get_global_id(0); %s }" % sys.argv[1]
hal.kernels.compile(source, "planted", "opencl:0").launch(64, x)
x.numpy()
"""


def findings(tmp_path, *arguments):
    """Oclgrind's log of a Python run. Its exit status says nothing of what it found."""
    log = tmp_path / "oclgrind.log"
    settings = {"HAL_ALLOCATOR": "direct", "HAL_FALLBACK": "error", "HAL_TEST_PLACES": "opencl:0"}
    run = subprocess.run(
        ["oclgrind", "--data-races", "--log", log, sys.executable, *arguments],
        env=os.environ | settings,
        capture_output=True,
        text=True,
        timeout=1800,
    )
    assert run.returncode == 0, run.stdout + run.stderr
    return log.read_text()


def test_kernels_have_no_race_and_stay_in_bounds(tmp_path):
    smoke = Path(__file__).with_name("test_smoke.py")
    assert findings(tmp_path, "-m", "pytest", "-q", "-p", "no:cacheprovider", smoke) == ""


@pytest.mark.parametrize(
    "body, finding",
    [("if (i < 64) x[0] = i;", "data race"), ("if (i < 64) x[i + 1] = i;", "Invalid write")],
)
def test_planted_fault_is_found(tmp_path, body, finding):
    assert finding in findings(tmp_path, "-c", PLANTED, body)
