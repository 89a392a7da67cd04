"""The examples of scans and pairs give on every place what the usual tools give."""

import runpy
import sys
from pathlib import Path

import numpy as np
import pytest

import hal

ak = pytest.importorskip("awkward")
EXAMPLES = Path(__file__).parents[2] / "docs" / "examples"
pytestmark = pytest.mark.slow


def run(name, as_name=None):
    return runpy.run_path(str(EXAMPLES / name), run_name=as_name)


@pytest.fixture(scope="module")
def events(tmp_path_factory):
    path = tmp_path_factory.mktemp("muons") / "events.parquet"
    run("simulate_muons.py")["simulate"](path, 3000)
    return path


def test_dimuon_masses_are_awkwards_and_peak_at_the_particles(events, place):
    a, b = ak.unzip(ak.combinations(ak.from_parquet(events).muons, 2))
    wanted = np.sqrt(2 * a.pt * b.pt * (np.cosh(a.eta - b.eta) - np.cos(a.phi - b.phi)))
    wanted = wanted[a.charge != b.charge]
    found = run("dimuon.py")["masses"](events, place)
    assert (found.place, found.lod.lengths().tolist()) == (place, ak.num(wanted).tolist())
    np.testing.assert_allclose(found.numpy(), ak.ravel(wanted).to_numpy(), 1e-3)
    for mass in (3.097, 9.460, 91.19):
        below, peak, above = np.histogram(found.numpy() / mass, [0.85, 0.95, 1.05, 1.15])[0]
        assert peak > 3 * max(below, above)


def test_the_dimuon_script_draws_its_plot(events, tmp_path, monkeypatch):
    monkeypatch.setenv("HAL_PLACE", "cpu")
    monkeypatch.setenv("MPLBACKEND", "agg")
    monkeypatch.setattr(sys, "argv", ["", str(events), str(tmp_path / "spectrum.png")])
    plt = run("dimuon.py", "__main__")["plt"]
    (outline,) = plt.gca().patches
    mass, _ = max(outline.get_xy(), key=lambda corner: corner[1])
    plt.close()
    assert np.isclose(mass, [3.097, 9.460, 91.19], 0.05).any()
    assert (tmp_path / "spectrum.png").read_bytes().startswith(b"\x89PNG")


def test_advantages_are_those_of_the_usual_loop(place):
    random = np.random.default_rng(0)
    lod = hal.LoD.from_lengths([[*random.integers(0, 200, 30), 1, 5000]])
    rewards, values = random.standard_normal((2, lod.rows), np.float32)
    wanted, last, ends = np.empty(lod.rows), 0.0, set(lod[0].tolist())
    for t in reversed(range(lod.rows)):
        following, last = (0, 0) if t + 1 in ends else (values[t + 1], last)
        wanted[t] = last = rewards[t] + 0.99 * following - values[t] + 0.99 * 0.95 * last
    advantages = run("advantages.py")["advantages"]
    found = advantages(hal.tensor(rewards, lod, place), hal.tensor(values, lod, place))
    assert (found.place, found.lod) == (place, lod)
    np.testing.assert_allclose(found.numpy(), wanted, atol=1e-4)
