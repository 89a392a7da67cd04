"""The ROCm plugin on the real ROCm build of CuPy: with no device, and with an emulated one."""

import ast
import json
import os
import subprocess
from pathlib import Path

import pytest

pytestmark = pytest.mark.toolchain

ROOT, EMULATOR = Path(__file__).parents[2], Path(__file__).with_name("emulator")
KIT, OWN_TESTS = "tests/conformance/test_builtin_plugins.py", EMULATOR / "own_tests.py"
# CuPy's own array arithmetic needs all of ROCm.
RUNNABLE = "not vendors_arithmetic and not vendors_arrays"
PLAIN_CASES = "(not (matches or test_pool) or float32-row16 or sum-float32-vector)"

# What the plugin calls CuPy's modules and their parts by, and where they really are.
ALIASES = {
    "cupy": "cupy",
    "cuda": "cupy.cuda",
    "runtime": "cupy.cuda.runtime",
    "api": "cupy.cuda.driver",
    "nvrtc": "cupy_backends.cuda.libs.nvrtc",
    "compiler": "cupy_backends.cuda.libs.nvrtc",
    "blas": "cupy_backends.cuda.libs.cublas",
    "library": "cupy_backends.cuda.libs.cublas",
}
BINDINGS = ("cupy.cuda.runtime", "cupy.cuda.driver", "cupy_backends.cuda.libs.cublas")
ONLY_ON_CUDA = {"setMathMode", "gemmEx", "graphLaunch"}

DESCRIBE = """
import inspect, json, pkgutil, sys, emulated
def kind(name):
    try:
        return "function" if inspect.isroutine(pkgutil.resolve_name(name)) else "other"
    except (AttributeError, ImportError):
        return "absent"
print(json.dumps({name: kind(name) for name in sys.argv[1:]}))
"""


@pytest.fixture(scope="session")
def emulate(python_of, tmp_path_factory):
    """`run(lanes, *arguments)`: Python in the ROCm environment, with the emulated GPU."""
    folder = tmp_path_factory.mktemp("emulator")
    library, sources = folder / "emulator.so", EMULATOR.glob("*.cpp")
    subprocess.run(
        ["g++", "-std=c++20", "-O2", "-shared", "-fPIC", "-o", library, *sources], check=True
    )
    for name in ("libhipblas.so.3", "libMIOpen.so.1"):
        (folder / name).symlink_to(library)
    base = tmp_path_factory.getbasetemp()
    kernels = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "kernels"
    kernels.mkdir(exist_ok=True)
    common = {"LD_PRELOAD": library, "PYTHONPATH": EMULATOR, "KERNELS": kernels}
    common |= {"HAL_PLACE": "rocm:0", "HAL_TEST_PLACES": "rocm:0"}

    def run(lanes, *arguments, **settings):
        return python_of("rocm", *arguments, libraries=[folder], LANES=lanes, **common, **settings)

    return run


def inner_run(*files, choice=RUNNABLE):
    return "-m", "pytest", "-q", "-p", "emulated", "-p", "no:cacheprovider", "-k", choice, *files


def assert_passed(done):
    assert done.returncode == 0, done.stdout[-8000:] + done.stderr[-4000:]
    assert "skipped" not in done.stdout


def test_without_a_gpu_the_plugin_loads_and_reports_no_device(python_of):
    record = "{b.name: [b.missing, b.error] for b in hal.backends()}"
    program = f"import hal, json; print(json.dumps({record}))"
    found = json.loads(python_of("rocm", "-c", program).stdout)
    assert found["rocm"][0] == "device"
    assert "no device" in found["rocm"][1]
    assert (found["cuda"][0], found["cpu"]) == ("build", [None, None])
    check = python_of("rocm", "-m", "hal", "check", "rocm")
    assert (check.returncode, check.stdout.startswith("rocm: skipped")) == (0, True)


@pytest.mark.parametrize("lanes", [64, 32])
def test_the_kit_passes_on_an_emulated_gpu(emulate, lanes):
    others = ["tests/kernels/test_compile.py", "tests/ops/test_shortcuts.py"]
    others += ["tests/kernels/test_large_batches.py"]
    choice = RUNNABLE if lanes == 64 else f"{RUNNABLE} and {PLAIN_CASES}"
    assert_passed(emulate(lanes, *inner_run(KIT, OWN_TESTS, *others, choice=choice)))


def test_python_kernels_give_the_cpus_results_on_an_emulated_gpu(emulate):
    assert_passed(emulate(64, *inner_run("tests/kernels/python", choice="smoke")))


def test_a_planted_assumption_of_32_lanes_passes_at_32_and_fails_at_64(emulate):
    planted = json.dumps(["threadIdx.x", "(threadIdx.x / warpSize * 32 + threadIdx.x % warpSize)"])
    command = inner_run(KIT, choice="test_pool_matches_reference and sum-float32-vector")
    assert_passed(emulate(32, *command, PLANTED=planted))
    done = emulate(64, *command, PLANTED=planted)
    assert done.returncode == pytest.ExitCode.TESTS_FAILED
    assert "AssertionError" in done.stdout


def cupy_name(node):
    """The full name of what an expression such as `binding.cupy().cuda.Stream` takes from CuPy."""
    match node:
        case ast.Call(ast.Name(name) | ast.Attribute(attr=name), []) | ast.Name(name):
            return ALIASES.get(name)
        case ast.Attribute(ast.Name("self" | "guard") | ast.Attribute(attr="guard"), name):
            return ALIASES.get(name)
        case ast.Attribute(value, name) if base := cupy_name(value):
            return f"{base}.{name}"
    return None


def test_every_cupy_call_of_the_plugin_exists_and_works_on_hip(emulate, tmp_path):
    files = [
        path
        for name in ("hal_cupy", "hal_rocm")
        for path in (ROOT / "backends" / name).rglob("*.py")
    ]
    used = {cupy_name(node) for path in files for node in ast.walk(ast.parse(path.read_text()))}
    planted = ["cupy.cuda.runtime.noSuchCall", "cupy.cuda.runtime.mallocAsync"]
    done = emulate(64, "-c", DESCRIBE, *filter(None, used), *planted)
    assert done.returncode == 0, done.stderr
    kinds = json.loads(done.stdout)
    assert [name for name, kind in kinds.items() if kind == "absent"] == planted[:1]

    # CuPy has a name even for what HIP lacks, so each call of a binding must be seen to work.
    quick = "not BuiltIn or handle or timing or matmul or compiled or pinned or event or release"
    choice = f"({RUNNABLE}) and ({quick})"
    assert_passed(emulate(64, *inner_run(KIT, OWN_TESTS, choice=choice), CALLS=tmp_path / "calls"))
    calls = {
        name
        for name, kind in kinds.items()
        if kind == "function" and name.rpartition(".")[0] in BINDINGS
    }
    assert len(calls) > 20
    unproven = calls - set((tmp_path / "calls").read_text().split())
    assert {name.rpartition(".")[2] for name in unproven} == {*ONLY_ON_CUDA, "mallocAsync"}
