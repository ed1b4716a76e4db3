import multiprocessing
import os
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image

import tdmer
from tdmer.data import (
    Adaptation,
    DataError,
    Pool,
    Shard,
    TensorSplit,
    Workers,
    _files,
    _pool,
    must_stream,
    open_images,
)
from tests.data.pictures import encode, flat, noise, open_set, write

CPU = torch.device("cpu")
CODEC = tdmer.CP(2)
RESIZED = tdmer.Augment(resized_crop=True, flip=True, brightness=0.2)


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    files = {f"train/{i % 3}/{i}.png": encode(noise(i, (20 + i % 7, 24))) for i in range(120)}
    root = write(tmp_path_factory.mktemp("set"), files | {"val/0/0.png": flat(0)})
    return open_set("folder", root, image_size=16)


@pytest.fixture
def reads(monkeypatch):
    """The files that have been handed out for decoding."""
    numbers, source = [], _files.FileSources._source
    monkeypatch.setattr(
        _files.FileSources, "_source", lambda self, n: numbers.append(n) or source(self, n)
    )
    return numbers


def task(split, stream=True, workers=0, classes=(2, 0)):
    return open_images(split, classes, 5, CPU, stream=stream, workers=Workers(workers))


def new_memory():
    return tdmer.ReplayMemory(6 * 768, CODEC, raw_fraction=0.7, max_error=None)


def old_memory(dataset):
    memory = new_memory()
    open_images(dataset.train, [1], 0, CPU, stream=False, workers=Workers(0)).add_to(memory, None)
    return memory


def epoch(pool, shard=(0, 1), seed=0, length=97):
    return list(pool.epoch(length, 16, torch.Generator().manual_seed(seed), Shard(*shard)))


def joined(batches):
    return [torch.cat(parts) for parts in zip(*batches, strict=True)]


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.parametrize("in_files", [True, False])
def test_a_streamed_epoch_equals_a_resident_one(dataset, in_files):
    split = dataset.train
    if not in_files:
        split = TensorSplit(split.read(torch.arange(120)), split.classes)
    streamed, resident = (
        Pool(
            task(split, stream),
            old_memory(dataset),
            dataset.augment,
            adaptation=Adaptation(CODEC, copies=9),
        )
        for stream in (True, False)
    )
    assert len(streamed) == len(resident)
    assert_same(epoch(streamed), epoch(resident))


def test_an_epoch_depends_on_its_generator_alone(dataset):
    used, fresh = (
        Pool(
            task(dataset.train, workers=workers),
            None,
            RESIZED,
            adaptation=Adaptation(CODEC, copies=9),
            policy="cutout",
        )
        for workers in (0, 2)
    )
    other, expected = epoch(used, seed=1), epoch(used)
    state = torch.manual_seed(7).get_state()
    assert_same(epoch(fresh), expected)
    assert torch.equal(torch.get_rng_state(), state)
    assert not torch.equal(other[0].images, expected[0].images)


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize("policy", ["none", "randaugment"])
def test_shards_get_the_pixels_of_one_process(dataset, stream, policy):
    images = task(dataset.train, stream)
    pool = Pool(
        images, old_memory(dataset), RESIZED, adaptation=Adaptation(CODEC, copies=9), policy=policy
    )
    shards = [epoch(pool, (rank, 3)) for rank in range(3)]
    assert [[len(batch.labels) for batch in shard[-2:]] for shard in shards] == [
        [5, 0],
        [5, 0],
        [6, 1],
    ]
    assert_same([joined(parts) for parts in zip(*shards, strict=True)], epoch(pool))


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize("count", [1, 3, 90])
def test_shards_of_the_test_views_join_in_order(dataset, stream, count):
    whole, images = task(dataset.train, stream=False), task(dataset.train, stream)
    batches = [batch for rank in range(count) for batch in images.batches(7, Shard(rank, count))]
    assert all(0 < len(batch.labels) <= 7 for batch in batches)
    assert_same(joined(batches), [whole.images, whole.labels])
    assert whole.labels.tolist() == [6] * 40 + [5] * 40


def test_workers_crop_the_original_and_exemplars_are_its_centre(tmp_path):
    columns = np.tile(np.arange(200, dtype=np.uint8), (100, 1))
    write(tmp_path, {"a/0.png": encode(Image.fromarray(columns))})
    images = task(open_set("folder", tmp_path, image_size=16).train, classes=[0])
    memory = tdmer.ReplayMemory(768, tdmer.Raw())
    images.add_to(memory, None)
    pixels, _, kinds = joined(epoch(Pool(images, memory, tdmer.Augment(resized_crop=True))))
    for kind, (left, right, narrowest) in enumerate([(0, 200, 32), (50, 150, 16)]):
        rows = pixels[kinds == kind, 0, 0] * 255
        assert left <= rows.min() < left + 15 and right - 15 < rows.max() <= right
        widths = rows[:, -1] - rows[:, 0]
        assert narrowest <= widths.min() < widths.max() / 2  # cropped once, to different widths


@pytest.mark.parametrize("workers", [0, 2])
def test_adding_reads_only_what_is_kept(dataset, reads, workers):
    features = torch.randn(80, 4, generator=torch.Generator().manual_seed(0))
    streamed, resident = (tdmer.ReplayMemory(8 * 768, CODEC, 0.5, None) for _ in range(2))
    task(dataset.train, workers=workers).add_to(streamed, features)
    assert len(reads) == len(streamed) < 80
    task(dataset.train, stream=False).add_to(resident, features)
    assert_same(*(memory.batch(range(len(resident))) for memory in (streamed, resident)))


def test_reading_keeps_a_few_batches_ahead(dataset, reads):
    batches = Pool(task(dataset.train, workers=2), None, RESIZED).epoch(80, 4, torch.Generator())
    next(batches)
    assert len(reads) == 5 * 4


def test_the_copies_of_a_streamed_set_are_bounded_and_renewed(dataset, monkeypatch):
    monkeypatch.setattr(_pool, "MAX_STREAMED_COPIES", 3)
    originals = task(dataset.train, stream=False)
    decoded = tdmer.compress(originals.images, CODEC).decode()
    pool = Pool(task(dataset.train), None, tdmer.Augment(), adaptation=Adaptation(CODEC, copies=20))
    chosen = []
    for seed in range(2):
        images, labels, _ = joined(epoch(pool, seed=seed, length=len(pool)))
        places, rows = ((images[:, None] * 255).round() == decoded).flatten(2).all(2).nonzero().T
        assert len(rows) == 20
        assert torch.equal(labels[places], originals.labels[rows])
        chosen.append(set(rows.tolist()))
    assert len(chosen[0]) == 3 and chosen[0] != chosen[1]


def test_a_file_that_vanishes_is_named_without_a_traceback(tmp_path):
    split = open_set("folder", write(tmp_path, {"a/0.png": flat(0)})).train
    (tmp_path / "a/0.png").unlink()
    with pytest.raises(DataError, match=r"^\S*0\.png is missing$"):
        list(task(split, workers=1, classes=[0]).batches(4))


def process_of(_task):
    return os.getpid()


def test_workers_are_kept_until_they_are_closed():
    workers = Workers(1)
    (first,) = set(workers.map(process_of, range(3)))
    assert set(workers.map(process_of, range(3))) == {first} != {os.getpid()}
    workers.close()
    assert first not in [child.pid for child in multiprocessing.active_children()]


@pytest.mark.exhaustive
@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_a_script_needs_no_main_guard(tmp_path, method):
    (script := tmp_path / "script.py").write_text(f"""
import multiprocessing, sys
from tdmer.data import Workers
multiprocessing.set_start_method({method!r}, force=True)
print(list(Workers(1).map(abs, [-1, -2])), sys.modules["__main__"].__file__ == __file__)
""")
    assert subprocess.check_output([sys.executable, script], text=True) == "[1, 2] True\n"


def test_passes_that_overlap_or_break_off_do_not_mix():
    workers = Workers(1)
    assert list(workers.map(abs, [-1])) == [1]
    unfinished = workers.map(abs, range(100, 200))
    assert next(unfinished) == 100
    assert list(workers.map(abs, range(5))) == [0, 1, 2, 3, 4]
    assert next(unfinished) == 101
    unfinished.close()
    assert list(workers.map(abs, [-7])) == [7]


def test_the_rule_for_streaming(dataset):
    limit = (2 << 30) // 768
    assert [must_stream(dataset, count, CPU) for count in (limit, limit + 1)] == [False, True]
    assert must_stream(replace(dataset, augment=RESIZED), 1, CPU)
