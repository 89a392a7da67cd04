import pickle

import numpy as np
import pytest

import hal


def facts(tensor):
    return tensor.place, tensor.dtype, tensor.shape, tensor.layout, tensor.lod, tensor.tolist()


def test_a_pickle_of_any_protocol_keeps_all_about_a_view(rows, place):
    tensor = hal.tensor(rows, [[0, 1, 3], [0, 2, 2, 6]], place, layout="NC")[1:]
    for protocol in range(pickle.HIGHEST_PROTOCOL + 1):
        assert facts(pickle.loads(pickle.dumps(tensor, protocol))) == facts(tensor)


@pytest.mark.parametrize("shape", [(), (0, 3), (2, 0)])
def test_scalar_empty_and_pinned_tensors_come_back(shape, place):
    tensor = hal.full(shape, 3, "int16", place.pinned)
    assert facts(pickle.loads(pickle.dumps(tensor, 5))) == facts(tensor)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_rows_and_offsets_go_out_of_band(dtype, place):
    tensor = hal.tensor(np.ones(10_000), [np.arange(10_001)], place, dtype)
    buffers = []
    payload = pickle.dumps(tensor, 5, buffer_callback=buffers.append)
    assert len(payload) < 1000
    if place.is_host:
        assert np.shares_memory(buffers[0].raw(), np.asarray(tensor))
    for sent in (buffers, [bytes(buffer) for buffer in buffers]):
        back = pickle.loads(payload, buffers=sent)
        assert facts(back) == facts(tensor)
        back.copy_from(np.zeros(10_000, dtype))
        assert tensor.numpy().all()


def test_pickling_does_not_wait_for_a_gated_reader(place, gate):
    tensor = hal.tensor([1, 2], place=place)
    with hal.Context(place) as context:
        gate(context)
        tensor.copy()
    assert pickle.loads(pickle.dumps(tensor)).tolist() == [1, 2]


@pytest.mark.parametrize("missing", [b"nosuch:0", b"cpu:1234"])
def test_a_tensor_whose_place_is_missing_arrives_on_the_cpu(missing):
    payload = pickle.dumps(hal.ragged([[1, 2], []], "cpu"), 0).replace(b"Vcpu", b"V" + missing)
    with pytest.warns(hal.FallbackWarning, match=f"{missing.decode()} arrives on the CPU"):
        tensor = pickle.loads(payload)
    assert (str(tensor.place), tensor.tolist()) == ("cpu", [[1, 2], []])
