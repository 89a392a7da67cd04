import copy
import pickle

import numpy as np
import pytest

import hal


def test_every_spelling_gives_the_one_object_of_the_plugins_class(place):
    spellings = [
        hal.Place(place),
        hal.Place(str(place)),
        hal.Place(f" {place.backend.upper()}:{place.index}\n"),
        hal.Place(place.backend, np.int64(place.index)),
        pickle.loads(pickle.dumps(place)),
        copy.deepcopy(place),
    ]
    assert all(spelling is place for spelling in spellings)
    assert type(place) is not hal.Place
    assert hal.Place(place.backend).index == 0


def test_the_pinned_place_has_a_name_too(place):
    assert hal.Place(f"{place.backend}:{place.index}:pinned") is place.pinned
    assert pickle.loads(pickle.dumps(place.pinned)) is place.pinned
    assert place.pinned.is_host


@pytest.mark.parametrize("name", ["", "cpu:", ":0", "cpu:-1", "cpu:0:0", "cpu:x", "cpu 0", "cpu:٠"])  # noqa: RUF001
def test_a_malformed_name_is_a_value_error_that_shows_the_form(name):
    with pytest.raises(ValueError, match="write it as 'cpu', 'cuda:0'"):
        hal.Place(name)


@pytest.mark.parametrize("arguments", [(0,), (b"cpu",), ("cpu", 0.0), ("cpu", "0")])
def test_a_name_of_another_type_is_a_type_error(arguments):
    with pytest.raises(TypeError):
        hal.Place(*arguments)


def test_an_unknown_backend_lists_the_installed_ones():
    with pytest.raises(hal.BackendUnavailableError, match=r"'gpu'; installed: .*cpu"):
        hal.Place("gpu:0")


def test_an_index_past_the_last_device_lists_the_devices(place):
    with pytest.raises(ValueError, match=f"no place '{place.backend}:99'.*{place}"):
        hal.Place(place.backend, 99)


def test_hal_place_chooses_the_default(place, monkeypatch):
    monkeypatch.setenv("HAL_PLACE", f" {str(place).upper()} ")
    assert hal.default_place() is hal.zeros(2).place is place


def test_an_empty_hal_place_means_unset(monkeypatch):
    monkeypatch.setenv("HAL_PLACE", "")
    assert hal.default_place() is hal.places()[0]


@pytest.mark.parametrize("name", ["gpu", "cpu:1", "rocm:99", "!"])
def test_an_unusable_hal_place_is_an_error_and_never_a_switch(name, monkeypatch):
    monkeypatch.setenv("HAL_PLACE", name)
    with pytest.raises((ValueError, hal.BackendUnavailableError)) as caught:
        hal.zeros(2)
    assert f"HAL_PLACE={name}" in caught.exconly()
    assert hal.zeros(2, place="cpu").tolist() == [0, 0]
