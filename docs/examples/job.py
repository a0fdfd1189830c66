"""The tutorial's job. It is plain torch with two bugs: torchrun --nproc-per-node 2 job.py 10"""

import sys

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
rank = dist.get_rank()
torch.manual_seed(0)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
batches = torch.randn(int(sys.argv[1]), 8, 4)[rank::2]

for batch in batches:
    loss = model(batch).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
dist.barrier()

# A row for each class, with this rank's right and wrong answers.
counts = torch.tensor([[3, 1], [2, 2], [4, 0]])
dist.all_reduce(counts[:, 0])
if rank == 0:
    print("right answers by class:", counts[:, 0].tolist())
dist.barrier()  # Plain Gloo can abort at exit if its thread is still releasing the last tensor.
dist.destroy_process_group()
