"""Train a small classifier on several ranks: torchrun --standalone --nproc-per-node 2 train.py"""

import os

import torch
from torch import nn

import safecoll as dist  # Was: import torch.distributed as dist


def main():
    has_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    device = dist.setup(backend="nccl" if has_gpus else "gloo")
    rank, size = dist.get_rank(), dist.get_world_size()

    torch.manual_seed(0)
    features = torch.randn(256 * size, 8)
    labels = (features @ torch.randn(8, 3)).argmax(1)
    features, labels = features[rank::size].to(device), labels[rank::size].to(device)
    network = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 3)).to(device)
    model = nn.parallel.DistributedDataParallel(network)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.02)

    for step in range(61):
        logits = model(features)
        loss = nn.functional.cross_entropy(logits, labels)
        if step % 15 == 0:
            # With out=, the rank's own loss stays intact for backward().
            mean_loss = torch.empty((), device=device)
            dist.all_reduce(loss, "mean", out=mean_loss)
            # One row per example. A column is strided, which plain torch reduces wrongly.
            scores = torch.stack([logits.argmax(1) == labels, labels == 0], dim=1).float()
            dist.all_reduce(scores[:, 0], "mean")
            if rank == 0:
                print(
                    f"step {step:2}  mean loss {mean_loss:.4f}  accuracy {scores[:, 0].mean():.3f}"
                )
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    # Gather each rank's weights straight into the columns of one matrix.
    weights = nn.utils.parameters_to_vector(model.parameters())
    replicas = torch.empty(len(weights), size, device=device)
    dist.all_gather(list(replicas.unbind(1)), weights)
    assert (replicas == replicas[:, :1]).all()
    dist.assert_same(model)  # The same check, with no copy of the weights.
    if rank == 0:
        print(f"All {size} replicas agree.")


if __name__ == "__main__":
    main()
