"""The sections that walk the grid: its scores, first calls, scratch memory and odd shapes."""

import statistics
import tracemalloc

import ml_dtypes
from session import with_peers

import hal
from hal.cli import output
from hal.cli.grid import cells, timing, workloads

ODD_WIDTHS = (3, 50, 300)
FIRST_CALLS = 5  # each on a new LoD; the best counts


def run(session, sections):
    """One walk serves the sections "grid", "fresh" and "scratch"."""
    args, rivals = session.args, session.rivals
    for cell in _with_progress(session, "grid", session.noise, args.widths):
        scores = [cell.score(place, session.rates[place]) for place in session.places]
        steady = rivals.race(cell) if rivals and {"grid", "fresh"} & sections else {}
        theirs = _attempt(_peer_first_call, rivals, cell, steady) if "fresh" in sections else {}
        for place, score in zip(session.places, scores, strict=True):
            session.add("grid", with_peers(score, steady))
            if "fresh" in sections:
                ours = _attempt(_first_call, cell, place)
                if "seconds" in ours and "peer_seconds" in theirs:
                    ours |= theirs | {"speedup": theirs["peer_seconds"] / ours["seconds"]}
                session.add("fresh", cell.describe(place) | ours)
            if "scratch" in sections:
                session.add("scratch", cell.describe(place) | _attempt(_scratch, cell, place))


def run_shapes(session):
    """Widths between the grid's, and bfloat16 at the grid's."""
    halves = workloads.Noise(session.nbytes, ml_dtypes.bfloat16)
    for noise, widths in ((session.noise, ODD_WIDTHS), (halves, session.args.widths)):
        for cell in _with_progress(session, f"shapes, {noise.values.dtype}", noise, widths):
            for place in session.places:
                session.add("shapes", cell.score(place, session.rates[place]))


def _with_progress(session, title, noise, widths):
    args = session.args
    total = len(widths) * sum(len(cells.ops_for(profile, args.ops)) for profile in args.profiles)
    with output.Progress(title, total) as progress:
        for cell in cells.cells(noise, args.ops, args.profiles, widths):
            progress.step(cells.label(cell.describe(None)))
            yield cell


def _attempt(measure, *args):
    try:
        return measure(*args)
    except Exception as error:
        return {"error": f"{type(error).__name__}: {error}"}


def _peer_first_call(rivals, cell, steady):
    seconds, name = rivals.first_call(cell, steady, FIRST_CALLS) if steady else (0, None)
    return {"best_peer": name, "peer_seconds": seconds} if name else {}


def _first_call(cell, place):
    """From offsets on the host to the result: checking, upload, tile plan and kernel."""
    watch = timing.wall_clock(lambda result: place.context.synchronize())
    samples = []
    for _ in range(FIRST_CALLS):  # in a row, as for the peers
        result = None
        place.allocator.stats()  # takes in dropped memory, whose sizes a new batch would not have
        place.context.synchronize()
        seconds, result = watch(lambda: cell.call(place, hal.LoD([cell.work.offsets]))(), 1)
        samples.append(seconds)
    cell.check(result)
    return {"seconds": min(samples)}


def _scratch(cell, place):
    """Memory at the peak of a first call, beyond its input, its offsets and its output."""
    lod, allocator = hal.LoD([cell.work.offsets]), place.allocator
    lod.device(place)
    call = cell.call(place, lod)
    place.context.synchronize()
    allocator.reset_peaks()
    before = allocator.stats()
    if place.is_host:  # kernels there may also take memory from NumPy or Numba
        tracemalloc.start()
    try:
        result = call()
        place.context.synchronize()
        outside = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    after = allocator.stats()
    outside = max(0, outside - max(0, after.reserved - before.reserved))
    used = after.peak_allocated - before.allocated - result.nbytes + outside
    allowed = 0.05 * max(cell.input_bytes, cell.output_bytes) + 8 * cell.work.count
    return {"bytes": used, "allowed": int(allowed), "of_allowed": used / allowed}


def neighbours_share(score, grid):
    """The share in float32 at this width, or the mean of those at the grid's widths around it."""
    shares = {
        other["width"]: other["share"]
        for other in grid
        if "share" in other and all(other[k] == score[k] for k in ("place", "op", "profile"))
    }
    below = max((width for width in shares if width <= score["width"]), default=None)
    above = min((width for width in shares if width >= score["width"]), default=None)
    return statistics.geometric_mean([shares[below], shares[above]]) if below and above else None
