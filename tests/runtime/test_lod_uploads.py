"""What is sent to a device for a large LoD."""

import dataclasses

import numpy as np
import pytest
import simulated

import hal
from hal import LoD, plugin
from hal.data import levels
from hal.discovery import table
from hal.transfers import constants


@pytest.fixture
def sent(monkeypatch):
    """The dtypes of the arrays that go to a device, once every LoD counts as large."""
    dtypes, upload = [], constants._copy

    def note(context, dst, values):
        dtypes.append(values.dtype)
        upload(context, dst, values)

    monkeypatch.setattr(constants, "_copy", note)
    monkeypatch.setattr(constants, "_COPY", dataclasses.replace(constants._COPY, function=note))
    for name in ("_MANY", "_NARROWED", "_COMPILE_AFTER"):
        monkeypatch.setattr(levels, name, 1)
    monkeypatch.setattr("hal_cpu.kernels.levels._PIECE", 650)
    return dtypes


def count_as(kind, place, monkeypatch):
    assert place.context
    monkeypatch.setattr(place, "info", dataclasses.replace(place.info, kind=kind))


@pytest.mark.parametrize("dtype", ["i8", "i4"])
@pytest.mark.parametrize(
    "usual, longest, travels_as",
    [
        (1, 0, "u1"),
        (9, 255, "u1"),
        (9, 256, "i8"),
        (300, 65535, "u2"),
        (300, 65536, "i8"),
        (40_000, 7, "i8"),
    ],
)
def test_a_large_level_travels_as_its_lengths_if_they_fit(
    accelerator, sent, monkeypatch, dtype, usual, longest, travels_as
):
    count_as("gpu", accelerator, monkeypatch)
    for position in (0, 40, 666, 667, 2001, 2002):
        lengths = np.random.default_rng(position).integers(usual, size=2003)
        lengths[position] = longest
        offsets = np.append(0, lengths.cumsum())
        there = LoD([offsets.astype(dtype)]).device(accelerator)
        np.testing.assert_array_equal(there.numpy(), offsets, strict=True)
        assert plugin.longest_of(there) == lengths.max()
    assert sent == [travels_as] * 6


def test_lengths_are_added_up_past_a_gate(accelerator, sent, monkeypatch):
    count_as("gpu", accelerator, monkeypatch)
    accelerator.context.wait(gate := hal.HostEvent())
    try:
        assert LoD([[0, 2, 2, 7]]).device(accelerator).tolist() == [0, 2, 2, 7]
    finally:
        gate.set_finished()
    assert sent == ["u1"]


@pytest.mark.parametrize("obstacle", ["a limit", "whole words", "a recording", "a direct kernel"])
def test_the_offsets_are_sent_if_lengths_could_do_harm(accelerator, sent, monkeypatch, obstacle):
    count_as("gpu", accelerator, monkeypatch)
    lod = LoD([[0, 2, 2, 7]])
    with monkeypatch.context() as patch:
        if obstacle == "a limit":
            patch.setattr(accelerator.allocator, "limit", 1 << 40)
        elif obstacle == "whole words":
            info = dataclasses.replace(accelerator.info, copy_alignment=4)
            patch.setattr(accelerator, "info", info)
        elif obstacle == "a recording":
            patch.setattr(constants, "is_recording", lambda: True)
        else:
            key = constants._ADD_UP, accelerator.backend, None, None, None
            patch.setitem(
                table._kernels, key, dataclasses.replace(table._kernels[key], queued=False)
            )
        there = lod.device(accelerator)
    assert (there.tolist(), sent) == ([0, 2, 2, 7], ["i8"])


def test_a_cpu_device_and_one_without_the_kernel_get_the_offsets(accelerator, sent, monkeypatch):
    lacking = simulated.new_place()
    count_as("gpu", lacking, monkeypatch)
    count_as("cpu", accelerator, monkeypatch)
    for place in (accelerator, lacking):
        assert LoD([[0, 2, 2, 7]]).device(place).tolist() == [0, 2, 2, 7]
    assert sent == ["i8", "i8"]
