"""Every Python example in the README and the docs runs, on two ranks."""

import doctest
import inspect
import re

import pytest
import torch

import safecoll
import safecoll.testing
from benchmarks import plot
from tests.programs import ROOT
from tests.ranks import on_ranks

PAGES = {
    str(page.relative_to(ROOT)).removeprefix("docs/"): page
    for page in [*ROOT.glob("*.md"), *sorted((ROOT / "docs").rglob("*.md"))]
}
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
        for file, anchor in re.findall(r"\]\(([\w./-]+\.md)#?([\w-]*)\)", page.read_text("utf-8")):
            headings = re.findall(
                r"^#+ (.*)", (page.parent / file).read_text("utf-8"), re.MULTILINE
            )
            anchors = [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]
            assert not anchor or anchor in anchors, f"{page.name}: {file}#{anchor}"


def test_the_plot_shows_the_current_figures():
    page = plot.PAGE.read_text("utf-8")
    assert len(list(plot.sections(page))) == page.count("| Checks on |") > 0
    assert plot.PLOT.read_text("utf-8") == plot.draw(page), "run python -m benchmarks.plot"


PUBLIC = {
    f"{module.__name__}.{name}": each
    for module in (safecoll, safecoll.functional, safecoll.testing)
    for name in getattr(module, "__all__", vars(module))
    if type(each := getattr(module, name)) is type(lambda: 0)
    and each.__module__.startswith("safecoll")
    and not (name.startswith("_") or (hasattr(each, "__wrapped__") and "init_" in name))
}


@pytest.mark.parametrize("name", PUBLIC)
def test_a_docstring_has_the_arguments_the_errors_and_an_example(name):
    text, parameters = PUBLIC[name].__doc__, inspect.signature(PUBLIC[name]).parameters
    described = ", ".join(re.findall(r"^ {4,8}([\w, ]+): ", text, re.MULTILINE)).split(", ")
    assert set(parameters) - {"kwargs"} <= set(described)
    assert "Examples:" in text and ("Raises:" in text or not parameters)


def test_the_reference_has_every_function():
    listed = re.findall(r"(?m)^::: (\S+)", PAGES["reference.md"].read_text("utf-8"))
    functions = {f"{each.__module__}.{each.__name__}" for each in PUBLIC.values()}
    newer = {name for name in functions if name.endswith(("_single", "gather_into_tensor"))}
    assert functions - newer <= set(listed)


def run_examples(names, **known):
    for name in names:
        own = {"torch": torch, "dist": safecoll, "functional": safecoll.functional, **known}
        test = doctest.DocTestParser().get_doctest(PUBLIC[name].__doc__, own, name, name, 0)
        assert doctest.DocTestRunner().run(test) == (0, len(test.examples)), name


@on_ranks(2)
def test_the_examples_in_docstrings(rank, join):
    join()
    run_examples([name for name in PUBLIC if ".testing." not in name], rank=rank)


def test_the_examples_in_the_test_kits_docstrings():
    run_examples([name for name in PUBLIC if ".testing." in name])
