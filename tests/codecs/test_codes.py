import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import tdmer

CODECS = [tdmer.Raw(), tdmer.CP(rank=3, sweeps=5)]


def noise(*shape):
    return torch.randint(256, shape, dtype=torch.uint8, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("codec", CODECS)
def test_errors_describe_the_decoded_images(codec, backend):
    images = noise(5, 3, 9, 12).to(backend.device)
    codes = tdmer.compress(images, codec)
    decoded = codes.decode()
    assert (decoded.dtype, decoded.device) == (torch.uint8, images.device)
    errors = (decoded.float() - images).flatten(1).norm(dim=1)
    errors /= images.float().flatten(1).norm(dim=1)
    torch.testing.assert_close(codes.errors, errors, atol=1e-3, rtol=0)
    assert bool(errors.max() == 0) == codec.lossless
    assert errors.max() < 0.5
    assert torch.equal(codes.to("cpu").errors, codes.errors.cpu())


@pytest.mark.parametrize("codec", CODECS)
def test_decode_takes_positions(codec):
    codes = tdmer.compress(noise(5, 3, 9, 12), codec)
    for index in (torch.tensor([4, 0, 4]), [4, 0, 4], np.array([4, 0, 4], dtype=np.int32)):
        assert torch.equal(codes.decode(index), codes.decode()[[4, 0, 4]])
    assert codes.decode([]).shape == (0, 3, 9, 12)
    for position in (5, -1):
        with pytest.raises(IndexError):
            codes.decode([position])


@pytest.mark.parametrize("codec", CODECS)
def test_the_layout_of_the_input_does_not_matter(codec):
    strided = noise(4, 3, 9, 24)[..., ::2]
    expected = tdmer.compress(strided.contiguous(), codec).decode()
    for images in (strided, strided.numpy(), strided.to(memory_format=torch.channels_last)):
        assert torch.equal(tdmer.compress(images, codec).decode(), expected)


def test_raw_codes_share_no_memory_with_input_or_output():
    images = noise(2, 1, 4, 4)
    codes = tdmer.compress(images, tdmer.Raw())
    images.zero_()
    codes.decode().zero_()
    assert torch.equal(codes.decode(), noise(2, 1, 4, 4))


def test_bad_arguments():
    with pytest.raises(TypeError, match=r"tdmer\.CP\(rank=12\)"):
        tdmer.compress(noise(1, 3, 8, 8), tdmer.CP)
    with pytest.raises(TypeError, match="uint8"):
        tdmer.compress(torch.rand(1, 3, 8, 8), tdmer.Raw())
    with pytest.raises(ValueError, match="rank"):
        tdmer.CP(rank=0)
    with pytest.raises(ValueError, match="sweeps"):
        tdmer.CP(sweeps=0)


@settings(derandomize=True, deadline=None, max_examples=30)
@given(
    count=st.integers(0, 4),
    shape=st.tuples(st.integers(1, 4), st.integers(1, 12), st.integers(1, 12)),
    rank=st.integers(0, 6),
)
def test_a_file_holds_nbytes_and_decodes_alike(count, shape, rank, tmp_path_factory):
    codec = tdmer.CP(np.int64(rank), sweeps=3) if rank else tdmer.Raw()
    codes = tdmer.compress(noise(count, *shape), codec)
    assert codes.nbytes == count * ((sum(shape) + 2) * rank or np.prod(shape))
    path = tmp_path_factory.mktemp("codes") / "codes.tdmer"
    codes.save(path)
    assert 0 < path.stat().st_size - codes.nbytes < 1024
    loaded = tdmer.load(str(path))
    path.write_bytes(bytes(path.stat().st_size))  # what was loaded must not map the file
    assert (len(loaded), loaded.codec, loaded.image_shape) == (count, codec, shape)
    assert loaded.errors is None
    assert torch.equal(loaded.decode(), codes.decode())
