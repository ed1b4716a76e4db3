"""BatchNorm statistics that stay fixed in training, and are adapted to other inputs for testing."""

from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call


class SteadyNorms(nn.Module):
    """A record of a network's BatchNorm statistics. The network is not a part of this module."""

    means: Tensor
    variances: Tensor

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        channels = sum(norm.num_features for norm in _norms(network).values())
        self.register_buffer("means", torch.empty(channels))
        self.register_buffer("variances", torch.empty(channels))
        self.record(network)

    def record(self, network: nn.Module) -> None:
        for name, kept in self._by_name(network):
            kept.copy_(network.get_buffer(name))

    def applied_to(self, network: nn.Module) -> nn.Module:
        """The network, made to use the recorded statistics even in train mode."""
        return _WithStatistics(network, dict(self._by_name(network)))

    @torch.no_grad()
    def adapt(self, network: nn.Module, familiar: Tensor, other: Tensor) -> None:
        """Set the statistics of a network in eval mode, for inputs that are like `other`.

        Each BatchNorm's outputs for `other` then have the mean and variance that its outputs for
        `familiar` have under the recorded statistics.
        """
        moments: dict[nn.Module, tuple[Tensor, Tensor]] = {}

        def note_then_match(norm: Any, inputs: tuple[Tensor]) -> None:
            variance, mean = torch.var_mean(inputs[0], (0, 2, 3), correction=0)
            familiar_variance, familiar_mean = moments.setdefault(norm, (variance, mean))
            if familiar_mean is not mean:
                ratio = (variance + norm.eps) / (familiar_variance + norm.eps)
                norm.running_mean.copy_(mean - (familiar_mean - norm.running_mean) * ratio.sqrt())
                norm.running_var.mul_(ratio)

        for name, kept in self._by_name(network):
            network.get_buffer(name).copy_(kept)
        with ExitStack() as hooks:
            for norm in _norms(network).values():
                hooks.enter_context(norm.register_forward_pre_hook(note_then_match))
            network(familiar)
            network(other)

    def _by_name(self, network: nn.Module) -> Iterator[tuple[str, Tensor]]:
        """Views of the record, under the names of the network's buffers."""
        start = 0
        for name, norm in _norms(network).items():
            channels = slice(start, start := start + norm.num_features)
            yield f"{name}.running_mean", self.means[channels]
            yield f"{name}.running_var", self.variances[channels]


class _WithStatistics(nn.Module):
    def __init__(self, network: nn.Module, statistics: dict[str, Tensor]) -> None:
        super().__init__()
        self.network, self._statistics = network, statistics

    def train(self, mode: bool = True) -> "_WithStatistics":
        super().train(mode)
        for norm in _norms(self.network).values():
            norm.eval()
        return self

    def forward(self, inputs: Tensor) -> Any:
        return functional_call(self.network, self._statistics, (inputs,))


def _norms(network: nn.Module) -> dict[str, nn.BatchNorm2d]:
    return {
        name: module
        for name, module in network.named_modules()
        if isinstance(module, nn.BatchNorm2d) and module.track_running_stats
    }
