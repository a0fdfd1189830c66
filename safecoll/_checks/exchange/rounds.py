"""Gives a job's ranks one name for their checks, with no collective and no wait for a peer.

A store can outlive its job, so it holds numbered rounds. A process registers in the latest, or
opens the next if its rank is taken there, as it is after a restart. Within a round,
each process counts the times that it has started the checks.
"""

import hashlib
import os
import secrets
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from safecoll._checks.exchange import messages
from safecoll._checks.record import folder, summary
from safecoll._faults.report import RankInfo, id_from
from safecoll._torch import stores

# Every key of the checks starts with this.
ROOT = f"safecoll/{folder.FORMAT}/"


class Registration(NamedTuple):
    """A process's place in a store: its round, and how often it has started the checks there."""

    store_id: str
    round: int
    start: int

    @property
    def job(self) -> str:
        return f"{self.store_id}-{self.round}-{self.start}"

    @property
    def prefix(self) -> str:
        return f"{ROOT}{self.job}/"

    def report_id(self, subject: object) -> str:
        """Return an id that all ranks come to without talking, dated by the store's first use."""
        digest = hashlib.sha256(f"{self.job}{subject}".encode()).hexdigest()
        return id_from(int(self.store_id[:8], 16), digest[:8])


# For a channel that is used before the job has a name.
NO_JOB = Registration("0", 0, 0)
# By process and store.
_registrations: dict[tuple[int, str], Registration] = {}


def join(store: Any, rank: int) -> tuple[Registration, int]:
    """Register this process in the store.

    It also returns the number of inquiries so far, which may be from before a restart.
    """
    store_id = id_of(store)
    bare = stores.bare_store(store)
    before = _registrations.get((os.getpid(), store_id))
    registration = later_registration(before or Registration(store_id, -1, 0), rank, bare.add)
    if registration is None:
        assert before
        registration = _registrations[os.getpid(), store_id] = before._replace(
            start=before.start + 1
        )
    bare.set(f"{registration.prefix}joined/{rank}", whereabouts())
    return registration, bare.add(f"{registration.prefix}inquiries", 0)


def whereabouts() -> bytes:
    """What a rank leaves in the store as it joins, for when it can no longer say."""
    return messages.encode(RankInfo(summary.host(), os.getpid()))


def later_registration(
    registration: Registration, rank: int, add: Callable[[str, int], int | None]
) -> Registration | None:
    """Move on if there is a later round.

    A rank whose predecessor died before registering finds its place free, in a stale round.
    """
    base = ROOT + registration.store_id
    number = add(f"{base}/round", 0)
    if number is None or number <= registration.round:
        return None
    while (add(f"{base}/rank/{number}/{rank}", 1) or 0) > 1:
        number += 1
        if add(f"{base}/opened/{number}", 1) == 1:
            add(f"{base}/round", 1)
    registration = _registrations[os.getpid(), registration.store_id] = Registration(
        registration.store_id, number, 0
    )
    return registration


def id_of(store: Any) -> str:
    offered = f"{int(time.time()):08x}{secrets.token_hex(4)}"
    try:
        found = store.compare_set(f"{ROOT}id", "", offered)
    except RuntimeError:  # Not every store has that method.
        if store.add(f"{ROOT}offers", 1) == 1:
            store.set(f"{ROOT}id", offered)
        found = store.get(f"{ROOT}id")
    if not found.isalnum():
        raise ValueError(f"{found!r} is not a job id")
    return str(found.decode())
