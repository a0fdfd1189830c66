"""`all_gather_samples` undoes a sampler."""

import pytest
import torch
from torch.utils.data import DistributedSampler

from safecoll import functional
from tests.ranks import on_ranks, subgroup


@pytest.mark.parametrize("length", [1, 7, 9])
@on_ranks(3)
def test_a_shuffled_and_padded_sampler(length):
    table = torch.arange(2.0 * length).view(length, 2)
    indices = list(DistributedSampler(range(length), shuffle=True))
    data = {"scores": table[indices], "more": (table[indices, 0].long(), None)}
    whole = functional.all_gather_samples(data, indices)
    assert whole["scores"].tolist() == table.tolist()
    assert whole["more"][0].tolist() == list(range(0, 2 * length, 2)) and whole["more"][1] is None


@on_ranks(3)
def test_ranks_with_other_numbers_of_rows_or_none(rank):
    indices = torch.tensor([[40, 5, 7], [], [7]][rank])
    rows = torch.stack([indices, indices * 0 + rank], 1) if len(indices) else torch.tensor([])
    assert functional.all_gather_samples(rows, indices).tolist() == [[5, 0], [7, 0], [40, 0]]
    assert functional.all_gather_samples(torch.ones(0, 2), []).shape == (0, 2)


@on_ranks(2)
def test_a_row_that_is_dropped_gets_no_gradient(rank):
    rows = torch.ones(2, requires_grad=True)
    functional.all_gather_samples(rows, [rank, 2]).sum().backward()
    assert rows.grad.tolist() == [2, 0 if rank else 2]


@pytest.mark.parametrize(
    ("bad", "words"),
    [
        ([0], r"data\['x'\] has 2 rows, and indices has 1"),
        ([0.0, 1.0], "indices is not"),
        ([[0, 1]], "indices is not"),
        ([True, False], "indices is not"),
        (None, "indices is not"),
        (["0", "1"], "indices is not"),
    ],
)
@on_ranks(3)
def test_indices_that_do_not_fit_raise_on_every_rank(rank, bad, words):
    with pytest.raises(ValueError, match=f"all_gather_samples: on rank 1, {words}"):
        functional.all_gather_samples({"x": torch.ones(2)}, bad if rank == 1 else [0, 1])
    assert functional.all_reduce(1) == 3


@on_ranks(3)
def test_on_a_group(rank):
    found = functional.all_gather_samples(torch.tensor([rank]), [-rank], group=subgroup(0, 2))
    assert found is None if rank == 1 else found.tolist() == [2, 0]


def test_without_a_group():
    assert functional.all_gather_samples(torch.tensor([5, 6, 7]), [2, 0, 2]).tolist() == [6, 5]
    with pytest.raises(ValueError, match="has 1 rows"):
        functional.all_gather_samples(torch.ones(1), [0, 1])


@pytest.mark.parametrize("indices", [([0, 2], [1, 0]), ([2, 0, 1], [])])
@on_ranks(2)
def test_lists_of_objects_are_put_in_order_beside_tensors(rank, indices):
    own = indices[rank]
    data = {
        "text": [f"row {index}" for index in own],
        "more": ([[index] * index for index in own], torch.tensor(own, dtype=torch.int64), []),
    }
    whole = functional.all_gather_samples(data, own)
    assert (
        whole["text"]
        == ["row 0", "row 1", "row 2"]
        == functional.all_gather_samples(data["text"], own)
    )
    ragged, numbers, empty = whole["more"]
    assert (ragged, numbers.tolist(), empty) == ([[], [1], [2, 2]], [0, 1, 2], [])


@pytest.mark.parametrize(("texts", "problem"), [(["a", "b"], "has 2 rows"), ([], "only some")])
@on_ranks(2)
def test_a_list_that_does_not_fit_raises_on_every_rank(rank, texts, problem):
    with pytest.raises(ValueError, match=problem):
        functional.all_gather_samples({"text": texts if rank else ["a"]}, [rank])
