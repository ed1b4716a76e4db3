"""Latent replay (Pellegrini et al., 2020): only the last stages learn, from feature maps."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from tdmer.learners._base import Learner, Setup, Stage, Task, TaskImages
from tdmer.learners._schedule import CosineAdamW
from tdmer.models import (
    Classifier,
    Halves,
    Outputs,
    QuickLinear,
    SteadyNorms,
    check_chain,
    cut_in_two,
)
from tdmer.ops import Batch

WHOLE_SCHEDULE = CosineAdamW(40, 1e-3, 0.0, weight_decay=0.05, warmup_epochs=1)
BACK_SCHEDULE = CosineAdamW(3, 5e-4, 0.0, weight_decay=0.01, warmup_epochs=1)
HEAD_GAIN = 20.0
RATE_CHANGES = 16  # in an epoch
SMALLEST_CROP = 6
FEWEST_COMPARED = 8  # the statistics of fewer maps are mostly noise


class Latent(Learner):
    """Trains the last `trained_stages` stages and the head, on random crops of the front's maps.

    AdamW runs for 3 epochs from a rate of 5e-4, or for 40 from 1e-3 in a first task that trains the
    whole network. The loss is cross-entropy with label `smoothing`. A crop has `crop` times a map's
    side, but at least 6 positions. The back's BatchNorm statistics stay fixed in training.

    The head's output is multiplied by 20 and its weights start 20 times smaller, so that it learns
    faster than the stages. The number of epochs has not been tuned. The treatment of BatchNorm was
    chosen on 296 validation photos, with one seed.

    A resumed run computes the maps of its images again. With several processes, each one computes
    the maps of all the task's training images.
    """

    uses_memory = True
    scales_outputs = True  # smoothed labels leave its logits too close together
    classifier = "softmax"
    default_batch_size = 32

    def __init__(
        self, setup: Setup, *, trained_stages: int = 1, crop: float = 0.6, smoothing: float = 0.1
    ) -> None:
        super().__init__(setup)
        if not (0 < crop <= 1 and 0 <= smoothing < 1):
            raise ValueError("crop must be in (0, 1], and smoothing in [0, 1)")
        self._trained_stages, self._crop, self._smoothing = trained_stages, crop, smoothing
        self._is_frozen = setup.frozen
        check_chain(self.model.backbone, setup.image_shape)
        self.norms = SteadyNorms(self.halves().back)

    def build_model(self, setup: Setup) -> Classifier:
        model = Classifier(setup.make_backbone())
        model.head = QuickLinear(model.head.weight.shape[1], HEAD_GAIN)
        return model

    def halves(self) -> Halves:
        return cut_in_two(self.model, self._trained_stages)

    def stages(self, task: Task) -> list[Stage]:
        stage = partial(Stage, "train", loss=partial(self.loss, task), rate_changes=RATE_CHANGES)
        if not task.on_maps:
            return [stage(self.model, self.model.parameters, schedule=WHOLE_SCHEDULE)]
        back = self.norms.applied_to(self.halves().back)
        return [stage(back, back.parameters, schedule=BACK_SCHEDULE, mix=self._with_crops)]

    def loss(self, task: Task, outputs: Outputs, batch: Batch) -> Tensor:
        smoothing = self._smoothing
        return F.cross_entropy(
            outputs.logits, batch.labels, reduction="none", label_smoothing=smoothing
        )

    def compare(self, task: Task, clean: Tensor, trained: Tensor) -> None:
        """Make the back treat clean maps as it has learnt to treat decoded ones.

        Only new classes have clean maps, and their statistics would misrepresent the old classes.
        The difference between the two forms of the same maps depends far less on the class.

        The new statistics serve only for herding, scoring and predicting. This step is skipped with
        `--freeze`, or with fewer than 8 maps.
        """
        if len(clean) >= FEWEST_COMPARED and not self._is_frozen:
            self.norms.adapt(self.halves().back, trained, clean)

    def finish(self, task: Task, images: TaskImages) -> None:
        if not task.on_maps:
            self.norms.record(self.halves().back)

    def _with_crops(self, batch: Batch) -> Batch:
        """A window of its own from each map."""
        maps = batch.images
        rows, columns = (self._window(maps, side) for side in maps.shape[2:])
        numbers = torch.arange(len(maps), device=maps.device)[:, None, None]
        windows = maps.permute(0, 2, 3, 1)[numbers, rows[:, :, None], columns[:, None]]
        return batch._replace(images=windows.permute(0, 3, 1, 2))

    def _window(self, maps: Tensor, side: int) -> Tensor:
        size = min(side, max(SMALLEST_CROP, round(self._crop * side)))
        starts = torch.randint(side - size + 1, (len(maps), 1), device=maps.device)
        return starts + torch.arange(size, device=maps.device)
