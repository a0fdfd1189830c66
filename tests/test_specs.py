"""What is remembered of one tensor must never be taken for true of another of its shape."""

import contextlib
import itertools

import pytest
import torch
import torch.distributed as torch_dist

import safecoll as dist
from safecoll._core.buffers import specs
from safecoll._torch import features
from tests.ranks import on_ranks

KEYS = torch._C.DispatchKey


def hiding(*keys):
    """As the dispatcher does around a subclass's `__torch_dispatch__`."""
    hidden = torch._C.DispatchKeySet(KEYS.AutogradFunctionality)
    for key in keys:
        hidden = hidden | torch._C.DispatchKeySet(key)
    return torch._C._ExcludeDispatchKeyGuard(hidden)


STATES = [
    contextlib.nullcontext,
    torch.no_grad,
    torch.inference_mode,
    lambda: torch.autocast("cpu"),
    hiding,
    lambda: hiding(KEYS.ADInplaceOrView),
    lambda: hiding(KEYS.ADInplaceOrView, KEYS.Negative, KEYS.Conjugate),
]


def look_alikes():
    plain = torch.ones(2, 2)
    with torch.inference_mode():
        inference = [torch.ones(2, 2), torch._neg_view(torch.ones(2, 2))]
    return [
        *(
            plain,
            plain.T,
            plain.int(),
            torch._neg_view(plain),
            torch.ones(2).expand(2, 2),
        ),
        *(plain.clone().requires_grad_(), torch.nn.Parameter(plain, False), *inference),
    ]


@pytest.mark.parametrize("has_guards", [True, False])
def test_each_tensor_gets_its_own_spec_whatever_was_seen_before(monkeypatch, has_guards):
    monkeypatch.setattr(features.TENSOR_GUARDS, "works", has_guards)
    cases = list(itertools.product(look_alikes(), STATES))
    for pair in itertools.product(cases, repeat=2):
        monkeypatch.setattr(specs, "_known", {(2, 2): []})
        for tensor, state in pair:
            with state():
                spec = specs.spec_of(tensor)
            assert spec.is_safe == (tensor.stride() == (2, 1) and not tensor.is_neg())
            assert spec.is_tracked == (tensor.requires_grad or tensor.is_inference())
            assert (spec.dtype, spec.shape) == (tensor.dtype, tensor.shape)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_what_has_no_plain_memory_is_unusual_beside_a_plain_tensor_of_its_shape():
    plain = torch.ones(2, 2)
    others = [plain.to_sparse(), plain.to_sparse_csr(), None, [1.0]]
    others += [
        torch.nested.nested_tensor([*plain]),
        plain.as_subclass(type("Own", (torch.Tensor,), {})),
    ]
    for other in others + [plain.to_mkldnn()] * torch.backends.mkldnn.is_available():
        assert all(specs.spec_of(plain).is_safe for _ in range(2))
        assert specs.spec_of(other) is specs.UNUSUAL
    seen = []
    torch.func.grad(lambda x: (seen.extend(map(specs.spec_of, (x, plain))), x.sum())[1])(plain)
    assert seen == [specs.UNUSUAL] * 2


def test_ever_new_shapes_take_bounded_memory():
    for length in range(3 * specs._MAX_SHAPES):
        specs.spec_of(torch.empty(length, dtype=torch.uint8))
    assert len(specs._known) <= specs._MAX_SHAPES


@on_ranks(2)
def test_a_tensor_that_changes_in_place_between_calls_from_one_line(rank):
    tensor = torch.empty(2, 2)
    for _ in range(4):
        if rank:
            tensor.t_()
        dist.all_reduce(tensor.copy_(torch.tensor([[1.0, 2], [3, 4]])))
        assert tensor.tolist() == [[2, 4], [6, 8]]


@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no jit.trace")
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("checks", ["on", "off"])
@on_ranks(1)
def test_jit_trace_is_refused_as_in_torch_and_does_not_lose_the_call(join, checks):
    dist.configure(checks=checks)
    join()
    for module, shape in itertools.product((torch_dist, dist), [(), (2, 3)]):

        def reduced(tensor, module=module):
            module.all_reduce(tensor)
            return tensor

        reduced(torch.ones(shape))
        with pytest.raises(RuntimeError, match="Tried to trace"):
            torch.jit.trace(reduced, [torch.ones(shape)])
