"""Ranks whose calls of one number on one group cannot be the same collective."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping

from safecoll._checks.detectors.evidence import (
    Call,
    Dispute,
    Silence,
    Statement,
    from_ranges,
    to_ranges,
)
from safecoll._checks.detectors.report import Report, as_users_see_it, grouped, name_ranks, table
from safecoll._checks.record.fingerprint import difference

_CAUSES = {
    "barrier": (
        "{odd} left the training loop early (fewer batches, or a stop decided on one rank).",
        "safecoll.in_lockstep(loader), or safecoll.any_rank(should_stop).",
    ),
    "call": (
        "{odd} took another branch, or skipped or added a collective before this one.",
        "look for a collective under a condition that differs by rank, such as `if rank == 0`.",
    ),
    "name": (
        "{odd} skipped a barrier or passed an extra one.",
        "look for a barrier under a condition that differs by rank.",
    ),
    "dtype": (
        "the tensor's dtype depends on the rank's data, as with torch.tensor(0) and "
        "torch.tensor(0.5).",
        "give the dtype explicitly where the tensor is made.",
    ),
    "shape": (
        "the tensor's shape depends on the rank's data, or ranks visit tensors in another order.",
        "safecoll.functional.all_gather_cat for uneven lengths; sort keys before a loop.",
    ),
    "op": ("ranks pass different reduce ops.", "pass the same op on every rank."),
    "root": (
        "ranks name different roots.",
        "pass the same global rank as src or dst on every rank, not the caller's own.",
    ),
    "nccl_is_direct": (
        'the setting nccl is "direct" on only some ranks.',
        "give every rank the same SAFECOLL_NCCL, or call configure(nccl=) on all at one point.",
    ),
    "sends": (
        "what one rank sends to a peer is not what that peer expects from it.",
        "exchange the split sizes first, with an even all_to_all_single.",
    ),
}
_CAUSES["numel"] = _CAUSES["uneven"] = _CAUSES["shape"]


def detect(
    dispute: Dispute, statements: Mapping[int, Statement], silent: Mapping[int, Silence]
) -> Report | None:
    """A rank's own word counts for more than the accuser's: it may have taken a call back."""
    members, accuser = from_ranges(dispute.members), dispute.accuser
    answered = {rank: said for rank, said in statements.items() if dispute.key in said.counts}
    sure = {rank: silence.call for rank, silence in silent.items() if silence.call}
    sure |= {rank: Call(said.call, said.where) for rank, said in answered.items() if said.call}
    calls = {rank: call for rank, call in dispute.calls.items() if rank not in answered} | sure
    if accuser not in calls:
        return None
    index_of, ours = {rank: index for index, rank in enumerate(members)}, calls[accuser].fingerprint
    fields = {
        rank: field
        for rank, (theirs, _) in calls.items()
        if rank != accuser
        and (field := difference(ours, index_of[accuser], theirs, index_of[rank]))
    }
    if not fields:
        return None
    if replayers := [rank for rank, said in statements.items() if said.may_have_replayed]:
        text = (
            f"{name_ranks(replayers)} may have replayed a CUDA graph where others made the call "
            f"eagerly. Replays cannot be counted, so the calls of {dispute.title} are no longer "
            "compared."
        )
        return Report("uncounted", text, dispute.members)

    calls = {rank: Call(as_users_see_it(c, members), site) for rank, (c, site) in calls.items()}
    absent = {rank: said.state() for rank, said in statements.items() if rank not in calls}
    absent |= {rank: silence.reason for rank, silence in silent.items() if rank not in calls}
    field = fields.get(dispute.accused) or next(iter(fields.values()))
    text = _text(dispute, len(members), calls, absent, field)
    if not (dispute.is_certain or fields.keys() & sure.keys()):
        doubt = f"Rank {dispute.accused} has ended or does not answer, so this raises no error."
        return Report("unconfirmed", f"{text}\n{doubt}", dispute.members)
    alike = defaultdict(list)
    for rank in sorted(calls):
        alike[calls[rank]].append(rank)
    by_ranks = tuple((to_ranges(ranks), call) for call, ranks in alike.items())
    return Report("mismatch", text, dispute.members, by_ranks, dispute.number)


def _text(
    dispute: Dispute, size: int, calls: Mapping[int, Call], absent: Mapping[int, str], field: str
) -> str:
    cells = {rank: (str(call), site) for rank, (call, site) in calls.items()}
    odd, number, agreed = grouped(cells)[0][1], dispute.number, dispute.last_agreed
    at_barrier = [rank for rank, (call, _) in calls.items() if call.call == "barrier"]
    if field == "call" and at_barrier:
        field, odd = "barrier", at_barrier
    cause, remedy = _CAUSES[field]
    return "\n".join(
        [
            f"ranks disagree on collective #{number} of {dispute.title} ({size} ranks)",
            *table(cells),
            *(["Not there yet:", *table({r: (w,) for r, w in absent.items()})] if absent else []),
            f"Last agreed: #{number - 1} {agreed}" if agreed else "Last agreed: none",
            f"Likely cause: {cause.format(odd=name_ranks(odd))}",
            f"Try: {remedy}",
        ]
    )
