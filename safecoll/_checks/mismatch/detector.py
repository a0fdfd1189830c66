"""Calls that meet but cannot be the same: collectives, a send and its receive, or new groups."""

import collections
import itertools
from collections.abc import Mapping, Sequence

from safecoll._checks.exchange.evidence import Dispute, Evidence, Snapshot, shown
from safecoll._checks.mismatch import causes
from safecoll._checks.mismatch.causes import Cause
from safecoll._checks.record.events import PeerCall
from safecoll._checks.record.fingerprint import as_users_see_it, difference, splits_pair_up
from safecoll._faults.ranges import from_ranges, to_ranges
from safecoll._faults.report import EVERY_GROUP, MAX_DESCRIBED_RANKS, CallEntry, Report
from safecoll._faults.text import name_ranks, section, table

# The kinds of report that say that the checks cannot compare, and not that the job is at fault.
UNCOUNTED = "uncounted"
UNCONFIRMED = "unconfirmed"

_MAX_SIDES = 64
_PAIR = Cause(None, "give a receive the dtype and the number of elements of its send.")
_SWAP = Cause(
    "NCCL ignores tags and pairs by order, so these receives get each other's data.",
    "post the receives in the order of their sends.",
)
_NEW_GROUP = Cause(
    None, "every rank must call new_group for every group, with the same ranks and in one order."
)


def detect(dispute: Dispute, evidence: Evidence) -> Report | None:
    """A rank's own word counts for more than the accuser's: it may have taken a call back."""
    members = from_ranges(dispute.members)
    accuser = dispute.accuser
    snapshots = evidence.snapshots
    answered = {
        rank: snapshot
        for rank, snapshot in snapshots.items()
        if dispute.key in snapshot.counts.made
    }
    sure = {rank: silence.call for rank, silence in evidence.silent.items() if silence.call}
    sure |= {
        rank: PeerCall(snapshot.call, snapshot.where)
        for rank, snapshot in answered.items()
        if snapshot.call
    }
    calls = {rank: call for rank, call in dispute.calls.items() if rank not in answered} | sure
    if accuser not in calls:
        return None
    index_of = {rank: index for index, rank in enumerate(members)}
    if dispute.is_of_a_sum:
        accuser, accused = _first_bad_pair(calls, index_of) or (accuser, accuser)
        dispute = dispute._replace(accuser=accuser, accused=accused)
    ours = calls[accuser].fingerprint
    fields = {
        rank: field
        for rank, (theirs, _) in calls.items()
        if rank != accuser
        and (field := difference(ours, index_of[accuser], theirs, index_of[rank]))
    }
    if dispute.is_a_swap and len({call.tag for call, _ in calls.values()}) > 1:
        fields.setdefault(dispute.accused, "tag")
    if not fields:
        return None
    replayers = [rank for rank, snapshot in snapshots.items() if snapshot.may_have_replayed]
    if replayers:
        text = (
            f"{name_ranks(replayers)} may have replayed a CUDA graph where others made the call "
            f"eagerly. Replays cannot be counted, so the calls of {dispute.title} are no longer "
            "compared."
        )
        return Report(UNCOUNTED, text, dispute.members)

    field = fields.get(dispute.accused) or next(iter(fields.values()))
    suspects, cause = _blame(dispute, calls, snapshots, index_of, field)
    for rank, (call, site) in calls.items():
        name = answered[rank].whole_name if rank in answered else None
        calls[rank] = PeerCall(
            as_users_see_it(call, members)._replace(name=name or call.name), site
        )
    text = _text(dispute, members, calls, evidence, suspects, cause)
    doubt = _doubt(dispute, evidence, bool(fields.keys() & sure.keys()))
    if doubt:
        return Report(UNCONFIRMED, f"{text}\n{doubt}, so this raises no error.", dispute.members)
    alike = collections.defaultdict(list)
    for rank in sorted(calls):
        alike[calls[rank]].append(rank)
    by_ranks = tuple(_entry_of(call, ranks) for call, ranks in alike.items())
    keys = (EVERY_GROUP if field == "members" else dispute.key,)
    number = None if dispute.route else dispute.number
    return Report(
        kind="mismatch",
        text=text,
        ranks=dispute.members,
        suspects=tuple(suspects),
        is_fatal=True,
        keys=keys,
        cause=cause.text,
        calls=by_ranks,
        number=number,
        is_held_back=dispute.is_held_back,
    )


def _entry_of(call: PeerCall, ranks: list[int]) -> CallEntry:
    made = call.fingerprint
    fields = made.call, made.dtype, made.shape, made.op, made.root, made.name
    return CallEntry(to_ranges(ranks), *fields, str(call.site))


def _first_bad_pair(
    calls: Mapping[int, PeerCall], index_of: Mapping[int, int]
) -> tuple[int, int] | None:
    for (rank, ours), (peer, theirs) in itertools.combinations(calls.items(), 2):
        if not splits_pair_up(ours.fingerprint, index_of[rank], theirs.fingerprint, index_of[peer]):
            return rank, peer
    return None


def has_a_majority(snapshots: Mapping[int, Snapshot]) -> bool:
    """Whether the ranks that have yet to arrive are not needed to tell which side is odd."""
    made = collections.Counter(snapshot.call for snapshot in snapshots.values() if snapshot.call)
    return 2 * max(made.values(), default=0) > len(snapshots)


def _doubt(dispute: Dispute, evidence: Evidence, is_confirmed: bool) -> str | None:
    pair = dispute.calls if dispute.route else ()
    if any(f"{dispute.key}/" in evidence.of(rank).counts.doubtful for rank in pair):
        return "Not every send and receive on this group was counted"
    if not (dispute.is_certain or is_confirmed):
        return f"Rank {dispute.accused} has ended or does not answer"
    return None


def _blame(
    dispute: Dispute,
    calls: Mapping[int, PeerCall],
    snapshots: Mapping[int, Snapshot],
    index_of: Mapping[int, int],
    field: str,
) -> tuple[list[int], Cause]:
    def differ(rank: int, other: int) -> bool:
        ours = calls[rank].fingerprint
        theirs = calls[other].fingerprint
        if field == "members":
            return ours.name != theirs.name
        return bool(difference(ours, index_of[rank], theirs, index_of[other]))

    if dispute.route:
        return sorted(calls), _SWAP if field == "tag" else _PAIR
    if field == "sends":  # Splits pair up, so the odd rank is the one in the most bad pairs.
        some = {*itertools.islice(calls, MAX_DESCRIBED_RANKS), dispute.accuser, dispute.accused}
        some &= calls.keys()
        bad = collections.Counter(
            r for r, other in itertools.permutations(some, 2) if differ(r, other)
        )
        odd = sorted(rank for rank in bad if bad[rank] == max(bad.values())) or sorted(some)
        sides = [odd, [rank for rank in calls if rank not in odd]]
        if len(odd) == len(calls):
            return odd, causes.of_data(field)
        _, cause = causes.find(sides, calls, snapshots, field)
        return odd, cause
    sides = []
    # The most particular calls lead, since an unnamed barrier or an unknown op agrees with any.
    for rank in sorted(calls, key=lambda rank: (calls[rank].fingerprint.count(None), rank)):
        side = next((side for side in sides if not differ(rank, side[0])), None)
        if side is None and len(sides) < _MAX_SIDES:
            sides.append([rank])
        else:
            (side or sides[-1]).append(rank)
    if len(sides) == 1:
        return sorted(dispute.calls), Cause()
    suspects, cause = causes.find(sorted(sides, key=len), calls, snapshots, field)
    return suspects, _NEW_GROUP if field == "members" else cause


def _text(
    dispute: Dispute,
    members: Sequence[int],
    calls: Mapping[int, PeerCall],
    evidence: Evidence,
    suspects: Sequence[int],
    cause: Cause,
) -> str:
    rows = table({rank: shown(*call) for rank, call in calls.items()}, suspects)
    advice = []
    if cause.text:
        advice.append(f"Likely cause: {cause.text}")
    if cause.remedy:
        advice.append(f"Try: {cause.remedy}")
    if dispute.route:
        what = f"a send and its receive, #{dispute.number} between them on {dispute.title}"
        return "\n".join([f"ranks disagree on {what}", *rows, *advice])
    what = f"collective #{dispute.number} of {dispute.title}"
    if calls[dispute.accuser].fingerprint.call == "new_group":
        what = f"call #{dispute.number} of new_group"
    agreed = dispute.last_agreed
    absent = {rank: (evidence.state_of(rank),) for rank in members if rank not in calls}
    return "\n".join(
        [
            f"ranks disagree on {what} ({len(members)} ranks)",
            *rows,
            *section("Not there yet:", absent),
            f"Last agreed: #{dispute.number - 1} {agreed}" if agreed else "Last agreed: none",
            *advice,
        ]
    )
