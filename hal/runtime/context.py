"""Contexts: in-order queues."""

from __future__ import annotations

from abc import ABC
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from operator import attrgetter
from typing import Any, ClassVar, NoReturn, Self, cast

from hal.capturing import recorder, refuse
from hal.discovery.hooks import completed_by_plugins, overrides, required
from hal.errors import DeviceError, UnsupportedError
from hal.memory.allocator import Allocator
from hal.memory.availability import check_usable, unusable
from hal.memory.cache import Cache
from hal.memory.finalizers import NOTHING, calls
from hal.memory.lender import Lender
from hal.queues import deferred
from hal.queues.direct import DirectQueue
from hal.queues.faults import first_failure
from hal.queues.queue import Queue
from hal.queues.timeline import clock
from hal.runtime import current
from hal.runtime.current import entered
from hal.runtime.event import Event
from hal.runtime.inventory import as_place
from hal.runtime.place import HOST, Place, worker_of
from hal.symbols import recording

_PROGRAMS = "context"  # the role of one that the program has made

context_of: Callable[[Place], Context] = current.context_of
queue_of: Callable[[Context], Queue] = attrgetter("_queue")


class _AllocatorSlot:
    """A settable allocator of a context, by default its place's."""

    def __init__(self, default: Callable[[Place], Allocator], host: bool) -> None:
        self._default, self._host = default, host

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, context: Context, owner: type | None = None) -> Allocator:
        if context is None:
            return self
        allocators = context._allocators
        if self._name not in allocators:
            allocators.setdefault(self._name, self._default(context.place))
        return allocators[self._name]

    def __set__(self, context: Context, allocator: Allocator) -> None:
        if not isinstance(allocator, Allocator):
            raise TypeError(f"{self._name} must be an Allocator, not {allocator!r}")
        host = self._host or context.place.is_host
        if not (allocator.place.is_host if host else allocator.place is context.place):
            raise ValueError(
                f"{self._name} of a context on {context.place} must allocate "
                f"{'host memory' if host else 'there'}, not on {allocator.place}"
            )
        context._allocators[self._name] = allocator
        if self._name == "allocator":
            context._results = None


@completed_by_plugins
class Context(ABC):  # noqa: B024  (its hooks are marked `required`)
    """One in-order queue on one place. Any thread may use it.

    >>> context = hal.Context("cpu")
    >>> with context:
    ...     ones = hal.full((3,), 1, "int32", "cpu")
    >>> context.close()
    >>> ones.tolist()
    [1, 1, 1]
    """

    runs_on_host: ClassVar[bool] = False
    """Set if kernels do their work before they return. The core then runs them on a thread."""

    issues_launches: ClassVar[bool] = False
    """Set if the plugin's kernels start all their work through `plugin.issue`, or else raise while
    `plugin.is_recording()`. `hal.capture` then repeats those launches without the kernels."""

    _open = False  # between `driver_open` and `driver_close`
    _role = _PROGRAMS
    _lender: Lender | None = None
    _on_drop = NOTHING
    __del__ = calls("_on_drop")

    allocator = _AllocatorSlot(lambda place: place.allocator, host=False)
    zero_allocator = _AllocatorSlot(lambda place: place.zero_allocator, host=False)
    host_allocator = _AllocatorSlot(lambda place: Place(HOST).allocator, host=True)
    host_zero_allocator = _AllocatorSlot(lambda place: Place(HOST).zero_allocator, host=True)
    pinned_allocator = _AllocatorSlot(lambda place: place.pinned.allocator, host=True)

    def __new__(cls, place: Place | str | None = None, stream: Any = None) -> Self:
        made = worker_of(as_place(place))._plugin.context_class if cls is Context else cls
        return cast(Self, object.__new__(made))

    def __init__(self, place: Place | str | None = None, stream: Any = None) -> None:
        self.place = worker_of(as_place(place))
        check_usable(self.place)
        self._allocators: dict[str, Allocator] = {}
        self._handles: dict[str, Any] = {}
        self._twin: Context | None = None
        self._results: Cache | None = None  # `allocator`, as the core takes from it
        if self._role == _PROGRAMS:
            self.place._has_other_contexts = True
        if self._lender is None:  # whose stream may be capturing, which forbids asking the driver
            deferred.sweep()
        clock.shares_streams |= stream is not None
        self.driver_open(stream)
        self._renew_queue()
        # Memory holds on to the queues that use it, so all work is done when it is dropped.
        self._on_drop, self._open = deferred.from_finalizer(self._dispose), True

    def _renew_queue(self) -> None:
        events = self.place._plugin.event_class(self.place)
        how = self, events, overrides(self, "driver_wait"), self._role
        self._queue = Queue(*how) if self._lender is None else DirectQueue(*how, self._lender)

    @required
    def driver_open(self, stream: Any) -> None:
        """Make the driver's in-order queue, or borrow `stream` unless it is None.

        Called once, from the thread that makes the context. Refuse a wrong stream by TypeError.
        """
        raise NotImplementedError

    def driver_close(self) -> None:  # noqa: B027
        """Free the queue and its handles. Called from any thread once its work is done."""

    def driver_wait(self, marker: Any) -> None:
        """Make the queue wait for a marker of the same place, without blocking.

        Called as kernels are. If it is not overridden, a thread of the core's does the waiting.
        """
        raise NotImplementedError

    def driver_handle(self, kind: str) -> Any:
        """Make the vendor's "stream", "blas" or "dnn" handle. Any thread calls it, once a kind."""
        raise UnsupportedError(f"backend {self.place.backend!r} has no {kind} handle")

    def driver_activate(self) -> AbstractContextManager[object]:
        """Make this queue the vendor library's current one, around a user's registered kernel."""
        return nullcontext()

    def driver_native(self, tensor: Any, owner: object) -> Any:
        """The vendor's array over `tensor`, which must hold `owner`. Any thread calls it."""
        raise UnsupportedError(f"backend {self.place.backend!r} has no array type; use t.numpy()")

    def driver_hand_over(self, stream: int | None) -> tuple[Hashable, Callable[[], Any]]:
        """Make an outside stream wait for this queue. Any thread calls it.

        `stream` is a DLPack stream number (ValueError for a forbidden one; -1 orders nothing),
        -2 for the vendor's default stream, or None for the one that native arrays work on.
        Returns a key for that stream, and a function that records a marker behind its work.
        The default suits native arrays that work on this very queue.
        """
        return self, lambda: self._queue.events.driver_record(self) if self._open else None

    def driver_dlpack_stream(self) -> int | None:
        """This queue's stream number for a producer's `__dlpack__`. Any thread calls it."""
        return None

    def driver_copy_from(self, dst: Any, src: Any) -> bool:
        """Queue a copy from another device of this backend, or return False and queue nothing.

        The core then passes it through the host. It is called as kernels are, on a thread that may
        block, and once the writes to `src` are done.
        """
        return False

    def driver_upload(self, dst: Any, source: Any) -> bool:
        """Queue a copy of the core's own array, which is not pinned, or return False.

        Be done with the array on return, and wait for no earlier work. It is called as kernels
        are, for a LoD's offsets or lengths, a few MiB at most. Otherwise those pass through
        pinned memory.
        """
        return False

    def driver_graph(self, launch_all: Callable[[Any], None]) -> Callable[[], None] | None:
        """A function that queues here, at once, all that `launch_all(stream)` would launch.

        None if the driver has no such thing. Both it and this are called as kernels are, and the
        core may drop it on any thread, once its work is done.
        """
        return None

    def record(self, timing: bool = False) -> Event:
        """A new event, recorded here."""
        event: Event = self.place._plugin.event_class(self.place, timing)
        event.record(self)
        return event

    def wait(self, event: Event) -> None:
        """Make later work here wait for `event`, of any backend. The caller does not wait."""
        if not isinstance(event, Event):
            raise TypeError(f"wait needs a hal.Event or hal.HostEvent, not {event!r}")
        event._hold(self._queue)

    def synchronize(self) -> None:
        """Block until all queued work is done. Raises a failure once, unless a read raised it."""
        if unusable:  # this test, and that of the log, each spare a short wait a call
            check_usable(self.place)
        queue = self._queue
        ticket = queue.barrier()
        queue.wait(ticket)
        deferred.sweep()
        if queue.log.first_hit and (fault := first_failure(queue.log.take(ticket))):
            fault.throw()

    def handle(self, kind: str) -> Any:
        """The vendor's "stream", "blas" or "dnn" handle, bound to this queue.

        Blocks until the driver has all the queued work, so that what you add comes after it.
        """
        if kind not in ("stream", "blas", "dnn"):
            raise ValueError(f"handle kind is {kind!r}; it must be 'stream', 'blas' or 'dnn'")
        if recorder.get() is not None:
            refuse("takes a vendor's handle")
        queue = self._queue
        clock.shares_streams |= kind == "stream"
        if not queue.sending_here():  # a kernel may run after `close`
            if queue.refusal:
                raise queue.refusal()
            queue.wait_sent(queue.issued)
        with self.place._lock:
            if kind not in self._handles:
                self._handles[kind] = self.driver_handle(kind)
            return self._handles[kind]

    def close(self) -> None:
        """Take no more work. Never blocks; what is queued still runs."""
        if self._role != _PROGRAMS:
            raise ValueError(f"the context of {self.place} itself is shared, and cannot be closed")
        queue, message = self._queue, f"this context on {self.place} is closed; make a new one"
        if queue.close(lambda: ValueError(message)):
            deferred.after({queue: queue.issued}, self._dispose)
            deferred.sweep()

    def _dispose(self) -> None:
        with clock.lock:
            was_open, self._open = self._open, False
        if was_open and self.place not in unusable:
            with suppress(DeviceError):  # whoever happens to sweep has no part in a device fault
                self.driver_close()
            self._handles, self._twin = {}, None

    def __enter__(self) -> Self:
        if self._queue.refusal:
            raise self._queue.refusal()
        outer = entered.get()
        try:
            entered.set((self, *outer))
        except BaseException:  # Ctrl-C, after which `with` calls no `__exit__`
            entered.set(outer)
            raise
        return self

    def __exit__(self, *exception: object) -> None:
        stack = None
        try:
            stack = entered.get()
            _leave(self, stack)
        except BaseException:  # Ctrl-C
            _leave(self, stack or entered.get())
            raise

    def __reduce__(self) -> NoReturn:
        # A copy would give the stream back when it is dropped.
        raise TypeError("a Context cannot be copied or pickled; keep its place, and make a new one")

    def __repr__(self) -> str:
        return f"<{type(self).__name__} on {self.place} at {id(self):#x}>"


def _leave(context: Context, stack: tuple[Context, ...]) -> None:
    if context in stack:
        position = stack.index(context)
        entered.set(stack[:position] + stack[position + 1 :])


def current_context(place: Place | str | None = None) -> Context:
    """The innermost context that this thread or task entered for `place`, else the place's own."""
    return context_of(as_place(place))


@contextmanager
def side_context(place: Place) -> Iterator[Context]:
    """A context for the caller alone, to upload offsets or read results past any gate."""
    check_usable(place)
    try:
        context = place._idle_contexts.pop()
    except IndexError:
        context = place._make_context("offsets and reads")
    try:
        yield context
    finally:
        place._idle_contexts.append(context)


def direct_context(place: Place, stream: Any, lender: Lender) -> Context:
    """A context on a stream that `lender` keeps in order, with results in its memory."""
    context = Context.__new__(Context, place)
    context._lender = lender
    type(context).__init__(context, place, stream)
    return context


def host_twin(context: Context) -> Context:
    """Runs a context's fallbacks, so that a gate there holds up no other work on the CPU."""
    with context.place._lock:
        if context._twin is None:
            context._twin = Context(HOST)
        return context._twin


def has_later_hooks(context: Context) -> bool:
    """Whether it knows those of interface 1.1. An older plugin may use their names otherwise."""
    return tuple(context.place._plugin.api_version) >= (1, 1)


def has_other_contexts(place: Place) -> bool:
    """Whether the program has made one there, or had one made."""
    return place._has_other_contexts


def check_later(context: Context, check: Callable[[], object]) -> None:
    """Have `check()` called once the running kernel's work is done.

    If it raises, the kernel's outputs and all that was computed from them have failed with
    that error. Any thread may call it, and more than once.
    """
    context._queue.checks.append(check)


def alarm(context: Context, explain: Callable[..., Exception]) -> Any:
    """None, unless the running kernel is being recorded for replays, which call no `check_later`.

    Then eight zeroed int64 in memory that the device reaches, which all replays share. The
    kernel writes to them only if its check fails. The program then gets `explain(*first_five)`.
    """
    lender = context._lender or getattr(recording.get(), "lender", None)
    return None if lender is None else lender.alarm(explain)
