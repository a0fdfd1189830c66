"""The overlap tests against counting every byte."""

import itertools
import random

import torch

from safecoll._core.buffers.overlap import overlap, overlapping_pair, overlaps_itself, region_of

MEMORY = torch.zeros(4096, dtype=torch.uint8)


def random_view(rng):
    shape = [rng.randrange(5) for _ in range(rng.randrange(4))]
    strides = [rng.choice([0, 1, 2, 3, 4, 5, 6, 8, 12, 17]) for _ in shape]
    memory = MEMORY.view(rng.choice([torch.uint8, torch.int16, torch.float32]))
    return memory.as_strided(shape, strides, rng.randrange(20))


def addresses(view):
    width = view.element_size()
    return [
        (view.storage_offset() + sum(map(int.__mul__, index, view.stride()))) * width + byte
        for index in itertools.product(*map(range, view.shape))
        for byte in range(width)
    ]


def test_overlap_is_exact():
    rng, seen = random.Random(0), set()
    for _ in range(5000):
        first, second = random_view(rng), random_view(rng)
        own = addresses(first)
        expected = len(set(own)) < len(own), bool(set(own) & set(addresses(second)))
        found = overlaps_itself(region_of(first)), overlap(region_of(first), region_of(second))
        assert found == expected, [
            (v.shape, v.stride(), v.storage_offset()) for v in (first, second)
        ]
        seen.add(found)
    assert len(seen) == 4


def test_a_reported_pair_overlaps_and_none_is_missed():
    rng = random.Random(1)
    for _ in range(2000):
        views = [random_view(rng) for _ in range(3)]
        if rng.random() < 0.5:
            first, step = views[0], rng.randrange(7)
            views = [first.as_strided(first.shape, first.stride(), i * step) for i in range(3)]
        sets = [set(addresses(view)) for view in views]
        pairs = [(a, b) for a, b in itertools.combinations(range(3), 2) if sets[a] & sets[b]]
        assert overlapping_pair([region_of(view) for view in views]) in (pairs or [None])


def test_a_thousand_columns_do_not_overlap():
    columns = torch.empty(4096, 1024).unbind(1)
    assert overlapping_pair([region_of(column) for column in columns]) is None
