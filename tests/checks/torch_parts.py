"""Parts of torch whose home depends on its version."""

import torch

if torch.__version__ >= "2.6":
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor
else:
    from torch.distributed._composable.fsdp import fully_shard
    from torch.distributed._tensor import Replicate, Shard, distribute_tensor

__all__ = ["Replicate", "Shard", "distribute_tensor", "fully_shard"]
