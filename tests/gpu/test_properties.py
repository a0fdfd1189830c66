"""Every call on GPUs, with random values, layouts and groups."""

from tests import oracle
from tests.gpu.gpus import needs_a_gpu, needs_the_direct_path, on_gpus, take

pytestmark = needs_a_gpu


@oracle.each_of(oracle.CALLS)
@on_gpus(2, 3)
def test_through_torch(rank, size, call):
    take("torch")
    oracle.assert_matches(call, rank, size, "cuda", on_nccl=True)


@needs_the_direct_path
@oracle.each_of(oracle.DIRECT_CALLS)
@on_gpus(2, 3)
def test_direct(rank, size, call):
    take("direct")  # Each rank draws its own async_op, so the two paths also meet here.
    oracle.assert_matches(call, rank, size, "cuda", on_nccl=True)


@oracle.each_of([*oracle.DIRECT_CALLS, oracle.scatter, oracle.reduce_scatter])
@on_gpus(2)
def test_cuda_tensors_on_gloo(rank, size, join, call):
    join("gloo", is_bound=False)
    oracle.assert_matches(call, rank, size, "cuda")
