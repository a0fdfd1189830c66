"""Whether a group's calls go direct."""

import weakref
from typing import Any

from safecoll._core.backends.backend import Backend
from safecoll._core.backends.transport import Transport
from safecoll._core.settings import settings
from safecoll._faults.logs import log
from safecoll._torch import direct

# By backend: the latest reason that was logged.
_logged: weakref.WeakKeyDictionary[Backend, str] = weakref.WeakKeyDictionary()


def transport_for(group: Any, backend: Backend, through_torch: Transport) -> Transport:
    if settings.nccl == "torch":
        through_torch.why_not_direct = 'the setting nccl is "torch"'
        return through_torch
    try:
        return _direct(group, backend, through_torch)
    except OSError as obstacle:
        reason = str(obstacle)
    if _logged.get(backend) != reason:
        _logged[backend] = reason
        log.info("safecoll: NCCL calls go through torch, because %s.", reason)
    through_torch.why_not_direct = reason
    return through_torch


def _direct(group: Any, backend: Backend, through_torch: Transport) -> Transport:
    """Return the direct transport, or raise OSError, saying why the group cannot use it."""
    if backend.is_resizable or not backend.has_methods or backend.device_type != "cuda":
        raise OSError("the group can be reconfigured, or is not one of torch's own")
    internals = direct.internals(group)
    is_auto = settings.nccl == "auto"
    loss = direct.loss_by_going_direct(group)
    if is_auto and loss:
        raise OSError(loss)
    from safecoll._nccl.direct import Direct

    return Direct(group, internals, is_auto, through_torch)
