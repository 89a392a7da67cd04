"""What the lower layers know of `hal.capture`: whether it is recording, and its floats."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from contextvars import ContextVar, copy_context
from typing import Any, NoReturn, TypeVar

import numpy as np

from hal.errors import TraceError
from hal.watching import users_line

T = TypeVar("T")

recorder: ContextVar[Any] = ContextVar("recorder", default=None)
"""While there is one, it takes this thread's allocations and tasks, and none of them runs."""
current_recorder = recorder.get  # for every call's path: an imported name's method is slow to find

READS = "reads values or offsets on the host, or calls an operator whose shape depends on them"


def refuse(what: str) -> NoReturn:
    raise TraceError(
        f"a captured function {what}, which a replay could not repeat\n  {users_line()}"
    )


def run_with(variable: ContextVar[Any], value: Any, function: Callable[..., T], *args: Any) -> T:
    """Set `variable` for one call. Unlike a `with` block, Ctrl-C cannot leave it set."""
    own = copy_context()
    own.run(variable.set, value)
    return own.run(function, *args)


def unrecorded(function: Callable[..., T], *args: Any) -> T:
    """For making a constant that outlasts the record."""
    return run_with(recorder, None, function, *args)


class Floats:
    """The float arguments of a record, and all that was computed of them."""

    def __init__(self) -> None:
        self.closed = False
        self._values: list[Any] = []
        self._steps: list[tuple[Callable[..., Any], list[Any]]] = []  # operands are `Late` or not
        self._pins: dict[int, str] = {}

    def new(self, value: Any) -> Any:
        """The arguments come first."""
        self._values.append(value)
        return Late(self, len(self._values) - 1, value)

    def derived(self, function: Callable[..., Any], operands: Sequence[Any]) -> Any:
        found = self.new(function(*map(as_now, operands)))
        slots = [
            (x.index,) if type(x) is Late and x.floats is self else [as_now(x)] for x in operands
        ]
        self._steps.append((function, slots))
        return found

    def first(self) -> list[Any]:
        """The values in the call that was recorded."""
        return self._values

    def pin(self, index: int) -> None:
        self._pins[index] = repr(self._values[index])

    def pin_all(self) -> None:
        for index in range(len(self._values)):
            self.pin(index)

    def values(self, arguments: list[Any]) -> list[Any] | None:
        """For a call with these, or None if the record does not hold for them."""
        found = [*arguments]
        try:
            for function, slots in self._steps:
                found.append(function(*[found[x[0]] if type(x) is tuple else x[0] for x in slots]))
        except Exception:  # recording anew shows it at the user's line
            return None
        return None if any(repr(found[i]) != was for i, was in self._pins.items()) else found


class Late:
    """A number that each replay works out anew.

    Whatever takes its value out gets that value, and the record then holds only for that.
    """

    __slots__ = ("floats", "index", "value")

    def __init__(self, floats: Floats, index: int, value: Any) -> None:
        self.floats, self.index, self.value = floats, index, value

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.value)

    def then(self, function: Callable[..., Any], *others: Any) -> Any:
        return _derived(function, self, *others)

    def pinned(self) -> Any:
        if not self.floats.closed:
            self.floats.pin(self.index)
        return self.value

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.value if name in ("dtype", "nbytes", "shape") else self.pinned(), name)

    def __array__(self, dtype: Any = None, copy: Any = None) -> Any:
        return np.array(self.pinned(), dtype)

    def __bool__(self) -> bool:
        return bool(_pinned(self.then(bool)))

    def __deepcopy__(self, memo: object = None) -> Late:
        return self

    __copy__ = __deepcopy__

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return type(self.value), (self.pinned(),)


def as_now(value: Any) -> Any:
    """For what depends only on its type."""
    return value.value if type(value) is Late else value


def _pinned(value: Any) -> Any:
    return value.pinned() if type(value) is Late else value


def _derived(function: Callable[..., Any], *operands: Any) -> Any:
    for x in operands:
        if type(x) is Late and not x.floats.closed:
            return x.floats.derived(function, operands)
    return function(*map(as_now, operands))


def _operator(name: str, swapped: bool = False, decides: bool = False) -> None:
    function = getattr(operator, name)

    def method(*operands: Any) -> Any:
        if not all(isinstance(x, int | float | complex | np.generic) for x in operands):
            if not isinstance(operands[1], np.ndarray):
                return NotImplemented
            operands = tuple(map(_pinned, operands))
        found = _derived(function, *(operands[::-1] if swapped else operands))
        return _pinned(found) if decides else found

    setattr(Late, f"__{'r' * swapped}{name}__", method)


def _taking_value(name: str, function: Callable[..., Any]) -> None:
    setattr(Late, f"__{name}__", lambda x, *more: function(x.pinned(), *more))


for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow"):
    _operator(_name)
    _operator(_name, swapped=True)
for _name in ("neg", "pos", "abs"):
    _operator(_name)
for _name in ("lt", "le", "gt", "ge", "eq", "ne"):
    _operator(_name, decides=True)
for _function in (float, int, hash, round, format, str, repr, divmod, math.trunc):
    _taking_value(_function.__name__, _function)
_taking_value("rdivmod", lambda x, other: divmod(other, x))
