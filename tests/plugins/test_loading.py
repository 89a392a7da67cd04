"""When plugins are imported, and what happens if that meets other imports and threads."""

import pytest

MEETING = "import threading\ninside, proceed = threading.Event(), threading.Event()"

REGISTERS_AT_IMPORT = """
import hal_toy
from hal import plugin
for name in plugin.signatures.COPIES:
    plugin.implement(name, getattr(hal_toy, name), backend="acme")
"""

BACKEND = """
import hal_toy, acme.kernels
class B(hal_toy.ToyBackend):
    def register_kernels(self):
        pass
"""


@pytest.fixture
def acme(site):
    site.module("meeting", MEETING)
    site.module("acme.__init__", "")
    site.module("acme.kernels", REGISTERS_AT_IMPORT)
    site.module("acme.backend", BACKEND)
    site.install("acme", acme="acme.backend:B")
    return site


def test_work_on_a_named_place_imports_no_other_plugin_but_the_cpus(site):
    site.module("sleepy", "import time; time.sleep(5)")
    site.install("sleepy", sleepy="sleepy:B")
    site.install("minimal", minimal="minimal:MinimalBackend")
    assert site.run("""
        import sys, hal
        def loaded():
            known = ["hal_cpu", "hal_cuda", "hal_rocm", "hal_opencl", "minimal", "sleepy"]
            print(*[name for name in [*known, "stevedore"] if name in sys.modules])
        loaded()
        hal.kernels.register("mine", "cpu")(print)
        hal.ops.sequence_pool(hal.ragged([[1, 2], [3]], "cpu"), "sum").tolist()
        loaded()
        hal.ops.sequence_pool(hal.ragged([[1, 2], [3]], "minimal"), "sum").tolist()
        loaded()
    """) == ["", "hal_cpu stevedore", "hal_cpu minimal stevedore"]


def test_work_on_the_cpu_goes_on_while_another_thread_is_stuck_in_a_plugin(acme):
    acme.module("acme.__init__", "import meeting; meeting.inside.set(); meeting.proceed.wait()")
    assert acme.run("""
        import threading, hal, meeting
        thread = threading.Thread(target=lambda: print(hal.Place("acme")))
        thread.start()
        meeting.inside.wait()
        print(hal.tensor([1, 2], place="cpu").copy().tolist())
        meeting.proceed.set()
    """) == ["[1, 2]", "acme:0"]


def test_listing_kernels_starts_no_driver(site):
    site.module("acme", "import hal_toy\nclass B(hal_toy.ToyBackend):\n device_count = print")
    site.install("acme", acme="acme:B")
    assert site.run("import hal; print(len(hal.kernels.list('acme')))") == ["4"]


@pytest.mark.parametrize("first", ["hal", "acme.kernels", "acme.backend"])
def test_a_plugin_may_register_at_import_whoever_imports_it_first(acme, first):
    program = f"import {first}, hal; print(hal.tensor([1, 2], place='acme').copy().tolist())"
    assert acme.run(program) == ["[1, 2]"]


def test_a_plugin_that_lists_places_halfway_through_a_users_import_is_not_lost(acme):
    acme.module("acme.backend", "import hal; hal.kernels.list('acme')" + BACKEND)
    assert acme.run("import acme.backend, hal; print(hal.Place('acme'))") == ["acme:0"]


def test_a_plugin_keeps_its_kernels_when_another_that_imported_it_fails(acme):
    acme.module("derived", "import acme.backend; raise OSError")
    acme.install("derived", derived="derived:B")
    assert acme.run("""
        import hal
        print(len(hal.kernels.list("derived")), hal.tensor([1], place="acme").tolist())
    """) == ["0 [1]"]


def test_a_users_import_that_registers_does_not_deadlock_with_a_load_that_imports_it(acme):
    acme.module(
        "extras",
        """
        import hal, meeting
        meeting.inside.set()
        meeting.proceed.wait()
        hal.kernels.register("extra", "acme")(print)
        """,
    )
    acme.module(
        "acme.backend",
        """
        import hal_toy, meeting
        class B(hal_toy.ToyBackend):
            def register_kernels(self):
                meeting.proceed.set()
                import extras
                super().register_kernels()
        """,
    )
    assert acme.run("""
        import faulthandler, threading, hal, meeting
        faulthandler.dump_traceback_later(60, exit=True)
        threading.Thread(target=__import__, args=["extras"]).start()
        meeting.inside.wait()
        print(hal.Place("acme"), hal.kernels.list("acme")[0].name)
    """) == ["acme:0 extra"]


def test_threads_that_ask_at_once_get_one_place_and_start_the_driver_once(site):
    site.module(
        "acme",
        """
        import hal_toy
        calls = []
        class B(hal_toy.ToyBackend):
            def register_kernels(self):
                calls.append("register")
                super().register_kernels()
            def device_count(self):
                calls.append("count")
                return 1
        """,
    )
    site.install("acme", acme="acme:B")
    assert site.run("""
        import sys, threading, hal
        from concurrent.futures import ThreadPoolExecutor
        sys.setswitchinterval(1e-6)
        start = threading.Barrier(8)
        def ask(_):
            start.wait()
            place = hal.Place("acme")
            return place, place.context, place.allocator
        print(len(set(ThreadPoolExecutor(8).map(ask, range(8)))), *sys.modules["acme"].calls)
    """) == ["1 register count"]


def test_ctrl_c_during_a_load_reaches_the_program_and_a_later_try_works(site):
    site.module(
        "acme",
        """
        import hal_toy
        interrupts = [KeyboardInterrupt]
        class B(hal_toy.ToyBackend):
            def register_kernels(self):
                super().register_kernels()
                if interrupts:
                    raise interrupts.pop()
        """,
    )
    site.install("acme", acme="acme:B")
    assert site.run("""
        import hal
        try:
            hal.Place("acme")
        except KeyboardInterrupt:
            print(hal.tensor([1], place="acme").tolist())
    """) == ["[1]"]


def test_a_key_of_a_plugin_that_is_not_loaded_yet_counts_as_taken(site):
    site.install("hal-toy", toy="hal_toy:ToyBackend")
    (line,) = site.run("""
        import hal
        try:
            hal.kernels.register("memcpy_h2d", "toy")(print)
        except ValueError as error:
            print(error)
    """)
    assert "replace=True" in line


def test_cupy_without_a_device_gives_the_same_reason_twice(site):
    first, second = site.run(
        """
        import hal
        for _ in range(2):
            try:
                hal.Place("cuda")
            except hal.BackendUnavailableError as error:
                print(error.missing, repr(str(error)))
        """,
        CUDA_VISIBLE_DEVICES="",
    )
    assert first == second
    assert first.split()[0] in ("binding", "build", "driver", "device")


def test_the_default_place_has_the_highest_priority(site):
    site.module(
        "acme",
        """
        import hal_toy
        class P(hal_toy.ToyPlace):
            priority = 1000
        class B(hal_toy.ToyBackend):
            place_class = P
        """,
    )
    site.install("acme", zeta="acme:B", alpha="hal_toy:ToyBackend")
    assert site.run("""
        import hal
        names = [str(place) for place in hal.places()]
        print(hal.default_place(), names[0], names.index("cpu") < names.index("alpha:0"))
    """) == ["zeta:0 zeta:0 True"]
