"""The loops and branches that a line of the program is in, from its source."""

import ast
import functools
import itertools
import linecache
import os
import zlib
from collections.abc import Iterable
from typing import Literal, NamedTuple

from safecoll._faults.site import Place

Kind = Literal["loop", "then", "else"]


class Line(NamedTuple):
    """One line of the program."""

    file: str
    function: str
    number: int
    is_in_a_package: bool = False


class Block(NamedTuple):
    """A loop, or one side of an `if`."""

    kind: Kind
    start: Line


def line_of(place: Place) -> Line:
    return Line(os.path.basename(place.code.co_filename), place.code.co_name, place.line_number)


def lines_of(path: Iterable[Place]) -> tuple[Line, ...]:
    """Return the lines of a path. A run of a package's lines becomes one, which is its digest."""
    lines: list[Line] = []
    for is_in_a_package, run in itertools.groupby(path, lambda place: place.is_in_a_package):
        if is_in_a_package:
            digest = zlib.crc32(ascii([*map(line_of, run)]).encode())
            lines.append(Line("", "", digest, is_in_a_package=True))
        else:
            lines += map(line_of, run)
    return tuple(lines)


def around(path: Iterable[Place]) -> tuple[Block, ...]:
    """Return the user's loops and branches around these lines, if their source can be read."""
    found = []
    for place in path:
        if place.is_in_a_package:
            continue
        line = line_of(place)
        for kind, start, lines in _blocks_in(place.code.co_filename):
            if start >= place.code.co_firstlineno and line.number in lines:
                found.append(Block(kind, line._replace(number=start)))
    return tuple(found)


@functools.lru_cache(maxsize=32)
def _blocks_in(file: str) -> list[tuple[Kind, int, range]]:
    try:
        tree = ast.parse("".join(linecache.getlines(file)))
    except (SyntaxError, ValueError, RecursionError, SystemError):
        return []
    found: list[tuple[Kind, int, range]] = []
    for node in ast.walk(tree):
        if isinstance(node, (ast.For, ast.While)):
            found.append(("loop", node.lineno, range(node.lineno, _span(node.body).stop)))
        elif isinstance(node, ast.If):
            found.append(("then", node.lineno, _span(node.body)))
            found.append(("else", node.lineno, _span(node.orelse)))
    return found


def _span(body: list[ast.stmt]) -> range:
    if body:
        return range(body[0].lineno, (body[-1].end_lineno or 0) + 1)
    return range(0)
