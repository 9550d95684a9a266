"""Draws the rows of `peers.py` that are rates: `python3 bench/chart.py CHART.svg ROWS.json...`."""

import json
import sys
from collections.abc import Iterator, Sequence
from html import escape
from itertools import groupby
from pathlib import Path

from groups import Row

COLOURS = {
    "ours": "#0969da",
    "cublas": "#57606a",
    "cudnn": "#57606a",
    "copy": "#57606a",
    "torch": "#e16f24",
    "triton": "#2da44e",
}
UNDRAWN = ("extra", "ports", "views")
OTHER_COLOUR = "#a475f9"
LABELS, BARS, WIDTH = 290, 440, 860
BAR, GAP, HEADING = 11, 9, 34


def _text(x: float, y: float, text: str, style: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" {style}>{escape(text)}</text>'


def _bars(row: Row, top: int, most: float) -> Iterator[str]:
    values = {"ours": row.ours} | row.peers
    yield _text(LABELS - 10, top + BAR * len(values) / 2 + 4, row.case, 'text-anchor="end" font-size="12"')
    for index, (name, value) in enumerate(values.items()):
        y, width, colour = top + index * BAR, BARS * value / most, COLOURS.get(name, OTHER_COLOUR)
        yield f'<rect x="{LABELS}" y="{y}" width="{width:.1f}" height="{BAR - 1}" fill="{colour}"/>'
        label, style = ("Mosaic", 'font-weight="bold"') if name == "ours" else (name, "")
        yield _text(LABELS + width + 5, y + BAR - 2, f"{value:.0f} {label}", style)


def draw(rows: Sequence[Row]) -> str:
    """An SVG with a bar for each contestant, on a scale from zero for each group."""
    shapes, top = [], 0
    rates = [row for row in rows if row.unit.endswith("/s") and row.group not in UNDRAWN]
    rates = [row for row in rates if not row.case.startswith("untuned")]
    for (group, unit), members in groupby(rates, lambda row: (row.group, row.unit)):
        cases = list(members)
        most = max(max([row.ours, *row.peers.values()]) for row in cases)
        top += HEADING
        shapes.append(_text(LABELS, top - 10, f"{group}, {unit}", 'font-size="14" font-weight="bold"'))
        for row in cases:
            shapes.extend(_bars(row, top, most))
            top += BAR * (1 + len(row.peers)) + GAP
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {top + GAP}" font-family="sans-serif" font-size="10">'
    return "\n".join([opening, '<rect width="100%" height="100%" fill="white"/>', *shapes, "</svg>\n"])


if __name__ == "__main__":
    if len(sys.argv) < 3:
        sys.exit(__doc__)
    Path(sys.argv[1]).write_text(
        draw([Row(**row) for file in sys.argv[2:] for row in json.loads(Path(file).read_text())])
    )
