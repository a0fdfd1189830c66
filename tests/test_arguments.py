"""A bad argument is named before anything is sent or changed, and the group stays usable."""

import pytest
import torch
from torch import ones
from torch.utils._pytree import tree_leaves

import safecoll as dist
from safecoll import P2POp, ReduceOp
from tests.ranks import on_ranks, subgroup


def pair(*shape, **kwargs):
    return [ones(*shape, **kwargs) for _ in range(2)]


def refusals():
    """(error, words of the message, function name, arguments, keywords), as rank 0 of 2."""
    t, four, value, type_ = ones(2), ones(4), ValueError, TypeError
    expanded, flags, waves = ones(1).expand(2**20), ones(2).bool(), ones(2, dtype=torch.cfloat)
    return [
        (type_, "tensor is of type list", "all_reduce", ([1.0],), {}),
        (type_, "group is of type str", "all_reduce", (t, "sum", "world"), {}),
        (type_, "unexpected keyword argument 'ot'", "all_reduce", (t,), {"ot": ones(2)}),
        (value, "op is 'median'.*mean", "all_reduce", (t, "median"), {}),
        (type_, "op is 0", "all_reduce", (t, 0), {}),
        (type_, "op is None", "reduce", (t, 0, None), {}),
        (value, "tensor .* overlaps itself", "all_reduce", (expanded,), {}),
        (value, "overlaps itself", "all_reduce", (four.unfold(0, 2, 1),), {}),
        (value, "overlaps itself", "broadcast", (expanded, 1), {}),
        (value, "overlaps itself", "recv", (expanded, 1), {}),
        (value, "out has shape", "all_reduce", (t,), {"out": ones(3)}),
        (type_, "out is torch.float64", "all_reduce", (t,), {"out": t.double()}),
        (value, "out is on meta", "all_reduce", (t,), {"out": t.to("meta")}),
        (value, "out overlaps tensor", "all_reduce", (four[:3],), {"out": four[1:]}),
        (type_, "AVG on torch.bool", "all_reduce", (flags, "avg"), {"out": ~flags}),
        (type_, "BAND on torch.float32", "all_reduce", (t, ReduceOp.BAND), {}),
        (type_, "MAX on torch.complex64", "reduce", (waves, 0, "max"), {}),
        (type_, "MIN on torch.complex64", "all_reduce_coalesced", ([t, waves], "min"), {}),
        (type_, "PRODUCT", "reduce_scatter_tensor", (waves[:1], waves.clone(), "product"), {}),
        (value, "PREMUL_SUM", "all_reduce", (t, dist._make_nccl_premul_sum(2.0)), {}),
        (value, "tensors is empty", "all_reduce_coalesced", ([],), {}),
        (value, r"tensor_list\[0\] and tensor_list\[1\]", "all_gather", ([t] * 2, ones(2)), {}),
        (value, "share memory", "all_gather", ([four[:2], four[1:3]], t), {}),
        (value, "has 1 entries", "all_gather", ([ones(2)], t), {}),
        (type_, "tensor_list is of type Tensor", "all_gather", (ones(2, 2), t), {}),
        (type_, r"tensor_list\[1\] is None", "all_gather", ([ones(2), None], t), {}),
        (type_, "is torch.int64", "all_gather", (pair(2, dtype=torch.int64), t), {}),
        (value, r"Give tensor_list\[0\] 2 elements", "all_gather", (pair(3), t), {}),
        (value, "Give output_tensor 4 elements", "all_gather_into_tensor", (ones(5), t), {}),
        (value, "Pass one per input", "all_gather_coalesced", ([pair(2), pair(2)], [t]), {}),
        (value, "``gather_list`` must be specified", "gather", (t,), {}),
        (value, "``gather_list`` must NOT", "gather", (t, pair(2), 1), {}),
        (value, "share memory", "gather", (ones(2), [t, t]), {}),
        (value, r"scatter_list\[1\] has shape", "scatter", (t, [ones(2), ones(3)]), {}),
        (value, "Give input 4 elements", "reduce_scatter_tensor", (t, ones(6)), {}),
        (type_, "input is torch.float64", "reduce_scatter_tensor", (t, four.double()), {}),
        (value, "Give output 3 elements", "reduce_scatter", (t, pair(3)), {}),
        (value, "do not divide", "all_to_all_single", (ones(3), ones(3)), {}),
        (value, "add up", "all_to_all_single", (t, ones(2), [1, 1], [1, 2]), {}),
        (value, "add up", "all_to_all_single", (t, ones(2), [3, -1], [3, -1]), {}),
        (value, "own part", "all_to_all_single", (t, four), {}),
        (type_, r"input_split_sizes\[0\]", "all_to_all_single", (t, ones(2), None, [1.0, 1]), {}),
        (value, "no dimension", "all_to_all_single", (ones(()), ones(())), {}),
        (value, "share memory", "all_to_all", ([t, t], pair(2)), {}),
        (value, "exactly one of src and group_src", "broadcast", (t,), {}),
        (value, "exactly one of", "broadcast", (t, 0), {"group_src": 0}),
        (value, "src is 2", "broadcast", (t, 2), {}),
        (value, "group_dst is -1", "reduce", (t,), {"group_dst": -1}),
        (type_, "src is of type float", "broadcast", (t, 0.0), {}),
        (value, "dst is 1, which is not part", "reduce", (t, 1), {"group": subgroup(0)}),
        (value, "dst is 7", "send", (t, 7), {}),
        (value, "this rank itself", "send", (t, 0), {}),
        (value, "this rank itself", "isend", (t, 0), {}),
        (value, "this rank itself", "irecv", (t, 0), {}),
        (value, "tag is -1", "send", (t, 1), {"tag": -1}),
        (value, "Invalid ``op``", "P2POp", (dist.send, t, 1), {}),
        (value, "Invalid ``p2p_op_list``", "batch_isend_irecv", ([],), {}),
        (
            value,
            r"p2p_op_list\[1\]: dst is 5",
            "batch_isend_irecv",
            ([P2POp(dist.isend, t, 1), P2POp(dist.isend, t, 5)],),
            {},
        ),
        (value, "share memory", "batch_isend_irecv", ([P2POp(dist.irecv, t, 1)] * 2,), {}),
        (type_, "device_ids is 0", "barrier", (), {"device_ids": 0}),
        (type_, "timeout is 5", "barrier", (), {"timeout": 5}),
    ]


@on_ranks(2)
def test_a_refused_call_sends_and_changes_nothing(rank):
    subgroup(0)
    # Only rank 0 makes the bad calls, so anything that they sent would pair with a later call.
    for error, words, name, args, kwargs in refusals() if rank == 0 else []:
        tensors = [t for t in tree_leaves((args, kwargs)) if torch.is_tensor(t) and t.is_cpu]
        before = [tensor.clone() for tensor in tensors]
        with pytest.raises(error, match=words) as caught:
            getattr(dist, name)(*args, **kwargs)
        # Torch raises a RuntimeError for many of these, and programs catch that.
        assert isinstance(caught.value, RuntimeError) or "unexpected keyword" in words, name
        assert all(map(torch.equal, tensors, before)), name
    value = ones(2)
    dist.all_reduce(value)
    (dist.recv if rank else dist.send)(value, 1 - rank)
    assert value.tolist() == [2, 2]


@on_ranks(2)
def test_a_rank_outside_the_group_is_warned_and_keeps_its_tensors(rank):
    group, t = subgroup(0), ones(2, 2).t()
    calls = {
        **dict.fromkeys(["all_reduce", "gather", "scatter"], (t,)),
        **dict.fromkeys(["reduce", "broadcast", "send", "recv", "isend", "irecv"], (t, 0)),
        **dict.fromkeys(["all_gather_into_tensor", "reduce_scatter_tensor"], (t, t)),
        "all_to_all_single": (t, t),
        "all_reduce_coalesced": ([t],),
        "all_gather_coalesced": ([[t]], [t]),
        "all_gather": ([t], t),
        "reduce_scatter": (t, [t]),
        "all_to_all": ([t], [t]),
        "barrier": (),
    }
    for name, args in calls.items() if rank else ():
        with pytest.warns(UserWarning, match=f"{name} on global rank 1 which does not belong"):
            assert getattr(dist, name)(*args, group=group) == (-1 if name == "recv" else None)
    assert t.tolist() == [[1, 1], [1, 1]]


def test_a_call_before_init_says_so():
    for call in (lambda: dist.all_reduce(ones(1)), dist.barrier):
        with pytest.raises(ValueError, match="has not been initialized"):
            call()
