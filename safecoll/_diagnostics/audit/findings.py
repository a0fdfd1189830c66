"""Reports each hazardous line once, and sums them up when the process ends."""

import collections
import contextlib
import functools
import os
import sys
from collections.abc import Callable
from types import FrameType

from safecoll._core import collectives
from safecoll._core.collectives.call import Call
from safecoll._core.observer import Description
from safecoll._core.signals import is_interruption
from safecoll._diagnostics.audit.mistakes import mistake_of
from safecoll._diagnostics.audit.rules import Hazard, hazard_of
from safecoll._faults import delivery, exiting, site
from safecoll._faults.logs import Warnings, say
from safecoll._faults.report import Report, new_id
from safecoll._faults.text import aligned
from safecoll._torch import c10d, owners, stores
from safecoll._torch.changes import patched

# By line and outcome.
_counts: collections.Counter[tuple[str, str]] = collections.Counter()
# Those that this rank lists at the end.
_listed: set[tuple[str, str]] = set()
_warnings = Warnings()


def inspect(call: Call, description: Description) -> Callable[[], None] | None:
    """The `Call.inspector` of the audit. What it returns is called once the call is sent."""
    try:
        return _inspect(call, description)
    except Exception as error:
        if is_interruption(error):
            raise
        _warnings.internal_error("audit", error)
        return None


def _inspect(call: Call, description: Description) -> Callable[[], None] | None:
    rank = c10d.get_rank()
    if rank == 0:
        exiting.at_the_end(_sum_up)
    caller = _caller_of_a_drop_in_call()
    if caller is None or not description.tensors:
        return None
    hazard = mistake_of(call, description, caller) or hazard_of(call, description)
    if hazard is None:
        return None
    line = site.of_caller().text().line
    _counts[line, hazard.outcome] += 1
    if _counts[line, hazard.outcome] > 1:
        return None
    report = functools.partial(_report, rank, line, _described(call, description), hazard)
    if rank:  # By the end of the call, rank 0 has usually claimed a line that it shares.
        return report
    report()
    return None


def _caller_of_a_drop_in_call() -> FrameType | None:
    """Return the caller's frame, unless the call comes from a helper that torch does not have."""
    entry = sys._getframe()
    while entry.f_back and owners.owner_of(entry.f_back.f_code.co_filename) == "safecoll":
        entry = entry.f_back
    is_a_collective = entry.f_globals["__package__"] == collectives.__name__
    return entry.f_back if is_a_collective or id(entry.f_code) in patched else None


def _described(call: Call, description: Description) -> str:
    tensor = description.tensors[0]
    dtype = str(tensor.dtype).removeprefix("torch.")
    return f"{call.name} {dtype}{list(tensor.shape)} {description.op or ''}".rstrip()


def _report(rank: int, line: str, call: str, hazard: Hazard) -> None:
    own_id = new_id()
    shared_id = _claim(f"{line}/{hazard.outcome}", own_id)
    text = f"at {line}, {hazard.outcome}\n  {call} {hazard.reason}\n{hazard.advice}"
    report = Report("hazard", text, [(rank, rank)], (rank,), id=shared_id)
    delivery.hand_over(report)
    if shared_id == own_id:
        delivery.announce(report)
    if shared_id == own_id or rank == 0:
        _listed.add((line, hazard.outcome))
        exiting.at_the_end(_sum_up)


def _claim(finding: str, own_id: str) -> str:
    """The id of the first rank's report. If the store fails, ranks only repeat each other."""
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    with contextlib.suppress(RuntimeError):
        store = stores.default_store()
        first: bytes = store.compare_set(f"safecoll/audit/{attempt}/{finding}", "", own_id)
        return first.decode()
    return own_id


def _sum_up() -> None:
    delivery.finish()
    rows = [
        (line, f"{count:,}", outcome)
        for (line, outcome), count in _counts.most_common()
        if (line, outcome) in _listed
    ]
    if not rows:
        say("rank 0 found no line that behaves differently on plain torch.", label="audit")
        return
    table = aligned([("line", "calls", "outcome"), *rows], is_headed=True)
    say("\n  ".join(["these lines need a look.", *table]), label="audit")
