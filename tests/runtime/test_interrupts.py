"""Ctrl-C is never lost, and spoils nothing."""

import signal
import subprocess
import sys

from harness import PATIENCE, run_program


def test_ctrl_c_ends_every_wait_and_spoils_nothing(place):
    program = """
        import os, signal, threading, simulated

        signal.signal(signal.SIGINT, signal.default_int_handler)
        place, slow = hal.Place(sys.argv[1]), simulated.new_place()
        context, gate = hal.Context(place), hal.HostEvent()
        context.wait(gate)
        slow.context.stream.paused = True
        with context:
            x, y = hal.full((2,), 1, "int64", place), hal.full((2,), 2, "int64", slow)
        waits = [x.numpy, x.native, context.synchronize, context.record().synchronize]
        for wait in [*waits, gate.synchronize, y.numpy, slow.context.synchronize]:
            try:
                threading.Timer(0.05, os.kill, [os.getpid(), signal.SIGINT]).start()
                wait()
            except KeyboardInterrupt:
                print("interrupted")
        gate.set_finished()
        slow.context.stream.paused = False
        x.copy_from(y)
        print(x.tolist())
    """
    assert run_program(program, place) == ["interrupted"] * 7 + ["[2, 2]"]


def test_ctrl_c_at_any_moment_of_queuing_leaves_the_queue_working():
    program = """
        import random, signal, traceback

        signal.signal(signal.SIGALRM, signal.default_int_handler)
        random.seed(0)
        cpu, contexts = hal.Place("cpu"), [hal.Context("cpu"), hal.Context("cpu")]
        tensors = [hal.zeros((size,), "u1", "cpu") for size in (8, 200_000)]
        before, left_current = cpu.allocator.stats().allocated, set()
        for _ in range(1500):
            try:
                signal.setitimer(signal.ITIMER_REAL, random.uniform(1e-5, 1e-3))
                while True:
                    x = random.choice(tensors)
                    with random.choice(contexts):
                        x.copy_from(x.copy())
            except KeyboardInterrupt as error:
                if (current := hal.current_context(cpu)) is not cpu.context:
                    *_, (frame, line) = traceback.walk_tb(error.__traceback__)
                    left_current.add((frame.f_code.co_name, line - frame.f_code.co_firstlineno))
                    current.__exit__()
        for x in tensors:
            x.copy_from(np.ones(x.shape, "u1"))
            print(x.copy().numpy().sum())
        print(cpu.allocator.stats().allocated - before)
        print(left_current - {("__exit__", 0)})  # before its first line, no function can act
    """
    assert run_program(program) == ["8", "200000", "0", "set()"]


EVERY_MOMENT = """
import contextvars, gc, inspect, itertools, traceback, simulated

def interrupt_at(moment):
    # Python looks for signals when a function begins, and when a built-in has returned.
    events = itertools.count()

    def profile(frame, event, argument):
        if event in ("call", "c_return") and next(events) == moment:
            closing = event == "call" and frame.f_code.co_flags & inspect.CO_GENERATOR
            stack = traceback.walk_stack(frame)
            if closing or any(f.f_globals is vars(simulated) for f, _ in stack):  # as C would be
                return sys.setprofile(interrupt_at(0))
            raised.append(moment)
            raise KeyboardInterrupt

    return profile

def work():
    with hal.Context(place) as context:
        gate = hal.HostEvent()
        x = hal.from_dlpack(np.ones(8, "u1")).to(place)
        context.wait(gate)
        y = hal.empty((3 << 20,), "u1", place)
        y[:8].copy_from(x)
        gate.set_finished()
        assert y[:8].copy().numpy().all()

del simulated.Stream.__del__
place = simulated.install() if sys.argv[1] == "simulated" else hal.Place("cpu")
work()
for moment in itertools.count():
    raised, caught = [], False
    try:
        sys.setprofile(interrupt_at(moment))
        contextvars.copy_context().run(work)
        sys.setprofile(None)
    except KeyboardInterrupt:
        caught = True
    assert caught == bool(raised), f"lost at moment {moment}"
    if not raised:
        break
work()
gc.collect()
for allocator in {place.allocator, place.pinned.allocator, hal.Place("cpu").allocator}:
    allocator.release()
    assert allocator.stats().reserved == 0, allocator.stats()
print(moment > 300, simulated.violations)
"""


def test_ctrl_c_at_each_call_of_a_whole_job_arrives_and_leaves_no_memory_behind():
    for place in ("cpu", "simulated"):
        assert run_program(EVERY_MOMENT, place) == ["True []"]


def test_a_program_that_ctrl_c_ends_drops_its_backlog():
    program = """if True:
        import threading, hal

        begun, exiting = threading.Event(), threading.Event()

        @hal.kernels.register("say", backend="cpu", queued=True)
        def say(context, x, word):
            begun.set()
            while not hal.runtime.context.queue_of(context)._failed_gate:
                exiting.wait(0.01)
            print(word)

        x = hal.empty((1 << 20,), "u1", "cpu")
        for word in ("begun", "backlog"):
            hal.kernels.call("say", x, word)
        begun.wait()
        raise KeyboardInterrupt
    """
    command = [sys.executable, "-c", program]
    done = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE - 10)
    assert (done.returncode, done.stdout) == (-signal.SIGINT, "begun\n")


def test_ctrl_c_in_a_write_does_not_fail_the_reads_before_it():
    program = """
        import itertools

        def interrupt(frame, event, argument):
            if event in ("call", "c_return") and next(events) == moment:
                raise KeyboardInterrupt

        context, found = hal.Context("cpu"), set()
        for moment in itertools.count():
            x, other = (hal.full((1,), value, "int64", "cpu") for value in (1, 2))
            context.wait(gate := hal.HostEvent())
            with context:
                earlier = x.copy()
            events, whole = itertools.count(), False
            try:
                sys.setprofile(interrupt)
                x.copy_from(other)
                sys.setprofile(None)
                whole = True
            except KeyboardInterrupt:
                pass
            gate.set_finished()
            found.update(earlier.tolist())
            if whole:
                break
        print(moment > 20, found)
    """
    assert run_program(program) == ["True {1}"]
