import json
from typing import NamedTuple

import pytest

import hal.cli


class Outcome(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


@pytest.fixture
def command(capsys, monkeypatch):
    """Runs `hal` in this process, so that the tests share their compiled kernels."""
    monkeypatch.delenv("HAL_PLACE", raising=False)

    def run(*args):
        try:
            status = hal.cli.main([str(arg) for arg in args])
        except SystemExit as exit:
            status = exit.code
        return Outcome(status, *capsys.readouterr())

    return run
