"""Every Python example in the README and the docs runs, on two ranks."""

import re

import pytest
import torch

import safecoll
from benchmarks import plot
from tests.programs import ROOT
from tests.ranks import on_ranks

PAGES = {page.name: page for page in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]}
EXAMPLES = {
    name: blocks
    for name, page in PAGES.items()
    if (blocks := re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL))
}


@pytest.mark.parametrize("page", EXAMPLES)
@on_ranks(2, timeout=120)
def test_examples(rank, join, page):
    join()
    names = {"__name__": "__main__", "torch": torch, "dist": safecoll, "rank": rank}
    for block in EXAMPLES[page]:
        exec(compile(block, page, "exec"), names)


def test_links_lead_somewhere():
    for page in PAGES.values():
        for file, anchor in re.findall(r"\]\(([\w/-]+\.md)#?([\w-]*)\)", page.read_text("utf-8")):
            headings = re.findall(
                r"^#+ (.*)", (page.parent / file).read_text("utf-8"), re.MULTILINE
            )
            anchors = [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]
            assert not anchor or anchor in anchors, f"{page.name}: {file}#{anchor}"


def test_the_plot_shows_the_current_figures():
    page = plot.PAGE.read_text("utf-8")
    drawn = sum(len(rows) for _, rows in plot.sections(page))
    assert drawn == len(re.findall(r"\(target \d\.\d\dx", page)) > 0
    assert plot.PLOT.read_text("utf-8") == plot.draw(page), "run python -m benchmarks.plot"
