"""A memory that spends its bytes: fine codes while there is room, and none idle."""

import io
import pickle
import warnings
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
import torchvision.transforms.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

import tdmer
from tdmer.memory import _arena
from tdmer.memory._pooling import Fitter
from tests.marks import mostly_exhaustive
from tests.memory.tagged import saved_bytes
from tests.photos import DATA, photo_crops, psnr
from tests.stand_in.runtime import DEVICE, stand_in_gpu

CODEC = tdmer.SparseTucker(min_quality=25)
IMAGES = photo_crops(600, (3, 16, 16))
COARSE_BYTES = tdmer.compress(IMAGES, CODEC).nbytes / len(IMAGES) + 2  # with its number


def memory_for(count, codec=CODEC, **settings):
    """With room for about `count` of the coarsest codes."""
    return tdmer.ReplayMemory(int(count * COARSE_BYTES), codec, 0, **settings)


def add(memory, numbers, labels, herded=False, images=IMAGES):
    numbers = torch.as_tensor(list(numbers))
    chosen = images[numbers].to(memory.device)
    features = chosen.float().mean((2, 3)) if herded else None
    memory.add(chosen, labels, features, extras={"number": numbers.short()})


def numbers_in(memory):
    return memory.get_extras(range(len(memory)))["number"].long().cpu()


def quality(memory, images=IMAGES):
    return psnr(images[numbers_in(memory)], memory.batch(range(len(memory)))[0])


def sizes(memory):
    return [sum(counts) for counts in memory.counts().values()]


def cifar(count):
    table = pq.read_table(DATA / "cifar100" / "test-00000-of-00001.parquet")[:count]
    files = (io.BytesIO(cell["bytes"]) for cell in table["img"].to_pylist())
    return torch.stack([F.pil_to_tensor(Image.open(file)) for file in files])


@pytest.mark.skipif(not DATA.is_dir(), reason="needs CIFAR-100")
@pytest.mark.parametrize("are_new_classes", mostly_exhaustive([True, False], but=[True]))
def test_cifar_stays_whole_and_near_what_encoding_once_gives(are_new_classes):
    images, memory, qualities = cifar(4000), tdmer.ReplayMemory(4000 * 220), []
    for numbers in torch.arange(4000).split(400):
        add(memory, numbers, numbers // 40 if are_new_classes else numbers % 10, images=images)
        qualities.append(quality(memory, images))
    once = tdmer.codecs.at_ratio(tdmer.SparseTucker(), images[::8], 3072 / 218)
    best = psnr(images, tdmer.compress(images, once).decode())
    print(f"{qualities[0]:.2f} dB at first, {qualities[-1]:.2f} at last, {best:.2f} encoded once")
    assert len(memory) == 4000
    assert qualities[0] > 42
    assert qualities[-1] > best - 1


@pytest.mark.parametrize("herded", [True, False])
def test_codes_get_coarser_before_any_is_dropped(herded):
    memory, qualities = memory_for(400), []
    for task in range(10):
        add(memory, range(60 * task, 60 * task + 60), 2 * task + torch.arange(60) // 30, herded)
        qualities.append(quality(memory))
        levels = memory._arena.levels
        assert len(memory) == 60 * (task + 1) or not levels[:, 1:].any()
        assert task < 1 or 0.98 * memory.budget_bytes < memory.nbytes <= memory.budget_bytes
        assert np.ptp(levels, axis=0).max() <= 1 or not levels[:, 1:].any()
    assert qualities[0] > 42
    assert qualities[:6] == sorted(qualities[:6], reverse=True)
    once = tdmer.compress(IMAGES[numbers_in(memory)], CODEC).decode()
    assert qualities[-1] > psnr(IMAGES[numbers_in(memory)], once) - 0.5


@pytest.mark.parametrize("step", [345, 5])
@pytest.mark.parametrize("codec", [CODEC, tdmer.SparseTucker(25)], ids=repr)
def test_what_small_classes_leave_goes_to_a_large_one(codec, step):
    memory, labels = memory_for(200, codec), (torch.arange(345) // 5).clamp(max=9)
    for numbers in torch.arange(345).split(step):
        add(memory, numbers, labels[numbers])
    assert sizes(memory)[:9] == [5] * 9
    assert memory.nbytes > 0.95 * memory.budget_bytes


def test_what_small_classes_of_maps_leave_goes_to_a_large_one():
    maps, codec = torch.rand(70, 4, 5, 5), tdmer.FloatCP(rank=1)
    memory = tdmer.ReplayMemory(40 * tdmer.compress(maps[:1], codec).nbytes, codec, 0, None)
    memory.add(maps[:60], [0] * 57 + [1, 2, 3])
    assert sizes(memory) == [37, 1, 1, 1]
    memory.add(maps[60:], [1] * 10)
    assert sizes(memory) == [27, 11, 1, 1]


@pytest.mark.parametrize("codec", [CODEC, tdmer.CP(1, sweeps=2)], ids=repr)
def test_no_image_is_refused_for_its_error_by_default(codec):
    dark = torch.randint(12, (20, 3, 16, 16), generator=torch.Generator().manual_seed(0)).byte()
    assert tdmer.compress(dark, codec).errors.min() > 0.07
    memory = tdmer.ReplayMemory(2000, codec)
    memory.add(dark, [0] * 20)
    assert len(memory) == 20


def test_after_more_room_a_class_that_had_dropped_images_takes_all_new_ones():
    memory = memory_for(30)
    add(memory, range(300), [0] * 300)
    count = len(memory)
    memory.resize(20 * memory.budget_bytes)
    add(memory, range(300, 340), [0] * 40)
    assert len(memory) == count + 40


def test_a_stream_beside_a_merged_class_keeps_to_the_budget():
    maps = torch.rand(60, 4, 5, 5)
    memory = tdmer.ReplayMemory(40 * 200, tdmer.FloatCP(rank=14))
    with pytest.warns(UserWarning, match="every exemplar raw"):
        memory.add(maps[:40], torch.arange(40) % 4)
    memory.relabel({1: 0, 2: 0})
    assert sizes(memory) == [30, 10]
    memory.add(maps[40:], [3] * 20)
    assert sizes(memory) == [20, 20]


@pytest.mark.parametrize("max_error", [None, 0.05])
def test_raw_images_that_no_longer_fit_become_codes(max_error):
    memory = tdmer.ReplayMemory(40 * 770, CODEC, 0.8, max_error)
    add(memory, range(32), torch.arange(32) % 2)
    surplus = numbers_in(memory)[torch.arange(32) % 16 >= 8]
    memory.resize(20 * 770)
    too_poor = tdmer.compress(IMAGES[surplus], CODEC).errors > (max_error or np.inf)
    assert set(range(32)) - set(numbers_in(memory).tolist()) == set(surplus[too_poor].tolist())
    assert quality(memory) > 30


def test_a_stated_quality_stays_fixed():
    memory = memory_for(100, tdmer.SparseTucker(60))
    for label in range(4):
        add(memory, range(30 * label, 30 * label + 30), [label] * 30)
        expected = tdmer.compress(IMAGES[numbers_in(memory)], memory.codec).decode()
        assert torch.equal(memory.batch(range(len(memory)))[0], expected)
    with pytest.raises(ValueError, match="give only one"):
        tdmer.SparseTucker(60, min_quality=25)


@pytest.mark.parametrize("step", [100, 4])
def test_bytes_per_class_keeps_equal_shares(step):
    share = int(40 * COARSE_BYTES)
    memory = tdmer.ReplayMemory(bytes_per_class=share)
    for numbers in torch.arange(100).split(step):
        add(memory, numbers, (numbers > 2).long())
    assert 0.9 * share < memory._arena.lengths[1].sum() <= share
    assert memory._arena.levels.tolist() == [[0, 0, 3], [sizes(memory)[1], 0, 0]]


def test_a_stream_keeps_its_classes_level_and_each_image_with_the_same_chance():
    kept = []
    for seed in range(12):
        memory = memory_for(120, seed=seed)
        for numbers in torch.arange(600).split(20):
            add(memory, numbers, numbers // 200)
        used = memory._arena.lengths.sum(1)
        assert used.max() < 1.2 * used.min()
        kept.append(numbers_in(memory) % 200 // 50)
    assert torch.cat(kept).bincount() / sum(map(len, kept)) == pytest.approx([0.25] * 4, abs=0.04)


@pytest.mark.parametrize("classes", [2, 40])
def test_a_streamed_image_costs_little_however_large_the_memory(classes, monkeypatch):
    """Counts the bytes that are fitted or moved, while the memory fills and overflows."""
    work, fit, move = [], Fitter.fit, _arena.move_segments

    def count_and_fit(fitter, contents, *arguments):
        work.append(sum(x.nbytes for x in contents))
        return fit(fitter, contents, *arguments)

    def count_and_move(buffer, scratch, sources, targets, lengths):
        work.append(lengths[sources != targets].sum())
        move(buffer, scratch, sources, targets, lengths)

    monkeypatch.setattr(Fitter, "fit", count_and_fit)
    monkeypatch.setattr(_arena, "move_segments", count_and_move)
    memory = memory_for(620)
    add(memory, range(560), torch.arange(560) % classes)
    work.clear()
    for number in range(100):
        add(memory, [number], [number % classes])
    assert len(memory) < 660
    assert sum(work) / 100 < 200 * COARSE_BYTES  # whatever the size of the memory


def mixed_memory(device="cpu"):
    memory = memory_for(130, device=device)
    add(memory, range(40), torch.arange(40) % 2)
    add(memory, range(40, 70), [2] * 30, herded=True)
    add(memory, range(70, 80), torch.arange(10) % 3)
    return memory


def test_a_batch_decodes_any_mixture_of_levels(backend):
    codes = CODEC.with_level_mix([1, 1, 1]).encode_packed(IMAGES[:6])
    memory, levels = memory_for(100, device=backend.device), CODEC.levels_of(codes)
    assert set(levels) == {0, 1, 2}
    content = tdmer.memory._quota.ClassContent(0, IMAGES[:0].flatten(1), codes, 6, 6, 6)
    memory._arena.update(
        (3, 16, 16), memory._rules.quota(1, (3, 16, 16)), {0: content}, len(memory._arena.buffer)
    )
    decoded = memory.batch(range(6))[0].cpu()
    assert (decoded.int() - CODEC.decode_packed(codes, (3, 16, 16), None)).abs().max() <= 1
    errors = (decoded.float() - IMAGES[:6]).square().mean((1, 2, 3)).sqrt().numpy()
    assert (errors < 0.35 * 45.4 / 3**levels).all()


def test_new_images_look_like_the_exemplars():
    memory = mixed_memory()
    stored = memory._arena.levels.sum(0) / len(memory)
    assert 0.1 < stored[0] < 0.9
    looks = memory.as_stored(IMAGES)
    for level, share in enumerate(stored):
        decoded = CODEC.with_level_mix(np.eye(3)[level]).through_codes(IMAGES)
        assert (looks == decoded).flatten(1).all(1).float().mean() == pytest.approx(share, abs=0.02)


def test_as_many_images_stay_clean_as_are_stored_raw():
    memory = tdmer.ReplayMemory(20 * 768, tdmer.CP(2, sweeps=2), 0.5, None)
    memory.add(IMAGES[:100], [0] * 100)
    is_clean = (memory.as_stored(IMAGES) == IMAGES).flatten(1).all(1)
    assert is_clean.float().mean() == pytest.approx(10 / len(memory), abs=0.05)
    assert torch.equal(tdmer.ReplayMemory(9999, tdmer.Raw()).as_stored(IMAGES), IMAGES)


def test_a_gpu_holds_the_same_and_makes_batches_without_waiting(tmp_path):
    expected = mixed_memory()
    with stand_in_gpu() as gpu:
        memory, images = mixed_memory(DEVICE), IMAGES[:20].to(DEVICE)
        assert saved_bytes(memory, tmp_path) == saved_bytes(expected, tmp_path)
        index = torch.arange(len(memory), device=DEVICE)
        memory.batch(index)
        waits = len(gpu.waits)
        found = memory.batch(index, validate=False)[0], memory.as_stored(images)
        assert gpu.waits[waits:] == []
        assert torch.equal(found[0].cpu(), expected.batch(range(len(memory)))[0])
        assert torch.equal(found[1].cpu(), expected.as_stored(IMAGES[:20]))


@pytest.mark.gpu
def test_a_real_gpu_keeps_as_much_as_well():
    memory, expected = mixed_memory("cuda"), mixed_memory()
    assert memory.counts() == expected.counts()
    assert quality(memory) == pytest.approx(quality(expected), abs=0.3)
    looks = (x.as_stored(IMAGES) for x in (memory, expected))
    assert psnr(IMAGES, next(looks)) == pytest.approx(psnr(IMAGES, next(looks)), abs=0.3)


def test_a_file_of_format_1_opens_for_good(backend, tmp_path):
    """Never regenerate the fixture."""
    path = Path(__file__).parents[1] / "fixtures" / "graded-memory-1.tdmer"
    memory = tdmer.load(path, backend.device)
    assert (memory.codec, memory._arena.levels.tolist()) == (CODEC, [[0, 3, 0], [0, 0, 2]])
    sums = memory.batch(range(5))[0].flatten(1).sum(1).tolist()
    assert sums == pytest.approx([76508, 72306, 8724, 97470, 32780], abs=8)
    assert saved_bytes(memory, tmp_path) == path.read_bytes()


def test_a_memory_that_was_saved_with_equal_shares_keeps_them():
    memory = tdmer.load(Path(__file__).parents[1] / "fixtures" / "sparse-tucker-memory-1.tdmer")
    memory.resize(30 * memory.nbytes)
    images = photo_crops(100, memory.image_shape)
    memory.add(images, [7] * 100)
    assert 0 < memory._arena.lengths[2].sum() <= memory.budget_bytes // 3


def test_a_code_that_names_no_level_is_refused():
    state = mixed_memory().state_dict()
    state["tensors"]["coded.data"][0] = 2
    with pytest.raises(ValueError, match="name no level"):
        memory_for(1).load_state_dict(state)


@pytest.mark.parametrize("raw_fraction", [0, 0.6])
def test_a_history_drops_nothing_while_there_is_room_or_a_finer_code(raw_fraction):
    def levels_by_number():
        classes = map(memory._arena.copy_of, range(len(memory.counts())))
        levels = [[3] * len(x.raw) + CODEC.levels_of(x.coded).tolist() for x in classes]
        return dict(zip(numbers_in(memory).tolist(), np.concatenate(levels), strict=True))

    rng, before, drops = np.random.default_rng(0), {}, 0
    memory = tdmer.ReplayMemory(int(100 * COARSE_BYTES), raw_fraction=raw_fraction)
    kinds = rng.permutation(["add", "stream", "stream", "remove", "merge", "resize"] * 5)
    for kind, numbers in zip(["add", *kinds], np.arange(589).reshape(-1, 19), strict=True):
        expected, stored = set(before), list(memory.counts())
        if kind in ("add", "stream"):
            add(memory, numbers, rng.choice(stored if kind == "stream" else 5, 19))
            expected |= set(numbers)
        elif kind == "remove":
            memory.remove(range(1, len(memory), 5))
            expected -= set(list(before)[1::5])
        elif kind == "merge":
            memory.relabel({stored[-1]: stored[0]})
        else:
            memory.resize(int(rng.integers(50, 200) * COARSE_BYTES))
        after = levels_by_number()
        assert memory.nbytes <= memory.budget_bytes
        assert set(after) <= expected
        assert all(level <= before.get(number, 3) for number, level in after.items())
        if set(after) != expected:
            assert not {1, 2} & set(after.values())
            assert memory.nbytes > 0.9 * memory.budget_bytes
            drops += 1
        before = after
        memory.load_state_dict(memory.state_dict())
    assert drops


ADDS = st.tuples(st.just("add"), st.integers(1, 40), st.integers(1, 6), st.booleans())
EDITS = st.tuples(st.sampled_from(["resize", "remove", "merge"]), st.integers(20, 200))


@settings(max_examples=12)
@given(st.lists(ADDS | EDITS, min_size=4, max_size=12), st.sampled_from([0, 0.3]), st.booleans())
def test_any_history_keeps_each_image_with_its_number(tmp_path, history, raw_fraction, per_class):
    def budget(count):
        name = "bytes_per_class" if per_class else "budget_bytes"
        return {name: int(count * COARSE_BYTES / (3 if per_class else 1))}

    def apply(memory, kind, amount, classes=1, herded=False):
        if kind == "add":
            numbers = torch.arange(first, first + amount)
            add(memory, numbers, numbers % classes, herded)
        elif kind == "resize":
            memory.resize(**budget(amount))
        elif kind == "remove":
            memory.remove(range(0, len(memory), amount // 10))
        elif memory.counts():
            memory.relabel({max(memory.counts()): 0})

    memory = tdmer.ReplayMemory(
        codec=CODEC, raw_fraction=raw_fraction, max_error=None, **budget(80)
    )
    for first, step in zip(range(0, 600, 40), history, strict=False):  # noqa: B007
        memory.save(tmp_path / "before.tdmer")
        copies = tdmer.load(tmp_path / "before.tdmer"), pickle.loads(pickle.dumps(memory))
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*exemplar")
            for one in (memory, *copies):
                apply(one, *step)
        assert {saved_bytes(x, tmp_path) for x in copies} == {saved_bytes(memory, tmp_path)}
        assert memory.nbytes <= memory.budget_bytes
        if len(memory):
            numbers = numbers_in(memory)
            assert len(numbers.unique()) == len(memory)
            errors = (memory.batch(range(len(memory)))[0].float() - IMAGES[numbers]).square()
            assert errors.mean((1, 2, 3)).max() < 16**2
