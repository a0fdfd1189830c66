"""What ranks say of themselves. All of it is plain data, which travels as JSON."""

from __future__ import annotations

import collections
import math
from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

from safecoll._checks.record.blocks import Block, Line
from safecoll._checks.record.events import PeerCall, Route
from safecoll._checks.record.fingerprint import Fingerprint
from safecoll._faults.ranges import Ranges
from safecoll._faults.report import EVERY_GROUP, RankEntry, RankInfo, Report, new_id
from safecoll._faults.site import Where
from safecoll._faults.text import section

REMEDY_FOR_UNUSED = "give DDP find_unused_parameters=True, or use every parameter on every rank."
_MAX_PARAMETERS = 6
_CALLS_ON_OBJECTS = ("_object", "_object_list")

# The key of a wait for other ranks' turn, as in `run_on_main`.
TURN = "turn"


class Dispute(NamedTuple):
    """One rank's claim that another's call differs from its own."""

    key: str
    title: str
    members: Ranges
    number: int
    accuser: int
    accused: int
    calls: dict[int, PeerCall]
    is_certain: bool
    last_agreed: str | None
    # The accuser's, if the two are a send and its receive.
    route: Route | None = None
    # Whether the two are alike, and their tags show that their data is swapped with another pair's.
    is_a_swap: bool = False
    # Whether the accuser has not sent its call, so that no rank has a wrong result of it.
    is_held_back: bool = False

    @property
    def is_of_a_sum(self) -> bool:
        """Splits do not add up, and it is not yet known whose."""
        return self.accuser == self.accused


class PastCall(NamedTuple):
    """A call, and the lines that led to it, the innermost first."""

    call: str
    site: Where
    path: tuple[Line, ...]
    blocks: tuple[Block, ...]
    # 0 for the main one, and None in a backward pass.
    thread: int | None = 0
    # Whether a library makes it for a module, and may do so ahead of the module's turn.
    is_for_a_module: bool = False


class PastCalls(NamedTuple):
    """A rank's calls up to a disputed one, as indices into the distinct ones."""

    steps: list[PastCall]
    order: list[int]


class AwaitedCall(NamedTuple):
    """A call, which is met by each of `ranks` whose `counter` has reached `number`.

    Number 0 is of a p2p call that is not paired, so that no count shows it to be met.
    """

    key: str
    title: str
    ranks: Ranges
    counter: str
    number: int
    call: str
    site: Where
    # Whether it cannot end while any of them is missing. A broadcast can.
    takes_all: bool = False
    is_on_device: bool = False
    # Of a p2p call on a device: by this rank's counters, the first that is queued behind it.
    holds_back: tuple[tuple[str, int], ...] = ()
    is_of_a_new_group: bool = False

    @property
    def is_collective(self) -> bool:
        return self.counter == self.key != TURN


class Wait(NamedTuple):
    """What one thread or stream may be waiting for.

    A thread waits in a `call`, for its `device`, or in something that is `unseen`. A `stream` is
    one of the GPU's. A rank is `ahead` if it has made a call and is not known to wait for it.
    """

    kind: Literal["call", "device", "unseen", "stream", "ahead"]
    awaited_calls: tuple[AwaitedCall, ...]
    where: Where
    seconds: float
    # Whether it is known that it does not go on until its awaited calls are met.
    is_certain: bool = False
    # The first call that a stream has yet to reach.
    unreached: AwaitedCall | None = None
    # Whether a stream is known not to have got past this place.
    is_behind: bool = False


class Counts(NamedTuple):
    """How many calls a rank has made, by counter."""

    made: dict[str, int]
    # Where its GPU has reached fewer.
    reached: dict[str, int]
    # The keys of groups, with "/" added for their p2p calls, where it may have made more.
    doubtful: tuple[str, ...] = ()
    # Whether a counter that is left out is at 0.
    is_complete: bool = False

    def has_met(self, awaited: AwaitedCall) -> bool:
        return (
            0
            < awaited.number
            <= self.reached.get(awaited.counter, self.made.get(awaited.counter, 0))
        )

    def has_made(self, awaited: AwaitedCall) -> bool:
        return 0 < awaited.number <= self.made.get(awaited.counter, 0)

    def doubts(self, awaited: AwaitedCall) -> bool:
        key = awaited.key if awaited.is_collective else f"{awaited.key}/"
        return not awaited.number or key in self.doubtful or EVERY_GROUP in self.doubtful

    def knows(self, awaited: AwaitedCall) -> bool:
        return (self.is_complete or awaited.counter in self.made) and not self.doubts(awaited)


NO_COUNTS = Counts({}, {})


class Question(NamedTuple):
    """What a check asks every rank about. Only that check knows what the two fields mean."""

    key: str = ""
    number: int = 0


class Snapshot(NamedTuple):
    """A rank's answer to an inquiry."""

    rank: int
    where: Where
    info: RankInfo
    counts: Counts
    refusal: str | None = None
    # One that it is handling, as in a `finally`.
    exception: str | None = None
    # In a dispute:
    call: Fingerprint | None = None
    whole_name: str | None = None
    may_have_replayed: bool = False
    history: PastCalls | None = None
    # In a stall:
    waits: tuple[Wait, ...] = ()
    has_other_threads: bool = False
    # What only the inquiry's check needs, encoded. It is empty if the rank has nothing to say.
    answer: str = ""
    # Whether the rank may yet have more to say, and so takes another snapshot at each step.
    is_provisional: bool = False
    # The program's lines that it is in, the outermost first.
    frames: tuple[Frame, ...] = ()
    # Whether it waits for a DataLoader.
    is_loading: bool = False
    # DDP's parameters that its last backward pass left without a gradient.
    unused: tuple[str, ...] = ()
    # A call that torch's timeout has ended.
    timed_out: AwaitedCall | None = None

    def state(self) -> str:
        if self.refusal:
            return f"is at {self.where}, having refused its arguments: {self.refusal}"
        if self.exception:
            return f"is at {self.where}, handling {self.exception}"
        if self.is_loading:
            return f"waits for a DataLoader at {self.where.line}"
        if self.unused:
            return f"is at {self.where}, and {about_unused(self.unused)}"
        return f"is at {self.where}"


class EarlierFault(NamedTuple):
    """The report that ended a rank."""

    id: str
    suspects: tuple[int, ...]
    summary: str


class Departure(NamedTuple):
    """How a rank's checks ended. One that is `unchecked` goes on without them."""

    rank: int
    how: Literal["exited", "destroyed", "died", "vanished", "ended", "unchecked"]
    info: RankInfo = RankInfo()
    counts: Counts = NO_COUNTS
    refusal: str | None = None
    exception: str | None = None
    # Whether another rank's fault ended it, and which if that was reported.
    is_consequence: bool = False
    after: EarlierFault | None = None
    # Whether it is known to make no more calls. Whoever reads a departure decides that.
    is_final: bool = False
    # Of one that died: for how long it had been waiting in a call.
    waited: float = 0.0
    unused: tuple[str, ...] = ()

    def state(self) -> str:
        if self.how == "unchecked":
            return "has switched its checks off"
        if self.is_consequence:
            return "has ended after " + ("that fault" if self.after else "losing a connection")
        if self.exception:
            return f"raised {self.exception}"
        if self.refusal:
            return f"refused its arguments and ended: {self.refusal}"
        return {
            "exited": "has exited",
            "destroyed": "has left, destroying its process group",
            "died": "has died (it was killed, or crashed)",
            "vanished": "has ended or died, or its host cannot be reached",
            "ended": "has ended",
        }[self.how]


class Silence(NamedTuple):
    """Why a rank gave no snapshot, and what its file or its last message shows of it."""

    reason: str
    info: RankInfo = RankInfo()
    counts: Counts = NO_COUNTS
    departure: Departure | None = None
    call: PeerCall | None = None
    is_on_this_host: bool = False
    has_joined: bool = True

    @property
    def is_unchecked(self) -> bool:
        how = self.departure and self.departure.how
        return not self.has_joined or how in ("unchecked", "ended")


class Evidence(NamedTuple):
    """All that an inquiry has found out, by rank."""

    snapshots: Mapping[int, Snapshot]
    silent: Mapping[int, Silence]
    # What the judging rank knows besides: whether rank 0 has taken the store with it, the latest
    # warning of a stall, and the shortest timeout of its groups.
    store_has_ended: bool = False
    last_stall: Report | None = None
    shortest_timeout: float = math.inf

    def of(self, rank: int) -> Snapshot | Silence:
        return self.snapshots.get(rank) or self.silent.get(rank) or Silence("does not answer")

    def state_of(self, rank: int) -> str:
        snapshot = self.of(rank)
        if isinstance(snapshot, Silence):
            return snapshot.reason
        return snapshot.state()

    def completed(self, report: Report) -> Report:
        """Return the report with an id, and with what is known of the ranks."""

        def entry_of(rank: int) -> RankEntry:
            return RankEntry(rank, self.state_of(rank), self.of(rank).info)

        if report.kind in ("mismatch", "deadlock", "stall", "timeout"):
            stacks = {
                rank: snapshot.frames
                for rank, snapshot in self.snapshots.items()
                if snapshot.frames
            }
            lines = [report.text, *_where_stacks_part(stacks, report.suspects)]
            report = report._replace(text="\n".join(lines))
        return report._replace(id=new_id()).with_ranks([*self.snapshots, *self.silent], entry_of)


def shown(call: object, where: Where) -> tuple[str, str]:
    """A call on objects goes by its own name, and not by those of the calls that it makes."""
    if where.inside.endswith(_CALLS_ON_OBJECTS):
        return where.inside, where.line
    return str(call), str(where)


def about_unused(parameters: Sequence[str]) -> str:
    names = ", ".join(parameters[:_MAX_PARAMETERS])
    if len(parameters) > _MAX_PARAMETERS:
        names += ", ..."
    return f"its last backward pass gave no gradient to {names}"


class Frame(NamedTuple):
    """One line of a stack."""

    text: str
    is_in_a_package: bool
    source: str = ""


def _where_stacks_part(
    stacks: Mapping[int, tuple[Frame, ...]], suspects: Sequence[int]
) -> list[str]:
    """Return the report's lines that show the first frame in which the ranks' stacks differ.

    Inside a trainer all ranks are on one line of the user's, so that line tells nothing.
    """
    others = [stack for rank, stack in stacks.items() if rank not in suspects]
    for usual, _ in collections.Counter(others or stacks.values()).most_common(1):
        odd = next((stacks[rank] for rank in suspects if stacks.get(rank, usual) != usual), ())
        for depth, (ours, theirs) in enumerate(zip(odd, usual, strict=False)):
            if ours.text == theirs.text:
                continue
            if not (ours.is_in_a_package or theirs.is_in_a_package):
                break
            rows = {
                rank: tuple(filter(None, (stack[depth].text, stack[depth].source)))
                for rank, stack in stacks.items()
                if stack[:depth] == usual[:depth] and len(stack) > depth
            }
            return section("Their stacks part at:", rows)
    return []


class BrokenCall(NamedTuple):
    """A rank's call that has lost a connection."""

    rank: int
    awaited: AwaitedCall


class Inquiry(NamedTuple):
    """One check's request for the snapshots of other ranks."""

    # The watchdog fills in this and `topic`.
    opener: int = 0
    # None stands for every rank. One without members only tells who is `gone`.
    members: Ranges | None = None
    topic: str = ""
    dispute: Dispute | None = None
    broken: BrokenCall | None = None
    gone: tuple[Departure, ...] = ()
    # Without this, a stall is reported only if it is fatal.
    may_warn: bool = False
    # If it is set, snapshots include each rank's counts, and its waits of at least so many seconds.
    shortest_wait: float | None = None
    question: Question = Question()
    # The answers that the opener already knows, for ranks that may end before they can answer.
    hearsay: dict[int, str] = {}  # noqa: RUF012
    # If it has any, only these members answer. All members read the verdict.
    panel: tuple[int, ...] = ()

    def is_asked(self, rank: int) -> bool:
        return not self.panel or rank in self.panel


class Verdict(NamedTuple):
    """The outcome of an inquiry, which all of its members read."""

    report: Report | None = None
    # The seconds after which the question is worth asking again, as when a deadlock is young.
    again_in: float | None = None
    # The departures that a report of a lost rank has confirmed.
    gone: tuple[Departure, ...] = ()
    # A question that has to be asked before there can be a report.
    follow_up: Question | None = None
    # Whether the report says only that the check could not be made. It is then only logged.
    is_caveat: bool = False
    author: int = 0
