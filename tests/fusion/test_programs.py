"""Seeded random programs: fused against plain, and values and gradients against PyTorch's."""

import runpy
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import hal

torch = pytest.importorskip("torch")
programs = SimpleNamespace(**runpy.run_path(str(Path(__file__).with_name("programs.py"))))


def seeds(quick, slow, large):
    """One seed will do on OpenCL's CPU drivers."""
    further = pytest.mark.slow, pytest.mark.most_kernels
    marks = [() if quick else pytest.mark.slow] + [further] * (quick + slow - 1)
    marks += [pytest.mark.large] * large
    return [pytest.param(seed, marks=mark) for seed, mark in enumerate(marks)]


def arguments(place, lod, ids, arrays, scale):
    lods = lod, None, programs.outer(lod), lod
    tensors = [hal.tensor(x, its, place) for x, its in zip(arrays, lods, strict=True)]
    return *tensors, hal.tensor(ids, lod, place), scale


def assert_close(got, wanted, tolerance, steps):
    got, wanted = got.numpy().astype(float), np.asarray(wanted, float)
    size = np.abs(wanted[np.isfinite(wanted)]).max(initial=1)
    names = ", ".join(f"{name} {operands}" for name, _, operands in steps)
    np.testing.assert_allclose(got, wanted, 0, tolerance * size, err_msg=names, strict=True)


@pytest.mark.many_kernels
@pytest.mark.parametrize("seed", seeds(1, 3, 200))
def test_values_and_gradients_are_pytorchs_for_any_lengths(place, seed):
    shapes, steps = programs.steps_of(seed, 8)
    fused = hal.fuse(programs.in_hal(steps))
    for turn, giant in enumerate((3, 6000)):
        lod, ids, arrays = programs.batch([seed, turn], shapes, "f8", giant)
        args = arguments(place, lod, ids, arrays, 0.7 + turn)
        assert not fused.explain(*args).startswith("The plain")
        inputs = [torch.tensor(x, requires_grad=True) for x in arrays]
        wanted = programs.in_torch(steps, lod, ids, 0.7 + turn)(*inputs)
        grads = [torch.cos(torch.arange(x.numel()).double()).reshape(x.shape) for x in wanted]
        slopes = torch.autograd.grad(wanted, inputs, grads, materialize_grads=True)
        outs, backward = hal.vjp(fused, *args)
        found = backward([hal.tensor(grad.numpy(), place=place) for grad in grads])
        assert found[4:] == (None, None)
        assert [x.lod for x in found[:4]] == [x.lod for x in args[:4]]
        for got, right in zip((*outs, *found[:4]), (*wanted, *slopes), strict=True):
            assert_close(got, right.detach().numpy(), 1e-9, steps)


@pytest.mark.many_kernels
@pytest.mark.parametrize("seed", seeds(0, 3, 100))
def test_fused_is_plain_to_rounding_also_with_nan_and_in_16_bits(place, seed):
    dtype, tolerance = [("float32", 1e-4), ("float16", 0.01), ("bfloat16", 0.06)][seed % 3]
    shapes, steps = programs.steps_of(1000 + seed, 6)
    plain = programs.in_hal(steps)
    lod, ids, arrays = programs.batch(seed, shapes, dtype, 40)
    arrays[0].reshape(-1)[0] = np.nan
    args = arguments(place, lod, ids, arrays, 0.7)
    (outs, backward), (wanted, plain_backward) = (
        hal.vjp(f, *args) for f in (hal.fuse(plain), plain)
    )
    grads = [1.0, 0.5]
    pairs = zip((*outs, *backward(grads)[:4]), (*wanted, *plain_backward(grads)[:4]), strict=True)
    for got, right in pairs:
        assert (got.dtype, got.lod) == (right.dtype, right.lod)
        assert_close(got, right.numpy(), tolerance, steps)
    again = hal.vjp(hal.fuse(plain), *args)[0]
    assert [x.numpy().tobytes() for x in again] == [x.numpy().tobytes() for x in outs]
