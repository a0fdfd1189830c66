"""Finds DDP's models, and the parameters for whose gradients they are waiting."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from safecoll._torch import features, instances_of

_UNUSED = re.compile(r"indices which did not receive grad for rank \d+:([ \d]+)")


def parameters_of(module: nn.Module) -> dict[str, Tensor]:
    """Return a module's parameters by name, without those that a DDP in it ignores."""
    ignored = {
        id(parameter)
        for ddp in module.modules()
        if isinstance(ddp, DistributedDataParallel)
        for name, parameter in ddp.module.named_parameters(remove_duplicate=False)
        if name in ddp.parameters_to_ignore
    }
    return {name: each for name, each in module.named_parameters() if id(each) not in ignored}


def ddps_in(modules: Sequence[nn.Module]) -> list[DistributedDataParallel]:
    return [m for m in modules if isinstance(m, DistributedDataParallel) and "reducer" in vars(m)]


def live_ddps() -> list[DistributedDataParallel]:
    """Find all DDP models by a search of all objects, which takes about 0.1 s."""
    return ddps_in(instances_of(DistributedDataParallel))


def without_a_gradient(ddp: Any) -> list[str]:
    """The names for which its reduction is waiting. This blocks while DDP is in a collective."""
    if not features.UNUSED_PARAMETERS.works:
        return []
    try:
        ddp.reducer._check_reducer_finalized()
    except RuntimeError as error:
        listed = _UNUSED.search(str(error))
        reduced = parameters_of(ddp).items()
        names = [name.removeprefix("module.") for name, each in reduced if each.requires_grad]
        indices = map(int, listed[1].split() if listed else ())
        return [names[index] for index in indices if index < len(names)]
    return []
