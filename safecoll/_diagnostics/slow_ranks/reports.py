"""The reports of a job that is slowed, and of one that no longer is."""

import collections
from collections.abc import Callable, Mapping, Sequence
from statistics import fmean

from safecoll._checks.exchange.evidence import Evidence
from safecoll._diagnostics.slow_ranks import detector
from safecoll._diagnostics.slow_ranks.detector import Slowness, Spot, Timing
from safecoll._faults.ranges import Ranges
from safecoll._faults.report import Report
from safecoll._faults.text import name_ranks, table

_MAX_ROWS = 4


def of_slowness(
    found: Slowness, answers: Mapping[int, Timing], evidence: Evidence, window: float, job: Ranges
) -> Report:
    team = {rank: answers[rank] for rank in (*found.suspects, *found.others)}
    effect = f"slowed the job by {found.share:.0%} over the last {_duration(window)}"
    if not found.suspects:
        return Report("slow_rank", "\n".join(_about_unevenness(effect, team)), job)
    peers = [team[rank] for rank in found.others]
    shown = found.suspects[:_MAX_ROWS]
    rows = {
        rank: (_lateness_of(rank, team, peers), _place_of(team[rank], peers, found.share))
        for rank in shown
    }
    lines = [f"{_subject(found.suspects, team, evidence)} {effect}", *table(rows)]
    if len(found.suspects) > len(shown):
        lines.append(f"  and {name_ranks(found.suspects[_MAX_ROWS:])}")
    return Report("slow_rank", "\n".join(lines), job, found.suspects)


def of_its_end(suspects: Sequence[int], job: Ranges) -> Report:
    if not suspects:
        text = "the slowdown has ended: the work is even again"
    else:
        verb = "keeps" if len(suspects) == 1 else "keep"
        text = f"the slowdown has ended: {name_ranks(suspects)} {verb} up again"
    return Report("slow_rank_ended", text, job)


def _subject(suspects: Sequence[int], team: Mapping[int, Timing], evidence: Evidence) -> str:
    if len(suspects) == 1:
        return f"{name_ranks(suspects)} has"
    first = team[suspects[0]]
    is_one_host = all(team[rank].host == first.host for rank in suspects)
    if is_one_host and len(suspects) == first.ranks_on_the_host:
        host = evidence.of(suspects[0]).info.host
        return f"the whole host {host}, with {name_ranks(suspects)}, has"
    return f"{name_ranks(suspects)} have"


def _lateness_of(rank: int, team: Mapping[int, Timing], peers: Sequence[Timing]) -> str:
    delays = [delay for key in team[rank].calls for delay in detector.delays_on(key, team).values()]
    own = [each.lateness[rank] for each in delays if each.is_due_to(rank)]
    if own:
        share = len(own) / len(delays)
        lateness = _duration(fmean(own))
        return f"arrives last at {share:.0%} of the calls that are held up, {lateness} late"
    # It is late by too little at each call, or too seldom, for the close look to have seen it.
    usual = fmean(detector.of_the_window(each.shares.waiting) for each in peers)
    waiting = detector.of_the_window(team[rank].shares.waiting)
    return f"waits {waiting:.0%} of the time, and the others {usual:.0%}"


def _place_of(own: Timing, peers: Sequence[Timing], share: float) -> str:
    """Say where a rank spends the time that its peers do not."""
    # These two come first, since their time is also found at the lines that they hold up.
    if own.collecting - fmean(each.collecting for each in peers) >= share / 2:
        return "mostly in the garbage collector"
    if detector.excess_on_the_gpu(own, peers, share) >= share / 2:
        return "mostly on its GPU"
    place, excess = _likeliest(detector.excess_by_spot(own, peers))
    if excess >= share / 2:
        return f"mostly {place}"
    if excess >= share / 4:
        return f"partly {place}"
    return "at no one line, so its CPU may be slow or shared"


def _likeliest(by_spot: Mapping[Spot, float]) -> tuple[str, float]:
    """The worst line of the worst function, and the excess of that function."""
    if not by_spot:
        return "", 0.0
    in_function, excess = _worst(by_spot, lambda spot: spot.function)
    at_line, excess_at_line = _worst(in_function, lambda spot: (spot.line, spot.is_loading))
    spot = max(at_line, key=at_line.__getitem__)
    if spot.is_loading:
        return f"waiting for a DataLoader at {spot.line}", excess
    return f"at {spot.detail if at_line[spot] >= excess_at_line / 2 else spot.line}", excess


def _worst(
    by_spot: Mapping[Spot, float], part_of: Callable[[Spot], object]
) -> tuple[dict[Spot, float], float]:
    parts: dict[object, dict[Spot, float]] = collections.defaultdict(dict)
    for spot, excess in by_spot.items():
        parts[part_of(spot)][spot] = excess
    totals = [(part, _total(part)) for part in parts.values()]
    return max(totals, key=lambda each: each[1])


def _total(part: Mapping[Spot, float]) -> float:
    """A line at which peers wait unseen does not make up for another in its function."""
    return sum(max(each, 0) for each in detector.sums_by_line(part))


def _about_unevenness(effect: str, team: Mapping[int, Timing]) -> list[str]:
    delays = [
        delay for key in detector.keys_in(team) for delay in detector.delays_on(key, team).values()
    ]
    lateness = fmean(max(each.lateness.values()) for each in delays)
    lines = [
        f"uneven work has {effect}",
        f"The last to arrive keeps changing, and is {_duration(lateness)} late on average. "
        "No rank is to blame.",
    ]
    collecting = fmean(each.collecting for each in team.values())
    waiting = fmean(fmean(each.shares.waiting) for each in team.values())
    if collecting * (len(team) - 1) < waiting / 2:  # All wait for each rank's collection.
        return [*lines, "Try: give the ranks batches of equal cost, by sorting or packing them."]
    return [
        *lines,
        f"Each spends {collecting:.0%} of its time in the garbage collector.",
        "Try: gc.disable(), and gc.collect() at the same steps on every rank.",
    ]


def _duration(seconds: float) -> str:
    if seconds < 1:
        return f"{seconds * 1000:.0f} ms"
    if seconds < 120:
        return f"{round(seconds, 1):g} s"
    return f"{seconds / 60:.0f} min"
