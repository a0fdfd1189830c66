"""Draws docs/benchmarks.svg from the tables in docs/benchmarks.md: python -m benchmarks.plot"""

import re
from pathlib import Path
from xml.sax.saxutils import escape

PAGE = Path(__file__).parent.parent / "docs" / "benchmarks.md"
PLOT = PAGE.with_suffix(".svg")
_RATIO = r"(\d\.\d\d)x \(target (\d\.\d\d)x(, MISSED)?\)"
_ROW = re.compile(rf"^\| ([^|]+) \| ([^|]+) \| [^|]+ \| {_RATIO}", re.MULTILINE)
_LEFT, _SCALE, _LINE, _WIDTH = 440, 160, 20, 900
# A longer bar is cut off here, beside its figure.
_MOST = 2.0


def sections(page):
    """Each heading with its rows that have a target for time: label, ratio, target, is missed."""
    for section in page.split("\n## ")[1:]:
        rows = [
            (f"{case}: {variant}".replace("`", ""), float(ratio), float(target), bool(missed))
            for case, variant, ratio, target, missed in _ROW.findall(section)
        ]
        if rows:
            yield section.partition("\n")[0], rows


def _text(x, y, words, style=""):
    return f'<text x="{x:.0f}" y="{y}" {style}>{escape(words)}</text>'


def _line(x, top, bottom, style):
    return f'<line x1="{x:.0f}" x2="{x:.0f}" y1="{top}" y2="{bottom}" {style}/>'


def draw(page):
    title = "Time against the baseline (dashed). Shorter is faster; a black mark is the target."
    shapes, y = [_text(10, _LINE, title)], _LINE
    for heading, rows in sections(page):
        shapes.append(_text(10, y := y + _LINE + 10, heading, 'font-weight="bold"'))
        for label, ratio, target, is_missed in rows:
            y += _LINE
            colour, width = "#d55e00" if is_missed else "#56b4e9", round(min(ratio, _MOST) * _SCALE)
            shapes += [
                _text(_LEFT - 8, y, label, 'text-anchor="end"'),
                f'<rect x="{_LEFT}" y="{y - 12}" width="{width}" height="14" fill="{colour}"/>',
                _line(
                    _LEFT + min(target, _MOST) * _SCALE,
                    y - 14,
                    y + 4,
                    'stroke="black" stroke-width="2"',
                ),
                _text(_LEFT + _MOST * _SCALE + 10, y, f"{ratio:.2f}x" + ", missed" * is_missed),
            ]
    shapes.append(_line(_LEFT + _SCALE, 2 * _LINE, y + 10, 'stroke="#555" stroke-dasharray="3"'))
    size = f'viewBox="0 0 {_WIDTH} {y + _LINE}" width="{_WIDTH}"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" {size} style="font: 13px sans-serif">'
    return "\n".join(
        [opening, '<rect width="100%" height="100%" fill="white"/>', *shapes, "</svg>\n"]
    )


if __name__ == "__main__":
    PLOT.write_text(draw(PAGE.read_text("utf-8")), "utf-8")
