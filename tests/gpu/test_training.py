"""Torch's own parallel modules on NCCL under the patch: right parameters, and no false alarm."""

import copy
import sys
from unittest import mock

import pytest
import torch
import torch.distributed as torch_dist
from torch.distributed.algorithms import Join
from torch.nn.parallel import DistributedDataParallel

import safecoll as dist
from safecoll._core.communicator import communicator_of
from safecoll._faults import site
from tests.gpu.gpus import needs_a_gpu, on_both_paths, on_gpus, ones, take
from tests.ranks import record_log

pytestmark = needs_a_gpu


def train(model, batches):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for batch in batches:
        optimizer.zero_grad()
        (loss := model(batch).square().mean()).backward()
        optimizer.step()
        yield loss.detach()


@on_both_paths
@pytest.mark.parametrize("kind", ["ddp", "fsdp2"])
@on_gpus(2)
def test_training_matches_one_process(rank, join, kind, path):
    from tests.checks.torch_parts import fully_shard

    lines = record_log()
    dist.patch()
    join()
    take(path)
    torch.manual_seed(0)
    alone, batches = torch.nn.Linear(4, 2), torch.randn(3, 2, 5, 4)
    model = copy.deepcopy(alone).cuda()
    model = DistributedDataParallel(model) if kind == "ddp" else fully_shard(model)
    losses = zip(train(model, batches[:, rank].cuda()), train(alone, batches), strict=True)
    for loss, expected in losses:
        torch_dist.all_reduce(loss, dist.ReduceOp.AVG)
        torch.testing.assert_close(loss.cpu(), expected)
    for parameter, expected in zip(model.parameters(), alone.parameters(), strict=True):
        whole = parameter if kind == "ddp" else parameter.full_tensor()
        torch.testing.assert_close(whole.detach().cpu(), expected.detach())
    torch_dist.all_gather_object(ranks := [None, None], rank)
    torch_dist.barrier()
    assert (ranks, lines) == ([0, 1], [])
    dist.destroy_process_group()


@on_both_paths
@on_gpus(2)
def test_join_pairs_a_python_call_with_ddps_own(rank, join, path):
    lines = record_log()
    dist.patch()
    join()
    take(path)
    model = DistributedDataParallel(torch.nn.Linear(4, 2).cuda())
    with Join([model]):
        list(train(model, torch.randn(1 + 2 * rank, 5, 4).cuda()))
    first, second = dist.functional.all_gather(model.module.weight.detach()).cpu()
    assert torch.equal(first, second) and not lines


@on_gpus(1)
def test_calls_on_autograds_thread_name_the_line_of_their_backward(join):
    def assert_came_from_the_line_above():
        line = str(call_log.event_at(call_log.count).site)
        assert line.startswith(f"test_training.py:{sys._getframe(1).f_lineno - 1} in "), line

    join()
    model, batch = DistributedDataParallel(torch.nn.Linear(4, 2).cuda()), torch.ones(4).cuda()
    call_log, like_the_bucket = (
        communicator_of(dist.group.WORLD, "cuda").observer.call_log,
        ones(10),
    )
    for step in range(4):
        with mock.patch.object(site, "of_caller", wraps=site.of_caller) as walk:
            model(batch).sum().backward()
            assert_came_from_the_line_above()
            torch_dist.all_reduce(like_the_bucket)
            assert_came_from_the_line_above()
            model(batch).sum().backward()
            assert_came_from_the_line_above()
        assert walk.called == (step == 0)
