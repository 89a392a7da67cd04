"""The conformance kit passes a sound outside plugin, and catches the faults of unsound ones."""

import json
import os
import subprocess
import sys
import venv

import pytest


def check(site, backend, *options):
    site.install("acme", acme=backend)
    done = site.python("-m", "hal", "check", "acme", "--json", *options, timeout=600)
    assert done.stdout, done.stderr
    report = json.loads(done.stdout)
    assert done.returncode == (report["status"] == "failed")
    return report


@pytest.mark.parametrize(
    ("backend", "catcher"),
    [
        ("Hasty", "test_event_is_done_only_after_the_work"),
        ("Offsetless", "test_copy_between_views_keeps_both_offsets"),
        ("Overlapping", "test_live_allocations_do_not_overlap"),
        ("WrongOnEmpty", "test_pool_matches_reference"),
    ],
)
def test_a_planted_fault_fails_the_kit(site, backend, catcher):
    report = check(site, f"faulty:{backend}", "-x", "-k", catcher)
    (failure,) = [test for test in report["tests"] if test["outcome"] == "failed"]
    assert catcher in failure["name"]
    assert "AssertionError" in failure["detail"] or "assert" in failure["detail"]


def test_the_pooling_kernel_passes_without_its_fault(site):
    report = check(site, "faulty:Pooling", "-k", "test_pool_matches_reference and sum-float32-vec")
    assert report["totals"] == {"passed": 1, "failed": 0, "fallback": 0, "unsupported": 0}


def test_the_example_plugin_is_under_150_lines(examples):
    files = [path for path in (examples / "toy-plugin").iterdir() if path.is_file()]
    assert sum(len(path.read_text().splitlines()) for path in files) < 150


@pytest.mark.network
@pytest.mark.toolchain  # it compiles the CPU's kernels all over again
def test_the_example_plugin_installs_into_a_clean_environment_and_passes(examples, tmp_path):
    clean = {k: v for k, v in os.environ.items() if not k.startswith(("HAL_", "PYTEST", "PYTHON"))}

    def run(*command):
        done = subprocess.run(command, cwd=tmp_path, env=clean, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    pip, scripts = [sys.executable, "-m", "pip"], tmp_path / "env" / "bin"
    venv.create(tmp_path / "env", symlinks=True)
    run(*pip, "wheel", "--no-deps", examples.parents[1])
    (wheel,) = tmp_path.glob("*.whl")
    packages = [f"{wheel}[test]", examples / "toy-plugin"]
    run(*pip, "--python", scripts / "python", "install", "--no-compile", *packages)

    report = json.loads(run(scripts / "hal", "check", "toy", "--json"))
    assert (report["place"], report["status"]) == ("toy:0", "passed")
    assert all(
        counts["passed"] + counts["fallback"]
        for counts in report["features"].values()
        if not counts["unsupported"]
    )
    fell_back = [test["name"] for test in report["tests"] if test["outcome"] == "fallback"]
    assert any("test_pool_matches" in name for name in fell_back)
    assert not any("test_softmax_matches" in name and "float32" in name for name in fell_back)
