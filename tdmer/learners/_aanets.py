"""AANets (Liu et al., 2021), on LUCIR or PODNet."""

import copy
import math
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tdmer.learners._base import EpochEnd, Learner, Setup, Stage, Task, TaskImages
from tdmer.learners._cosine import LUCIR, PODNet
from tdmer.models import StagedBackbone
from tdmer.ops import Batch


class ScaledConvolution(nn.Module):
    """Keeps a convolution's kernels, and learns one factor for each pair of channels."""

    kernels: Tensor

    def __init__(self, convolution: nn.Conv2d) -> None:
        super().__init__()
        self.geometry: tuple[Any, ...] = (
            convolution.stride,
            convolution.padding,
            convolution.dilation,
            1,
        )
        self.register_buffer("kernels", convolution.weight.detach().clone())
        self.scales = nn.Parameter(self.kernels.new_ones(self.kernels.shape[:2]))

    def forward(self, maps: Tensor) -> Tensor:
        return F.conv2d(maps, self.kernels * self.scales[..., None, None], None, *self.geometry)


class AggregatedStage(nn.Module):
    """An ordinary stage until `split`, and then α·stable + (1 − α)·plastic."""

    alpha: Tensor  # a buffer, so that the learner's optimiser leaves it alone

    def __init__(self, stage: nn.Module) -> None:
        super().__init__()
        self.plastic = stage
        self.stable: nn.Module | None = None
        self.register_buffer("alpha", torch.tensor(0.5))

    def split(self) -> None:
        self.stable = copy.deepcopy(self.plastic)
        for parent in list(self.stable.modules()):
            for name, child in parent.named_children():
                if isinstance(child, nn.Conv2d):
                    setattr(parent, name, ScaledConvolution(child))

    def forward(self, maps: Tensor) -> Tensor:
        plastic = self.plastic(maps)
        if self.stable is None:
            return plastic
        return plastic + self.alpha * (self.stable(maps) - plastic)


def aggregated(backbone: StagedBackbone) -> StagedBackbone:
    """The same function, with one AggregatedStage as each stage. The stem joins the first."""
    first, *others = backbone.stages
    parts = nn.Sequential(backbone.stem, first), *others
    stages = nn.Sequential(*(nn.Sequential(AggregatedStage(part)) for part in parts))
    return StagedBackbone(nn.Identity(), stages, backbone.feature_size)


class AANets(Learner):
    """Its `model` is the whole host learner, built on a backbone whose stages have two branches.

    From the second task on, a stage's output is α·stable + (1 − α)·plastic. The stable branch keeps
    its kernels, and learns only a factor for each pair of channels. After each epoch, a pass over a
    balanced sample trains α at the rate `alpha_rate`. `aanets_host` is "podnet" or "lucir". The
    task's measurements record each α.

    The BatchNorm layers of both branches train, and the parameter count includes the fixed kernels.
    """

    uses_memory = True
    fixed_options = ("podnet_nme",)

    def __init__(
        self,
        setup: Setup,
        *,
        aanets_host: str = "podnet",
        alpha_rate: float = 1e-8,
        podnet_nme: bool = False,
    ) -> None:
        if aanets_host not in ("podnet", "lucir"):
            raise ValueError(f"aanets_host must be podnet or lucir, not {aanets_host!r}")
        if setup.frozen:
            raise ValueError("aanets learns by changing its backbone; drop freeze")
        if podnet_nme and aanets_host != "podnet":
            raise ValueError("podnet_nme needs the aanets_host podnet; drop it")
        if not 0 <= alpha_rate < math.inf:
            raise ValueError(f"alpha_rate must be at least 0, not {alpha_rate}")
        self._host_name, self._for_nme = aanets_host, podnet_nme
        self._alpha_rate, self._batch_size = alpha_rate, setup.batch_size or self.default_batch_size
        super().__init__(setup)

    def build_model(self, setup: Setup) -> Learner:
        def make_backbone(**variant: bool) -> StagedBackbone:
            if not isinstance(backbone := setup.make_backbone(**variant), StagedBackbone):
                raise ValueError(
                    "aanets doubles the stages of a ResNet, which this backbone does not show; "
                    "use a built-in one, such as resnet32 or resnet18"
                )
            return aggregated(backbone)

        own = replace(setup, make_backbone=make_backbone)
        return LUCIR(own) if self._host_name == "lucir" else PODNet(own, podnet_nme=self._for_nme)

    def parameter_count(self) -> int:
        buffers = self.model.model.named_buffers()
        fixed = sum(x.numel() for name, x in buffers if name.endswith(".kernels"))
        return self.model.parameter_count() + fixed

    def grow(self, task: Task) -> None:
        self.model.grow(task)
        for stage in self._aggregated_stages():
            if task.index and stage.stable is None:
                stage.split()

    def prepare(self, task: Task, images: TaskImages) -> None:
        self.model.prepare(task, images)

    def stages(self, task: Task) -> list[Stage]:
        main, *others = self.model.stages(task)
        return [replace(main, after_epoch=self._train_alphas) if task.index else main, *others]

    def loss(self, task: Task, outputs: Any, batch: Batch) -> Tensor:
        return self.model.loss(task, outputs, batch)

    def task_measurements(self) -> dict[str, float]:
        stages = enumerate(self._aggregated_stages(), 1)
        return {f"alpha_{n}": float(x.alpha) for n, x in stages if x.stable is not None}

    def _aggregated_stages(self) -> list[AggregatedStage]:
        return [stage for (stage,) in self.model.model.backbone.stages]

    def _train_alphas(self, end: EpochEnd) -> None:
        """One pass of plain SGD over a balanced sample."""
        alphas = [stage.alpha.requires_grad_() for stage in self._aggregated_stages()]
        for batch in end.sampler.balanced(self._batch_size):
            with torch.enable_grad():
                loss = F.cross_entropy(self(batch.images).logits, batch.labels)
            for alpha, gradient in zip(alphas, torch.autograd.grad(loss, alphas), strict=True):
                alpha.sub_(self._alpha_rate * gradient).clamp_(0, 1)
        for alpha in alphas:
            alpha.requires_grad_(False)
