"""A send is compared with its receive, and a call of new_group with the other ranks'."""

import threading
import time

import numpy
import pytest
import torch
import torch.distributed as torch_dist
from torch import ones, zeros

import safecoll as dist
from safecoll._faults import stop
from tests import job
from tests.ranks import eventually, on_ranks, record_log


def batched(tensor, rank):
    operation = dist.irecv if rank else dist.isend
    for handle in dist.batch_isend_irecv([dist.P2POp(operation, tensor, 1 - rank)]):
        handle.wait()


WAYS = {
    "blocking": lambda tensor, rank: (dist.recv if rank else dist.send)(tensor, 1 - rank, tag=3),
    "async": lambda tensor, rank: (dist.irecv if rank else dist.isend)(tensor, 1 - rank).wait(),
    "batched": batched,
    "torch": lambda tensor, rank: (torch_dist.recv if rank else dist.send)(tensor, 1 - rank),
}
RECEIVES = {
    "larger": lambda: zeros(8),
    "smaller": lambda: zeros(2),
    "strided": lambda: zeros(8, 2)[:, 0],
    "int32": lambda: zeros(4, dtype=torch.int32),
    "too few bytes": lambda: zeros(4, dtype=torch.uint8),
}


@pytest.mark.parametrize(
    ("way", "receive", "late", "hosts"),
    [
        *((way, "larger", number % 2, 1) for number, way in enumerate(["async", "batched"])),
        *(("blocking", receive, number % 2, 1) for number, receive in enumerate(RECEIVES)),
        ("torch", "smaller", 1, 1),
        ("blocking", "smaller", 0, 2),
        ("async", "int32", 1, 2),
    ],
)
@on_ranks(2)
def test_it_is_stopped_before_data_moves(rank, join, way, receive, late, hosts):
    dist.configure(checks="strict" if hosts > 1 else "on")
    join(hosts=hosts)
    WAYS[way](ones(3), rank)
    tensor = RECEIVES[receive]() if rank else ones(4)
    time.sleep(0.2 * (rank == late))
    with pytest.raises(dist.MismatchError, match=r"rank 0  send to rank 1 float32\[4\]") as caught:
        WAYS[way](tensor, rank)
    assert "#2 between them" in str(caught.value) and caught.value.report["suspects"] == [0, 1]
    assert not (rank and tensor.any())
    dist.destroy_process_group()


@on_ranks(2)
def test_across_hosts_it_is_found_afterwards(rank, join):
    join(hosts=2)
    with pytest.raises(dist.MismatchError, match=r"recv from rank 0 float32\[8\]"):
        for step in range(200):
            WAYS["blocking"](ones(8 if (rank, step) == (1, 2) else 4), rank)
            time.sleep(0.05)
    dist.destroy_process_group()


FROM_ANY = {
    "blocking": lambda tensor: dist.recv(tensor),
    "async": lambda tensor: dist.irecv(tensor).wait(),
    "torch": lambda tensor: torch_dist.recv(tensor),
}


@pytest.mark.parametrize(
    ("way", "receive", "late", "hosts"),
    [
        *((way, "int32", late, 1) for late, way in zip((0, 1, 1), FROM_ANY, strict=True)),
        *(("blocking", "larger", late, 1) for late in (0, 1)),
        ("blocking", "smaller", 0, 1),
        *((way, "larger", 0, 3) for way in FROM_ANY),
    ],
)
@on_ranks(3)
def test_a_receive_from_any_rank(rank, join, way, receive, late, hosts):
    join(hosts=hosts)
    for sender in (1, 2):
        FROM_ANY[way](ones(3)) if rank == 0 else rank == sender and dist.send(ones(3), 0)
        dist.barrier()
    time.sleep(0.2 * (rank == late))
    with pytest.raises(RuntimeError):
        FROM_ANY[way](RECEIVES[receive]()) if rank == 0 else rank == 1 and dist.send(ones(4), 0)
        dist.barrier()
    with pytest.raises(dist.MismatchError, match=r"rank 0 +recv from any rank") as caught:
        dist.barrier()
    assert caught.value.report["suspects"] == [0, 1]
    dist.destroy_process_group()


@pytest.mark.parametrize("hosts", [1, 3])
@pytest.mark.parametrize("way", FROM_ANY)
@on_ranks(3)
def test_correct_receives_from_any_rank(rank, join, way, hosts):
    """A server takes a header from any rank, and then as much as that says from its sender."""
    lines = record_log()
    join(hosts=hosts)
    for step in range(30):
        if rank:
            dist.send(torch.tensor([rank, length := 1 + (step + rank) % 4]), 0)
            dist.send(ones(length), 0, tag=1)
        for _ in range(2 * (rank == 0)):
            FROM_ANY[way](header := zeros(2, dtype=torch.int64))
            dist.recv(zeros(int(header[1])), int(header[0]), tag=1)
    dist.barrier()
    for sender in (1, 2, 1):  # Sizes differ under one tag, in an order that barriers make certain.
        FROM_ANY[way](ones(sender)) if rank == 0 else rank == sender and dist.send(ones(sender), 0)
        dist.barrier()
    if rank:  # Several are open at once, and a named one of another size follows them.
        for length in (5, 6):
            dist.send(ones(length), 0)
            dist.barrier()
    else:
        assert all([each.wait() for each in [dist.irecv(ones(5)), dist.irecv(ones(5))]])  # noqa: C419
        handles = [dist.irecv(ones(6), 2), dist.irecv(ones(6))]
        dist.barrier()
        assert all(handle.wait() for handle in handles)
        dist.barrier()
    dist.barrier()
    dist.destroy_process_group()
    assert not lines


def is_sent_too_much(rank, join):
    join()
    dist.barrier()
    time.sleep(0.3 * rank)
    dist.recv(zeros(2)) if rank == 0 else rank == 1 and dist.send(ones(4), 0)
    dist.barrier()


@pytest.mark.slow
def test_a_rank_that_waits_in_too_small_a_receive_from_any_rank_ends_with_the_report():
    statuses, outputs = job.run(is_sent_too_much, ranks=3)
    assert statuses == [1, 1, 1] and all(
        "recv from any rank float32[2]" in each for each in outputs
    )


@pytest.mark.parametrize("hosts", [1, 2])
@on_ranks(2)
def test_of_two_ranks_a_receive_from_any_is_from_the_other(rank, join, hosts):
    join(hosts=hosts)
    assert dist.recv(zeros(4)) == 0 if rank else dist.send(ones(4), 1) is None
    time.sleep(0.2 * (rank == 0))
    with pytest.raises(dist.MismatchError):
        dist.recv(zeros(2)) if rank else dist.send(ones(4), 1)
    dist.destroy_process_group()


def other_shapes_and_bytes(rank):
    WAYS["blocking"](ones(2, 3) if rank else ones(3, 2), rank)
    WAYS["blocking"](ones(4).view(torch.uint8) if rank else ones(4), rank)
    WAYS["blocking"](ones(2, dtype=torch.complex64) if rank else ones(4), rank)


def tags_out_of_order(rank):
    post = dist.irecv if rank else dist.isend
    for handle in [post(ones(n), 1 - rank, tag=n) for n in (1, 2, 3)[:: 1 - 2 * rank]]:
        handle.wait()


def from_any_rank_among_named_ones(rank):
    for length in (1, 2, 3, 4):
        dist.recv(ones(length), 0 if length % 2 else None) if rank else dist.send(ones(length), 1)


def a_sender_far_ahead(rank):
    if rank:
        dist.barrier()
    post = dist.irecv if rank else dist.isend
    handles = [post(ones(1 + step % 7), 1 - rank) for step in range(3000)]
    if not rank:
        dist.barrier()
    assert all(handle.wait() for handle in handles)


def under_the_profiler(rank):
    with torch.profiler.profile():
        for way in WAYS.values():
            way(ones(2), rank)


def objects(rank):
    for value in ("a", list(range(99))):
        (dist.recv_object_list if rank else dist.send_object_list)(held := [value], 1 - rank)
        assert held == [value]


@pytest.mark.parametrize(("checks", "hosts"), [("on", 1), ("strict", 2)])
@on_ranks(2)
def test_correct_programs(rank, join, checks, hosts):
    lines = record_log()
    dist.configure(checks=checks)
    join(hosts=hosts)
    for program in (
        other_shapes_and_bytes,
        tags_out_of_order,
        objects,
        under_the_profiler,
        a_sender_far_ahead,
    ):
        program(rank)
    time.sleep(1.6 * (hosts > 1))
    from_any_rank_among_named_ones(rank)
    dist.barrier()
    dist.destroy_process_group()
    assert not lines


@on_ranks(2)
def test_a_send_from_before_the_checks_began_raises_nothing(rank, join):
    join(init=torch_dist.init_process_group)
    early = None if rank else torch_dist.isend(ones(1), 1)
    torch_dist.barrier()
    dist.watch()
    if rank:
        dist.recv(ones(1), 0)
    for length in (2, 3, 4):
        WAYS["blocking" if length == 4 else "async"](ones(length), rank)
    assert rank or early.wait()
    dist.barrier()


@on_ranks(2)
def test_checks_that_begin_on_an_unused_group_pair_its_transfers(rank, join):
    join(init=torch_dist.init_process_group)
    dist.watch()
    with pytest.raises(dist.MismatchError):
        WAYS["blocking"](ones(1 + rank), rank)


GROUPS = {
    "members": lambda rank: [dist.new_group([0, 2] if rank == 2 else [0, 1, 2])],
    "order": lambda rank: [dist.new_group(r) for r in ([0, 2], [1, 2])[:: -1 if rank == 2 else 1]],
}


@pytest.mark.parametrize("fault", GROUPS)
@on_ranks(3)
def test_new_groups_that_differ(rank, join, fault):
    lines, stop.GRACE_SECONDS = record_log(), 60
    join()
    time.sleep(0.3 * (rank == 2))
    if rank < 2:  # They may never return, and then their processes would be ended.
        threading.Thread(target=GROUPS[fault], args=[rank], daemon=True).start()
        assert "ranks disagree on call #1 of new_group" in eventually(lambda: lines)[0]
        return
    with pytest.raises(dist.MismatchError, match=r"rank 2 +new_group of \[\d, 2\]") as caught:
        GROUPS[fault](rank)
    assert caught.value.report["suspects"] == [2]


@on_ranks(3)
def test_correct_ways_to_make_groups(rank, join):
    lines = record_log()
    join()
    dist.new_group([2, 0] if rank else list(numpy.array([0, 2])))
    dist.new_group([rank])
    dist.new_subgroups(1)
    if rank < 2:  # Torch lets a rank that is in no later group leave these calls out.
        dist.barrier(dist.new_group([0, 1]))
    dist.barrier()
    assert not lines
