"""A backward pass through an in-place collective gets a warning wherever torch objects to it."""

import contextlib
import io
import warnings

import pytest
import torch
import torch.distributed as torch_dist
from torch import ones

import safecoll as dist
from safecoll._core.collectives import gradients
from tests.ranks import on_ranks

# Each is given a module, an output and an input. The sizes are the last two's.
CALLS = {
    "all_reduce": (lambda d, o, i: d.all_reduce(o), 2, 2),
    "async": (lambda d, o, i: d.all_reduce(o, async_op=True).wait(), 2, 2),
    "broadcast": (lambda d, o, i: d.broadcast(o, 0), 2, 2),
    "all_gather_into_tensor": (lambda d, o, i: d.all_gather_into_tensor(o, i), 4, 2),
    "scatter": (lambda d, o, i: d.scatter(o, None if d.get_rank() else [i, i], 0), 2, 2),
    "reduce_scatter_tensor": (lambda d, o, i: d.reduce_scatter_tensor(o, i), 2, 4),
    "all_to_all_single": (lambda d, o, i: d.all_to_all_single(o, i), 2, 2),
    "reduce": (lambda d, o, i: d.reduce(o, 0), 2, 2),
    "all_gather": (lambda d, o, i: d.all_gather([ones(2), ones(2)], i), 2, 2),
    "recv": (lambda d, o, i: d.send(i, 0) if d.get_rank() else d.recv(o, 1), 2, 2),
}


def tracked(*shape):
    return ones(*shape, requires_grad=True) * 2


@contextlib.contextmanager
def warnings_about_gradients():
    gradients._warned_lines.clear()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("ignore")
        warnings.filterwarnings("always", ".*(backward pass|backprop)")
        yield caught


def objects(module, name, which):
    call, *sizes = CALLS[name]
    tensors = [(tracked if index == which else ones)(size) for index, size in enumerate(sizes)]
    with warnings_about_gradients() as caught:
        try:
            call(module, *tensors)
            sum(each.sum() for each in tensors).backward()
        except RuntimeError:
            assert module is torch_dist
            return True
    return bool(caught)


@on_ranks(2)
def test_it_warns_where_torch_warns_or_raises_and_nowhere_else(join):
    join()
    cases = [(name, which) for name in CALLS for which in (0, 1)]
    ours = [case for case in cases if objects(dist, *case)]
    assert ours == [case for case in cases if objects(torch_dist, *case)] and len(ours) >= 7


@on_ranks(2)
def test_a_line_gets_one_warning_that_points_to_functional():
    with warnings_about_gradients() as caught:
        for _ in range(3):
            dist.all_reduce(strided := tracked(2, 2).t())
            strided.sum().backward()
    [warning] = caught
    assert "safecoll.functional" in str(warning.message) and warning.filename == __file__


@on_ranks(2)
def test_what_is_only_logged_or_is_differentiable_stays_quiet():
    with warnings_about_gradients() as caught:
        (loss := tracked(2).sum()).backward(retain_graph=True)
        dist.all_reduce(loss)
        dist.all_gather_into_tensor(ones(2), other := tracked(2).sum())
        other.backward()
        with torch.no_grad():
            dist.broadcast(weight := ones(2, requires_grad=True), 0)
        for call in (dist.functional.all_reduce, dist.functional.all_gather):
            call(weight * 2).sum().backward()
    assert not caught


@on_ranks(2)
def test_a_parameter_keeps_one_hook_and_can_be_saved():
    gradients._warned_lines.clear()
    weight = torch.nn.Parameter(ones(2))
    for _ in range(5):
        dist.all_reduce(weight)
    assert len(weight._backward_hooks) == 1
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        torch.save(weight, io.BytesIO())
    with pytest.warns(UserWarning, match="backward pass"):
        weight.sum().backward()
    assert not weight._backward_hooks and weight.grad.tolist() == [1, 1]
