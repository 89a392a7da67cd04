"""All that we use of PyTorch's private interface. If a name has gone, the import fails."""

from __future__ import annotations

import importlib
import math
from collections.abc import Callable, Sequence
from functools import partial, reduce, wraps
from typing import Any, TypeVar, cast

import torch

F = TypeVar("F", bound=Callable[..., Any])


def private(path: str) -> Any:
    try:
        return reduce(getattr, path.split("."), torch)
    except AttributeError:
        raise ImportError(
            f"hal.interop.torch needs torch.{path}, which PyTorch {torch.__version__} lacks; "
            "it is tested with PyTorch 2.11 and 2.13"
        ) from None


pytree = private("utils._pytree")
register_namedtuple = private("utils._pytree._register_namedtuple")

any_autocast = private("_C._is_any_autocast_enabled")
without_autocast = private("_C._DisableAutocast")
without_transforms = private("_C._DisableFuncTorch")
without_modes = private("_C._DisableTorchDispatch")
below_autograd = private("_C._AutoDispatchBelowAutograd")
dispatch_modes = private("_C._len_torch_dispatch_stack")
forward_mode_enabled = private("_C._is_fwd_grad_enabled")
set_forward_mode = private("autograd.forward_ad._set_fwd_grad_enabled")
backward_pass = private("_C._current_graph_task_id")
keeps_graph = private("_C._autograd._get_current_graph_task_keep_graph")
after_backward = private("autograd.Variable._execution_engine.queue_callback")
version_of = private("Tensor._version.__get__")
base_of = private("Tensor._base.__get__")
is_lazy_zero = private("Tensor._is_zerotensor")

is_old_batched = private("_C._functorch.is_legacy_batchedtensor")
add_old_batch, remove_old_batch = private("_add_batch_dim"), private("_remove_batch_dim")

_included = private("_C._dispatch_tls_local_include_set")
_function_mode = private("_C._is_torch_function_mode_enabled")
_function_modes = private("overrides._get_current_function_mode_stack")
_forward_ad = torch.autograd.forward_ad
private("autograd.forward_ad._current_level")
private("_C.DispatchKeySet.raw_repr")
_ALWAYS = private("_C.DispatchKeySet")(private("_C.DispatchKey.BackendSelect"))
_UNUSUAL = ~_ALWAYS.add(private("_C.DispatchKey.ADInplaceOrView")).raw_repr()
_Guards = private("_C._dynamo.guards.TensorGuards")


def like(tensors: Sequence[torch.Tensor]) -> Callable[..., bool]:
    """Tells in one call whether others are contiguous, and differ from these only in their rows.

    It also says no for one tensor given twice, and if the thread's dispatch keys have changed.
    """
    sizes = [[None, *x.shape[1:]][: x.ndim] for x in tensors]
    strides = [[math.prod(x.shape[i + 1 :]) for i in range(x.ndim)] for x in tensors]
    guards = _Guards(*tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides)
    return guards.check  # type: ignore[no-any-return]


_is_hidden = private("_C._dispatch_tls_is_dispatch_key_excluded")
_LAZY_KEYS = private("_C.DispatchKey.Negative"), private("_C.DispatchKey.Conjugate")
_set_neg, _set_conj = private("_C._set_neg"), private("_C._set_conj")


def lazy_witness() -> torch.Tensor | None:
    """For `like`, which overlooks negation and conjugation where the thread hides their keys.

    `__torch_dispatch__` does. With this tensor among the others, it says no there. None if that is
    so already.
    """
    if any(map(_is_hidden, _LAZY_KEYS)):
        return None
    witness = torch.empty((), dtype=torch.complex64, device="cpu")
    _set_neg(witness, True)
    _set_conj(witness, True)
    return witness


# Reading the keys takes three times as long as seeing that they are as they were.
_probe = torch.empty((), device="cpu")
_as_at_import: Callable[[Any], bool] = (
    (lambda x: False) if _included().raw_repr() & _UNUSUAL else like([_probe])
)


def watched() -> Any:
    """Whether a mode, a tracer or a transform is at work."""
    return (
        (not _as_at_import(_probe) and _included().raw_repr() & _UNUSUAL)
        or dispatch_modes()  # whose key a guard may overlook
        or _forward_ad._current_level >= 0
        or (_function_mode() and not _only_a_default_device())
    )


def _only_a_default_device() -> bool:
    """That mode changes nothing of ours, and some programs run under it from start to end."""
    return all(type(mode).__name__ == "DeviceContext" for mode in _function_modes())


_SKIP = private("_C._dynamo.eval_frame._FrameAction.SKIP")
_NEVER = private("_C._dynamo.eval_frame._FrameExecStrategy")(_SKIP, _SKIP)
_set_strategy = private("_C._dynamo.eval_frame.set_code_exec_strategy")


def untraced(function: F) -> F:
    """Keep dynamo out of it and its callees: after a break, it would trace calls of the driver.

    `torch.compiler.disable` would cost each call, and a second at import.
    """
    _set_strategy(function.__code__, _NEVER)
    return function


def outside_graphs(function: F) -> F:
    """A compiled function breaks its graph to call it."""

    @wraps(function)
    def call(*args: Any, **options: Any) -> Any:
        compiling = torch.compiler.is_dynamo_compiling()
        return (torch.compiler.disable(function) if compiling else function)(*args, **options)

    return cast(F, call)


def constant_result(function: F) -> F:
    """`torch.compiler.assume_constant_result`, which would import dynamo."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


raw_stream: Any = (
    private("_C._cuda_getCurrentRawStream") if torch.backends.cuda.is_built() else None
)
"""The number of a device's current stream. The public way takes longer than a launch."""


def stream_finder(device: torch.device) -> Callable[[], int | None]:
    return partial(raw_stream, device.index) if device.type == "cuda" else type(None)


def empty_strided(device: torch.device) -> Callable[..., torch.Tensor]:
    """Takes a shape, strides and a dtype. It is Inductor's, which passes the dispatcher by."""
    empty = private(f"_C._dynamo.guards._empty_strided_{device.type}")
    if device.type != "cuda" or torch.cuda.device_count() == 1:
        return empty  # type: ignore[no-any-return]
    current, index = private("_C._cuda_getDevice"), device.index

    def on_device(shape: Any, strides: Any, dtype: torch.dtype) -> Any:
        if current() == index:
            return empty(shape, strides, dtype)
        return torch.empty(shape, dtype=dtype, device=device)

    return on_device


def share_jagged_size(offsets: torch.Tensor, other: torch.Tensor) -> None:
    importlib.import_module("torch.nested._internal.nested_tensor")  # too slow for each program
    size = private("nested._internal.nested_tensor.get_tensor_symint")(other)
    private("nested._internal.nested_tensor._tensor_symint_registry")[offsets] = size
