"""Pickling tensors. Stored pickles name `rebuild` and its arguments, so neither may change."""

from __future__ import annotations

import warnings
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from hal.data import access, creation
from hal.data.lod import LoD
from hal.errors import BackendUnavailableError, DeviceError, FallbackWarning
from hal.runtime.dtypes import as_dtype
from hal.runtime.ordering import host_access
from hal.runtime.place import HOST, Place

if TYPE_CHECKING:
    from hal.data.tensor import Tensor


def reduce(tensor: Tensor) -> tuple[Any, ...]:
    if tensor.place.is_host:
        with host_access(tensor):
            rows = access.owned_view(tensor, tensor._allocation)
    else:
        rows = tensor.numpy()
    # As bytes, NumPy hands every dtype out of band, bfloat16 too.
    data = rows.reshape(-1).view(np.uint8)
    data.flags.writeable = False
    where = str(tensor.place)
    return rebuild, (data, tensor.dtype.name, tensor.shape, tensor.lod, tensor.layout, where)


def rebuild(
    data: NDArray[np.uint8],
    dtype: str,
    shape: tuple[int, ...],
    lod: LoD,
    layout: str | None,
    where: str,
) -> Tensor:
    try:
        place = Place(where)
    except (BackendUnavailableError, DeviceError) as error:
        message = f"a tensor that was pickled on {where} arrives on the CPU: {error}"
        warnings.warn(message, FallbackWarning, stacklevel=2)
        place = Place(HOST)
    return creation.tensor(data.view(as_dtype(dtype)).reshape(shape), lod, place, layout=layout)
