"""Draws docs/benchmarks.svg from the tables in docs/benchmarks.md: python -m benchmarks.plot"""

import re
from pathlib import Path
from xml.sax.saxutils import escape

PAGE = Path(__file__).parent.parent / "docs" / "benchmarks.md"
PLOT = PAGE.with_suffix(".svg")
_SERIES = {"Checks off": "#56b4e9", "Checks on": "#0072b2"}
_LEFT, _SCALE, _LINE, _WIDTH = 330, 200, 16, 880


def sections(page):
    """Each heading with its rows that compare the checks off and on: label, ratios by column."""
    for section in page.split("\n## ")[1:]:
        first = re.search(r"(?m)(^\|.*\n)+", section)
        table = first and [line.strip("| ").split(" | ") for line in first[0].splitlines()]
        if table and "Checks on" in table[0]:
            rows = [dict(zip(table[0], cells, strict=True)) for cells in table[2:]]
            yield section.partition("\n")[0], [_ratios(row) for row in rows]


def _ratios(row):
    ratios = {name: float(row[name][:-1]) for name in _SERIES if row.get(name, "").endswith("x")}
    return next(iter(row.values())).replace("`", ""), ratios


def _text(x, y, words, style=""):
    return f'<text x="{x:.0f}" y="{y}" {style}>{escape(words)}</text>'


def draw(page):
    title = "Time against plain torch (dashed). Shorter is faster. Light: checks off. Dark: on."
    shapes, y = [_text(10, _LINE, title)], _LINE
    for heading, rows in sections(page):
        y += 2 * _LINE
        shapes.append(_text(10, y, heading, 'font-weight="bold"'))
        for label, ratios in rows:
            y += 4
            shapes.append(_text(_LEFT - 8, y + _LINE, label, 'text-anchor="end"'))
            for name, ratio in ratios.items():
                y += _LINE
                size = f'width="{ratio * _SCALE:.0f}" height="14"'
                shapes.append(f'<rect x="{_LEFT}" y="{y - 12}" {size} fill="{_SERIES[name]}"/>')
                shapes.append(_text(_LEFT + max(ratio, 1) * _SCALE + 6, y, f"{ratio:.2f}x"))
    ends = f'x1="{_LEFT + _SCALE}" x2="{_LEFT + _SCALE}" y1="{2 * _LINE}" y2="{y + 8}"'
    shapes.append(f'<line {ends} stroke="#555" stroke-dasharray="3"/>')
    size = f'viewBox="0 0 {_WIDTH} {y + _LINE}" width="{_WIDTH}"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" {size} style="font: 13px sans-serif">'
    return "\n".join(
        [opening, '<rect width="100%" height="100%" fill="white"/>', *shapes, "</svg>\n"]
    )


if __name__ == "__main__":
    PLOT.write_text(draw(PAGE.read_text("utf-8")), "utf-8")
