"""Layers that training leaves alone, wherever a learner has put them or copies of them."""

from collections.abc import Iterable

from torch import nn

_MARK = "_tdmer_frozen"


def freeze(module: nn.Module) -> nn.Module:
    for layer in module.modules():
        setattr(layer, _MARK, True)
    return module


def unfrozen(parameters: Iterable[nn.Parameter], network: nn.Module) -> list[nn.Parameter]:
    """Those of the parameters that belong to none of the network's frozen layers."""
    frozen = {x for layer in _frozen_layers(network) for x in layer.parameters(recurse=False)}
    return [parameter for parameter in parameters if parameter not in frozen]


def train_unfrozen(network: nn.Module) -> None:
    """Train mode, except in frozen layers, so that their statistics stay and they drop nothing."""
    network.train()
    for layer in _frozen_layers(network):
        layer.training = False


def _frozen_layers(network: nn.Module) -> list[nn.Module]:
    return [layer for layer in network.modules() if _MARK in vars(layer)]
