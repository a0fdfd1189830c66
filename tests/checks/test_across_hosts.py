"""With no setting, new calls are compared before data moves, and earlier ones at barriers."""

import signal
import threading
import time

import pytest
import torch
import torch.distributed as torch_dist
from torch import ones, zeros

import safecoll as dist
from safecoll._checks import session
from tests.ranks import eventually, on_ranks, record_log


def count_requests():
    """A list that receives the requests which this thread makes of the store from now on."""
    store, made = session.current.channel.store, []
    request = store.request

    def counting(method, *arguments):
        if threading.current_thread() is threading.main_thread():
            made.append(method)
        return request(method, *arguments)

    store.request = counting
    return made


def gather(rows, size):
    dist.all_gather(parts := [zeros(rows) for _ in range(size)], ones(rows))
    return parts


@pytest.mark.parametrize(("odd", "hosts"), [(0, 2), (1, 4), (3, 4)])
@on_ranks(4)
def test_a_short_last_batch_is_stopped_although_the_others_calls_are_familiar(
    rank, size, join, odd, hosts
):
    join(hosts=hosts)
    for _ in range(5):
        gather(8, size)
    time.sleep(0.3 * (rank != odd))
    with pytest.raises(dist.MismatchError, match=r"all_gather float32\[3\]") as caught:
        gather(3 if rank == odd else 8, size)
    assert caught.value.report["suspects"] == [odd]
    dist.destroy_process_group()


@on_ranks(4)
def test_no_data_moves_between_ranks_in_the_middle_of_hosts_that_disagree(rank, size, join):
    join(hosts=2)
    dist.barrier()
    parts = [zeros(4) for _ in range(size)] if rank == 1 else None
    with pytest.raises(dist.MismatchError):
        dist.gather(ones(4 if rank < 2 else 8), parts, 1)
        dist.barrier()
    assert not (parts and parts[3].any())
    dist.destroy_process_group()


@on_ranks(2)
def test_a_familiar_call_after_another_than_ever_is_stopped(rank, join):
    join(hosts=2)
    for dtype in [torch.float32, torch.int32] * 4 + [torch.float32]:
        dist.all_reduce(ones(2, dtype=dtype))
    tensor = ones(2, dtype=torch.float32 if rank else torch.int32)
    with pytest.raises(dist.MismatchError):
        dist.all_reduce(tensor)
    assert tensor.tolist() == [1, 1]
    dist.destroy_process_group()


@pytest.mark.parametrize("odd", [0, 1])
@on_ranks(2)
def test_a_transfer_whose_size_changes_at_one_end_is_stopped(rank, join, odd):
    join(hosts=2)
    transfer = lambda length: (dist.recv if rank else dist.send)(ones(length), 1 - rank)  # noqa: E731
    for _ in range(4):
        transfer(8)
    with pytest.raises(dist.MismatchError, match="#5 between them"):
        transfer(3 if rank == odd else 8)
    dist.destroy_process_group()


def go_wrong_unseen(rank, odd, group=None):
    """Either op has followed either, so the last call is familiar on every rank."""
    for step, op in enumerate(["sum", "sum", "max", "max", "sum", "sum"]):
        dist.all_reduce(ones(2), "max" if (rank, step) == (odd, 5) else op, group)


def transfer_wrongly_unseen(rank, odd, group=None):
    for step, length in enumerate([2, 2, 4, 4, 2, 2]):
        if rank == 0:
            dist.send(ones(length), odd, group)
        elif rank == odd:
            dist.recv(ones(4 if step == 5 else length), 0, group)


@pytest.mark.parametrize("fault", [go_wrong_unseen, transfer_wrongly_unseen])
@pytest.mark.parametrize("where", ["its group", "another group"])
@on_ranks(4)
def test_no_rank_that_has_a_wrong_result_passes_a_barrier(rank, join, fault, where):
    join(hosts=4)
    side = dist.new_group()
    for _ in range(100):
        dist.all_reduce(ones(1))
        dist.barrier()
    try:
        fault(rank, 2, side if where == "another group" else None)
        dist.barrier()
    except dist.MismatchError:
        # Ranks that are already in the barrier wait for those which have raised.
        dist.destroy_process_group()
    except dist.LostRankError:
        assert fault is transfer_wrongly_unseen and rank in (1, 3)
    else:
        pytest.fail("it passed the barrier")


@pytest.mark.parametrize("destroyed", ["the default group", "its own"])
@on_ranks(4)
def test_destroying_a_group_is_a_check_point(rank, join, destroyed):
    join(hosts=2 if destroyed == "its own" else 4)
    side = dist.new_group([1, 2]) if destroyed == "its own" else dist.new_group()
    if side != dist.GroupMember.NON_GROUP_MEMBER:
        with pytest.raises(dist.MismatchError, match="#6 of group"):
            go_wrong_unseen(rank, 2, side)
            dist.destroy_process_group(side if destroyed == "its own" else None)
    if destroyed == "its own":
        dist.all_reduce(total := ones(1))
        assert total == 4


def exchange(rank, size, odd=None, length=1):
    expected = [length + ((rank, source) == odd) for source in range(size)]
    output = zeros(sum(expected))
    dist.all_to_all_single(output, ones(size * length), expected, [length] * size)
    return output


@pytest.mark.parametrize("is_familiar", [False, True])
@on_ranks(6)
def test_splits_between_distant_hosts(rank, size, join, is_familiar):
    join(hosts=6)
    exchange(rank, size)
    if is_familiar:  # Only the watchdogs are left to find it.
        session.observer_of(dist.group.WORLD, "cpu")._is_new = lambda *_: False
    with pytest.raises(dist.MismatchError, match=r"rank 4 .*receives \[1,2,1") as caught:
        exchange(rank, size, odd=(4, 1))
        assert is_familiar or rank != 4
        for _ in range(200):
            time.sleep(0.05)
            dist.all_reduce(ones(1))
    assert caught.value.report["suspects"] == [1, 4]
    dist.destroy_process_group()


@pytest.mark.slow
@on_ranks(16, timeout=120)
def test_splits_in_a_group_too_large_for_the_board(rank, size, join):
    lines = record_log()
    join()
    assert exchange(rank, size, length=100_000).eq(1).all() and not lines
    with pytest.raises(dist.MismatchError) as caught:
        exchange(rank, size, odd=(11, 5), length=100_000)
        dist.barrier()
    assert caught.value.report["suspects"] == [5, 11]


@pytest.mark.parametrize("checks", ["on", "strict"])
@on_ranks(3)
def test_one_rank_evaluates_through_ddp(rank, join, checks):
    """Rank 0 makes its call while DDP holds its lock, so nothing may ask DDP about it."""
    dist.configure(checks=checks)
    join(hosts=3)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
    model(ones(4, 2)).sum().backward()
    with pytest.raises(dist.MismatchError, match=r"rank 0 .*DistributedDataParallel"):
        dist.barrier() if rank else model.eval()(ones(4, 2))
    dist.destroy_process_group()


# What it costs a correct program


@on_ranks(2)
def test_familiar_calls_and_barriers_in_a_row_leave_the_store_alone(rank, join):
    def step():
        dist.all_reduce(ones(2))
        torch_dist.broadcast(ones(3), 0)
        (dist.recv if rank else dist.send)(ones(2), 1 - rank)

    join(hosts=2)
    for _ in range(3):
        step()
    requests = count_requests()
    for _ in range(50):
        step()
    assert not requests
    for _ in range(2):
        dist.barrier()
    assert requests
    requests.clear()
    for _ in range(50):
        dist.barrier()
    assert not requests
    dist.destroy_process_group()


@on_ranks(2)
def test_once_the_budget_is_spent_new_calls_are_compared_afterwards(rank, join):
    join(hosts=2)
    for _ in range(3):
        dist.all_reduce(ones(1))
    budget = session.current._precheck.budget
    budget.spend(budget.left - 2)
    requests = count_requests()
    for length in range(4, 2000):
        dist.all_reduce(ones(length))
    assert len(requests) == 1  # It tells its partner that it rests.
    with pytest.raises(dist.MismatchError, match="#2000 of the default group"):
        dist.all_reduce(ones(1), "max" if rank else "sum")
        dist.barrier()
    dist.destroy_process_group()


@on_ranks(2)
def test_a_new_async_call_does_not_wait_for_its_peer_and_another_waits_only_briefly(
    rank, join, tmp_path
):
    lines = record_log()
    join(hosts=2)
    dist.barrier()
    if rank:
        eventually((tmp_path / "queued").exists)
    handles = [dist.all_reduce(ones(length), async_op=True) for length in range(1, 40)]
    (tmp_path / "queued").touch()
    assert all(handle.wait() for handle in handles)
    if rank:  # It goes on only once rank 0 has given up waiting for it, and has sent the call.
        call_log = session.observer_of(dist.group.WORLD, "cpu").call_log
        time.sleep(4)
        assert call_log.count == 40
    dist.all_reduce(total := ones(77))
    assert total.eq(2).all() and not lines
    dist.destroy_process_group()


@on_ranks(2)
def test_a_signal_handler_that_raises_while_a_call_is_held_back_finds_it_finished(rank, join):
    def alarm(*_):
        raise TimeoutError("mine")

    join(hosts=2)
    dist.barrier()
    for length, module in enumerate([dist, torch_dist], 2):
        tensor = ones(length)
        if rank:
            time.sleep(0.6)
            module.all_reduce(tensor)
        else:
            signal.signal(signal.SIGALRM, alarm)
            signal.setitimer(signal.ITIMER_REAL, 0.2)
            with pytest.raises(TimeoutError, match="mine"):
                module.all_reduce(tensor)
        assert tensor.eq(2).all()
    dist.barrier()
    dist.destroy_process_group()


@pytest.mark.parametrize("peer", ["runs plain torch", "has switched the checks off"])
@on_ranks(2)
def test_a_peer_that_cannot_answer_is_not_waited_for_again(rank, join, peer):
    lines = record_log()
    is_plain = rank == 1 and peer == "runs plain torch"
    join(hosts=2, init=(torch_dist if is_plain else dist).init_process_group)
    dist.barrier()
    if rank:
        dist.configure(checks="off")
    dist.all_reduce(ones(1))
    requests = [] if rank else count_requests()
    for length in range(2, 60):
        dist.all_reduce(ones(length))
        dist.barrier()
    assert len(requests) < 4 * 2 * 60 and not lines
