import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from tdmer.ops import _backends, _convolution
from tests.conftest import find_backend


def with_gradients(convolve, tensors, gradient):
    tensors = [x.clone().requires_grad_() for x in tensors]
    out = convolve(*tensors)
    return out.detach(), *torch.autograd.grad(out, tensors, gradient.to(out.dtype))


def draw(count, channels, height, width):
    generator = torch.Generator().manual_seed(height)
    maps = (count, channels, height, width)
    shapes = maps, (channels, channels, 3, 3), (channels,), maps
    return [torch.randn(shape, generator=generator) for shape in shapes]


@pytest.mark.parametrize("level", [*_backends.CPU_LEVELS, "reference"])
@pytest.mark.parametrize("channels", _convolution.CHANNELS)
@settings(max_examples=8)
@given(st.integers(1, 7), st.integers(1, 18), st.integers(1, 13), st.integers(1, 3))
def test_it_is_torchs_convolution(threads, level, channels, count, height, width, thread_count):
    threads(thread_count)
    with _backends.use_backend(find_backend(level)):
        check_against_torch(count, channels, height, width)


@pytest.mark.parametrize("shape", [(16, 256, 4, 4), (11, 512, 7, 7), (3, 130, 11, 14)])
def test_a_wide_layer_is_torchs_convolution(shape, monkeypatch):
    monkeypatch.delattr(_convolution, "_twin_convolve")
    monkeypatch.delattr(_convolution, "_twin_correlate")
    with _backends.use_backend(find_backend("baseline")):
        check_against_torch(*shape)


@pytest.mark.parametrize(
    ("shape", "layout", "is_taken"),
    [
        ((16, 256, 4, 4), torch.channels_last, True),
        ((16, 256, 4, 4), torch.contiguous_format, False),
        ((15, 256, 4, 4), torch.channels_last, False),
        ((64, 256, 5, 5), torch.channels_last, False),
        ((11, 256, 56, 56), torch.channels_last, False),
    ],
)
def test_a_wide_layer_is_taken_only_where_that_pays(shape, layout, is_taken):
    maps = torch.empty(shape, memory_format=layout)
    assert _convolution.suits_winograd(maps, torch.empty(256, 256, 3, 3), None) == is_taken


def test_a_wide_layer_avoids_matrix_products_of_reduced_precision(monkeypatch):
    monkeypatch.delattr(_convolution, "_points")
    torch.set_float32_matmul_precision("medium")
    try:
        check_against_torch(16, 256, 4, 4)
    finally:
        torch.set_float32_matmul_precision("highest")


def check_against_torch(*shape):
    *tensors, gradient = draw(*shape)
    found = with_gradients(_convolution.convolve, tensors, gradient)
    doubles = [x.double() for x in tensors]
    expected = with_gradients(lambda *x: F.conv2d(*x, padding=1), doubles, gradient)
    for ours, exact in zip(found, expected, strict=True):
        assert (ours - exact).abs().max() < 2e-5 * exact.abs().max()


def test_it_has_a_second_derivative():
    def penalty(convolve):
        maps, weight, bias = (x.requires_grad_() for x in draw(2, 16, 4, 5)[:3])
        loss = convolve(maps, weight, bias).square().mean()
        slopes = torch.autograd.grad(loss, (maps, weight), create_graph=True)
        return torch.autograd.grad(sum(x.square().sum() for x in slopes), (maps, weight))

    expected = penalty(lambda *x: F.conv2d(*x, padding=1))
    torch.testing.assert_close(penalty(_convolution.convolve), expected, rtol=1e-3, atol=1e-3)


def test_an_image_depends_on_neither_the_batch_nor_the_threads(threads):
    maps, weight, bias, _ = draw(9, 16, 10, 10)
    threads(1)
    alone = _convolution.convolve(maps[5:6], weight, bias)
    threads(3)
    assert torch.equal(_convolution.convolve(maps, weight, bias)[5:6], alone)


def test_it_takes_only_what_the_kernels_can_read():
    maps, weight, bias, _ = draw(2, 16, 4, 4)
    assert _convolution.suits_winograd(maps, weight, bias)
    for arguments in [
        (maps.double(), weight.double(), None),
        (maps.to("meta"), weight, bias),
        (maps[0], weight, bias),
        (maps[:0], weight, bias),
        (maps[:, :8], weight[:8, :8], None),
        (maps, weight[:8], None),
        (maps, weight[..., :1], bias),
        (maps, weight, bias[:1]),
    ]:
        assert not _convolution.suits_winograd(*arguments)
        with pytest.raises(ValueError, match="Expected float32 maps"):
            torch.ops.tdmer._convolve(*arguments)
    with pytest.raises(ValueError, match="like float32 maps"):
        torch.ops.tdmer._correlate(maps, maps[:1])


def test_the_ops_are_registered_as_they_behave():
    maps, weight, bias, gradient = draw(2, 16, 5, 4)
    torch.library.opcheck(torch.ops.tdmer._convolve, (maps, weight, bias))
    torch.library.opcheck(torch.ops.tdmer._correlate, (maps, gradient))
