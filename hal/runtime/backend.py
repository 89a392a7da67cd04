"""The class that a plugin's entry point names."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar

if TYPE_CHECKING:
    from hal.memory.allocator import Allocator
    from hal.runtime.context import Context
    from hal.runtime.event import Event
    from hal.runtime.place import Place

API_VERSION = (1, 0)
"""The plugin interface of this core. It loads plugins of its major and up to its minor version."""

F = TypeVar("F", bound=Callable[..., Any])


def required(hook: F) -> F:
    """`abstractmethod`, hidden from type checkers: they would reject `hal.Place("cpu")`."""
    return abstractmethod(hook)


class Hooked(ABC):  # noqa: B024  (subclasses mark their hooks with `required`)
    """A class of the core that plugins complete with `driver_` hooks."""

    def _implements(self, hook: str) -> bool:
        """Whether the plugin has overridden an optional hook."""
        return sum(hook in vars(base) for base in type(self).__mro__) > 1


class Backend(ABC):
    """One kind of device. The core makes one instance; that must start no driver."""

    api_version: ClassVar[tuple[int, int]]
    """The interface that the plugin was written for, as a literal."""

    place_class: ClassVar[type[Place]]
    context_class: ClassVar[type[Context]]
    event_class: ClassVar[type[Event]]
    allocator_class: ClassVar[type[Allocator]]

    pinned_allocator_class: ClassVar[type[Allocator] | None] = None
    """Allocates page-locked host memory. Without it, `place.pinned` is the CPU."""

    fork_safe: ClassVar[bool] = False
    """Whether a forked child may use devices that its parent opened."""

    def __init__(self, name: str) -> None:
        self.name = name  # the entry point's

    @abstractmethod
    def device_count(self) -> int:
        """Start the driver and count its devices, or raise BackendUnavailableError.

        Called once, from any thread, before any other driver hook.
        """

    @abstractmethod
    def register_kernels(self) -> None:
        """Register the three memcpy kernels, and any others, without starting the driver.

        Called once, from any thread. If it raises, none of its registrations remain.
        """
