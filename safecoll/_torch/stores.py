"""The store that the default group was formed on."""

from __future__ import annotations

import os
from typing import Any

from safecoll._torch import VERSION, c10d, find, torch_dist

# Whether a `TCPStore`'s server takes the requests that the checks' own client makes.
HAS_A_KNOWN_PROTOCOL = VERSION < (2, 17)


def default_store() -> Any:
    private = find("torch.distributed.distributed_c10d:_get_default_store")
    if private:
        return private()
    return c10d.GroupMember.WORLD.get_group_store()


def bare_store(store: Any) -> Any:
    """The store behind any prefixes."""
    while isinstance(store, torch_dist.PrefixStore):
        store = store.underlying_store
    return store


def is_served_by_rank_0(store: Any) -> bool:
    """Whether rank 0 serves the store, as with `env://` and `tcp://` unless a launcher does."""
    is_launchers = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
    return type(bare_store(store)) is torch_dist.TCPStore and not is_launchers


def address_of(store: Any) -> tuple[str, int] | None:
    bare = bare_store(store)
    if type(bare) is not torch_dist.TCPStore:
        return None
    return bare.host, bare.port


def are_the_same(first: Any, second: Any) -> bool:
    """Whether two stores keep their keys in one place. A backend may have a clone of the job's."""
    first = bare_store(first)
    second = bare_store(second)
    if type(first) is not type(second):
        return False
    if type(first) is torch_dist.TCPStore:
        return address_of(first) == address_of(second)
    if type(first) is torch_dist.FileStore:
        return bool(first.path == second.path)
    return True
