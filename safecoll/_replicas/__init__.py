"""Assertions that ranks hold the same value, or different ones. Their code loads on first use."""

from __future__ import annotations

from safecoll._core.collectives.call import Group
from safecoll._torch.compiler import is_compiling, run_eagerly, run_uncompiled_after_graph_break


@run_uncompiled_after_graph_break
def assert_same(value: object, group: Group = None, *, name: str | None = None) -> None:
    """Check that every rank holds the same value, bit for bit. All of them must call it.

    Args:
        value: a module (its parameters), an optimizer, a tensor, a plain value, or any nesting of
            them. A DTensor is compared along the replicated dimensions of its mesh.
        group: the ranks to compare; by default all. With no process group it passes.
        name: what the report calls the value.

    Raises:
        DivergenceError: on every rank, if they differ. The group stays usable.
        TypeError: on every rank, if a part of one rank's value cannot be compared.

    Examples:
        >>> dist.assert_same({"lr": 0.1, "weights": torch.ones(3)}, name="settings")
    """
    if is_compiling():
        return run_eagerly(assert_same, value, group, name=name)  # type: ignore[no-any-return]
    from safecoll._replicas import assertions

    return assertions.assert_same(value, group, name)


@run_uncompiled_after_graph_break
def assert_distinct(batch: object, group: Group = None, *, name: str | None = None) -> None:
    """Check that no two ranks hold the same whole value, as with a forgotten sampler or seed.

    Args:
        batch: anything that `assert_same` takes.
        group: the ranks to compare; by default all. With no process group it passes.
        name: what the report calls the value.

    Raises:
        DivergenceError: on every rank, if two are the same. The group stays usable.
        TypeError: on every rank, if a part of one rank's value cannot be compared.

    Examples:
        >>> dist.assert_distinct(torch.arange(4) + 4 * rank)
    """
    if is_compiling():
        return run_eagerly(assert_distinct, batch, group, name=name)  # type: ignore[no-any-return]
    from safecoll._replicas import assertions

    return assertions.assert_distinct(batch, group, name)
