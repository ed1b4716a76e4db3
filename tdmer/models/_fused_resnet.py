"""Runs a ResNet's narrow stages on the CPU's fused kernel, unless the network has been altered."""

import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from tdmer.models._arithmetic import note_convolutions
from tdmer.models._resnets import Block, faster_forward
from tdmer.ops import CHANNELS, CPU_LEVELS, Unit, backend_name, infer_chain, train_chain

Layer = tuple[Any, Any]  # a convolution and its BatchNorm, which folding turns into an Identity

_HOOKS = "_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"


class _Chain(NamedTuple):
    """Layers of equal width. The kernel runs all but the shortcut and the first convolution."""

    shortcut: nn.Module | None  # of the first block; None if the chain starts with the stem
    layers: list[Layer]


Step = _Chain | nn.Module


class _Inspected:
    """A network's steps, whose chains suit the kernel for as long as their `_state` is the same."""

    def __init__(self, steps: list[Step], chains: list[list[Layer]]) -> None:
        self.steps = steps
        self._layers = [x for layers in chains for x in chain(*layers)]
        self._held = list(self._tensors())  # while they are held, no other can take their ids
        # The kernel has gradients only in train mode.
        self.has_gradients = all(_is_training(layers[0][1]) for layers in chains)
        self._first_state = self._state()

    def is_current(self) -> bool:
        return self._state() == self._first_state

    def _state(self) -> list[int]:
        """`next_id` counts every hook that has been registered anywhere."""
        modes = [layer.training for layer in self._layers]
        return [RemovableHandle.next_id, *modes, *map(id, self._tensors())]

    def _tensors(self) -> Iterator[Tensor]:
        for layer in self._layers:
            stored = chain(layer._parameters.values(), layer._buffers.values())
            yield from (x for x in stored if x is not None)


_inspected: ContextVar[dict[nn.Module, _Inspected] | None] = ContextVar("inspected", default=None)


def fused_resnets() -> AbstractContextManager[None]:
    """Within this context, ResNets use the fused kernel where they can."""
    return _setting(faster_forward, _forward)


@contextmanager
def fixed_layers() -> Iterator[None]:
    """A promise that meanwhile no layer is replaced or configured anew, as within an epoch.

    A network is then inspected again only if it changes its mode, its hooks or its tensors.
    """
    with _setting(_inspected, {}):
        yield


@contextmanager
def _setting(variable: ContextVar[Any], value: object) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def _forward(network: nn.Module, images: Tensor) -> Tensor | None:
    """The last stage's maps, or None if its ordinary modules must run instead."""
    if not _is_cpu_float32(images) or images.dim() != 4 or len(images) < 2:
        return None
    if torch.is_autocast_enabled("cpu") or backend_name("cpu") not in CPU_LEVELS:
        return None
    # Otherwise any active TorchFunctionMode would be called for each attribute of each tensor.
    with torch._C.DisableTorchFunction():
        if (inspected := _inspect(network)) is None:
            return None
        lacks_gradients = torch.is_grad_enabled() and not inspected.has_gradients
        tensors = chain([images], network.parameters(), network.buffers())
        if lacks_gradients and any(x.requires_grad for x in tensors):
            return None
    maps = images
    for step in inspected.steps:
        maps = _run_chain(step, maps) if isinstance(step, _Chain) else step(maps)
    return maps


def _run_chain(step: _Chain, maps: Tensor) -> Tensor:
    shortcut = None if step.shortcut is None else step.shortcut(maps)
    maps = step.layers[0][0](maps)
    with torch._C.DisableTorchFunction():
        maps = _run(maps, shortcut, step.layers)
        note_convolutions(len(step.layers) - 1, maps)
    return maps


def _inspect(network: nn.Module) -> _Inspected | None:
    """None unless the kernel gives what the modules would."""
    if (known := _inspected.get()) is None:
        known = {}
    if network in known and known[network].is_current():
        return known[network]
    steps = _steps(network) or []
    chains = [step.layers for step in steps if isinstance(step, _Chain)]
    if not chains or not all(map(_is_chain, chains)):
        return None
    if _has_global_hooks() or any(map(_is_hooked, network.modules())):
        return None
    weighted = [x for layers in chains for x in chain(*layers) if type(x) is not nn.Identity]
    if not all(x is None or _is_cpu_float32(x) for m in weighted for x in (m.weight, m.bias)):
        return None
    known[network] = _Inspected(steps, chains)
    return known[network]


def _steps(network: Any) -> list[Step] | None:
    """Split the network into chains, and modules that are left to torch: a stem that pools, and
    blocks that are too wide for the kernel. None if its structure is unusual.
    """
    stem, stages = network.stem, network.stages
    if type(stages) is not nn.Sequential or any(type(x) is not nn.Sequential for x in stages):
        return None
    is_plain = type(stem) is nn.Sequential and len(stem) == 3 and type(stem[2]) is nn.ReLU
    steps: list[Step] = [_Chain(None, [(stem[0], stem[1])]) if is_plain else stem]
    for block in chain(*stages):
        if getattr(getattr(block, "conv1", None), "out_channels", 0) > max(CHANNELS):
            steps.append(block)
        elif (shortcut := _shortcut(block)) is None:
            return None
        else:
            layers = [(block.conv1, block.bn1), (block.conv2, block.bn2)]
            if isinstance(steps[-1], _Chain) and type(shortcut) is nn.Identity:
                steps[-1].layers.extend(layers)
            else:
                steps.append(_Chain(shortcut, layers))
    return steps


def _shortcut(block: Any) -> nn.Module | None:
    """None unless the block is ours or torchvision's, with its usual ReLU."""
    if type(block) is Block and type(block.activation) is nn.ReLU:
        return block.shortcut
    resnets = sys.modules.get("torchvision.models.resnet")  # which is slow to import
    if resnets and type(block) is resnets.BasicBlock and type(block.relu) is nn.ReLU:
        return nn.Identity() if block.downsample is None else block.downsample
    return None


def _is_cpu_float32(tensor: Tensor) -> bool:
    is_ordinary = type(tensor) in (nn.Parameter, Tensor)  # not a subclass, such as a fake tensor
    return is_ordinary and tensor.is_cpu and tensor.dtype == torch.float32


def _has_global_hooks() -> bool:
    hooks = torch.nn.modules.module
    return any(getattr(hooks, f"_global{name}") for name in _HOOKS)


def _is_hooked(module: nn.Module) -> bool:
    fields = vars(module)
    return "forward" in fields or any(fields[name] for name in _HOOKS)


def _is_chain(layers: list[Layer]) -> bool:
    """Whether the kernel supports these layers: plain 3×3 convolutions and matching BatchNorms."""
    if any(type(conv) is not nn.Conv2d for conv, _ in layers):
        return False
    width, first_norm = len(layers[0][0].weight), layers[0][1]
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
            type(x) is nn.Identity if is_folded else _is_matching_norm(x, first_norm, width)
            for _, x in layers
        )
    )


def _is_matching_norm(norm: Any, first: Any, width: int) -> bool:
    return (
        type(norm) is type(first) is nn.BatchNorm2d
        and (norm.training, norm.momentum, norm.eps) == (first.training, first.momentum, first.eps)
        and norm.momentum is not None
        and norm.track_running_stats
        and all(
            x is not None and x.shape == (width,) and _is_cpu_float32(x) and x.is_contiguous()
            for x in (norm.weight, norm.bias, norm.running_mean, norm.running_var)
        )
    )


def _is_training(norm: nn.Module) -> bool:
    return type(norm) is nn.BatchNorm2d and norm.training


def _run(maps: Tensor, shortcut: Tensor | None, layers: list[Layer]) -> Tensor:
    """Run one chain. `maps` is the output of its first convolution, including any bias."""
    if shortcut is not None:
        shortcut = shortcut.to(maps).expand_as(maps)
    norm = layers[0][1]
    if type(norm) is nn.Identity:
        units = [Unit(conv.weight, None, conv.bias, None, None) for conv, _ in layers]
        return infer_chain(maps, shortcut, [Unit(*[None] * 5), *units[1:]], 0.0)
    units = [Unit(c.weight, n.weight, n.bias, n.running_mean, n.running_var) for c, n in layers]
    units[0] = units[0]._replace(weight=None)
    if not norm.training:
        return infer_chain(maps, shortcut, units, norm.eps)
    torch._foreach_add_([n.num_batches_tracked for _, n in layers], 1)
    return train_chain(maps, shortcut, units, norm.momentum, norm.eps)
