"""Find a folder's most alike text files, with the same code on every usable place."""

from __future__ import annotations

import argparse
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

import hal
from hal.cli import output
from hal.cli.alike import corpus, model

PAIRS = 10
TOLERANCE = 1e-4  # for an element of a file's unit vector


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "folder",
        nargs="?",
        type=Path,
        metavar="FOLDER",
        help="of UTF-8 text files; by default, the modules of Python's standard library",
    )
    parser.add_argument("--json", action="store_true", help="print the result as JSON")


def run(args: argparse.Namespace) -> int:
    cpu = hal.Place("cpu")
    root, documents, skipped = _read(args.folder)
    weights, batches = model.fit(documents), list(model.batches(documents))
    reference, timing = _embed(cpu, weights, batches)
    places = [{**timing, "distance": 0.0, "agrees": True}]
    places += [_compare(p, weights, batches, reference) for p in hal.places() if p is not cpu]
    names = [document.path.relative_to(root).as_posix() for document in documents]
    report = {
        "folder": str(root),
        "files": len(documents),
        "lines": sum(len(document.lengths) for document in documents),
        "tokens": sum(len(document.words) for document in documents),
        "skipped": skipped,
        "pairs": [
            {"files": [names[first], names[second]], "similarity": cosine}
            for first, second, cosine in model.most_alike(reference, PAIRS)
        ],
        "places": places,
    }
    (output.print_json if args.json else _print)(report)
    for entry in places:
        if not entry["agrees"]:
            problem = entry.get("error", f"it differs from the CPU by more than {TOLERANCE}")
            output.note(f"hal demo: {entry['place']} failed: {problem}")
    return 0 if all(entry["agrees"] for entry in places) else 1


def _read(folder: Path | None) -> tuple[Path, list[corpus.Document], list[dict[str, str]]]:
    skipped: list[dict[str, str]] = []

    def skip(path: Path, reason: str) -> None:
        name = path.relative_to(root).as_posix()
        skipped.append({"path": name, "reason": reason})
        output.note(output.printable(f"skipped {name}: {reason}"))

    if folder is None:
        root, paths = corpus.standard_library()
    else:
        root = folder
        paths = corpus.find(root, skip)
    documents = []
    with output.Progress("reading file", len(paths)) as progress:
        for path in paths:
            progress.step()
            if document := corpus.read(path, skip):
                documents.append(document)
    if not documents:
        raise ValueError(f"{root} holds no UTF-8 text file with words in it; name another folder")
    return root, documents, skipped


def _embed(
    place: hal.Place, weights: model.Weights, batches: Sequence[Sequence[corpus.Document]]
) -> tuple[model.Floats, dict[str, Any]]:
    """The files' vectors, and the place's times. The run includes its uploads and downloads."""
    output.note(f"{place}: compiling")
    start = time.perf_counter()
    placed = model.Model(weights, place)
    for batch in (*batches[:-1][:3], batches[-1]):  # another size may need another kernel
        placed.embed(batch)
    warm, parts = time.perf_counter(), []
    with output.Progress(f"{place}: batch", len(batches)) as progress:
        for batch in batches:
            progress.step()
            parts.append(placed.embed(batch))
    timing = {"warm_up_seconds": warm - start, "seconds": time.perf_counter() - warm}
    return np.concatenate(parts), {"place": str(place), "device": place.info.name, **timing}


def _compare(
    place: hal.Place,
    weights: model.Weights,
    batches: Sequence[Sequence[corpus.Document]],
    reference: model.Floats,
) -> dict[str, Any]:
    try:
        vectors, timing = _embed(place, weights, batches)
    except Exception as error:  # a backend may raise anything, and the other places still count
        problem = f"{type(error).__name__}: {error}"
    else:
        distance = float(np.abs(vectors - reference).max())
        if np.isfinite(distance):
            return {**timing, "distance": distance, "agrees": distance <= TOLERANCE}
        problem = "its result holds NaN"
    return {"place": str(place), "device": place.info.name, "agrees": False, "error": problem}


def _print(report: dict[str, Any]) -> None:
    counts = ", ".join(f"{key} {report[key]:,}" for key in ("files", "lines", "tokens"))
    print(output.printable(f"{report['folder']}: {counts}, skipped {len(report['skipped']):,}"))
    pairs = [
        [f"  {pair['similarity']:.3f}", *map(output.printable, pair["files"])]
        for pair in report["pairs"]
    ]
    print(f"\nMost alike:\n{output.columns(pairs)}\n" if pairs else "\nOne file makes no pair.\n")
    rows = [["place", "warm-up", "run", "distance from cpu", "device"]]
    for entry in report["places"]:
        figures = ["-", "-", "FAILED"]
        if "error" not in entry:
            figures = [
                f"{entry['warm_up_seconds']:.2f} s",
                f"{entry['seconds'] * 1e3:,.1f} ms",
                f"{entry['distance']:.1e}" + ("" if entry["agrees"] else " DISAGREES"),
            ]
        rows.append([entry["place"], *figures, entry["device"]])
    print(output.columns(rows))
