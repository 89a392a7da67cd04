"""How long a new process takes to its first result on the CPU."""

import os
import subprocess
import sys
import tempfile
import time

PROGRAM = """
import hal
x = hal.ragged([[1, 2], [], [3]], place="cpu", dtype="float32")
assert hal.ops.sequence_pool(x, "sum").tolist() == [3, 0, 3]
"""


def run(session):
    with tempfile.TemporaryDirectory() as cache:
        env = os.environ | {"NUMBA_CACHE_DIR": cache, "XDG_CACHE_HOME": cache}
        cold, *warm = (_seconds(env) for _ in range(4))
    session.add("startup", {"cold": cold, "warm": sorted(warm)[1]})


def _seconds(env):
    start = time.perf_counter()
    subprocess.run([sys.executable, "-c", PROGRAM], env=env, check=True)
    return time.perf_counter() - start
