import concurrent.futures
import os
import shutil
import signal
import time
from datetime import timedelta

import pytest
import torch

import safecoll as dist
from tests.ranks import on_ranks, record_log, subgroup, tcp_store


@on_ranks(3)
def test_run_on_main_runs_once_and_returns_everywhere(rank, tmp_path):
    def prepare(name, *, fn):
        (tmp_path / f"{name}{rank}").touch()
        return {"from": dist.run_on_main(lambda: rank), "data": torch.arange(fn)}

    result = dist.run_on_main(prepare, "ran", fn=3)
    assert (result["from"], result["data"].tolist()) == (0, [0, 1, 2])
    assert os.listdir(tmp_path) == ["ran0"]


@on_ranks(4)
def test_each_node_has_its_own_main(rank, join, tmp_path):
    os.environ.update(GROUP_RANK=str(rank % 2), LOCAL_RANK=str(rank // 2))
    join()
    assert dist.run_on_main(lambda: rank, per_node=True) == rank % 2
    with dist.main_first(per_node=True):
        if rank < 2:
            time.sleep(0.1)
            (tmp_path / str(rank)).touch()
        assert (tmp_path / str(rank % 2)).exists()
    with pytest.raises(ZeroDivisionError):
        dist.run_on_main(lambda: 1 / (rank - 1), per_node=True)
    assert dist.all_ranks(True)


@on_ranks(3)
def test_main_first_orders_the_ranks_even_when_nested(rank, tmp_path):
    with dist.main_first(), dist.main_first(), open(tmp_path / "order", "a") as file:
        time.sleep(0.1 * (rank == 0))
        file.write(str(dist.run_on_main(lambda: rank)))
    assert (tmp_path / "order").read_text() in ("012", "021")


@on_ranks(3)
def test_a_failure_reaches_every_rank_and_the_group_goes_on(rank):
    def download():
        raise FileNotFoundError(2, "no such corpus")

    with pytest.raises(FileNotFoundError, match="no such corpus") as caught:
        dist.run_on_main(download)
    assert not rank or (
        isinstance(caught.value, RuntimeError) and "in download" in str(caught.value)
    )
    for failing in (0, 2):
        with pytest.raises(FileNotFoundError, match="no such corpus"), dist.main_first():
            if rank == failing:
                download()
    with pytest.raises(Exception, match=r"pickle|local object"):
        dist.run_on_main(lambda: lambda: None)
    assert dist.run_on_main(int, "4") == 4


@on_ranks(2)
def test_work_may_outlast_the_groups_timeout_and_leaves_no_keys(rank, join, tmp_path):
    lines, store = record_log(), tcp_store(rank, tmp_path)
    dist.configure(stall_after=1)
    join(store=store, timeout=timedelta(seconds=1.5))
    dist.barrier()
    keys = store.num_keys()
    with dist.main_first():
        time.sleep(2)
    assert store.num_keys() == keys and all("waiting" in x or "has ended" in x for x in lines)
    dist.barrier()


@on_ranks(2)
def test_the_death_of_the_main_rank_ends_the_wait(rank, join):
    if rank == 0 and (child := os.fork()):  # The test's own process must live to report.
        os.waitpid(child, 0)
        return
    join()
    with pytest.raises(dist.LostRankError, match=r"(?s)rank 0 has died.*rank 1  run_on_main"):
        dist.run_on_main(lambda: (time.sleep(0.2), os.kill(os.getpid(), signal.SIGKILL)))


@on_ranks(3)
def test_votes(rank):
    votes = [
        vote(flag)
        for flag in (rank == 1, 0, torch.ones(1))
        for vote in (dist.any_rank, dist.all_ranks)
    ]
    assert votes == [True, False, False, False, True, True] and {type(vote) for vote in votes} == {
        bool
    }
    group = subgroup(0, 2)
    assert rank == 1 or dist.all_ranks(True, group=group)


@on_ranks(3)
def test_ddp_with_uneven_batches_finishes_in_lockstep(rank, join):
    lines = record_log()
    join()
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.BatchNorm1d(2))
    batches, steps = dist.in_lockstep(torch.randn(4 - (rank == 1), 2, 2)), 0
    for _ in range(2):
        for batch in batches:
            model(batch).sum().backward()
            steps += 1
    assert list(dist.in_lockstep(range(2))) == [0, 1]
    dist.barrier()
    dropped = "safecoll: rank 1 ran out after 3 batches; the rest were dropped on ranks 0,2."
    assert (steps, lines) == (6, [dropped] * (rank == 0))


@on_ranks(2)
def test_an_iterable_that_raises_ends_every_rank(rank):
    with pytest.raises(ZeroDivisionError if rank else RuntimeError, match=r"by zero|on rank 1"):
        list(dist.in_lockstep(1 / (n - rank) for n in (2, 1)))
    assert dist.any_rank(rank)


def test_without_a_group():
    with dist.main_first():
        assert dist.run_on_main(sum, dist.in_lockstep([1, 2])) == 3
    assert (dist.any_rank(1), dist.all_ranks([])) == (True, False)


@on_ranks(2)
def test_being_inside_a_turn_is_a_fact_about_a_thread(rank, join):
    from safecoll._coordination import meeting

    def from_another_thread():
        with concurrent.futures.ThreadPoolExecutor() as pool:
            return pool.submit(lambda: meeting._thread.is_in_a_turn).result()

    join()
    assert dist.run_on_main(lambda: (meeting._thread.is_in_a_turn, from_another_thread())) == (
        True,
        False,
    )


@on_ranks(2)
def test_a_deleted_shared_folder_is_not_a_death(rank, join, tmp_path):
    def work():
        shutil.rmtree(tmp_path / "shm", ignore_errors=True)
        time.sleep(1)
        return "done"

    (tmp_path / "shm").mkdir(exist_ok=True)
    join(shm_dir=tmp_path / "shm")
    assert dist.run_on_main(work) == "done"


@pytest.mark.parametrize(("local_ranks", "mains"), [("0000", [0] * 4), ("0101", [0, 0, 2, 2])])
@on_ranks(4)
def test_local_rank_parts_a_host_only_if_it_counts_ranks(rank, join, local_ranks, mains):
    os.environ["LOCAL_RANK"] = local_ranks[rank]
    join()
    assert dist.run_on_main(lambda: rank, per_node=True) == mains[rank]
