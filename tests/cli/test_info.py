import pytest

import hal
from hal.runtime.inventory import BackendInfo


def test_every_backend_has_places_or_a_cause_and_a_remedy(command):
    outcome = command("info", "--json")
    backends = {backend["name"]: backend for backend in outcome.json["backends"]}
    assert outcome.status == 0
    assert set(backends) >= {"cpu", "cuda", "opencl", "rocm"}
    assert outcome.json["default_place"] == str(hal.places()[0])
    listed = {place["place"] for backend in backends.values() for place in backend["places"]}
    assert listed == set(map(str, hal.places()))
    missing = [
        backends[name] for name in ("cuda", "opencl", "rocm") if not backends[name]["places"]
    ]
    assert missing  # one build of CuPy cannot serve both CUDA and ROCm
    for backend in missing:
        assert backend["missing"] in ("binding", "build", "driver", "device", "compiler")
        assert backend["remedy"]


def test_the_text_names_each_device_and_each_missing_part(command, monkeypatch):
    cpu = hal.Place("cpu")
    absent = BackendInfo("npu", "acme", (), "No /dev/npu. Load it.", "driver", "Load it.")
    monkeypatch.setattr(hal, "backends", lambda: [absent, BackendInfo("cpu", "lodhal", (cpu,))])
    out = command("info").out
    assert f"  cpu  {cpu.info.name}  cpu" in out
    assert (
        "npu (from acme): not available, because of its driver\n  No /dev/npu.\n  Load it.\n" in out
    )


def test_an_unusable_hal_place_fails_but_still_gets_the_list(command, monkeypatch):
    monkeypatch.setenv("HAL_PLACE", "cpu:7")
    outcome = command("info", "--json")
    assert outcome.status == 2
    assert "HAL_PLACE=cpu:7" in outcome.err
    assert outcome.json["default_place"] is None
    assert outcome.json["backends"]


@pytest.mark.parametrize("name", ["MEMORY_LIMIT", "ALLOCATOR", "FALLBACK", "NUM_THREADS"])
def test_a_bad_setting_is_named(command, monkeypatch, name):
    monkeypatch.setenv(f"HAL_{name}", "plenty")
    outcome = command("info")
    assert outcome.status == 2
    assert f"HAL_{name} is 'plenty'" in outcome.err
