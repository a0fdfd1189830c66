"""For type checkers only: public names that `torch.distributed` imports without re-exporting."""

from torch._C import _distributed_c10d
from torch._C._distributed_c10d import (
    BuiltinCommHookType,
    DebugLevel,
    FileStore,
    GradBucket,
    HashStore,
    Logger,
    PrefixStore,
    Reducer,
    Store,
    TCPStore,
    get_debug_level,
    set_debug_level,
    set_debug_level_from_env,
)
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.rendezvous import register_rendezvous_handler, rendezvous

BackendBase = _distributed_c10d.Backend

__all__ = [
    "BackendBase",
    "BuiltinCommHookType",
    "DebugLevel",
    "DeviceMesh",
    "FileStore",
    "GradBucket",
    "HashStore",
    "Logger",
    "PrefixStore",
    "Reducer",
    "Store",
    "TCPStore",
    "get_debug_level",
    "register_rendezvous_handler",
    "rendezvous",
    "set_debug_level",
    "set_debug_level_from_env",
]
