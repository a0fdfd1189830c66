"""Tensors with given values in awkward memory, surrounded by guard bytes."""

import torch

GUARD = 0x01  # A valid byte for bool too.
WRITABLE_LAYOUTS = (
    "plain",
    "offset",
    "stepped",
    "padded",
    "permuted",
    "channels_last",
    "neg",
    "conj",
    "parameter",
    "inference",
)


def raw(tensor):
    """The values as bytes, for exact comparison in any dtype."""
    tensor = tensor.detach().resolve_conj().resolve_neg()
    return torch.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor).view(-1).view(torch.uint8)


def _strides(shape, layout, rng):
    order = list(range(len(shape)))
    if layout in ("permuted", "neg", "conj", "parameter", "inference") and rng.random() < 0.7:
        rng.shuffle(order)
    elif layout == "channels_last" and len(shape) == 4:
        order = [0, 2, 3, 1]
    strides, step = [0] * len(shape), rng.choice([2, 3]) if layout == "stepped" else 1
    for dimension in reversed(order):
        strides[dimension] = step
        step *= max(shape[dimension], 1) + (layout == "padded")
    return strides, step


class View:
    """`tensor` holds `values` in the layout asked for, inside a larger block of memory.

    It is filled and checked through a twin on the CPU, so that a device only ever copies bytes.
    """

    def __init__(self, values, layout, rng, device="cpu"):
        self.layout, shape, width = layout, values.shape, values.element_size()
        strides, span = _strides(shape, layout, rng)
        offset = 0 if layout == "plain" else 3
        is_negatable = values.is_complex() or values.dtype in _NEGATABLE

        def view_of(memory):
            tensor = memory.view(values.dtype).as_strided(shape, strides, offset)
            if layout == "conj":
                return tensor.conj()
            return torch._neg_view(tensor) if layout == "neg" and is_negatable else tensor

        self.twin_memory = torch.full(((offset + span + 3) * width,), GUARD, dtype=torch.uint8)
        self.twin = view_of(self.twin_memory).copy_(values)
        with torch.inference_mode(layout == "inference"):
            self.memory = self.twin_memory.to(device, copy=True)
            self.tensor = view_of(self.memory)
        if layout == "parameter" and is_negatable:
            self.tensor = torch.nn.Parameter(self.tensor)
        self.before = self.twin_memory.clone()
        self.outside = torch.ones(offset + span + 3, width, dtype=torch.bool)
        self.outside.as_strided(
            (*shape, width), (*(s * width for s in strides), 1), offset * width
        )[...] = False

    def assert_untouched(self):
        assert torch.equal(self.memory.cpu(), self.before), f"a {self.layout} input was changed"

    def assert_holds(self, expected, exact=True, scale=0):
        """If not `exact`, allow rounding at the size of the result, and at that of `scale`."""
        assert self.tensor.grad_fn is None, "autograd saw the call"
        self.twin_memory.copy_(self.memory)
        assert (self.twin_memory[self.outside.view(-1)] == GUARD).all(), "wrote outside the view"
        expected, got = expected.reshape(self.twin.shape), self.twin
        if not (got.is_floating_point() or got.is_complex()):
            assert torch.equal(raw(got), raw(expected)), f"{got} is not {expected}"
            return
        tolerance = 0 if exact else 2 * torch.finfo(got.dtype).eps
        got, expected = (t.resolve_conj().resolve_neg().to(torch.cdouble) for t in (got, expected))
        torch.testing.assert_close(got, expected, rtol=tolerance, atol=tolerance * scale)


_NEGATABLE = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
