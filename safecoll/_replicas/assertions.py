"""Ranks exchange checksums, and anything more only if those show a fault."""

from __future__ import annotations

import collections
import hashlib
from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from safecoll._core.buffers import checksum
from safecoll._core.collectives.general import is_non_member
from safecoll._faults import delivery, site
from safecoll._faults.report import Report, new_id
from safecoll._faults.text import REMEDY_FOR_DIVERGENCE, differing_names, name_ranks
from safecoll._replicas import differences, parts
from safecoll._replicas.parts import Part
from safecoll._torch import groups
from safecoll.functional._agreement import exchange_json
from safecoll.functional._eager import run
from safecoll.functional._group_info import GroupInfo, carrying_device, info_of

_MAX_TWINS = 8


def assert_same(value: object, group: Any, name: object) -> None:
    if is_non_member("assert_same", group):
        return
    info = info_of("assert_same", group)
    found = _parts_of(value, name)
    if info.size == 1:
        return _require_comparable("assert_same", [_refusal(found)], info)
    own, by_mesh = _by_group(found, info)
    # Each gives every member's checksum, and stays on the device.
    meshes = {each: _gather([_total(held, each)], each)[:, 0] for each, held in by_mesh.items()}
    total = _total(own, info)
    has_parted = [(totals != totals[0]).any().to(total.device) for totals in meshes.values()]
    flag = torch.stack(has_parted).any() if has_parted else 0
    rows = _gather([total + _digest_of_forms(found), flag, bool(_refusal(found))], info).tolist()
    if any(is_refused for _, _, is_refused in rows):
        _require_comparable("assert_same", exchange_json(_refusal(found), info), info)
    if any(row != [rows[0][0], 0, 0] for row in rows):
        held = [(by_mesh[each], totals.tolist(), each) for each, totals in meshes.items()]
        compared = {id(part) for part in own}
        whole = [part if id(part) in compared else part._replace(tensor=None) for part in found]
        held.append((whole, [row[0] for row in rows], info))
        listeners = set(info.members())
        told = [each for args in held for each in differences.find(*args, listeners)]
        _explain(told, len(found), name, info)
    return None


def assert_distinct(value: object, group: Any, name: object) -> None:
    if is_non_member("assert_distinct", group):
        return
    info = info_of("assert_distinct", group)
    found = _parts_of(value, name)
    if info.size == 1:
        return _require_comparable("assert_distinct", [_refusal(found)], info)
    rows = _gather(
        [_total(found, info) + _digest_of_forms(found), bool(_refusal(found))], info
    ).tolist()
    if any(is_refused for _, is_refused in rows):
        _require_comparable("assert_distinct", exchange_json(_refusal(found), info), info)
    alike = collections.defaultdict(list)
    for rank, (total, _) in zip(info.members(), rows, strict=True):
        alike[total].append(rank)
    twins = [ranks for ranks in alike.values() if len(ranks) > 1]
    if twins:
        report_id, line = exchange_json([new_id(), str(site.of_caller())], info)[0]
        lines = [
            f"ranks hold the same {name or 'batch'}, at {line}",
            *(f"  {name_ranks(ranks)}" for ranks in twins[:_MAX_TWINS]),
        ]
        if len(twins) > _MAX_TWINS:
            lines.append(f"  and {len(twins) - _MAX_TWINS} more sets of ranks")
        lines.append("Try: give the loader a DistributedSampler, or seed its data by rank.")
        _raise(lines, [rank for ranks in twins for rank in ranks], report_id, info)
    return None


def _parts_of(value: object, name: object) -> list[Part]:
    if name is None or isinstance(name, str):
        return parts.of(value)
    return [Part(" has a name that", f"is {name!r} and not a string", is_refused=True)]


def _by_group(found: list[Part], info: GroupInfo) -> tuple[list[Part], dict[GroupInfo, list[Part]]]:
    """Sort the values into those to compare on the call's own group, and on each other group."""
    own = []
    members = set(info.members())
    by_mesh: dict[GroupInfo, list[Part]] = collections.defaultdict(list)
    for part in found:
        if part.groups is None:
            own.append(part)
        for group in part.groups or ():
            is_own = set(groups.group_ranks(group) or ()) == members
            (own if is_own else by_mesh[info_of("assert_same", group)]).append(part)
    return own, by_mesh


def _total(held: Sequence[Part], info: GroupInfo) -> Tensor:
    tensors = [part.tensor for part in held if part.tensor is not None]
    carrier = carrying_device(info.group, torch.device("cpu"))
    home = next((tensor.device for tensor in tensors if not tensor.is_cpu), carrier)
    total = checksum.combined(checksum.of_each(tensors, home))
    return total.to(carrier)


def _digest_of_forms(found: Sequence[Part]) -> int:
    text = repr([part[:2] for part in found]).encode(errors="backslashreplace")
    return int.from_bytes(hashlib.sha256(text).digest()[:7], "little")


def _gather(numbers: Sequence[Any], info: GroupInfo) -> Tensor:
    """Gather numbers, of which the first is a tensor. Copying the rest would wait for the GPU."""
    like = numbers[0]
    row = [n.long() if isinstance(n, Tensor) else like.new_full((), int(n)) for n in numbers]
    return run("all_gather", torch.stack(row), info, "SUM", 0)


def _refusal(found: Sequence[Part]) -> str | None:
    return next((f"value{part.path} {part.form}" for part in found if part.is_refused), None)


def _require_comparable(call: str, refusals: Sequence[str | None], info: GroupInfo) -> None:
    refusal = next(filter(None, refusals), None)
    if refusal:
        ranks = [r for r, own in zip(info.members(), refusals, strict=True) if own == refusal]
        raise TypeError(
            f"{call}: on {name_ranks(ranks)}, {refusal.rstrip('.')}. Pass modules, optimizers, "
            "tensors and plain values, alone or in dicts, lists, tuples and dataclasses."
        )


def _explain(
    own: list[differences.Difference], total: int, name: object, info: GroupInfo
) -> NoReturn:
    said = exchange_json([new_id(), str(site.of_caller()), differences.summary(own)], info)
    report_id, line, _ = said[0]
    rows, count, suspects = differences.merged([differences.Summary(*own) for _, _, own in said])
    prefix = str(name or "")
    named = [((prefix + path).removeprefix(".") or "the value", text) for path, text, _ in rows]
    lines = [
        f"ranks hold different values of {name or 'what assert_same was given'}, at {line}",
        *differing_names(named, count, total),
        REMEDY_FOR_DIVERGENCE,
    ]
    _raise(lines, suspects, report_id, info)


def _raise(lines: list[str], suspects: Sequence[int], report_id: str, info: GroupInfo) -> NoReturn:
    members = [(rank, rank) for rank in info.members()]
    report = Report(
        "divergence",
        "\n".join(lines),
        members,
        tuple(sorted(suspects)),
        is_fatal=True,
        id=report_id,
    )
    delivery.hand_over(report)
    raise report.error()
