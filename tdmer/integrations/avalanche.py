"""A compressed storage policy for Avalanche's `ReplayPlugin`."""

import copy
import hashlib
import pickle
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tdmer.codecs import DEFAULT_CODEC, Codec
from tdmer.integrations._image_forms import ImageForm, to_pixels
from tdmer.memory import ReplayMemory
from tdmer.ops import check_integer

try:
    import dill  # type: ignore[import-untyped]
    from avalanche.benchmarks.utils import AvalancheDataset, DataAttribute
    from avalanche.benchmarks.utils.classification_dataset import (
        ClassificationDataset,
        TaskAwareSupervisedClassificationDataset,
    )
    from avalanche.training.storage_policy import ExemplarsBuffer
    from torchvision.transforms import functional as transforms

    from tdmer.integrations._avalanche_samples import TASK_LABELS, Layer, untransformed_samples
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        f"The Avalanche adapter needs {error.name}. "
        'In a clone of tdmer, run: pip install ".[avalanche]"',
        name=error.name,
    ) from error

__all__ = ["CompressedBuffer"]

_CHUNK_BYTES = 64 << 20  # bytes of pixels to read for each call of `add`


class _GroupKey(NamedTuple):
    target: int
    task: int | None
    form: ImageForm
    transforms: bytes  # a digest, because transforms from a checkpoint do not compare equal


class _Group(NamedTuple):
    """Exemplars that differ only in their pixels. The memory stores them as one class."""

    key: _GroupKey
    label: Any  # as the innermost data set gives it
    layers: tuple[Layer, ...]


class CompressedBuffer(ExemplarsBuffer):
    """A class-balanced Avalanche buffer that compresses images to fit more into its budget.

    Pass it as the `storage_policy` of a `ReplayPlugin`. It stores each image's untransformed
    pixels, and replays them through the transforms of the image's experience. If a class returns
    with another task label or other transforms, it gets an additional share of the budget.

    Args:
        max_size: The budget, as a number of uncompressed images of C·H·W bytes each.
        codec: The `Codec` that compresses exemplars. The default is `CP(rank=12)`.
        raw_fraction: The share of each class's bytes that holds uncompressed images, from 0 to 1.
            The default is 0.2.
        max_error: The limit on a coded exemplar's relative error. The default is 0.07, and None
            means no limit.
        seed: The integer that seeds the choice of exemplars. The default is 0.
        image_size: For images of mixed sizes, a number of pixels. The shorter side is resized to
            it, and the central square is stored. The default, None, keeps the size.

    Attributes:
        buffer: The exemplars, as an Avalanche data set that decodes each image when it is read.
    """

    def __init__(
        self,
        max_size: int,
        codec: Codec = DEFAULT_CODEC,
        *,
        raw_fraction: float = 0.2,
        max_error: float | None = 0.07,
        seed: int = 0,
        image_size: int | None = None,
    ) -> None:
        super().__init__(check_integer(max_size, "max_size", 1))
        self._options: dict[str, Any] = {
            "codec": codec,
            "raw_fraction": raw_fraction,
            "max_error": max_error,
            "seed": seed,
        }
        ReplayMemory(1, **self._options)  # checks them before any training
        self._image_size = (
            None if image_size is None else check_integer(image_size, "image_size", 1)
        )
        self._memory: ReplayMemory | None = None
        self._groups: list[_Group] = []  # by the memory's label
        self._yields_tasks = False
        self._collate: Any = None

    @property
    def nbytes(self) -> int:
        """The bytes that the exemplars occupy, which is 0 before the first update."""
        return 0 if self._memory is None else self._memory.nbytes

    def update(self, strategy: Any, **kwargs: Any) -> None:
        """Choose exemplars from the strategy's current experience, and return None.

        Args:
            strategy: The Avalanche strategy, whose `experience.dataset` is read.
            **kwargs: Avalanche's other arguments, which are ignored.
        """
        self.post_adapt(strategy, strategy.experience)

    def post_adapt(self, agent_state: Any, exp: Any) -> None:
        """Choose exemplars from an experience after training on it, and return None.

        Args:
            agent_state: Avalanche's agent or strategy, which is ignored.
            exp: The Avalanche experience, whose `dataset` is read.
        """
        self.update_from_dataset(exp.dataset)

    def update_from_dataset(self, new_data: AvalancheDataset) -> None:
        """Choose exemplars from a data set, and shrink the stored classes to make room.

        The method returns None. If it raises, the buffer is unchanged.

        Args:
            new_data: An `AvalancheDataset` of images and labels, with class `targets`. Before their
                transforms, the images must be grey or RGB PIL images, tensors or arrays, with uint8
                pixels or floats from 0 to 1.
        """
        if len(new_data) == 0:
            return
        # A loader may still be reading the present memory.
        memory, groups = copy.deepcopy(self._memory), list(self._groups)
        for images, labels in self._chunks(new_data, groups):
            if memory is None:
                memory = ReplayMemory(self.max_size * images[0].numel(), **self._options)
            memory.add(images, labels)
        tasks = getattr(new_data, TASK_LABELS, None)
        self._yields_tasks = tasks is not None and tasks.use_in_getitem
        self._collate = new_data.collate_fn
        self._adopt(memory, groups)

    def resize(self, strategy: Any, new_size: int) -> None:
        """Change the budget, and drop the exemplars that no longer fit.

        Nothing is encoded again. The method returns None. If it raises, the buffer is unchanged.

        Args:
            strategy: The Avalanche strategy, which is ignored and may be None.
            new_size: The new budget, as a positive number of uncompressed images.

        Raises:
            ValueError: The budget is too small for one image per class.
        """
        new_size = check_integer(new_size, "new_size", 1)
        if self._memory is not None and new_size != self.max_size:
            memory = copy.deepcopy(self._memory)  # a loader may still be reading the original
            memory.resize(memory.budget_bytes // self.max_size * new_size)
            self._adopt(memory, self._groups)
        self.max_size: int = new_size

    def _chunks(
        self, dataset: AvalancheDataset, groups: list[_Group]
    ) -> Iterator[tuple[Tensor, list[int]]]:
        """Pixels and their groups' numbers. New groups are appended to `groups`."""
        if not hasattr(dataset, "targets"):
            raise ValueError("The compressed buffer needs a data set with class `targets`.")
        tasks = getattr(dataset, TASK_LABELS, None)
        numbers = {group.key: number for number, group in enumerate(groups)}
        digests: dict[tuple[int, ...], bytes] = {}
        shape: tuple[int, ...] | None = None if self._memory is None else self._memory.image_shape
        images, labels = [], []
        for position, (image, label, layers) in enumerate(untransformed_samples(dataset)):
            pixels, form = self._to_pixels(image)
            shape = shape or pixels.shape
            if pixels.shape != shape:
                raise ValueError(
                    f"The compressed buffer holds images of shape {tuple(shape)}, not "
                    f"{tuple(pixels.shape)}. Give them all the same channels, and pass image_size."
                )
            identity = _identity(layers)
            if identity not in digests:
                digests[identity] = _digest(layers)
            task = None if tasks is None else int(tasks[position])
            key = _GroupKey(int(dataset.targets[position]), task, form, digests[identity])
            if key not in numbers:
                numbers[key] = len(groups)
                groups.append(_Group(key, _detached(label), layers))
            images.append(pixels)
            labels.append(numbers[key])
            if len(images) * pixels.numel() >= _CHUNK_BYTES or position == len(dataset) - 1:
                yield torch.stack(images), labels
                images, labels = [], []

    def _to_pixels(self, image: object) -> tuple[Tensor, ImageForm]:
        pixels, form = to_pixels(image)
        if side := self._image_size:
            pixels = transforms.center_crop(transforms.resize(pixels, side, antialias=True), side)
        return pixels, form

    def _adopt(self, memory: ReplayMemory | None, groups: list[_Group]) -> None:
        assert memory is not None
        parts: list[Any] = []
        keys: list[_GroupKey] = []
        for number, kinds in memory.counts().items():
            group, count = groups[number], sum(kinds)
            part: Any = _Exemplars(memory, range(len(keys), len(keys) + count), group)
            for layer in group.layers:
                part = layer.wrap(part)
            parts.append(part)
            keys += [group.key] * count

        attributes = [DataAttribute([key.target for key in keys], "targets")]
        tasks = [key.task for key in keys]
        kind = ClassificationDataset
        if None not in tasks:
            attributes.append(DataAttribute(tasks, TASK_LABELS, use_in_getitem=self._yields_tasks))
            kind = TaskAwareSupervisedClassificationDataset
        self.buffer = kind(parts, data_attributes=attributes, collate_fn=self._collate)
        self._memory, self._groups = memory, groups


class _Exemplars:
    """One group's untransformed samples. Each is decoded whenever it is read."""

    def __init__(self, memory: ReplayMemory, positions: range, group: _Group) -> None:
        self._memory, self._positions, self._group = memory, positions, group

    def __len__(self) -> int:
        return len(self._positions)

    def __getitem__(self, index: int) -> tuple[Any, Any]:
        images, _, _ = self._memory.batch([self._positions[index]])
        return self._group.key.form.restore(images[0]), self._group.label


def _detached(label: Any) -> Any:
    """Copy a tensor label, because a view would keep all the data set's labels alive."""
    return label.clone() if isinstance(label, Tensor) else label


def _digest(layers: tuple[Layer, ...]) -> bytes:
    """A digest that is equal for equal transforms. Unpicklable ones are compared by identity."""
    try:
        return hashlib.sha256(dill.dumps(layers)).digest()
    except (pickle.PicklingError, TypeError):
        return repr(_identity(layers)).encode()


def _identity(layers: tuple[Layer, ...]) -> tuple[int, ...]:
    return tuple(id(part) for layer in layers for part in layer)
