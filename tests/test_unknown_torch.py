"""A torch that lacks a private name costs a feature, and one with a new keyword costs nothing."""

import functools
import inspect
import json
import re
import sys

import pytest
import torch
import torch.distributed as torch_dist
from torch import ones, zeros
from torch.distributed import distributed_c10d

import safecoll as dist
from safecoll._safe_calls import SAFE_CALLS
from safecoll._torch import features, operations
from tests.programs import python, run
from tests.ranks import on_ranks
from tests.unknown_torch import private_names


def logged_without(*names):
    output = run([sys.executable, "-m", "tests.unknown_torch", *names], timeout=280)
    results = {name: json.loads(text) for name, text in re.findall(r"RESULT (\w+) (.*)", output)}
    assert [*results] == [*names] and None not in results.values(), output
    return results


def test_a_supported_torch_loses_nothing():
    assert [each.problem for each in features.ALL if each.problem] == []


def test_each_loss_has_one_log_line():
    results = logged_without(
        "_none", "_len_torch_dispatch_stack", "_handle", "_resolve_process_group"
    )
    assert results.pop("_none") == []
    losses = "torch's public function", "the checks cannot run", "break the graph"
    for (name, [line]), loss in zip(results.items(), losses, strict=True):
        assert name in line and loss in line


@pytest.mark.slow
@pytest.mark.survey
@pytest.mark.parametrize("part", range(6))
def test_without_each_private_name_in_turn(part):
    for name, lines in logged_without(*private_names()[part::6]).items():
        assert len(set(lines)) == len(lines) and all(name in line for line in lines), lines


def test_the_self_test_says_what_is_off_and_why():
    output = python("""
        import torch
        del torch._C._current_graph_task_id
        from safecoll._cli import selftest
        print(*selftest._lost_features())
    """)
    assert re.search(r"Off: torch \S+ has no torch._C._current_graph_task_id, so a report", output)


def add_keyword(name, seen):
    original = getattr(distributed_c10d, name)
    signature = inspect.signature(original)
    keyword = inspect.Parameter("future", inspect.Parameter.KEYWORD_ONLY, default=None)

    @functools.wraps(original)
    def newer(*args, future=None, **kwargs):
        seen.extend([future] if future else [])
        return original(*args, **kwargs)

    newer.__signature__ = signature.replace(parameters=[*signature.parameters.values(), keyword])
    setattr(distributed_c10d, name, newer)


def calls_of(rank):
    """By name: the arguments, what is written, and its right value. Each view has strides."""

    def column(value, length=2):
        return torch.full((length, 2), float(value))[:, 0]

    def pair():
        return [column(9), column(9)]

    own, out, whole, parts = column(rank + 1), column(9), column(9, 4), pair()
    gathered, inputs = [1, 1, 2, 2], [column(1), column(2)]
    moved = (own, 1 - rank), own, [1, 1]
    calls = {
        "all_reduce": ((own,), own, [3, 3]),
        "all_reduce_coalesced": (([own],), own, [3, 3]),
        "reduce": ((own, 0), own, [2, 2] if rank else [3, 3]),
        "broadcast": ((own, 0), own, [1, 1]),
        "all_gather": ((parts, own), parts, gathered),
        "all_gather_coalesced": (([[part] for part in parts], [own]), parts, gathered),
        "gather": ((own, None if rank else parts, 0), parts, [9] * 4 if rank else gathered),
        "scatter": ((out, None if rank else inputs, 0), out, [rank + 1] * 2),
        "reduce_scatter": ((out, inputs), out, [2 * rank + 2] * 2),
        "all_to_all": ((parts, [own, own]), parts, gathered),
        "all_to_all_single": ((out, own), out, [1, 2]),
        "barrier": ((), own, [rank + 1] * 2),
        **dict.fromkeys(["send", "recv", "isend", "irecv"], moved),
    }
    for name in ("all_gather_into_tensor", "all_gather_single"):
        calls[name] = (whole, own), whole, gathered
    for name in ("reduce_scatter_tensor", "reduce_scatter_single"):
        calls[name] = (out, column(rank + 1, 4)), out, [3, 3]
    for name in ("gather_single", "gather_into_tensor"):
        calls[name] = (own, None if rank else whole, 0), whole, [9] * 4 if rank else gathered
    return calls


OTHERS = {"P2POp", "batch_isend_irecv", "destroy_process_group"}
OTHERS |= {"_all_gather_base", "_reduce_scatter_base"}  # Torch adds nothing to its former names.
STARTING = {"init_process_group", "init_device_mesh"}


@on_ranks(2)
def test_a_new_keyword_reaches_torch_from_every_call(rank, join):
    seen = []
    names = [name for name in calls_of(rank) if name in SAFE_CALLS]
    assert {*names, *OTHERS, *STARTING} == SAFE_CALLS.keys()
    for name in [*names, "batch_isend_irecv", "destroy_process_group"]:
        add_keyword(name, seen)
    operations.parameters_of.cache_clear()
    join()
    for name in [name for name in names if "recv" not in name]:
        name = name.replace("send", "recv") if rank else name
        arguments, written, right = calls_of(rank)[name]
        handle = getattr(dist, name)(*arguments, future=name)
        assert not name.startswith("i") or handle.wait()
        assert torch.cat(list(map(torch.atleast_1d, written))).tolist() == right, name
        assert seen[-1] == name
    batch = [dist.P2POp(op, ones(2), 1 - rank) for op in (dist.isend, dist.irecv)]
    assert all(handle.wait() for handle in dist.batch_isend_irecv(batch, future="batch"))
    with pytest.raises(TypeError, match="unexpected keyword argument 'past'"):
        dist.all_reduce(zeros(1), past=1)
    dist.destroy_process_group(future="destroy")
    assert seen[-2:] == ["batch", "destroy"] and not torch_dist.is_initialized()


def test_a_new_keyword_reaches_the_other_functions_that_are_wrapped():
    python("""
        import torch
        from torch.distributed import device_mesh, distributed_c10d as c10d
        seen = []

        def newer(original):
            def function(*args, future=None, **kwargs):
                seen.extend([future] if future else [])
                return original(*args, **kwargs)
            return function

        c10d.init_process_group = newer(c10d.init_process_group)
        device_mesh.init_device_mesh = newer(device_mesh.init_device_mesh)
        c10d._process_group_name = newer(c10d._process_group_name)
        c10d.P2POp.__init__ = newer(c10d.P2POp.__init__)
        c10d.P2POp.__new__ = newer(c10d.P2POp.__new__)
        import safecoll
        store = safecoll.HashStore()
        safecoll.init_process_group("gloo", store=store, rank=0, world_size=1, future="group")
        safecoll.init_device_mesh("cpu", (1,), future="mesh")
        safecoll.P2POp(safecoll.isend, torch.ones(1), 0, future="op")
        c10d._process_group_name([0], use_hashed_name=True, future="name")
        with safecoll.patch():
            c10d._check_op(safecoll.isend, future="check")
        assert seen == ["group", "mesh", "op", "name"], seen
    """)
