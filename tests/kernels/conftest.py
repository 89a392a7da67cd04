import pytest

from hal.kernels import fallback
from hal.runtime import discovery, table


@pytest.fixture(autouse=True)
def own_registrations(monkeypatch):
    """Each test's kernels and warnings are forgotten after it."""
    discovery.load_if_usable(None)
    monkeypatch.setattr(table, "_kernels", dict(table._kernels))
    monkeypatch.setattr(table, "chosen", {})
    monkeypatch.setattr(fallback, "_warned", set())
    monkeypatch.delenv("HAL_FALLBACK", raising=False)
