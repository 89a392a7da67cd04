import os

import hal


def chosen_places():
    names = os.environ.get("HAL_TEST_PLACES")
    return [hal.Place(name) for name in names.split(",")] if names else hal.places()


def pytest_generate_tests(metafunc):
    if "place" in metafunc.fixturenames:
        metafunc.parametrize("place", chosen_places(), ids=str)
