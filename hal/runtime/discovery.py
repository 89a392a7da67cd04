"""Finding and loading plugins: each when it is first needed, and at no other's risk."""

from __future__ import annotations

import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from hal.errors import BackendUnavailableError, UnknownPlaceError
from hal.runtime import table
from hal.runtime.backend import API_VERSION, Backend

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint

GROUP = "hal.backends"
NAME = re.compile(r"[a-z][a-z0-9_.-]*")
_OWN_DISTRIBUTION = "lodhal"
_CLASSES = ("place_class", "context_class", "event_class", "allocator_class")
_COPIES = ("memcpy_h2d", "memcpy_d2h", "memcpy_d2d")


class Plugin:
    """An entry point, and what came of loading it. The first failure is kept."""

    def __init__(self, entry_point: EntryPoint) -> None:
        self.entry_point = entry_point
        self.name = entry_point.name.lower()
        self.distribution = entry_point.dist.name if entry_point.dist else "unknown"
        self.lock = threading.RLock()
        self.backend: Backend | None = None
        self.failure: BackendUnavailableError | None = None
        self.loading = False
        self.started = False  # its driver was touched
        self.places: list[Any] | None = None

    def load(self) -> Backend:
        """Import the plugin and register its kernels. Starts no driver."""
        with self.lock:
            if self.backend is None:
                self.loading = True
                try:
                    with self._isolated(), table.all_or_nothing():
                        self.backend = self._make_backend(_import(self.entry_point))
                finally:
                    self.loading = False
            return self.backend

    def open(self) -> list[Any]:
        """Start the driver, and return its places."""
        with self.lock:
            backend = self.load()
            with self._isolated():
                if self.places is None:
                    self.started = True
                    count = backend.device_count()
                    if count < 1:
                        raise BackendUnavailableError("it found no device", missing="device")
                    self.places = [backend.place_class._make(backend, i) for i in range(count)]
            return self.places

    def fail(self, reason: str, missing: str = "plugin", remedy: str = "") -> None:
        self.failure = BackendUnavailableError(
            f"backend {self.name!r} (from {self.distribution}) is unavailable: {reason}",
            missing=missing,
            remedy=remedy,
        )

    @contextmanager
    def _isolated(self) -> Iterator[None]:
        if self.failure is None:
            try:
                yield
                return
            except KeyboardInterrupt:
                raise
            except BackendUnavailableError as error:
                self.fail(error.reason, error.missing, error.remedy)
            except BaseException as error:  # sys.exit() in a plugin must not end the program
                remedy = f"Repair or uninstall {self.distribution}."
                self.fail(f"{type(error).__name__}: {error}", remedy=remedy)
                assert self.failure is not None
                self.failure.__cause__ = error
        failure = self.failure
        assert failure is not None
        raise BackendUnavailableError(
            failure.reason, missing=failure.missing, remedy=failure.remedy
        ) from failure.__cause__

    def _make_backend(self, named: Any) -> Backend:
        if not (isinstance(named, type) and issubclass(named, Backend)):
            raise TypeError(f"{self.entry_point.value} is not a subclass of hal.plugin.Backend")
        version = getattr(named, "api_version", None)
        match version:
            case (int(major), int(minor)) if major == API_VERSION[0] and minor <= API_VERSION[1]:
                pass
            case _:
                raise BackendUnavailableError(
                    f"it declares api_version {version}, and this hal has {API_VERSION}",
                    remedy=f"Install versions of {self.distribution} and lodhal that match.",
                )
        for attribute in _CLASSES:
            if hooks := sorted(getattr(named, attribute).__abstractmethods__):
                raise TypeError(f"its {attribute} lacks the required hooks {', '.join(hooks)}")
        backend: Backend = named(self.name)
        backend.register_kernels()
        for name in _COPIES:
            if table.find(name, self.name, None, None) is None:
                raise TypeError(f"it does not register the required kernel {name} for every dtype")
        return backend


def _import(entry_point: EntryPoint) -> Any:
    from stevedore import ExtensionManager

    # One manager for each entry point: stevedore would import a whole group, pick silently
    # between equal names, and list the group from a disk cache that can be stale.
    class OnePlugin(ExtensionManager):  # type: ignore[misc]
        def list_entry_points(self) -> list[EntryPoint]:
            return [entry_point]

    def raise_again(manager: object, entry_point: object, error: BaseException) -> None:
        raise error

    (extension,) = OnePlugin(GROUP, on_load_failure_callback=raise_again)
    return extension.plugin


scanned: dict[str, list[Plugin]] = {}


def plugins() -> list[Plugin]:
    """Every installed plugin, none of them imported by this call."""
    if GROUP not in scanned:
        scanned.setdefault(GROUP, _scan())
    return scanned[GROUP]


def _scan() -> list[Plugin]:
    from importlib.metadata import entry_points

    found = [Plugin(entry_point) for entry_point in entry_points(group=GROUP)]
    found.sort(key=lambda p: (p.distribution != _OWN_DISTRIBUTION, p.name, p.distribution))
    owners: dict[str, Plugin] = {}
    for plugin in found:
        owner = owners.setdefault(plugin.name, plugin)
        if owner is not plugin:
            plugin.fail(
                f"its name is taken by {owner.distribution}",
                remedy="Uninstall one of them, or rename its entry point.",
            )
        elif not NAME.fullmatch(plugin.name):
            plugin.fail(f"its name must match {NAME.pattern}", remedy="Rename its entry point.")
    return found


def plugin_named(name: str) -> Plugin:
    for plugin in plugins():
        if plugin.name == name:
            return plugin
    names = ", ".join(dict.fromkeys(plugin.name for plugin in plugins()))
    raise UnknownPlaceError(
        f"no backend is named {name!r}; installed: {names or 'none'}",
        remedy="Check the name, or install the package that provides it.",
    )


def load_if_usable(plugin: Plugin) -> None:
    """Have the plugin's kernels in the table, unless it is broken."""
    with plugin.lock:
        if not plugin.loading:  # else its own code is asking
            try:
                plugin.load()
            except BackendUnavailableError:
                return
