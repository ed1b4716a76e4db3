import pytest
import torch

import tdmer
from tdmer.data._images import ResidentImages
from tdmer.data._pool import Pool

PLAIN = tdmer.Augment()


def noise(count, first_label):
    """Images that a rank-1 code cannot reproduce, each with a label of its own."""
    generator = torch.Generator().manual_seed(first_label)
    images = torch.randint(256, (count, 3, 8, 8), dtype=torch.uint8, generator=generator)
    return ResidentImages(images, torch.arange(count) + first_label)


def epoch(pool, length, seed=0):
    batches = pool.epoch(length, 8, torch.Generator().manual_seed(seed))
    return [torch.cat(parts) for parts in zip(*batches, strict=True)]


def to_bytes(images):
    return (images * 255).round().byte()


def test_an_epoch_shuffles_every_exemplar_and_new_image_once():
    memory = tdmer.ReplayMemory(2 * 192 + 3 * 21, tdmer.CP(1), raw_fraction=0.8, max_error=1)
    memory.add(noise(9, 0).images, [0] * 9)
    new = noise(14, 1)
    pool = Pool(new, memory, PLAIN)
    assert [len(batch.labels) for batch in pool.epoch(len(pool), 8, torch.Generator())] == [8, 8, 3]
    images, labels, kinds = epoch(pool, len(pool))
    assert sorted(labels.tolist()) == [0] * 5 + list(range(1, 15)) != labels.tolist()
    assert sorted(kinds[labels == 0].tolist()) == [1, 1, 2, 2, 2]
    assert torch.equal(to_bytes(images[kinds == 0]), new.images[labels[kinds == 0] - 1])


@pytest.mark.parametrize(("length", "repeats"), [(6, {0, 1}), (25, {2, 3})])
def test_a_shorter_or_longer_epoch_draws_evenly(length, repeats):
    _, labels, _ = epoch(Pool(noise(10, 0), None, PLAIN), length)
    assert len(labels) == length
    assert set(torch.bincount(labels, minlength=10).tolist()) == repeats


def test_adaptive_training_adds_fresh_decoded_copies_each_epoch():
    new = noise(30, 0)
    codes = tdmer.compress(new.images, tdmer.CP(1))
    pool = Pool(new, None, PLAIN, codec=tdmer.CP(1), copies=5)
    copied = []
    for seed in range(2):
        images, labels, kinds = epoch(pool, len(pool), seed)
        is_copy = (to_bytes(images) != noise(30, 0).images[labels]).flatten(1).any(1)
        assert sorted(labels[~is_copy].tolist()) == list(range(30))
        assert torch.equal(to_bytes(images[is_copy]), codes.decode(labels[is_copy]))
        assert not kinds.any()
        copied.append(set(labels[is_copy].tolist()))
    assert [len(labels) for labels in copied] == [5, 5]
    assert copied[0] != copied[1]


def test_an_epoch_does_not_depend_on_the_epochs_before_it():
    new = noise(20, 0)
    augment = tdmer.Augment(pad=2, flip=True, brightness=0.2)
    used, fresh = (Pool(new, None, augment, codec=tdmer.CP(1), copies=4) for _ in range(2))
    epoch(used, 24, seed=1)
    torch.testing.assert_close(epoch(used, 24, seed=2), epoch(fresh, 24, seed=2), rtol=0, atol=0)


def test_each_step_gets_its_own_augmentation():
    images, _, _ = epoch(Pool(noise(1, 0), None, tdmer.Augment(pad=2, brightness=0.5)), 24)
    assert len(images.unique(dim=0)) > 16
