"""Draw the grid's scores as an SVG, a panel for each saved run.

python tests/benchmarks/chart.py GPU.json CPU.json > docs/performance.svg
"""

import argparse
import json
from html import escape
from pathlib import Path

from hal.cli.grid import cells

LEFT, PLOT, RIGHT, TOP, BAR, GAP = 84, 300, 52, 112, 13, 12
HEIGHT = TOP + len(cells.OPS) * (3 * BAR + GAP) + 26
NAMES = {"cpu": "CPU", "cuda": "CUDA", "opencl": "OpenCL", "rocm": "ROCm"}
COLOURS, PEER_COLOUR = ("#1f6feb", "#12a594"), "#9198a1"


def text(x, y, words, style=""):
    return f'<text x="{x:.1f}" y="{y:.1f}" {style}>{escape(words)}</text>'


def series_of(record):
    """(name, colour, each operator's shares) for two places at most, and for the best peer."""
    grid = record["sections"]["grid"]

    def shares(place, key):
        mine = [score for score in grid if score["place"] == place and key in score]
        return {op: [score[key] for score in mine if score["op"] == op] for op in cells.OPS}

    series = [
        (f"hal, {NAMES.get(about['backend'], place)}", colour, shares(place, "share"))
        for (place, about), colour in zip(record["places"].items(), COLOURS, strict=False)
    ]
    series.append(("best peer", PEER_COLOUR, shares(next(iter(record["places"])), "peer_share")))
    return [entry for entry in series if any(entry[2].values())]


def panel(record):
    first, series = next(iter(record["places"].values())), series_of(record)
    most = max(1, *(share for *_, by_op in series for each in by_op.values() for share in each))
    scale = PLOT / most
    device = first["device"] + (f", {record['threads']} threads" if first["kind"] == "cpu" else "")
    yield text(
        12, 66, f"{device}: copies {first['copy_rate'] / 1e9:,.0f} GB/s", 'font-weight="600"'
    )
    for i, (name, colour, by_op) in enumerate(series):
        overall = cells.mean(share for each in by_op.values() for share in each)
        yield f'<rect x="{12 + 138 * i}" y="80" width="10" height="10" fill="{colour}"/>'
        yield text(27 + 138 * i, 89, f"{name} {overall:.0%}")
    step = 25 if most < 1.6 else 50
    for percent in range(0, int(most * 100) + 1, step):
        x, stroke = LEFT + percent / 100 * scale, "#59636e" if percent == 100 else "#e1e4e8"
        yield f'<path d="M{x:.1f} {TOP - 6}V{HEIGHT - 30}" stroke="{stroke}"/>'
        yield text(x, HEIGHT - 14, f"{percent}%", 'text-anchor="middle" fill="#59636e"')
    height = 3 * BAR / len(series)
    for row, op in enumerate(cells.OPS):
        top = TOP + row * (3 * BAR + GAP)
        yield text(LEFT - 8, top + 1.5 * BAR + 4, op, 'text-anchor="end"')
        for i, (_, colour, by_op) in enumerate(series):
            if mean := cells.mean(by_op[op]):
                y, middle = top + i * height, top + (i + 0.5) * height - 1
                size = f'width="{mean * scale:.1f}" height="{height - 2:.1f}"'
                yield f'<rect x="{LEFT}" y="{y:.1f}" {size} fill="{colour}" opacity=".45"/>'
                for share in by_op[op]:
                    at = f'cx="{LEFT + share * scale:.1f}" cy="{middle:.1f}"'
                    yield f'<circle {at} r="2" fill="{colour}"/>'
                yield text(LEFT + PLOT + 40, middle + 4, f"{mean:.0%}", 'text-anchor="end"')


def draw(records):
    each = LEFT + PLOT + RIGHT
    width = max(each * len(records), 620)
    title = "Ragged operators, as a share of the device's copy rate"
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{HEIGHT}" role="img" '
        f'viewBox="0 0 {width} {HEIGHT}" font-family="sans-serif" font-size="12" fill="#1f2328">',
        f"<title>{escape(title)}</title>",
        '<rect width="100%" height="100%" rx="6" fill="#fff"/>',
        text(12, 22, title, 'font-size="15" font-weight="600"'),
        text(
            12,
            40,
            "A dot is one length profile at one row width; a bar is their geometric mean.",
            'fill="#59636e"',
        ),
    ]
    for i, record in enumerate(records):
        lines += [f'<g transform="translate({i * each})">', *panel(record), "</g>"]
    return "\n".join([*lines, "</svg>"])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="+", type=Path, metavar="RUN.json")
    print(draw([json.loads(path.read_text()) for path in parser.parse_args().runs]))
