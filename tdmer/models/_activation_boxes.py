"""A box around each image's subject, from the class activation map of its label."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from tdmer.models._classifier import CosineHead, frozen_parts_unfolded
from tdmer.models._resnets import GlobalAveragePool

_THRESHOLD = 0.6
_BATCH_SIZE = 64
_FLAT = 1e-8  # keeps a flat soft map from being 0/0


def has_activation_maps(network: nn.Module) -> bool:
    return any(map(_is_pool, network.modules()))


def activation_boxes(network: nn.Module, images: Tensor, labels: Tensor) -> Tensor:
    """int64 (N, 4): top, left, height and width. A flat map gives the whole image.

    `images` are normalised, and `network` returns `Outputs`. It is left as it was.
    """
    if not has_activation_maps(network):
        raise ValueError("activation maps need a network that averages feature maps, like a ResNet")
    boxes = torch.empty((len(images), 4), dtype=torch.int64, device=images.device)
    for first in range(0, len(images), _BATCH_SIZE):
        part = slice(first, first + _BATCH_SIZE)
        maps = _activation_maps(network, images[part], labels[part])
        boxes[part] = _bounding_boxes(maps, images.shape[2:])
    return boxes


def soft_activation_maps(
    network: nn.Module, images: Tensor, labels: Tensor
) -> tuple[Tensor, Tensor]:
    """The logits, and (N, 1, H, W) maps from 0 to 1. Gradients reach all but the head's rows."""
    _, rows = _pooled_and_rows(network, images, labels)
    pooled: list[Tensor] = []
    with ExitStack() as stack:
        for pool in filter(_is_pool, network.modules()):
            stack.enter_context(pool.register_forward_pre_hook(lambda _, x: pooled.append(x[0])))
        logits = network(images).logits
    maps = _weighted_sum(pooled, rows)
    maps = maps - maps.amin((2, 3), keepdim=True)
    maps = maps / (maps.amax((2, 3), keepdim=True) + _FLAT)
    return logits, F.interpolate(maps, images.shape[2:], mode="bilinear")


def _activation_maps(network: nn.Module, images: Tensor, labels: Tensor) -> Tensor:
    pooled, rows = _pooled_and_rows(network, images, labels)
    return _weighted_sum([maps.detach().float() for maps in pooled], rows)


def _pooled_and_rows(
    network: nn.Module, images: Tensor, labels: Tensor
) -> tuple[list[Tensor], Sequence[Tensor]]:
    """Each branch's last maps, and their gradients. Under a linear head, that is its row."""
    with _watch_pools(network) as pooled, torch.inference_mode(False), torch.enable_grad():
        # Clones, since autograd refuses tensors that were made in inference mode.
        logits = network(images.clone()).logits
        score = logits.gather(1, labels.to(logits.device, torch.int64, copy=True)[:, None]).sum()
        return pooled, torch.autograd.grad(score, pooled, materialize_grads=True)


def _weighted_sum(pooled: list[Tensor], rows: Sequence[Tensor]) -> Tensor:
    """(N, 1, h, w), summed over the channels and the branches."""
    products = (maps * row for maps, row in zip(pooled, rows, strict=True))
    return torch.stack([product.sum(1, keepdim=True) for product in products]).sum(0)


def _bounding_boxes(maps: Tensor, size: torch.Size) -> Tensor:
    maps = maps - maps.amin((2, 3), keepdim=True)
    maps = (maps / maps.amax((2, 3), keepdim=True)).nan_to_num(0)
    maps = F.interpolate(maps, size, mode="bilinear")[:, 0]
    # Resizing can take a narrow peak below the threshold.
    bright = (maps > _THRESHOLD) | (maps == maps.amax((1, 2), keepdim=True))
    (top, height), (left, width) = _extent(bright.any(2)), _extent(bright.any(1))
    return torch.stack([top, left, height, width], dim=1)


def _extent(marks: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's first mark, and the length from there to its last."""
    before, after = (side.byte().argmax(1) for side in (marks, marks.flip(1)))
    return before, marks.shape[1] - before - after


@contextmanager
def _watch_pools(network: nn.Module) -> Iterator[list[Tensor]]:
    """Holds the network in eval mode, and collects what its pools receive, as leaves."""
    pooled: list[Tensor] = []

    def collect(_: nn.Module, inputs: tuple[Tensor]) -> Tensor:
        pooled.append(inputs[0].detach().requires_grad_())
        return pooled[-1]

    with ExitStack() as stack:
        for module in network.modules():
            stack.callback(setattr, module, "training", module.training)
            module.training = False
            if _is_pool(module):
                stack.enter_context(module.register_forward_pre_hook(collect))
            elif isinstance(module, CosineHead):
                stack.enter_context(module.register_forward_hook(_hold_length))
        yield pooled


def _hold_length(_: nn.Module, inputs: tuple[Tensor], cosines: Tensor) -> Tensor:
    """The same cosines, whose gradient is the proxy instead of its part across the features."""
    length = inputs[0].norm(dim=1).clamp_min(1e-12)[:, None, None]
    return cosines * (length / length.detach())


def _is_pool(module: nn.Module) -> bool:
    if type(module).__name__ == "SelectAdaptivePool2d":  # timm's, which is slow to import
        return isinstance(module.pool, nn.AdaptiveAvgPool2d)
    return isinstance(module, GlobalAveragePool)


# A network with a learnt rational function in place of each ReLU (Molina et al., 2020).


# a₀ to a₅, then b₁ to b₄. They imitate ReLU on [−3, 3] only.
LIKE_RELU = (
    *(0.029964, 0.616898, 2.375348, 3.065990, 1.524683, 0.252807),
    *(-1.191550, 4.408049, 0.911036, 0.348850),
)
_RELUS = (F.relu, torch.relu, torch.relu_, Tensor.relu, Tensor.relu_)


def rational(x: Tensor, coefficients: Tensor) -> Tensor:
    """(a₀ + a₁x + … + a₅x⁵) / (1 + |b₁x| + … + |b₄x⁴|)."""
    return _polynomial(x, coefficients[:6]) / (
        1 + x.abs() * _polynomial(x.abs(), coefficients[6:].abs())
    )


def _polynomial(x: Tensor, coefficients: Tensor) -> Tensor:
    *lower, value = coefficients
    for coefficient in reversed(lower):
        value = value * x + coefficient
    return value


class _ReplacedReLUs(TorchFunctionMode):
    """Gives `replacement` the input of each ReLU, and how many ReLUs came before it."""

    def __init__(self, replacement: Callable[[Tensor, int], Tensor]) -> None:
        super().__init__()
        self._replacement, self.calls = replacement, 0

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func not in _RELUS:
            return func(*args, **(kwargs or {}))
        self.calls += 1
        return self._replacement(args[0], self.calls - 1)


class WithRationals(nn.Module):
    """The network itself, not a copy. Row k of `coefficients` stands in for the k-th ReLU."""

    def __init__(self, network: nn.Module, coefficients: Tensor) -> None:
        super().__init__()
        self.network, self._coefficients = network, coefficients

    def forward(self, images: Tensor) -> Any:
        replaced = _ReplacedReLUs(lambda x, number: rational(x, self._coefficients[number]))
        with frozen_parts_unfolded(self.network), replaced:
            return self.network(images)


@torch.no_grad()
def count_relus(network: nn.Module, images: Tensor) -> int:
    """How many ReLUs a forward pass applies. One module may be called several times."""
    with _ReplacedReLUs(lambda x, _: x) as counter:
        network(images)
    return counter.calls
