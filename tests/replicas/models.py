"""Small real jobs of each kind that has replicas."""

import torch
from torch import nn

import safecoll as dist
from tests.checks.torch_parts import fully_shard


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 4), nn.LayerNorm(4))


def ddp(**options):
    return nn.parallel.DistributedDataParallel(network(), **options)


def hsdp():
    mesh = dist.init_device_mesh("cpu", (3, dist.get_world_size() // 3), mesh_dim_names=("r", "s"))
    return fully_shard(network(), mesh=mesh)


def tensor_parallel():
    from torch.distributed.tensor import parallel

    plan = {"0": parallel.ColwiseParallel(), "2": parallel.RowwiseParallel()}
    mesh = dist.init_device_mesh("cpu", (dist.get_world_size(),))
    return parallel.parallelize_module(network(), mesh, plan)


def step(model, optimizer, seed=None):
    torch.manual_seed(dist.get_rank() if seed is None else seed)
    optimizer.zero_grad()
    (model(torch.randn(3, 4)) - torch.randn(3, 4)).square().mean().backward()
    optimizer.step()


def flip_a_bit(parameter, bit=0):
    local = parameter.to_local() if hasattr(parameter, "to_local") else parameter
    local.data.view(-1).view(torch.int32)[-1] ^= 1 << bit
