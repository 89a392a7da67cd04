"""Scans, selections and pairs of float32, beside the peers. All take turns, and are checked."""

import statistics
from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

import numpy as np
from session import with_peers

import hal
from hal import ops
from hal.cli.grid import expected, timing
from hal.cli.grid.workloads import Noise, Workload

MOST_ELEMENTS = 1 << 26
WIDE = (16, 128)
GAMMA = 0.99
TURNS = 5
HOPELESS = 3  # a peer that takes so many times as long as the best gets no further turn
_COMPARED = 1 << 13  # rows at the end of each sampled sequence
_MOST_PAIRED = 16  # rows of a sequence


class Job:
    """A workload, and the further arguments that all libraries get."""

    def __init__(self, work):
        self.work, self.n = work, max(work.rows // work.count // 2, 1)
        self.ids = np.random.default_rng(0).permutation(work.count)

    @cached_property
    def mask(self):
        return self.work.values[:, 0] > 0

    @cached_property
    def factors(self):
        return np.random.default_rng(0).random(self.work.values.shape, np.float32)

    @cached_property
    def paired(self):
        """The lengths, so cut that the pairs of all the sequences are as many bytes as the rows."""
        lengths = self.work.lengths.clip(max=_MOST_PAIRED)
        return lengths[: (lengths * (lengths - 1) // 2).cumsum().searchsorted(self.work.rows // 4)]

    def unwanted_bytes(self, op):
        """Of the dropped rows that share a sector with a kept one, and so are read with it."""
        work = self.work
        if op == "filter":
            kept = self.mask
        elif op in ("head", "tail"):
            positions = np.arange(work.rows) - np.repeat(work.offsets[:-1], work.lengths)
            if op == "tail":
                positions = np.repeat(work.lengths - 1, work.lengths) - positions
            kept = positions < self.n
        else:
            return 0
        sectors = np.count_nonzero(np.packbits(kept))  # of 32 bytes, or 8 rows
        return max(32 * int(sectors) - 4 * int(np.count_nonzero(kept)), 0)

    def sample(self, op):
        count = len(self.paired)
        return range(0, count, count // 16 + 1) if op == "pairs" else self.work.sample

    def wanted(self, op, i):
        """The last rows of the result's sequence i. Of pairs, their second members' positions."""
        if op == "pairs":
            return np.triu_indices(self.paired[i], 1)[1][:, None]
        i = self.ids[i] if op == "select" else i
        span = slice(*self.work.offsets[i : i + 2])
        rows = self.work.values[span]
        if op == "scan":
            return rows.cumsum(0, np.float64)[-_COMPARED:]
        if op in ("recur", "discount"):  # either forgets all but the latest rows
            rows, value = rows[-2 * _COMPARED :].astype(np.float64), 0
            factors = self.factors[span][-len(rows) :] if op == "recur" else [GAMMA] * len(rows)
            for j in range(len(rows)):
                rows[j] = value = factors[j] * value + rows[j]
        kept = {"head": slice(self.n), "tail": slice(-self.n, None), "filter": self.mask[span]}
        return rows[kept.get(op, slice(None))][-_COMPARED:]


class Entry(NamedTuple):
    call: Callable
    read: Callable  # (result, i) -> the rows of its sequence i


def _own(op, job, place):
    """The entry, and the bytes that any implementation must read beside the rows that it keeps."""
    work, x = job.work, job.work.ragged(place)

    def read(result, i):
        start, stop = result.lod[-1][i : i + 2]
        return result.with_lod(None)[max(start, stop - _COMPARED) : stop].numpy()

    if op == "pairs":
        lod = hal.LoD.from_lengths([job.paired])
        short = work.dense(place, lod.rows).with_lod(lod)
        call = lambda: ops.sequence_combinations(short)[1]  # noqa: E731
        return Entry(call, lambda result, i: read(result, i) - lod[0][i]), 0
    further = {"recur": "factors", "filter": "mask", "select": "ids"}.get(op)
    other = further and hal.tensor(getattr(job, further), place=place)
    calls = {
        "scan": lambda: ops.sequence_scan(x),
        "recur": lambda: ops.sequence_recur(other, x),
        "discount": lambda: ops.sequence_recur(GAMMA, x),
        "filter": lambda: ops.sequence_filter(x, other),
        "head": lambda: ops.sequence_head(x, job.n),
        "tail": lambda: ops.sequence_tail(x, job.n),
        "select": lambda: ops.sequence_select(x, other),
    }
    return Entry(calls[op], read), (other.nbytes if further else 0) + job.unwanted_bytes(op)


OPS = ("scan", "recur", "discount", "filter", "head", "tail", "select", "pairs")


def run(session):
    noise = session.noise if session.nbytes <= 4 * MOST_ELEMENTS else Noise(4 * MOST_ELEMENTS)
    for profile in session.args.profiles:
        for width in (1, *(width for width in WIDE if width in session.args.widths)):
            job = Job(Workload(noise, profile, width))
            for op in OPS if width == 1 else OPS[:1]:
                _cell(session, op, job)


def _cell(session, op, job):
    work, timers, traffic = job.work, {}, 0
    wanted = {i: job.wanted(op, i) for i in job.sample(op)}
    for place in session.places:
        entry, further = _own(op, job, place)
        result, watch = entry.call(), timing.stopwatch(place)
        if error := _flaw(entry, result, wanted):
            raise expected.WrongResultError(f"{op} {work.profile} on {place}: {error}")
        # As many rows are read as are written; pairs are two results of nothing read.
        traffic = 2 * result.nbytes + further + (8 + 8 * (result.lod is not work.lod)) * len(result)
        del result
        timers[str(place)] = _timer(watch, entry.call, watch(entry.call, 1)[0])
    peers = dict(_peers(session, op, job, wanted)) if session.rivals and work.width == 1 else {}
    best = min((peer["seconds"] for peer in peers.values() if "seconds" in peer), default=0)
    for name, peer in peers.items():
        if (call := peer.pop("call", None)) and peer["seconds"] < max(HOPELESS * best, 0.1):
            timers[name] = _timer(session.rivals.watch, call, peer["seconds"])
    if op == "select" and session.rivals and session.rivals.device == "cuda":
        import scanning_peers

        (floor := scanning_peers.selection_floor(job, session.rivals.data[: work.rows]))()
        timers["floor"] = _timer(session.rivals.watch, floor, 0)
    turns = [{name: timer() for name, timer in timers.items()} for _ in range(TURNS)]
    seconds = {name: statistics.median(turn[name] for turn in turns) for name in timers}
    peers |= {name: peers[name] | {"seconds": seconds[name]} for name in peers.keys() & seconds}
    for place in session.places:
        mine = seconds[str(place)]
        score = {"place": str(place), "op": op, "profile": work.profile, "width": work.width}
        score |= {"seconds": mine, "share": traffic / mine / session.rates[place]}
        if "floor" in seconds:
            score["floor"] = traffic / seconds["floor"] / session.rates[place]
        session.add("scanning", with_peers(score, peers))


def _timer(watch, call, first):
    times = 1 if first > 0.02 else 8  # a GPU's calls overlap their launches
    return lambda: watch(call, times)[0] / times


def _flaw(entry, result, wanted):
    for i, rows in wanted.items():
        found = np.asarray(entry.read(result, i)).reshape(-1, rows.shape[1])[-_COMPARED:]
        slack = 1e-4 * np.abs(rows).max(initial=1)
        if found.shape != rows.shape or not np.allclose(found, rows, 0, slack):
            return f"sequence {i} is wrong"
    return None


def _peers(session, op, job, wanted):
    """Each one's call and first time, or why it was dropped. An inexact one still counts."""
    import scanning_peers

    rivals = session.rivals
    for name, prepare in scanning_peers.PEERS[rivals.device].get(op, {}).items():
        if any(word in name for word in session.args.without):
            continue
        try:
            entry = Entry(*prepare(op, job, rivals.data[: job.work.rows]))
            rivals.wait()
            seconds, result = rivals.watch(entry.call, 1)
            peer = {"call": entry.call, "seconds": seconds}
            if flaw := _flaw(entry, result, wanted):
                peer["inexact"] = flaw
            del result
            yield name, peer
        except Exception as error:
            why = f"{type(error).__name__}: {error}".partition("\n")[0][:200]
            session.log(f"{op}: {name} dropped ({why})")
            yield name, {"dropped": why}
