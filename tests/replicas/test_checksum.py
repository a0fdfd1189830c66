"""The checksum depends on every bit and its place, and on nothing else."""

import random

import pytest
import torch

from safecoll._core.buffers import checksum

DTYPES = [torch.bool, torch.uint8, torch.int16, torch.bfloat16, torch.float16, torch.float32]
DTYPES += [torch.float8_e4m3fn, torch.int64, torch.float64, torch.complex64, torch.complex128]
CPU = torch.device("cpu")


def of(tensor):
    return int(checksum.of_each([tensor], CPU))


def random_tensor(chance, dtype):
    length = chance.choice([1, 2, 7, 255, 1021, 2042, 8168, 8169, 40_000])
    rows = chance.choice([each for each in (1, 2, 3, 5, 8) if not length % each])
    bits = torch.randint(2 if dtype is torch.bool else 256, (length * dtype.itemsize,))
    if chance.random() < 0.3:  # Mostly zeros, where a weak checksum is weakest.
        bits *= torch.rand(bits.shape) < 0.01
    return bits.to(torch.uint8).view(dtype).view(rows, -1)


def in_another_layout(chance, tensor):
    rows, columns = tensor.shape
    room = torch.empty(2 * tensor.numel() + 3, dtype=tensor.dtype)[chance.randrange(4) :]
    strides = chance.choice([(columns, 1), (1, rows), (2 * columns, 2), (2, 2 * rows)])
    return room.as_strided(tensor.shape, strides).copy_(tensor)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_any_change_and_any_swap_shows_and_no_layout_does(dtype):
    torch.manual_seed(0)
    chance = random.Random(0)
    for _ in range(60):
        tensor = random_tensor(chance, dtype)
        expected = of(tensor)
        assert of(in_another_layout(chance, tensor)) == expected
        for _ in range(4):
            changed = tensor.clone()
            elements = changed.view(-1).view(torch.uint8).view(tensor.numel(), -1)
            first = chance.randrange(len(elements))
            distance = chance.choice([1, 8 // min(dtype.itemsize, 8), 1021, 2042, 8168, first])
            second = (first + distance) % len(elements)
            if chance.random() < 0.5 and not elements[first].equal(elements[second]):
                elements[[first, second]] = elements[[second, first]]
            else:
                bit = 0 if dtype is torch.bool else chance.randrange(8)
                elements[first, chance.randrange(dtype.itemsize)] ^= 1 << bit
            assert of(in_another_layout(chance, changed)) != expected


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_paired_sign_flips_show(dtype):
    tensor = torch.ones(6 * 1021, dtype=dtype)
    seen = {of(tensor), of(-tensor)}
    for distance in (1, 2, 1021, 2042, 4084):
        flipped = tensor.clone()
        flipped[[1, 1 + distance]] = -1
        seen.add(of(flipped))
    assert len(seen) == 7


def test_large_tensors_in_pieces_and_many_together():
    torch.manual_seed(0)
    large = torch.randn(3, 701, 1103).permute(2, 0, 1)
    values = torch.randn(9, dtype=torch.complex64)
    tensors = [large, values.conj(), values.conj().imag, torch.ones(1).expand(5), torch.zeros(0)]
    tensors += [torch.tensor(3), *torch.randn(200, 500)]
    plain = [tensor.resolve_conj().resolve_neg().contiguous().clone() for tensor in tensors]
    assert checksum.of_each(tensors, CPU).tolist() == [of(tensor) for tensor in plain]
    plain[0][-1, -1, -1] += 1
    assert of(plain[0]) != of(large)
    digests = checksum.of_each(tensors, CPU)
    assert checksum.combined(digests) != checksum.combined(digests.roll(1))
