"""Start-up, the disk cache, other processors and forks, each in a new process."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import hal_cpu

SUM = """
import sys, hal
x = hal.ragged([[1, 2], [], [3]], "cpu", "float32")
assert "numba" not in sys.modules
print(hal.ops.sequence_pool(x, "sum").tolist())
"""

OTHER_INTERNALS = """
import builtins, importlib

def refusing(name, space=None, *args, **options):
    if name.startswith("numba.core") and (space or {}).get("__name__", "").startswith("hal"):
        raise ImportError(name)
    return importlib.__import__(name, space, *args, **options)

builtins.__import__ = refusing
"""

EVERY_HALF = """
import hal, ml_dtypes, numpy as np
np.seterr(all="ignore")
for dtype in (np.float16, ml_dtypes.bfloat16):
    x = np.arange(1 << 16, dtype=np.uint16).view(dtype)
    for factor in np.float32([1, 1.5, 0.3, 1e-3, 1000.1]):
        got = hal.ops.multiply(hal.tensor(x, place="cpu"), factor).numpy()
        wanted = (x.astype(np.float32) * factor).astype(dtype)
        same = got.view(np.uint16) == wanted.view(np.uint16)
        assert np.where(np.isnan(wanted), np.isnan(got), same).all(), (dtype, factor)
"""

SMALL_STACK = """
import threading, hal
x, ids = hal.tensor([1, 2], None, "cpu", "float32"), hal.tensor([1, 1], place="cpu")
work = lambda: print(hal.ops.gather_grad(x, ids, x).tolist())
work()
threading.stack_size(128 << 10)
thread = threading.Thread(target=work)
thread.start()
thread.join()
"""

LARGE_LODS = """
import os, sys, hal, numpy as np
hal.Place("cpu")
hal.data.levels._COMPILE_AFTER = 150_000

def compiles():
    assert hal.LoD([np.arange(100_000)]).rows == 99_999
    print("llvmlite.binding" in sys.modules, flush=True)

compiles()
if os.fork() == 0:
    compiles()
    os._exit(0)
os.wait()
compiles()
"""

FORK_WHILE_COMPILING = """
import os, signal, sys, threading, hal
from hal_cpu.simd import jit

inside, forking = threading.Event(), threading.Event()
hal.Place("cpu")
sys.unraisablehook = lambda failure: print(failure.exc_value, flush=True)
os.register_at_fork(before=forking.set)
compile = jit._compile

def held_until_the_fork(*args):
    inside.set()
    forking.wait()
    import concurrent.futures.thread  # as Numba's extensions may, while the fork waits
    return compile(*args)

jit._compile = held_until_the_fork
hal.ops.add(hal.zeros(1 << 20, "float32", "cpu"), 1)
inside.wait()
if os.fork() == 0:
    signal.alarm(100)
    print(hal.ops.multiply(hal.tensor([2, 3], place="cpu"), 2).tolist(), flush=True)
    os._exit(0)
os.wait()
"""


def run(program, **variables):
    env = os.environ | {name: str(value) for name, value in variables.items()}
    done = subprocess.run(
        [sys.executable, "-c", program], env=env, capture_output=True, text=True, timeout=120
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


@pytest.fixture
def plugin_copy(tmp_path):
    target = tmp_path / "site" / "hal_cpu"
    shutil.copytree(Path(hal_cpu.__file__).parent, target, ignore=lambda *_: ["__pycache__"])
    return target


def first_on_path(package):
    return os.pathsep.join(filter(None, [str(package.parent), os.environ.get("PYTHONPATH")]))


@pytest.mark.slow
def test_an_edit_recompiles_what_uses_it_and_nothing_else(tmp_path, plugin_copy):
    def edit(name, old, new):
        source = plugin_copy / "kernels" / name
        assert old in source.read_text()
        source.write_text(source.read_text().replace(old, new))

    settings = {"NUMBA_CACHE_DIR": tmp_path / "cache", "PYTHONPATH": first_on_path(plugin_copy)}
    # A key must not depend on whether the kernel before it was compiled or loaded.
    program = SUM + "hal.ops.add(x, x).numpy()\n"
    program += "print('numba.np.linalg' in sys.modules)"  # the compiler imports it
    assert run(program, **settings) == "[3.0, 0.0, 3.0]\nTrue"
    edit("tokens.py", "_WORD = 32", "_WORD = 2 * 8")
    edit("pooling.py", "class Pool(", "# Lines move.\nclass Pool(")
    assert run(program, **settings) == "[3.0, 0.0, 3.0]\nFalse"
    assert len(list(tmp_path.rglob("*.nbc"))) == 2
    for old in tmp_path.rglob("*.nb?"):
        os.utime(old, (0, 0))
    edit("pooling.py", "length > 0", "length > 1 + 0")
    assert run(SUM, **settings) == "[3.0, 0.0, 0.0]"
    assert len(list(tmp_path.rglob("*.nbc"))) == 1  # the long unused ones are gone


@pytest.mark.slow
def test_kernels_compile_and_are_cached_without_numbas_internals(tmp_path):
    for _ in range(2):
        assert run(OTHER_INTERNALS + SUM.replace("assert", "#"), NUMBA_CACHE_DIR=tmp_path) == (
            "[3.0, 0.0, 3.0]"
        )
        (code,) = tmp_path.rglob("*.nbc")
        assert "_c-" in code.name


@pytest.mark.slow
def test_works_where_no_cache_can_be_written(tmp_path, plugin_copy):
    # A file in the folder's place stops root as well, which permissions do not.
    blocked = plugin_copy / "simd" / "__pycache__"
    blocked.touch()
    nowhere = dict.fromkeys(("HOME", "XDG_CACHE_HOME", "NUMBA_CACHE_DIR"), blocked / "below")
    assert run(SUM, PYTHONPATH=first_on_path(plugin_copy), **nowhere) == "[3.0, 0.0, 3.0]"
    assert not list(tmp_path.rglob("*.nbc"))


def test_kernels_fit_a_thread_with_a_small_stack():
    assert run(SMALL_STACK) == "[0.0, 3.0]\n[0.0, 3.0]"


@pytest.mark.slow
def test_damaged_cache_is_replaced(tmp_path):
    run(SUM, NUMBA_CACHE_DIR=tmp_path, NUMBA_DISABLE_JIT=1)  # which must not stop these kernels
    (index,) = tmp_path.rglob("*.nbi")
    index.write_bytes(b"")
    assert run(SUM, NUMBA_CACHE_DIR=tmp_path) == "[3.0, 0.0, 3.0]"
    assert index.read_bytes()


@pytest.mark.parametrize("processor", [{}, {"NUMBA_CPU_NAME": "generic"}], ids=["own", "generic"])
@pytest.mark.slow
def test_every_half_rounds_as_in_numpy(processor):
    run(EVERY_HALF, **processor)


def test_child_forked_during_a_compilation_can_compile():
    assert run(FORK_WHILE_COMPILING) == "[4, 6]"


def test_a_lod_needs_no_compiler_at_first_nor_in_a_forked_child():
    assert run(LARGE_LODS).split() == ["False", "False", "True"]
