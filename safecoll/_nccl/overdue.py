"""The report of a direct call that has failed, or has outlasted its group's timeout."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple, Protocol, runtime_checkable

from safecoll._faults.ranges import to_ranges
from safecoll._faults.report import RankEntry, RankInfo, Report, new_id
from safecoll._faults.text import section, table


class Peer(NamedTuple):
    """What is known of another rank of the group."""

    has_made_the_call: bool
    life: Literal["alive", "left", "dead"]

    @property
    def is_suspect(self) -> bool:
        return not (self.has_made_the_call and self.life == "alive")

    def __str__(self) -> str:
        made = "has made" if self.has_made_the_call else "has not made"
        ending = {"alive": "", "left": ", and has ended", "dead": ", and has died"}[self.life]
        return f"{made} the call{ending}"


class Account(NamedTuple):
    """This rank's oldest unfinished call. Without an observer, only its name is known."""

    call: str
    site: str = ""
    number: int | None = None
    own: RankInfo = RankInfo()
    peers: Mapping[int, Peer] = {}


@runtime_checkable
class Explainer(Protocol):
    """An observer that can say more about such a call. The deadline's thread asks it."""

    def is_explaining_a_failure(self) -> bool:
        """Whether it may yet give the group a better error than NCCL's."""

    def account_of(self, kind: str, call_id: Any) -> Account: ...


def report(
    title: str, members: Sequence[int], rank: int, account: Account, fault: str | float
) -> Report:
    """Write the report. `fault` is NCCL's error, or the timeout that has passed."""
    if account.number:
        what = f"collective #{account.number}"
    else:
        what = "a collective"
    if isinstance(fault, str):
        kind = "failure"
        outcome = f"failed: {fault}"
    else:
        kind = "timeout"
        outcome = f"is unfinished after its timeout of {fault:g} s"
    lines = [
        f"{what} of {title} ({len(members)} ranks) {outcome}",
        *table({rank: (account.call, account.site)}),
        *section("Other ranks:", {other: (str(peer),) for other, peer in account.peers.items()}),
        "It went direct to libnccl. With SAFECOLL_NCCL=torch it is in torch's flight recorder.",
    ]
    found = Report(
        kind=kind,
        text="\n".join(lines),
        ranks=to_ranges(members),
        suspects=tuple(other for other, peer in account.peers.items() if peer.is_suspect),
        is_fatal=True,
        number=account.number,
        id=new_id(),
    )
    entries = {r: RankEntry(r, str(peer), RankInfo()) for r, peer in account.peers.items()}
    entries[rank] = RankEntry(rank, f"is in {account.call}", account.own)
    return found.with_ranks(entries, entries.__getitem__)
