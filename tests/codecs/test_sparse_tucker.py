"""SparseTucker as users see it: its sizes, its quality and its files."""

import hashlib
from importlib.resources import files
from pathlib import Path

import pytest
import torch

import tdmer
from tdmer.codecs import Packed, at_ratio
from tdmer.ops import _sparse_codes as sparse
from tdmer.ops._sparse_format import native_tables_on, tables_on
from tdmer.tools import bytes_at_psnr
from tdmer.tools._compare import measure
from tests.photos import DATA, benchmark_images, photo_crops, psnr

FIXTURES = Path(__file__).parents[1] / "fixtures"
needs_data = pytest.mark.skipif(not DATA.is_dir(), reason="needs the real data sets")


def test_quality_raises_psnr_and_size_over_the_promised_span():
    images = photo_crops(40, (3, 32, 32))
    points = [measure(tdmer.SparseTucker(quality), images) for quality in (0, 25, 25.5, 75, 100)]
    assert sorted(point.psnr for point in points) == [point.psnr for point in points]
    assert len({point.psnr for point in points}) == len(points)
    assert 24 < points[0].psnr < 29
    assert 44 < points[-1].psnr < 47


@pytest.mark.parametrize("quality", [-1, 100.5, float("nan"), "50", True])
def test_impossible_qualities_are_refused(quality):
    with pytest.raises((TypeError, ValueError), match="quality must be"):
        tdmer.SparseTucker(quality)


def test_codes_count_their_offsets_and_decode_by_position(tmp_path):
    images = photo_crops(7, (3, 40, 24))
    codes = tdmer.compress(images, tdmer.SparseTucker())
    assert codes.nbytes == sum(len(code) + 4 for code in codes.packed.as_bytes())
    assert torch.equal(codes.decode([6, 0, 6, 3]), codes.decode()[[6, 0, 6, 3]])
    errors = (codes.decode().float() - images).flatten(1).norm(dim=1)
    torch.testing.assert_close(codes.errors, errors / images.flatten(1).float().norm(dim=1))
    codes.save(tmp_path / "codes.tdmer")
    assert torch.equal(tdmer.load(tmp_path / "codes.tdmer").decode(), codes.decode())
    with pytest.raises(IndexError):
        codes.decode([7])


def test_no_images(tmp_path):
    tdmer.compress(photo_crops(0, (3, 40, 8)), tdmer.SparseTucker()).save(tmp_path / "none.tdmer")
    assert tdmer.load(tmp_path / "none.tdmer").decode().shape == (0, 3, 40, 8)


def test_the_batch_and_the_pieces_do_not_change_the_bytes(monkeypatch):
    images, codec = photo_crops(5, (3, 40, 24)), tdmer.SparseTucker()
    together = codec.encode_packed(images).as_bytes()
    monkeypatch.setattr(sparse, "_SLOT_BYTES", 1)
    assert codec.encode_packed(images).as_bytes() == together


def test_offsets_widen_when_the_bytes_outgrow_them(monkeypatch):
    monkeypatch.setattr("tdmer.codecs._packed._NARROW_BYTES", 5)
    narrow = Packed.of_bytes([b"ab", b"c"], torch.device("cpu"))
    wide = Packed.cat([narrow, narrow])
    assert (narrow.nbytes, wide.nbytes) == (3 + 2 * 4, 6 + 4 * 8)
    assert wide.take(torch.tensor([3, 0])).as_bytes() == [b"c", b"ab"]
    assert wide.narrow(1, 3).as_bytes() == [b"c", b"ab"]


@pytest.mark.parametrize("ratio", [6, 25])
def test_a_ratio_is_met_closely(ratio):
    images = photo_crops(30, (3, 32, 32))
    codes = tdmer.compress(images, at_ratio(tdmer.SparseTucker(), images, ratio))
    assert images.numel() / codes.nbytes == pytest.approx(ratio, rel=0.005)


def test_the_model_of_table_version_1_never_changes():
    model = (files("tdmer.ops") / "_sparse_model.json").read_text()
    digest = hashlib.sha256("".join(model.split()).encode()).hexdigest()
    assert digest.startswith("e35be7e1ae75cc25c75a7dd23b1b4127")


def test_stored_files_keep_their_meaning(backend):
    """Never regenerate them. The pixels are those that the twin decoded when they were written."""
    expected = tdmer.load(FIXTURES / "sparse-tucker-pixels-1.tdmer").decode().int()
    codes = tdmer.load(FIXTURES / "sparse-tucker-codes-1.tdmer", backend.device)
    assert (codes.decode().cpu() - expected).abs().max() <= 1
    memory = tdmer.load(FIXTURES / "sparse-tucker-memory-1.tdmer", backend.device)
    images, labels, _ = memory.batch(range(len(memory)))
    assert labels.tolist() == [5, 6]
    assert (images.cpu() - expected).abs().max() <= 1


@needs_data
@pytest.mark.parametrize(
    ("side", "qualities", "level", "limit"),
    [(32, (43, 47), 33.62, 315), (224, (50, 54), 37.08, 9400)],
)
def test_size_at_the_psnr_of_cp(side, qualities, level, limit):
    images = benchmark_images(side)
    curve = [measure(tdmer.SparseTucker(quality), images) for quality in qualities]
    assert bytes_at_psnr(curve, level) <= limit
    assert psnr(images, tdmer.compress(images, curve[1].codec).decode()) > level


def test_the_default_dtype_does_not_reach_the_tables():
    expected = native_tables_on(torch.device("cpu"))
    tables_on.cache_clear()
    torch.set_default_dtype(torch.float64)
    try:
        assert torch.equal(native_tables_on.__wrapped__(torch.device("cpu")), expected)
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize(("quality", "expected"), [(0, 683), (12, 980), (62.5, 4363), (100, 13107)])
def test_the_step_is_interpolated_exactly(quality, expected):
    assert tdmer.SparseTucker(quality)._inverse_step == expected
