from collections import Counter

import pytest
import torch

import tdmer
from tests.memory.tagged import CODEC, contents, memory_for, numbers_of, saved_bytes, tagged

AUGMENT = tdmer.Augment(pad=2, flip=True, brightness=0.2)
IMAGES = tagged(range(40), noisy=True)


def filled(**settings):
    memory = memory_for(raw=2, coded=3, classes=2, max_error=None, **settings)
    memory.add(IMAGES, [-7] * 20 + [3] * 20)
    return memory


def test_positions_address_raw_coded_and_new_images(backend):
    memory = filled(device=backend.device)
    new = (IMAGES[:2].to(backend.device), torch.tensor([8, 9], device=backend.device))
    images, labels, kinds = (part.cpu() for part in memory.batch(torch.arange(12), new))
    assert labels.tolist() == [-7] * 5 + [3] * 5 + [8, 9]
    assert kinds.tolist() == [1, 1, 2, 2, 2] * 2 + [0, 0]
    originals = IMAGES[numbers_of(images)]
    assert torch.equal(images[kinds != 2], originals[kinds != 2])
    decoded = tdmer.compress(originals[kinds == 2].to(backend.device), CODEC).decode().cpu()
    assert (images[kinds == 2].int() - decoded.int()).abs().max() <= 1


def test_an_empty_memory_batches_new_images():
    memory = memory_for(raw=2, coded=3)
    images, labels, kinds = memory.batch([2, 0], new=(IMAGES[:3], [5, 6, 7]))
    assert torch.equal(images, IMAGES[[2, 0]])
    assert (labels.tolist(), kinds.tolist()) == ([7, 5], [0, 0])
    assert memory.batch([1], (IMAGES[:3], [5, 6, 7]), AUGMENT)[0].shape == (1, 1, 16, 16)
    with pytest.raises(IndexError, match="Add images first"):
        memory.batch([0])
    with pytest.raises(ValueError, match="Add images first"):
        memory.sample(1)


def test_sample_is_uniform_over_exemplars():
    memory = filled()
    images, labels = memory.sample(5000)
    assert images.dtype == torch.uint8
    assert labels.tolist() == [-7 if number < 20 else 3 for number in numbers_of(images)]
    counts = Counter(numbers_of(images))
    assert counts.keys() == {n for raw, coded in contents(memory).values() for n in raw + coded}
    assert all(420 < count < 580 for count in counts.values())
    assert memory.sample(0)[0].shape == (0, 1, 16, 16)


def test_sample_normalises():
    plain, _ = filled().sample(8)
    images, _ = filled().sample(8, tdmer.Augment(mean=[0.5], std=[0.25]))
    assert images.dtype == torch.float32
    torch.testing.assert_close(images, (plain / 255 - 0.5) / 0.25, atol=4.01 / 255, rtol=0)


def test_each_random_call_draws_afresh():
    memory, index = filled(), torch.arange(10)
    assert not torch.equal(memory.sample(20)[0], memory.sample(20)[0])
    first, second = (memory.batch(index, augment=AUGMENT)[0] for _ in range(2))
    assert not torch.equal(first, second)


def test_calls_that_draw_nothing_or_fail_leave_the_random_stream(tmp_path):
    memory, index = filled(), torch.arange(10)
    before = saved_bytes(memory, tmp_path)
    draws = AUGMENT.draw(10, (16, 16), torch.Generator().manual_seed(0))
    first, second = (memory.batch(index, augment=AUGMENT, draws=draws)[0] for _ in range(2))
    assert torch.equal(first, second)
    memory.batch(index, augment=tdmer.Augment(mean=[0.5], std=[0.5]))
    for position in (10, -1):
        with pytest.raises(IndexError):
            memory.batch([position], augment=AUGMENT)
    with pytest.raises((TypeError, ValueError), match="dtype"):
        memory.sample(4, dtype=torch.int32)
    assert saved_bytes(memory, tmp_path) == before


def test_an_unvalidated_bad_position_is_black():
    images, labels, kinds = filled().batch([10], validate=False)
    assert (int(images.max()), labels.tolist(), kinds.tolist()) == (0, [-1], [-1])
