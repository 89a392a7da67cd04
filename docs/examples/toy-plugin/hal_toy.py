"""A backend for a simulated accelerator: its memory is files, and each queue is a thread."""

import itertools
import os
import queue
import tempfile
import threading

import numpy as np

from hal import plugin


class ToyPlace(plugin.Place):
    def driver_open(self):
        return plugin.PlaceInfo(
            name="Toy", kind="accelerator", total_memory=1 << 30, max_alloc_size=256 << 20
        )


class ToyAllocator(plugin.Allocator):
    addressable = False

    def driver_allocate(self, nbytes):
        try:
            file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115 (driver_free closes it)
            file.truncate(nbytes)
        except OSError as error:
            raise MemoryError(error) from error
        return plugin.Chunk(file.fileno(), file)

    def driver_free(self, chunk):
        chunk.handle.close()

    def driver_view(self, chunk, offset, nbytes):
        return chunk.base_ptr, offset


class ToyContext(plugin.Context):
    def driver_open(self, stream):
        if stream is not None:
            raise TypeError("the toy has no streams to borrow")
        self.commands, self.failures = queue.SimpleQueue(), []
        threading.Thread(target=serve, args=(self.commands, self.failures), daemon=True).start()

    def driver_close(self):
        self.commands.put(None)


class ToyEvent(plugin.Event):
    def driver_record(self, context):
        reached = threading.Event()
        context.commands.put(reached.set)
        return reached, context.failures

    def driver_query(self, marker):
        reached, failures = marker
        done = reached.is_set()
        if failures:
            raise plugin.DeviceError(f"the toy has failed: {failures[0]!r}")
        return done


def serve(commands, failures):
    """The device's side of one queue."""
    for command in iter(commands.get, None):
        try:
            command()
        except Exception as error:
            failures.append(error)
        del command  # an idle queue should keep no tensor alive


def read(tensor):
    """The values of a tensor. Like `write`, it runs on the device's thread."""
    file, start = plugin.device_view(tensor)
    data = os.pread(file, tensor.nbytes, start + tensor.byte_offset)
    return np.frombuffer(data, tensor.dtype).reshape(tensor.shape)


def write(tensor, values):
    file, start = plugin.device_view(tensor)
    if os.pwrite(file, values.tobytes(), start + tensor.byte_offset) < tensor.nbytes:
        raise OSError("the disk is full")


def memcpy_h2d(context, dst, src):
    source = plugin.host_view(src)
    context.commands.put(lambda: write(dst, source))


def memcpy_d2h(context, dst, src):
    target = plugin.host_view(dst).reshape(-1).view(np.uint8)
    context.commands.put(lambda: np.copyto(target, read(src).reshape(-1).view(np.uint8)))


def memcpy_d2d(context, dst, src):
    context.commands.put(lambda: write(dst, read(src)))


def sequence_softmax(context, x, offsets, log, out):
    @np.errstate(all="ignore")
    def run():
        rows = read(x).astype(np.float64)
        for start, end in itertools.pairwise(read(offsets)):
            sequence = rows[start:end]
            top = sequence.max(axis=0, initial=-np.inf)
            sequence -= np.where(top == -np.inf, 0, top)
            sequence -= np.log(np.maximum(np.exp(sequence).sum(axis=0), 1))
        write(out, (rows if log else np.exp(rows)).astype(out.dtype))

    context.commands.put(run)


class ToyBackend(plugin.Backend):
    api_version = (1, 0)
    place_class = ToyPlace
    allocator_class = ToyAllocator
    context_class = ToyContext
    event_class = ToyEvent

    def device_count(self):
        return 1

    def register_kernels(self):
        plugin.implement("memcpy_h2d", memcpy_h2d, backend=self.name)
        plugin.implement("memcpy_d2h", memcpy_d2h, backend=self.name)
        plugin.implement("memcpy_d2d", memcpy_d2d, backend=self.name)
        plugin.implement(
            "sequence_softmax", sequence_softmax, backend=self.name, dtypes=["float32"]
        )
