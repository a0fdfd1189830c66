"""A job that does not get past `init_process_group`."""

from __future__ import annotations

import collections
import ipaddress
import socket
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from safecoll._checks import devices
from safecoll._checks.devices import RankGpus
from safecoll._faults.ranges import to_ranges
from safecoll._faults.report import EVERY_GROUP, RankEntry, RankInfo, Report, new_id
from safecoll._faults.text import minority_of, name_ranks, table

_MAX_PROCESSES = 8


class Process(NamedTuple):
    """A process that has registered itself as one of the job's ranks."""

    rank: int
    size: int
    host: str
    pid: int
    device: str
    torch: str
    # It differs for each start of each process.
    token: str
    # Equal for processes that have been restarted, and have started a group, equally often.
    attempt: str
    line: str
    # By the wall clock: when it began this start, and when it loaded the checks.
    started_at: float = 0.0
    loaded_at: float = 0.0
    # Whether it has called `init_process_group` before, and whether it did so on this very store.
    has_started_before: bool = False
    reuses_the_store: bool = False
    may_use_gloo: bool = False
    # In an answer: its network, and whether Gloo gives its peers a loopback address.
    network: str = ""
    offers_loopback: bool = False
    # In an answer: whether its `init_process_group` has returned, or else for how long it has run.
    is_through: bool = False
    seconds: float = 0.0
    gpus: RankGpus = RankGpus()

    @property
    def state(self) -> str:
        if self.is_through:
            return "has started its group"
        return f"waits in init_process_group at {self.line}"

    def is_an_earlier_start_of(self, other: Process) -> bool:
        return self.token != other.token and (self.host, self.pid) == (other.host, other.pid)

    def contradicts(self, other: Process) -> bool:
        is_another = self.token != other.token and self.attempt == other.attempt
        return is_another and (self.rank == other.rank or self.size != other.size)


def mismatch_among(own: Process, present: Sequence[Process]) -> Report | None:
    """Report twin ranks or different world sizes among processes that are starting together."""
    present = sorted(each for each in present if each.attempt == own.attempt)
    takers = collections.Counter(each.rank for each in present)
    twins = [each for each in present if takers[each.rank] > 1]
    if twins:
        suspects = tuple(sorted({each.rank for each in twins}))
        lines = [
            f"several processes have registered as {name_ranks(suspects)}",
            *_rows(twins),
            "Try: give each process its own RANK, and each job its own MASTER_PORT.",
        ]
    elif len({each.size for each in present}) > 1:
        suspects = minority_of({each.rank: each.size for each in present})
        lines = [
            "ranks disagree on the world size",
            *_rows(sorted(present, key=lambda each: each.rank not in suspects)),
            "Try: start every rank with the same WORLD_SIZE, or the same options of the launcher.",
        ]
    else:
        return None
    report = Report("mismatch", "\n".join(lines), [], suspects, is_fatal=True, keys=(EVERY_GROUP,))
    return _completed(report, present)


def _rows(processes: Sequence[Process]) -> list[str]:
    rows = [
        f"  rank {each.rank} of {each.size} is pid {each.pid} on {each.host}"
        for each in processes[:_MAX_PROCESSES]
    ]
    if len(processes) > len(rows):
        rows.append(f"  and {len(processes) - len(rows)} more")
    return rows


def shared_gpus_among(present: Sequence[Process]) -> Report | None:
    report = devices.report_on({each.rank: each.gpus for each in present})
    if report is None:
        return None
    return _completed(report, present)


def failure_among(own: Process, present: Sequence[Process]) -> Report | None:
    """Torch has raised an error on the rank `own`. There is a report if its cause is known."""
    cause = _why_unconnected(present)
    if not cause:
        return None
    lines = [f"init_process_group has failed on rank {own.rank}, at {own.line}.", *cause]
    return _completed(Report("failure", "\n".join(lines), []), present)


def _why_unconnected(present: Sequence[Process]) -> list[str]:
    """A cause and its remedy, or nothing if the ranks' records show none."""
    looping = [each.rank for each in present if each.offers_loopback]
    if looping and len({each.network for each in present}) > 1:
        return [
            f"On {name_ranks(looping)}, Gloo offers its peers a loopback address, which other "
            "hosts cannot reach.",
            "Try: set GLOO_SOCKET_IFNAME to the network interface that connects the hosts.",
        ]
    if any(each.reuses_the_store for each in present):
        return [
            "An earlier process group used this same store, and its addresses are still there. A "
            "rank that reads one of those cannot connect.",
            "Try: keep the first group, or give each start its own keys with "
            "init_process_group(store=PrefixStore(name, store), rank=..., world_size=...).",
        ]
    return []


def absence_among(
    own: Process,
    present: Sequence[Process],
    fail_after: float,
    variables: Mapping[str, str],
    gone: Collection[int] = (),
) -> Report:
    """Report who is missing. `gone` are the ranks that have registered, and no longer answer."""
    silent = sorted(set(range(own.size)) - {each.rank for each in present})
    absent = [rank for rank in silent if rank not in gone]
    lines = [f"ranks have been waiting in init_process_group for over {int(own.seconds)} s."]
    if gone:
        lines.append(f"Registered, but failed or ended since: {name_ranks(gone)}")
    if absent:
        lines.append(f"Not registered: {name_ranks(absent)} of {own.size}")
    if not silent:
        lines.append("All have registered, so the backend cannot connect them.")
    lines += ["Registered:", *table({each.rank: _cells(each) for each in present})]
    if absent and len(present) == 1 and _is_a_lone_slurm_task(variables):
        lines.append("Try: start the program with srun. By itself, sbatch runs only one task.")
    elif absent:
        lines.append("Try: read those ranks' logs. One that does not use safecoll never registers.")
    elif cause := _why_unconnected(present):
        lines += cause
    elif gone:
        lines.append("Try: read those ranks' logs.")
    else:
        lines.append("Try: set GLOO_SOCKET_IFNAME or NCCL_SOCKET_IFNAME, and open the firewall.")
    return _completed(_stall(lines, own, tuple(silent), fail_after), present)


def _cells(process: Process) -> tuple[str, ...]:
    return f"on {process.host}", f"torch {process.torch}", process.line


def _is_a_lone_slurm_task(variables: Mapping[str, str]) -> bool:
    step = variables.get("SLURM_STEP_ID", "").strip()
    is_in_a_step = step.isdigit() and int(step) < 2**31  # Other steps have huge or negative ids.
    return "SLURM_JOB_ID" in variables and not is_in_a_step


def unreachable_store(
    own: Process,
    address: tuple[str, int],
    failure: BaseException,
    fail_after: float,
    variables: Mapping[str, str],
) -> Report:
    host, port = address
    if isinstance(failure, socket.gaierror):
        outcome = "there is no such name"
        remedy = "set MASTER_ADDR to a name or an address that every host knows."
    elif isinstance(failure, ConnectionRefusedError):
        outcome = "the connection is refused"
        remedy = "see that rank 0 has started, with the same MASTER_ADDR and MASTER_PORT."
    else:
        outcome = "there is no answer"
        remedy = "see that the address is rank 0's, and that no firewall is in between."
    if _is_loopback(host) and _has_several_hosts(own, variables):
        outcome += ". That address is this host's own, and the job has several hosts"
        remedy = "set MASTER_ADDR to an address of rank 0's host."
    elif own.rank and _is_a_lone_slurm_task(variables):
        remedy = "start the program with srun. By itself, sbatch runs only one task."
    lines = [
        f"rank {own.rank} has tried for over {int(own.seconds)} s to reach the store at "
        f"{host}:{port}, and {outcome}.",
        f"It is pid {own.pid} on {own.host}, at {own.line}.",
        f"Try: {remedy}",
    ]
    return _completed(_stall(lines, own, (), fail_after), [own])


def lost_store(own: Process, address: tuple[str, int], fail_after: float) -> Report:
    host, port = address
    lines = [
        f"rank {own.rank} has been in init_process_group for over {int(own.seconds)} s. It reached "
        f"the store at {host}:{port}, which has closed or stopped answering since.",
        f"It is pid {own.pid} on {own.host}, at {own.line}.",
        "Try: read the log of rank 0, or of the launcher that serves the store.",
    ]
    return _completed(_stall(lines, own, (), fail_after), [own])


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def _has_several_hosts(own: Process, variables: Mapping[str, str]) -> bool:
    local = [variables.get(name, "") for name in ("LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE")]
    hosts = variables.get("SLURM_STEP_NUM_NODES", "")
    is_a_part = any(each.isdigit() and int(each) < own.size for each in local)
    return is_a_part or (hosts.isdigit() and int(hosts) > 1)


def _stall(lines: list[str], own: Process, suspects: tuple[int, ...], fail_after: float) -> Report:
    if own.seconds < fail_after:
        return Report("stall", "\n".join([*lines, "This is only a warning."]), [], suspects)
    ending = f"That is longer than fail_after ({fail_after:g} s), so the job stops."
    text = "\n".join([*lines, ending])
    return Report("stall", text, [], suspects, is_fatal=True, keys=(EVERY_GROUP,))


def _completed(report: Report, present: Sequence[Process]) -> Report:
    by_rank = {each.rank: each for each in present}

    def entry_of(rank: int) -> RankEntry:
        process = by_rank.get(rank)
        if process is None:
            return RankEntry(rank, "does not answer", RankInfo())
        return RankEntry(rank, process.state, RankInfo(process.host, process.pid))

    entries = report.with_ranks(by_rank, entry_of).entries
    return report._replace(id=new_id(), ranks=to_ranges(sorted(by_rank)), entries=entries)
