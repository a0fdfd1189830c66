"""How a report shows a call."""

from __future__ import annotations

from collections.abc import Sequence

from safecoll._checks.record.fingerprint import Fingerprint
from safecoll._faults.site import Where

REMEDY_FOR_UNUSED = "give DDP find_unused_parameters=True, or use every parameter on every rank."
_MAX_PARAMETERS = 6
_CALLS_ON_OBJECTS = ("_object", "_object_list")


def as_users_see_it(call: Fingerprint, members: Sequence[int]) -> Fingerprint:
    """With its root as a global rank."""
    if call.root is None or not 0 <= call.root < len(members):
        return call
    return call._replace(root=members[call.root])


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
