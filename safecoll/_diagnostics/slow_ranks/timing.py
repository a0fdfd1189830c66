"""Puts the sampler's slices into this rank's answer to the question of who is slow."""

import collections
import itertools
from collections.abc import Iterable, Sequence

from safecoll._checks.record.call_log import CallLog
from safecoll._checks.watchdog.monitor import Monitor
from safecoll._diagnostics.slow_ranks.detector import (
    SLICES,
    SLICES_IN_A_WINDOW,
    Calls,
    Shares,
    Spot,
    Timing,
)
from safecoll._diagnostics.slow_ranks.sampler import CLOSE_LOOK_TICK, CloseSample, Slice

_MAX_SPOTS = 48
_MAX_GROUPS = 16
_MAX_WAITS = 512


def shares_of(slices: Sequence[Slice]) -> Shares | None:
    """Return how the rank spent its time, if it made collectives all along and never stalled."""
    is_steady = all(one.groups or other.groups for one, other in itertools.pairwise(slices))
    if len(slices) < SLICES or not is_steady or not all(each.seconds for each in slices):
        return None
    waiting = [round(each.doing.get("waiting", 0) / each.seconds, 4) for each in slices]
    working = [round(each.doing.get("working", 0) / each.seconds, 4) for each in slices]
    return Shares(waiting, working)


def groups_of_alike_ranks(monitor: Monitor, slices: Sequence[Slice]) -> dict[str, CallLog]:
    """Return the groups in use whose ranks do the same work, by a name that only such ranks share.

    The stages of a pipeline do not. They show by their p2p calls.
    """
    seen = collections.Counter(rank for each in slices for rank in each.partners)
    partners = sorted(rank for rank, count in seen.items() if count > len(slices) // 3)
    part = hash(tuple(rank - monitor.rank for rank in partners))
    in_use = {key for each in slices for key in each.groups}
    alike = [
        call_log
        for call_log in monitor.registry.call_logs
        if call_log.key in in_use and not any(rank in call_log.members for rank in partners)
    ]
    alike.sort(key=lambda call_log: -call_log.count)
    return {f"{call_log.key}/{part}": call_log for call_log in alike[:_MAX_GROUPS]}


def timing_of(
    monitor: Monitor, slices: Sequence[Slice], close_samples: Sequence[CloseSample]
) -> Timing | None:
    shares = shares_of(slices)
    if shares is None:
        return None
    window = list(slices)[-SLICES_IN_A_WINDOW:]
    seconds = sum(each.seconds for each in window)
    groups = groups_of_alike_ranks(monitor, slices)
    local = [monitor.rank, *monitor.channel.shm.peers]
    return Timing(
        shares=shares,
        held=sum(each.held for each in window) / seconds,
        on_the_gpu=sum(each.on_the_gpu for each in window) / seconds,
        collecting=sum(each.collecting for each in window) / seconds,
        spots=_commonest_spots(window, seconds),
        calls={name: _calls_on(each.key, close_samples) for name, each in groups.items()},
        host=min(local),
        ranks_on_the_host=len(local),
    )


def _commonest_spots(slices: Iterable[Slice], seconds: float) -> list[tuple[Spot, float]]:
    shares: dict[Spot, float] = collections.defaultdict(float)
    for each in slices:
        for spot, spent in each.spots.items():
            shares[spot] += spent / seconds
    commonest = sorted(shares, key=shares.__getitem__, reverse=True)[:_MAX_SPOTS]
    return [(spot, round(shares[spot], 4)) for spot in commonest]


def _calls_on(key: str, samples: Sequence[CloseSample]) -> Calls | None:
    """Time a group's calls, apart from the first and the last, which were seen only in part."""
    own = [each for each in samples if each.key == key]
    if not own or own[-1].number - own[0].number < 2:
        return None
    seconds_apart = sum(each.seconds for each in samples) / (own[-1].number - own[0].number)
    waits: dict[int, float] = collections.defaultdict(float)
    for each in own:
        if each.is_waiting:
            waits[each.number] += each.seconds
    numbers = sorted(waits)
    first = own[0].number + 1
    if len(numbers) > _MAX_WAITS:
        first = numbers[-_MAX_WAITS]
    kept = {number: round(waits[number], 4) for number in numbers if number >= first}
    gaps = sorted(each.seconds for each in own if each.is_waiting)
    error = max([CLOSE_LOOK_TICK * 1.5, *gaps[: len(gaps) * 49 // 50]])  # But for a few.
    return Calls(first, own[-1].number - 1, seconds_apart, error, kept)
