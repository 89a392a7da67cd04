import os
import signal
import subprocess
import sys

import pytest

import hal

HAL = [sys.executable, "-m", "hal"]


def test_help_lists_every_command(command):
    status, out, _ = command("--help")
    assert status == 0
    assert all(f"\n    {name} " in out for name in ("info", "demo", "check", "bench"))


def test_version_is_the_packages(command):
    assert command("--version")[:2] == (0, f"hal {hal.__version__}\n")


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        ((), "COMMAND"),
        (("infos",), "invalid choice"),
        (("bench", "cuba"), "no backend is named 'cuba'"),
        (("bench", "cpu:9"), "no place 'cpu:9'"),
        (("bench", "a b"), "is not a place"),
        (("bench", "cpu", "--widths", "0"), "from 1 to"),
        (("bench", "cpu", "--ops", "pad", "--profiles", "giant"), "no cell is left"),
        (("demo", "no/such/folder"), "does not exist"),
        (("demo", __file__), "is not a folder"),
    ],
)
def test_a_bad_request_names_its_cause_and_prints_no_result(command, args, cause):
    status, out, err = command(*args)
    assert (status, out) == (2, "")
    assert cause in err


def test_a_closed_pipe_ends_quietly():
    reading, writing = os.pipe()
    os.close(reading)
    done = subprocess.run([*HAL, "info"], stdout=writing, stderr=subprocess.PIPE, text=True)
    os.close(writing)
    assert done.returncode == 141
    assert "BrokenPipe" not in done.stderr


def test_ctrl_c_ends_without_a_traceback():
    with subprocess.Popen(
        [*HAL, "demo"],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        # A shell's background jobs inherit an ignored SIGINT.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        assert process.stderr.readline().startswith("reading file 1/")
        process.send_signal(signal.SIGINT)
        out, err = process.communicate(timeout=60)
    assert (process.returncode, out) == (130, "")
    assert err.endswith("hal: interrupted\n")
    assert "Traceback" not in err
