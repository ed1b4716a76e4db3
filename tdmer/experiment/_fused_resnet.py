"""Runs a CIFAR ResNet's stages on the CPU's fused kernel, unless it is not as it was built."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from tdmer.models._cifar_resnet import Block, CifarResNet, faster_forward
from tdmer.ops import _residual_chain
from tdmer.ops._backends import CPU_LEVELS, backend_name
from tdmer.ops._convolution import CHANNELS
from tdmer.ops._residual_chain import Unit

Layer = tuple[Any, Any]  # a convolution and its BatchNorm, which folding turns into an Identity


@contextmanager
def fused_resnets() -> Iterator[None]:
    token = faster_forward.set(_forward)
    try:
        yield
    finally:
        faster_forward.reset(token)


def _forward(network: CifarResNet, images: Tensor) -> Tensor | None:
    is_plain = type(images) is Tensor and images.is_cpu and images.dtype == torch.float32
    if not is_plain or torch.is_autocast_enabled("cpu") or backend_name("cpu") not in CPU_LEVELS:
        return None
    with torch._C.DisableTorchFunction():  # a mode would be called for every attribute of a tensor
        chains = _chains(network)
        if chains is None or not _can_run(network, chains, images):
            return None
        maps = images
        for entry, layers in chains:
            shortcut = None if entry is None else entry.shortcut(maps)
            maps = _run(layers[0][0](maps), shortcut, layers)
        return network.pool(maps)


def _chains(network: Any) -> list[tuple[Any, list[Layer]]] | None:
    """The layers of each width, with the block that enters it. None for any other wiring."""
    stem = list(network.stem.children())
    if type(network.stem) is not nn.Sequential or len(stem) != 3 or type(stem[2]) is not nn.ReLU:
        return None
    chains: list[tuple[Any, list[Layer]]] = [(None, [(stem[0], stem[1])])]
    for stage in network.stages.children():
        if not type(network.stages) is type(stage) is nn.Sequential:
            return None
        for block in stage:
            if type(block) is not Block or type(block.activation) is not nn.ReLU:
                return None
            if type(block.shortcut) is not nn.Identity:
                chains.append((block, []))
            chains[-1][1].extend([(block.conv1, block.bn1), (block.conv2, block.bn2)])
    return chains


def _can_run(network: nn.Module, chains: list[tuple[Any, list[Layer]]], images: Tensor) -> bool:
    if images.dim() != 4 or len(images) < 2 or any(map(_is_watched, network.modules())):
        return False
    if not all(_is_chain(layers) for _, layers in chains):
        return False
    tensors = [*network.parameters(), images]
    if not all(type(x) in (nn.Parameter, Tensor) and x.dtype == images.dtype for x in tensors):
        return False
    all_train = all(_is_training(layers[0][1]) for _, layers in chains)
    return all_train or not (torch.is_grad_enabled() and any(x.requires_grad for x in tensors))


def _is_watched(module: nn.Module) -> bool:
    hooks = module._forward_hooks, module._forward_pre_hooks
    return any(
        (*hooks, module._backward_hooks, module._backward_pre_hooks, "forward" in vars(module))
    )


def _is_chain(layers: list[Layer]) -> bool:
    if any(type(conv) is not nn.Conv2d for conv, _ in layers):
        return False
    width, first_norm = layers[0][0].out_channels, layers[0][1]
    is_folded = type(first_norm) is nn.Identity
    usual = (width, width, 3, 3), (1, 1), (1, 1), (1, 1), "zeros"
    return (
        width in CHANNELS
        and all(
            (x.weight.shape, x.stride, x.padding, x.dilation, x.padding_mode) == usual
            and (is_folded or x.bias is None)
            for x, _ in layers[1:]
        )
        and all(
            type(x) is nn.Identity if is_folded else _is_like(x, first_norm, width)
            for _, x in layers
        )
    )


def _is_like(norm: Any, first: Any, width: int) -> bool:
    return (
        type(norm) is type(first) is nn.BatchNorm2d
        and (norm.training, norm.momentum, norm.eps) == (first.training, first.momentum, first.eps)
        and norm.momentum is not None
        and norm.track_running_stats
        and all(
            x is not None and x.shape == (width,) and x.dtype == torch.float32 and x.is_contiguous()
            for x in (norm.weight, norm.bias, norm.running_mean, norm.running_var)
        )
    )


def _is_training(norm: nn.Module) -> bool:
    return type(norm) is nn.BatchNorm2d and norm.training


def _run(maps: Tensor, shortcut: Tensor | None, layers: list[Layer]) -> Tensor:
    """`maps` come from the first layer's convolution, which has added its own bias."""
    if shortcut is not None:
        shortcut = shortcut.expand_as(maps)
    norm = layers[0][1]
    if type(norm) is nn.Identity:
        units = [Unit(conv.weight, None, conv.bias, None, None) for conv, _ in layers]
        return _residual_chain.infer(maps, shortcut, [Unit(*[None] * 5), *units[1:]], 0.0)
    units = [Unit(c.weight, n.weight, n.bias, n.running_mean, n.running_var) for c, n in layers]
    units[0] = units[0]._replace(weight=None)
    if not norm.training:
        return _residual_chain.infer(maps, shortcut, units, norm.eps)
    torch._foreach_add_([n.num_batches_tracked for _, n in layers], 1)
    return _residual_chain.train(maps, shortcut, units, norm.momentum, norm.eps)
