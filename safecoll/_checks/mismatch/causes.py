"""Which side of a mismatch is the odd one, and why, as far as the ranks' last calls show it."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from safecoll._checks.exchange.evidence import REMEDY_FOR_UNUSED, PastCall, Snapshot, about_unused
from safecoll._checks.record.blocks import Block
from safecoll._checks.record.events import PeerCall
from safecoll._faults.text import name_ranks

_CONDITION = "look for a collective under a condition that differs by rank, such as `if rank == 0`."
_LOCKSTEP = "safecoll.in_lockstep(loader), or safecoll.any_rank(should_stop)."
_TOGETHER = "decide on all ranks together, with safecoll.any_rank(should_skip)."
# By the field that differs when ranks are on the same line.
_OF_DATA = {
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
    "name": (
        "ranks give the barrier different names.",
        "look for a barrier under a condition that differs by rank.",
    ),
    "nccl_is_direct": (
        'the setting nccl is "direct" on only some ranks.',
        "give every rank the same SAFECOLL_NCCL, or call configure(nccl=) on all at one point.",
    ),
    "is_list": (
        "this NCCL backend sends a list of tensors in another way than one flat tensor.",
        "use the list form on every rank, or the flat form on every rank.",
    ),
    "module": (
        "ranks run different FSDP modules here, and would mix their weights.",
        "run the same modules in the same order on every rank, if need be on dummy input.",
    ),
    "sends": (
        "what one rank sends to a peer is not what that peer expects from it.",
        "exchange the split sizes first, with an even all_to_all_single.",
    ),
}
_OF_DATA["numel"] = _OF_DATA["uneven"] = _OF_DATA["shape"]


class Cause(NamedTuple):
    """Why ranks disagree. Between equal sides, the one whose cause has more weight is odd."""

    text: str | None = None
    remedy: str | None = None
    weight: int = 0
    # Whether the text says what the odd ranks did, and so follows their name.
    is_about_ranks: bool = False


def _they(did: str, remedy: str, weight: int = 0) -> Cause:
    return Cause(did, remedy, weight, is_about_ranks=True)


_FLOW = Cause("control flow differs by rank, since the ranks are on different lines.", _CONDITION)
_THREADS = Cause(
    "two threads share this group, and ranks ran their calls in different orders.",
    "give the other thread a group of its own, as with async_save(process_group=new_group()).",
)
_EXTRA = _they("made an extra call, which the other ranks did not.", _CONDITION)


def find(
    sides: Sequence[Sequence[int]],
    calls: Mapping[int, PeerCall],
    snapshots: Mapping[int, Snapshot],
    field: str,
) -> tuple[list[int], Cause]:
    """The suspects, and why. `sides` are the ranks that agree, the most numerous last."""
    raised = {
        rank: snapshot.exception for rank, snapshot in snapshots.items() if snapshot.exception
    }
    failed = [rank for side in sides if raised.keys() >= set(side) for rank in side]
    if 0 < len(failed) < len(calls):
        text = f"{name_ranks(failed)} raised {raised[failed[0]]}, and made this call handling it."
        return failed, Cause(text, "fix that error, and keep collectives out of `finally`.")

    unused = {rank: snapshot.unused for rank, snapshot in snapshots.items() if snapshot.unused}
    if 0 < len(unused) < len(calls):
        first = min(unused)
        text = f"DDP on rank {first} skipped a reduction: {about_unused(unused[first])}."
        return sorted(unused), Cause(text, REMEDY_FOR_UNUSED)

    def cause_of(odd: Sequence[int], usual: Sequence[int]) -> Cause:
        ours, theirs = (_history_of(side, snapshots) for side in (odd, usual))
        if field == "module":
            return of_data(field)
        if len(sides) == 2 and ours and theirs:
            return _from_histories(ours, theirs, field)
        if len({site for _, site in calls.values()}) == 1:
            return of_data(field)
        return Cause()

    odd = sorted(rank for side in sides[:-1] for rank in side)
    cause = cause_of(odd, sides[-1])
    if len(sides[-1]) == len(sides[-2]):
        reverse = cause_of(sides[-1], odd)
        if cause.weight == reverse.weight:
            blames_a_side = cause.is_about_ranks or reverse.is_about_ranks
            return sorted(calls), _FLOW if blames_a_side else cause
        if cause.weight < reverse.weight:
            odd = list(sides[-1])
            cause = reverse
    if cause.is_about_ranks:
        cause = cause._replace(text=f"{name_ranks(odd)} {cause.text}")
    return odd, cause


def of_data(field: str) -> Cause:
    return Cause(*_OF_DATA.get(field, ()))


def _history_of(side: Sequence[int], snapshots: Mapping[int, Snapshot]) -> list[PastCall]:
    told = (snapshots[rank].history for rank in side if rank in snapshots)
    history = next(filter(None, told), None)
    if not history:
        return []
    return [history.steps[index] for index in history.order]


def _from_histories(odd: list[PastCall], usual: list[PastCall], field: str) -> Cause:
    length = min(len(odd), len(usual))
    odd = odd[-length:]
    usual = usual[-length:]
    ours = odd[-1]
    theirs = usual[-1]
    if _are_of_two_threads(odd, theirs) or _are_of_two_threads(usual, ours):
        return _THREADS
    if field not in ("nccl_is_direct", "is_list") and not _follow_the_users_code(odd, usual):
        return Cause()
    is_known = [any(_is_alike(step, each) for each in odd[:-1]) for step in (ours, theirs)]
    is_one_line = ours.site == theirs.site and not (ours.path != theirs.path and all(is_known))
    if is_one_line and ours.path != theirs.path and any(is_known):
        return Cause()  # A helper's call is known only by the first line that led to it.
    if field in ("nccl_is_direct", "is_list") or (is_one_line and ours.path == theirs.path):
        made = {step.call for step in odd[:-1] if step.site == ours.site}
        return of_data(field)._replace(weight=theirs.call in made and ours.call not in made)
    if _are_branches(ours, theirs) and field != "call":
        return of_data(field)

    # Calls that happen to be alike may have met since the lines parted.
    at = length - 1
    pairs = [(a.site, b.site) for a, b in zip(odd, usual, strict=True)]
    while at and len(set(pairs[at - 1])) > 1 and pairs[at - 1] not in pairs[: at - 1]:
        if _are_branches(odd[at - 1], usual[at - 1]):
            break
        at -= 1
    if not _follow_the_users_code(odd[: at + 1], usual[: at + 1]):
        return Cause()
    return _of_control_flow(odd[:at], odd[at], usual[at])


def _are_of_two_threads(history: list[PastCall], theirs: PastCall) -> bool:
    """Whether the other side's call is one that this side makes on another thread than its own."""
    ours = history[-1]
    if ours.site == theirs.site or ours.thread is None:
        return False
    elsewhere = _on_other_threads(history)
    if any(step.site == theirs.site for step in elsewhere):
        return True
    # A rank may also run its whole program on a thread of its own.
    has_two = bool(elsewhere) or len(history) == 1
    return bool(ours.thread) and theirs.thread == 0 and has_two


def _on_other_threads(history: list[PastCall]) -> list[PastCall]:
    return [step for step in history if step.thread not in (None, history[-1].thread)]


def _follow_the_users_code(odd: list[PastCall], usual: list[PastCall]) -> bool:
    """Whether the order of these calls follows from the user's own code.

    If it does not, a library's loop or another thread could give any pattern.
    """
    ours = odd[-1]
    theirs = usual[-1]
    if ours.is_for_a_module or theirs.is_for_a_module or not (ours.path and theirs.path):
        return False
    if any(side[-1].thread and _on_other_threads(side) for side in (odd, usual)):
        return False
    for line, other in zip(reversed(ours.path), reversed(theirs.path), strict=False):
        if line != other:
            return not (line.is_in_a_package or other.is_in_a_package)
    # One line of a library that has made several kinds of call is going through a list.
    kinds = {step.call for step in odd[:-1] if step.site == ours.site}
    return not ours.path[0].is_in_a_package or len(kinds) < 2


def _of_control_flow(past: list[PastCall], ours: PastCall, theirs: PastCall) -> Cause:
    """Find the cause from the odd rank's past calls, and the two calls where the sides part."""
    if _are_branches(ours, theirs):
        return _they("took another branch.", _CONDITION)
    own_loops = _loops(ours)
    their_loops = _loops(theirs)
    earlier = _loops(past[-1]) if past else set()
    own_last, their_last = (
        max((i for i, step in enumerate(past) if _is_alike(step, each)), default=-1)
        for each in (ours, theirs)
    )
    has_a_habit = bool(past) and sum(_is_alike(step, past[-1]) for step in past) > 1
    extra = _EXTRA._replace(weight=3 * (has_a_habit and own_last < 0))
    is_conditional = bool(set(ours.blocks) - own_loops - set(theirs.blocks))
    left = (their_loops & earlier) - own_loops
    if left:
        if is_conditional and own_loops & their_loops:
            return _FLOW  # Or the others have begun an inner loop again.
        if _comes_before(past[-1], theirs):
            return _they("skipped this call, or left the loop before it.", _TOGETHER, 2)
        start = min(left, key=lambda loop: loop.start.number).start
        why = "(fewer batches, or a stop decided on one rank)"
        return _they(f"left the loop at {start.file}:{start.number} early {why}.", _LOCKSTEP, 2)
    if (own_loops & earlier) - their_loops and own_last >= 0:
        return _they("stayed in a loop that the other ranks had left.", _LOCKSTEP)
    if own_last < 0 and their_last < 0 and not (own_loops & earlier) - their_loops:
        if _comes_before(ours, theirs):
            return extra
        if _comes_before(theirs, ours):
            return _skipped(theirs, 0)
        return _FLOW
    # In a loop, the call that was made longer ago is due first. One side has passed it over.
    if own_last > their_last:
        return _skipped(theirs, 2 * (their_last >= 0))
    if their_loops & earlier <= own_loops:
        return extra
    return _FLOW


def _skipped(step: PastCall, weight: int) -> Cause:
    if step.site.is_in_a_backward_pass:
        what = "a backward pass"
    else:
        what = f"the call at {step.site}"
    return _they(f"skipped {what}.", _TOGETHER, weight)


def _is_alike(step: PastCall, other: PastCall) -> bool:
    return (step.site, step.path) == (other.site, other.path)


def _loops(step: PastCall) -> set[Block]:
    return {block for block in step.blocks if block.kind == "loop"}


def _are_branches(step: PastCall, other: PastCall) -> bool:
    """Whether they are on the two sides of one `if`."""
    return any(
        block._replace(kind="else" if block.kind == "then" else "then") in other.blocks
        for block in step.blocks
        if block.kind != "loop"
    )


def _comes_before(step: PastCall, other: PastCall) -> bool:
    """Whether `step` is on an earlier line, in the outermost function in which the two differ."""
    for line, theirs in zip(reversed(step.path), reversed(other.path), strict=False):
        if line != theirs:
            return line[:2] == theirs[:2] and line.number < theirs.number
    return False
