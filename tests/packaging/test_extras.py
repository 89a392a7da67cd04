"""`make run` picks extras that exist, and that suit the machine."""

import runpy
import tomllib
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
choose = runpy.run_path(str(ROOT / ".ci/extras.py"))["choose"]
PC = ("linux", "x86_64", "glibc")


@pytest.mark.parametrize(
    ("machine", "nvidia", "amd", "extras"),
    [
        (PC, None, False, "[pocl]"),
        (PC, (13, (9, 0)), False, "[pocl,cuda13]"),
        (PC, (12, (9, 0)), False, "[pocl,cuda12]"),
        (PC, (13, (7, 0)), False, "[pocl,cuda12]"),
        (PC, (11, (8, 0)), False, "[pocl]"),
        (PC, None, True, "[pocl,rocm]"),
        (PC, (13, (9, 0)), True, "[pocl,cuda13]"),  # two builds of CuPy cannot share an environment
        (("linux", "aarch64", "glibc"), (13, (9, 0)), False, "[opencl,cuda13]"),
        (("linux", "riscv64", "glibc"), None, False, ""),
    ],
)
def test_extras_suit_the_machine(machine, nvidia, amd, extras):
    assert choose(*machine, nvidia, amd) == extras
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert set(extras.strip("[]").split(",")) - {""} <= set(declared["optional-dependencies"])
