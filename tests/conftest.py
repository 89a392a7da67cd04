"""The places that tests run on, and which tests run unless -m asks for others."""

import functools
import os
import re

import pytest

import hal

MARKERS = {
    "cuda": "needs an NVIDIA GPU; deselected without one",
    "large": "takes many GiB or minutes; runs only if -m names it",
    "network": "needs pip to reach an index",
    "toolchain": "needs a compiler or checker that pip does not bring; runs only if -m names it",
    "smoke": "touches every kernel in few elements, for memory and race checkers",
}
ON_REQUEST = ("large", "toolchain")


@functools.cache
def chosen_places():
    """Those in HAL_TEST_PLACES, else all that are usable. Naming one that cannot run fails."""
    names = os.environ.get("HAL_TEST_PLACES")
    if not names:
        return hal.places()
    try:
        return [hal.Place(name) for name in names.split(",")]
    except (ValueError, hal.Error) as error:
        raise pytest.UsageError(f"HAL_TEST_PLACES is {names!r}, but {error}") from None


@functools.cache
def has_cuda():
    try:
        hal.Place("cuda")
    except hal.BackendUnavailableError:
        return False
    return True


def pytest_configure(config):
    for name, meaning in MARKERS.items():
        config.addinivalue_line("markers", f"{name}: {meaning}")
    if os.environ.get("HAL_TEST_PLACES"):
        chosen_places()


def pytest_generate_tests(metafunc):
    if "place" in metafunc.fixturenames:
        metafunc.parametrize("place", chosen_places(), ids=str)


def pytest_collection_modifyitems(config, items):
    named = re.findall(r"\w+", config.getoption("markexpr"))

    def wanted(item):
        if any(item.get_closest_marker(name) and name not in named for name in ON_REQUEST):
            return False
        return not item.get_closest_marker("cuda") or has_cuda()

    config.hook.pytest_deselected(items=[item for item in items if not wanted(item)])
    items[:] = filter(wanted, items)
