"""A call's line is remembered by a few frames of its stack, and must still be the right one."""

import sys

import torch
import torch.distributed as torch_dist

import safecoll as dist
from safecoll._core.communicator import communicator_of
from tests.ranks import on_ranks

PACKAGE = """
def one(module, tensor):
    module.all_reduce(tensor)

def other(module, tensor):
    module.all_reduce(tensor)

def deep(depth, function, *arguments):
    return deep(depth - 1, function, *arguments) if depth else function(*arguments)
"""


@on_ranks(1)
def test_calls_through_a_package_from_several_lines_and_depths():
    exec(compile(PACKAGE, "/site-packages/trainer.py", "exec"), package := {})
    call_log, tensor = communicator_of(dist.group.WORLD, "cpu").observer.call_log, torch.ones(1)

    def assert_came_from_the_line_above(via):
        line = sys._getframe(1).f_lineno - 1
        site = str(call_log.event_at(call_log.count).site)
        assert (
            site.startswith(f"test_sites.py:{line} in ")
            and f"via trainer (trainer.py:{via})" in site
        )

    for _ in range(3):
        for module in (dist, torch_dist):
            for depth in (0, 1, 2, 30, 1, 5, 6, 7):
                for name, via in (("one", "3 in one"), ("other", "6 in other")):
                    package["deep"](depth, package[name], module, tensor)
                    assert_came_from_the_line_above(via)
                    package["deep"](depth, package[name], module, tensor)
                    assert_came_from_the_line_above(via)
