"""Images or feature maps: what a run trains on, stores and scores. Other files ask this one."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from tdmer.data import Dataset, Pool, ResidentImages, Shard, TaskImages, TaskMaps, remembered_images
from tdmer.experiment._compression import Sample, stores_maps
from tdmer.experiment._errors import SettingsError
from tdmer.experiment._settings import Settings
from tdmer.learners import Halves, Learner, Stage, Task, overrides
from tdmer.memory import ReplayMemory
from tdmer.models import Outputs, batch_size_for, fold_batch_norms, forward_in, infer
from tdmer.ops import Augment, Batch, ImageShape, image_shape, prepare

Timer = Callable[[nn.Module, ImageShape], float]  # a network's seconds for one input of a shape

MAPS = "maps"  # the extra in which an archive may keep them
_ALL = Shard()


class NewImages(NamedTuple):
    """Some images in the two forms that a task needs. In a plain run, both are the images."""

    pooled: TaskImages  # as the pools and the memory take them
    shown: TaskImages  # as the learner takes them


@dataclass(frozen=True)
class Inputs:
    """A plain run's inputs, which are images throughout."""

    shape: ImageShape
    augment: Augment
    policy: str = "none"

    @property
    def transform(self) -> Augment:
        """How test images are normalised."""
        return Augment(mean=self.augment.mean, std=self.augment.std)

    @property
    def exemplar_shape(self) -> ImageShape:
        return self.shape

    @property
    def exemplar_views(self) -> int:
        """The heads are fitted to each exemplar, and to its mirror image."""
        return 2

    def for_codec(self, sample: Sample) -> Sample:
        """What stands for a sample of the images when the codec is chosen."""
        return sample

    def for_learner(self, task: Task, told: Task) -> Task:
        """`told` is what the learner is told of the task."""
        return told

    def suit_codec(self, task: Task) -> bool:
        """Whether the task's pools hold the kind of input that the codec takes."""
        return True

    def check_stage(self, task: Task, stage: Stage) -> None:
        """Raise SettingsError if these inputs cannot serve the stage."""

    def open(self, learner: Learner, task: Task, images: TaskImages) -> NewImages:
        return NewImages(images, images)

    def for_memory(self, learner: Learner, new: NewImages) -> NewImages:
        """The new images once the task has trained, with `pooled` as the memory stores them."""
        return new

    def for_scoring(
        self, learner: Learner, images: TaskImages, shard: Shard = _ALL
    ) -> tuple[TaskImages, Shard]:
        """What to keep of test images, and which part of that this process scores."""
        return images, shard

    def pool(
        self, task: Task, new: TaskImages | None, memory: ReplayMemory | None, **options: Any
    ) -> Pool:
        return Pool(new, memory, self.augment, policy=self.policy, **options)

    def fed(self, learner: Learner, task: Task, stage: Stage, precision: str) -> Stage:
        """The stage, made to take the batches of the task's pools."""
        return stage

    def batches(self, images: TaskImages, shard: Shard = _ALL) -> Iterator[tuple[Tensor, Tensor]]:
        """Unaugmented batches for a network, with their labels."""
        size = batch_size_for(images.shape, images.labels.device)
        for values, labels in images.batches(size, shard):
            is_pixels = values.dtype == torch.uint8
            yield prepare(values, augment=self.transform) if is_pixels else values, labels

    def outputs(
        self, learner: Learner, images: TaskImages, shard: Shard = _ALL
    ) -> Iterator[tuple[Tensor, Outputs, Tensor]]:
        """Each of the `batches`, the learner's outputs for it, and its labels."""
        network = _halves(learner).back if isinstance(images, TaskMaps) else learner
        learner.eval()
        for values, labels in self.batches(images, shard):
            yield values, infer(network, values), labels

    def exemplar_features(
        self, learner: Learner, memory: ReplayMemory, index: Tensor, mirrors: bool
    ) -> list[Tensor]:
        """These exemplars' labels and kinds, and then the features of each view of them."""
        images, labels, kinds = memory.batch(index, augment=self.transform, dtype=torch.float32)
        views = [images, images.flip(3)] if mirrors else [images]
        return [labels, kinds, *(infer(learner, x).features for x in views)]

    @property
    def archived_bytes(self) -> int:
        """The size of an image's extras in `to_archive`."""
        return 0

    def to_archive(self, tests: TaskImages) -> dict[str, Tensor]:
        """Extras for an archive to keep, from what `for_scoring` gave."""
        return {}

    def from_archive(self, archive: ReplayMemory, device: torch.device) -> TaskImages:
        """The archive's test images in order of position, to give to `for_scoring`."""
        return remembered_images(archive, device)

    def random(self, task: Task, labels: Tensor) -> TaskImages:
        """For a dry run: noise that stands for the `pooled` images."""
        pixels = torch.randint(256, (len(labels), *self.shape), dtype=torch.uint8)
        return ResidentImages(pixels.to(labels.device), labels)

    def time_passes(self, learner: Learner, time: Timer) -> tuple[float, float, float]:
        """For a dry run: the seconds for an input's `outputs`, and what else it costs to open an
        image and to take an exemplar's features.
        """
        return time(learner, self.shape), 0.0, 0.0


@dataclass(frozen=True, kw_only=True)
class FrontInputs(Inputs):
    """The learner has halves. Once its front is frozen, it gets the front's maps of the images.

    The memory still stores images, which pass through the front in each step, unaugmented.
    """

    map_shape: ImageShape
    first_frozen: int  # the first task throughout which the front is frozen

    def on_maps(self, task: Task) -> bool:
        return task.index >= self.first_frozen

    def maps(self, learner: Learner, images: TaskImages, shard: Shard = _ALL) -> TaskImages:
        """Pass the shard's images through the front, unless they are maps already.

        Checkpoints do not hold the task's or the test images' maps, so a resumed run computes them
        again.
        """
        if isinstance(images, TaskMaps):
            return images
        front, part = _halves(learner.eval()).front, shard.of(0, len(images))
        with torch.no_grad():
            front = fold_batch_norms(front) if part else front
            maps: Any = (infer(front, x) for x, _ in self.batches(images, shard))
            return TaskMaps.spilled(maps, self.map_shape, images.labels[part.start : part.stop])

    def for_learner(self, task: Task, told: Task) -> Task:
        return replace(told, on_maps=self.on_maps(task))

    def check_stage(self, task: Task, stage: Stage) -> None:
        if stage.paired or stage.after_epoch:
            raise SettingsError(
                "this method needs batches of images, but the learner trains on feature maps; "
                "give another --learner"
            )
        if stage.pool == "memory" and not self.suit_codec(task):
            raise SettingsError(
                f"the stage {stage.name!r} trains on images, but the memory holds feature "
                "maps; declare it only if task.on_maps is set"
            )

    def open(self, learner: Learner, task: Task, images: TaskImages) -> NewImages:
        return NewImages(images, self.maps(learner, images) if self.on_maps(task) else images)

    def for_scoring(
        self, learner: Learner, images: TaskImages, shard: Shard = _ALL
    ) -> tuple[TaskImages, Shard]:
        if learner.other_networks():  # which take images
            return images, shard
        return self.maps(learner, images, shard), _ALL

    def pool(
        self, task: Task, new: TaskImages | None, memory: ReplayMemory | None, **options: Any
    ) -> Pool:
        if self.on_maps(task):
            return Pool(new, memory, self.transform, **options)
        return super().pool(task, new, memory, **options)

    def fed(self, learner: Learner, task: Task, stage: Stage, precision: str) -> Stage:
        if not self.on_maps(task):
            return stage
        front = fold_batch_norms(_halves(learner).front)

        def mix(batch: Batch) -> Any:
            size = batch_size_for(batch.images.shape, batch.images.device)
            with torch.no_grad():
                maps = torch.cat(
                    [forward_in(precision, front, x) for x in batch.images.split(size)]
                )
            batch = batch._replace(images=maps.float())
            return batch if stage.mix is None else stage.mix(batch)

        return replace(stage, mix=mix)

    @property
    def archived_bytes(self) -> int:
        """A map of one pixel is small enough to keep, so its image passes the front only once."""
        return torch.float16.itemsize * self.map_shape[0] if self.map_shape[1:] == (1, 1) else 0

    def to_archive(self, tests: TaskImages) -> dict[str, Tensor]:
        return {MAPS: tests.read(np.arange(len(tests))).half().cpu()} if self.archived_bytes else {}

    def from_archive(self, archive: ReplayMemory, device: torch.device) -> TaskImages:
        images = super().from_archive(archive, device)
        if not self.archived_bytes:
            return images
        return TaskMaps(archive.get_extras(range(len(archive)))[MAPS], images.labels)

    def time_passes(self, learner: Learner, time: Timer) -> tuple[float, float, float]:
        front, back = _halves(learner)
        opening = time(front, self.shape)
        return time(back, self.map_shape), opening, self.exemplar_views * opening


class MapInputs(FrontInputs):
    """The memory stores the front's maps too."""

    @property
    def exemplar_shape(self) -> ImageShape:
        return self.map_shape

    @property
    def exemplar_views(self) -> int:
        return 1

    def for_codec(self, sample: Sample) -> Sample:
        return lambda: torch.zeros(1, *self.map_shape)

    def suit_codec(self, task: Task) -> bool:
        return self.on_maps(task)

    def open(self, learner: Learner, task: Task, images: TaskImages) -> NewImages:
        shown = super().open(learner, task, images).shown
        return NewImages(shown, shown)

    def for_memory(self, learner: Learner, new: NewImages) -> NewImages:
        maps = self.maps(learner, new.shown)  # the front may only now have been trained
        return NewImages(maps, maps)

    def pool(
        self, task: Task, new: TaskImages | None, memory: ReplayMemory | None, **options: Any
    ) -> Pool:
        if self.on_maps(task):
            return Pool(new, memory, Augment(), **options)
        return super().pool(task, new, None, **options)  # the empty memory would refuse images

    def fed(self, learner: Learner, task: Task, stage: Stage, precision: str) -> Stage:
        return stage

    def exemplar_features(
        self, learner: Learner, memory: ReplayMemory, index: Tensor, mirrors: bool
    ) -> list[Tensor]:
        maps, labels, kinds = memory.batch(index, dtype=torch.float32)
        return [labels, kinds, infer(_halves(learner).back, maps).features]

    def random(self, task: Task, labels: Tensor) -> TaskImages:
        if self.on_maps(task):
            return TaskMaps(torch.rand(len(labels), *self.map_shape), labels)
        return super().random(task, labels)

    def time_passes(self, learner: Learner, time: Timer) -> tuple[float, float, float]:
        return *super().time_passes(learner, time)[:2], 0.0


@torch.no_grad()
def choose_inputs(learner: Learner, settings: Settings, dataset: Dataset) -> Inputs:
    """`learner` is a fresh one."""
    plain = Inputs(dataset.image_shape, dataset.augment, settings.augment or "none")
    if (halves := learner.halves()) is None:
        if stores_maps(settings):
            raise SettingsError(
                f"{settings.codec} stores feature maps, but {settings.learner} trains on images; "
                "give --learner latent, or another --codec"
            )
        return plain
    if overrides(learner, Learner.revise_exemplars):
        raise SettingsError(
            f"{settings.learner} trains on feature maps, so its exemplars cannot be tuned"
        )
    return (MapInputs if stores_maps(settings) else FrontInputs)(
        **vars(plain),
        map_shape=image_shape(halves.front.eval()(torch.zeros(1, *plain.shape))),
        first_frozen=0 if settings.pretrained else 1,
    )


def _halves(learner: Learner) -> Halves:
    halves = learner.halves()
    assert halves is not None
    return halves
