"""Finds the ranks that a job waits for, from how each spends its time.

Ranks that share collectives take equally long for a step, so the one that waits least sets the
pace. That follows a delay through groups: a slow rank's partner waits for it, and is not slow.
No clock is compared with another. Times are shares of a rank's own, unless they are in seconds.
"""

import collections
import itertools
from collections.abc import Iterable, Mapping, Sequence
from statistics import fmean, median_high, median_low
from typing import NamedTuple

THRESHOLD = 0.1
# A window is `slow_after`. The first and last pair of slices may have only a little of a delay, so
# it takes this many to show that one has lasted a whole window.
SLICES_IN_A_WINDOW = 8
SLICES = 11
# A difference in the time at one line that is smaller than this may be chance.
_NOISE = 0.02
# Beside the slowest rank, those are named that have this part of its lead.
_NEARLY = 0.6
_LEAST_DELAYS = 6


class Spot(NamedTuple):
    """A place in the program, ever more exactly."""

    function: str
    line: str
    # With the line of the package that it has called, if any.
    detail: str
    is_loading: bool


class Shares(NamedTuple):
    """The parts of each slice of time that a rank spent waiting and working, the oldest first.

    The rest goes to waits by design, and to compiling.
    """

    waiting: list[float]
    working: list[float]


class Calls(NamedTuple):
    """A rank's waits on one group, during a close look."""

    first: int
    last: int
    seconds_apart: float
    # In seconds, by how much a wait may be off. It grows on a machine that is overloaded.
    error: float
    # In seconds, by number. It did not wait for those that are left out.
    waits: dict[int, float]


class Timing(NamedTuple):
    """How one rank has spent its time. Its single shares are of the last window."""

    shares: Shares
    # Its thread is `held` by a call or by the GPU.
    held: float
    on_the_gpu: float
    collecting: float
    spots: list[tuple[Spot, float]]
    # Ranks do the same work if they have one of these in common. Each stands for a group.
    calls: dict[str, Calls | None]
    # The lowest rank of its host, and how many that has.
    host: int
    ranks_on_the_host: int


class Delay(NamedTuple):
    """A call that some rank came late to. Lateness is how much less a rank waited than most."""

    lateness: dict[int, float]
    # What it cost a rank on average, in seconds.
    cost: float

    def is_due_to(self, rank: int) -> bool:
        return self.lateness.get(rank, 0) > _NEARLY * max(self.lateness.values())


class Slowness(NamedTuple):
    """A finding. With no suspects the work is uneven."""

    share: float
    suspects: tuple[int, ...]
    # The ranks that they are compared with.
    others: tuple[int, ...]


def is_lasting(shares: Sequence[float]) -> bool:
    """Whether they reach the threshold, and not just through one burst such as a checkpoint."""
    mean = fmean(shares)
    least = min(map(fmean, itertools.pairwise(shares)))
    return mean >= THRESHOLD and least >= max(THRESHOLD / 2, mean / 3)


def of_the_window(shares: Sequence[float]) -> float:
    return fmean(shares[-SLICES_IN_A_WINDOW:])


def leads_of(own: Shares, usual: Shares) -> list[float]:
    """Return the part of each slice in which a rank works while the others wait."""
    waits_less = [theirs - ours for theirs, ours in zip(usual.waiting, own.waiting, strict=True)]
    works_more = [ours - theirs for theirs, ours in zip(usual.working, own.working, strict=True)]
    return list(map(min, waits_less, works_more))


def teams_of(answers: Mapping[int, Timing]) -> list[dict[int, Timing]]:
    """The sets of ranks that do the same work, and so can be compared."""
    teams: list[tuple[set[str], dict[int, Timing]]] = []
    for rank, timing in answers.items():
        keys = set(timing.calls)
        team = {rank: timing}
        for known in [each for each in teams if each[0] & keys]:
            teams.remove(known)
            keys |= known[0]
            team |= known[1]
        teams.append((keys, team))
    return [team for _, team in teams if len(team) > 1]


# A rank that is slow


def find_slow_ranks(team: Mapping[int, Timing]) -> Slowness | None:
    usual = _usual_shares(team.values())
    series = {rank: leads_of(each.shares, usual) for rank, each in team.items()}
    leads = {rank: of_the_window(each) for rank, each in series.items() if is_lasting(each)}
    if not leads:
        return None
    slowest = max(leads, key=leads.__getitem__)
    nearly = _NEARLY * leads[slowest]
    # One that narrowly fails to last may be as slow, and on the same host.
    suspects = sorted(r for r, each in series.items() if of_the_window(each) >= nearly)
    others = sorted(team.keys() - suspects)
    if not others:
        return None
    peers = [team[rank] for rank in others]
    share = min(leads[slowest], _explained(team[slowest], peers, leads[slowest]))
    if share < THRESHOLD:
        return None
    return Slowness(share, tuple(suspects), tuple(others))


def has_caught_up(team: Mapping[int, Timing], suspects: Iterable[int]) -> bool:
    usual = _usual_shares(team.values())
    leads = [leads_of(team[rank].shares, usual) for rank in suspects if rank in team]
    return bool(leads) and all(map(_has_faded, leads))


def _has_faded(shares: Sequence[float]) -> bool:
    return fmean(shares[-SLICES_IN_A_WINDOW // 2 :]) < THRESHOLD / 2


def _usual_shares(timings: Iterable[Timing]) -> Shares:
    """Half of the ranks may be slow, as one host of two is."""
    all_shares = [each.shares for each in timings]
    waiting = zip(*(each.waiting for each in all_shares), strict=True)
    working = zip(*(each.working for each in all_shares), strict=True)
    return Shares(list(map(median_high, waiting)), list(map(median_low, working)))


def _explained(own: Timing, peers: Sequence[Timing], lead: float) -> float:
    """How much of a lead can have cost the job time.

    Where hosts set the pace and never wait, their GPUs idle anyway, perhaps in a call.
    """
    differences = sums_by_line(excess_by_spot(own, peers))
    more = sum(each for each in differences if each > _NOISE)
    less = -sum(each for each in differences if each < -_NOISE)
    held = fmean(each.held for each in peers) - own.held
    return max(more, less, held, excess_on_the_gpu(own, peers, lead))


def excess_on_the_gpu(own: Timing, peers: Sequence[Timing], lead: float) -> float:
    if not _is_held_up(own, lead):
        return 0.0
    return own.on_the_gpu - fmean(each.on_the_gpu for each in peers)


def _is_held_up(timing: Timing, share: float) -> bool:
    """A host that is far ahead of its GPU is blocked in launches, which its stack does not show."""
    return timing.held >= share / 2 or timing.on_the_gpu >= 1 / 2


def excess_by_spot(own: Timing, peers: Sequence[Timing]) -> dict[Spot, float]:
    """How much more of its time a rank spends at each place than its peers do."""
    excess: dict[Spot, float] = collections.defaultdict(float)
    for spot, share in own.spots:
        excess[spot] += share
    for peer in peers:
        for spot, share in peer.spots:
            excess[spot] -= share / len(peers)
    return excess


def sums_by_line(by_spot: Mapping[Spot, float]) -> list[float]:
    by_line: dict[str, float] = collections.defaultdict(float)
    for spot, excess in by_spot.items():
        by_line[spot.line] += excess
    return list(by_line.values())


# Uneven work


def may_be_uneven(team: Mapping[int, Timing]) -> bool:
    """Whether all ranks wait a lot. Only a close look tells uneven work from a slow network."""
    # A rank that is late from a meant wait, or from compiling, does not have more work.
    remainders = [
        1 - fmean(each.shares.waiting) - fmean(each.shares.working) for each in team.values()
    ]
    return max(remainders) < THRESHOLD / 2 and is_lasting(_mean_waiting(team))


def find_unevenness(team: Mapping[int, Timing]) -> Slowness | None:
    if not may_be_uneven(team):
        return None
    share = max((_unevenness_on(key, team) for key in keys_in(team)), default=0.0)
    is_felt = all(_is_held_up(each, share) for each in team.values())
    if share < THRESHOLD or not is_felt:
        return None
    return Slowness(min(share, of_the_window(_mean_waiting(team))), (), tuple(sorted(team)))


def has_evened_out(team: Mapping[int, Timing]) -> bool:
    if _has_faded(_mean_waiting(team)):
        return True
    parts = [_costs_by_part(key, team, delays_on(key, team)) for key in keys_in(team)]
    latest = [each[-1] for each in parts if each]  # There are none without a close look.
    return bool(latest) and max(latest) < THRESHOLD / 2


def _mean_waiting(team: Mapping[int, Timing]) -> list[float]:
    return list(map(fmean, zip(*(each.shares.waiting for each in team.values()), strict=True)))


def _unevenness_on(key: str, team: Mapping[int, Timing]) -> float:
    by_number = delays_on(key, team)
    costs = _costs_by_part(key, team, by_number)
    delays = by_number.values()
    if len(delays) < _LEAST_DELAYS or not is_lasting(costs) or min(costs) < THRESHOLD / 2:
        return 0.0
    whole = sum(max(each.lateness.values()) for each in delays)
    most = max(sum(each.lateness.get(rank, 0) for each in delays) for rank in team)
    if most > 3 / 4 * whole:  # One rank is behind most of it, and may yet be found slow.
        return 0.0
    return fmean(costs)


def _costs_by_part(
    key: str, team: Mapping[int, Timing], delays: Mapping[int, Delay]
) -> list[float]:
    """The share of the time that late ranks cost, in each third of a close look."""
    numbers, by_rank = _seen_by_all(key, team)
    length = len(numbers) // 3
    if not length:
        return []
    seconds = length * fmean(each.seconds_apart for each in by_rank.values())
    parts = [numbers[start : start + length] for start in range(0, 3 * length, length)]
    return [sum(d.cost for n, d in delays.items() if n in part) / seconds for part in parts]


# Single calls


def keys_in(team: Mapping[int, Timing]) -> set[str]:
    return {key for each in team.values() for key in each.calls}


def delays_on(key: str, team: Mapping[int, Timing]) -> dict[int, Delay]:
    """Return the delayed calls by number. Ranks leave a call together, so the last waits least."""
    numbers, by_rank = _seen_by_all(key, team)
    waited_for = {number for each in by_rank.values() for number in each.waits if number in numbers}
    noticeable = 2 * max((each.error for each in by_rank.values()), default=0)
    delays = {}
    for number in waited_for:
        waits = {rank: each.waits.get(number, 0.0) for rank, each in by_rank.items()}
        usual = median_high(waits.values())
        least = min(waits.values())
        if usual - least > noticeable:
            lateness = {rank: usual - wait for rank, wait in waits.items()}
            delays[number] = Delay(lateness, fmean(waits.values()) - least)
    return delays


def _seen_by_all(key: str, team: Mapping[int, Timing]) -> tuple[range, dict[int, Calls]]:
    found = {rank: each.calls.get(key) for rank, each in team.items()}
    by_rank = {rank: calls for rank, calls in found.items() if calls}
    if len(by_rank) < 2:
        return range(0), {}
    first = max(each.first for each in by_rank.values())
    last = min(each.last for each in by_rank.values())
    return range(first, last + 1), by_rank
