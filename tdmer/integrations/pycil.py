"""A compressed memory for PyCIL's learners. Nothing is imported from PyCIL."""

import copy
import difflib
import logging
from collections.abc import Mapping
from dataclasses import fields
from typing import Any, ClassVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from tdmer.codecs import CODECS, CP, GRADED_CODEC, Codec, image_codecs, make_codec
from tdmer.memory import ReplayMemory

__all__ = ["CompressedMemoryMixin"]

_MEMORY_OPTIONS = ("raw_fraction", "max_error", "herd_coded")
_AUTO = "auto"
_FEATURE_BATCH = 64


class CompressedMemoryMixin:
    """A mixin that makes a PyCIL learner fit compressed exemplars into its usual memory budget.

    List it first among the bases: `class CompressedDER(CompressedMemoryMixin, DER)`.

    Args:
        args: PyCIL's dict of settings. Its optional "tdmer" entry is a dict that overrides
            `tdmer_options`. All arguments are passed on to the learner.

    Attributes:
        tdmer_options: A dict of options, empty by default. "codec" is a `Codec` or a codec's name,
            by default "auto", which is `ReplayMemory`'s. If it is a name, the codec's parameters
            are keys too, such as "rank". "raw_fraction", "max_error" and "herd_coded" are passed to
            `ReplayMemory` and have its defaults. A "rank" without a codec means "cp". The codecs
            "float-cp", "patches" and "cim-learnt" cannot be used.
        tdmer_memory: The `ReplayMemory`, or None until the first task ends.
    """

    tdmer_options: ClassVar[Mapping[str, Any]] = {}
    tdmer_memory: ReplayMemory | None = None

    # Attributes of PyCIL's BaseLearner.
    _known_classes: int
    _total_classes: int
    _fixed_memory: bool
    _memory_size: int
    samples_per_class: int
    _extract_vectors: Any

    # While `tdmer_memory` is a draft: the class count and the memory from before this task.
    __before_draft: tuple[int, ReplayMemory | None] | None = None

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        for base in cls.__mro__[: cls.__mro__.index(CompressedMemoryMixin)]:
            if "_get_memory" in vars(base) and not issubclass(base, CompressedMemoryMixin):
                raise TypeError(
                    f"{base.__name__} hides the mixin, so nothing would be compressed. "
                    f"Put CompressedMemoryMixin first among the bases of {cls.__name__}."
                )

    def __init__(self, args: Mapping[str, Any], *more: Any, **named: Any) -> None:
        if "m_rate_list" in args:
            raise ValueError("RMM shares out the memory by its own rule, so it cannot use tdmer's.")
        self.__options = _memory_options(self.tdmer_options, args)
        super().__init__(args, *more, **named)  # type: ignore[call-arg]

    def incremental_train(self, data_manager: Any) -> Any:
        """Train on the next task with the learner's own method, and return its result.

        The new training images pass through the codec, so that they look like the exemplars.

        Args:
            data_manager: PyCIL's `DataManager`.

        Raises:
            ValueError: The data set holds file paths instead of pixels.
        """
        _refuse_paths(data_manager)  # before hours of training, not after
        manager = _AsStoredManager(data_manager, self)
        return super().incremental_train(manager)  # type: ignore[misc]

    def build_rehearsal_memory(self, data_manager: Any, per_class: int) -> None:
        """Store exemplars of the task's classes, recompute the class means, and return None.

        Args:
            data_manager: PyCIL's `DataManager`, whose images are uint8 arrays (N, H, W, 3).
            per_class: Each class's budget, as a number of uncompressed images. Pass the learner's
                `samples_per_class`. Without `fixed_memory`, any other value raises ValueError.
        """
        self.__store(data_manager, per_class, self.__memory_before_task())
        self.__before_draft = None

    def _get_memory(self) -> tuple[np.ndarray, np.ndarray] | None:
        """Freshly decoded uint8 (N, H, W, 3) images and their targets."""
        if not self.tdmer_memory:
            return None
        return self._data_memory[:], self._targets_memory

    # PODNet and COIL call the next three methods directly. PODNet trains on the result, discards it
    # and builds the memory again. So the result is a draft, which is kept unless it is replaced.

    def _reduce_exemplar(self, data_manager: Any, m: int) -> None:
        """Do nothing, because the memory shrinks old classes when new ones are added."""

    def _construct_exemplar(self, data_manager: Any, m: int) -> None:
        before = self.__memory_before_task()
        self.__store(data_manager, self.samples_per_class, copy.deepcopy(before))
        self.__before_draft = self._known_classes, before

    _construct_exemplar_unified = _construct_exemplar

    @property
    def _data_memory(self) -> Any:
        memory = self.tdmer_memory
        return np.array([]) if memory is None else _DecodingArray(memory)

    @_data_memory.setter
    def _data_memory(self, value: Any) -> None:
        self.__check_assignment(value)

    @property
    def _targets_memory(self) -> np.ndarray:
        counts = {} if self.tdmer_memory is None else self.tdmer_memory.counts()
        labels = np.array(list(counts), dtype=np.int64)
        return labels.repeat([sum(kinds) for kinds in counts.values()])

    @_targets_memory.setter
    def _targets_memory(self, value: Any) -> None:
        self.__check_assignment(value)
        self.tdmer_memory, self.__before_draft = self.__memory_before_task(), None

    def __check_assignment(self, value: Any) -> None:
        """Allow only BaseLearner's initial empty arrays and PODNet's removal of its draft."""
        is_start = self.tdmer_memory is None and len(value) == 0
        is_cut = self.__has_draft() and len(value) < len(self._targets_memory)
        if not (is_start or is_cut):
            raise TypeError(
                f"{type(self).__name__} writes its own exemplars, which a compressed memory cannot "
                "take. Have it call build_rehearsal_memory, or drop the mixin."
            )

    def __has_draft(self) -> bool:
        return self.__before_draft is not None and self.__before_draft[0] == self._known_classes

    def __memory_before_task(self) -> ReplayMemory | None:
        if self.__before_draft is not None and self.__has_draft():
            return self.__before_draft[1]
        return self.tdmer_memory

    def __store(self, data_manager: Any, per_class: int, memory: ReplayMemory | None) -> None:
        _refuse_paths(data_manager)
        labels = np.arange(self._known_classes, self._total_classes)
        data, targets, dataset = data_manager.get_dataset(
            labels, source="train", mode="test", ret_data=True
        )
        if data.dtype != np.uint8 or data.ndim != 4:
            raise ValueError(
                f"The data manager gives {data.dtype} data of shape {data.shape}, but the "
                "compressed memory needs uint8 images of shape (N, H, W, 3)."
            )
        name, size = self.__budget(per_class, data[0].size)
        if memory is None:
            memory = ReplayMemory(**{name: size}, **self.__options)  # type: ignore[arg-type]
        elif getattr(memory, name) != size:
            raise ValueError(
                f"The memory's {name} was {getattr(memory, name)} and is now {size}, "
                "but it cannot change between tasks."
            )
        memory.add(data.transpose(0, 3, 1, 2), targets, self.__unit_features(dataset))
        self.tdmer_memory = memory
        self._class_means = self.__class_means(data_manager)
        logging.getLogger(__name__).info("%s", memory)

    def __budget(self, per_class: int, image_bytes: int) -> tuple[str, int]:
        if self._fixed_memory:
            return "bytes_per_class", per_class * image_bytes
        if per_class != self._memory_size // self._total_classes:
            raise ValueError(
                f"per_class is {per_class}, but without fixed_memory the {self._total_classes} "
                f"classes share memory_size, {self._memory_size}. Pass self.samples_per_class."
            )
        return "budget_bytes", self._memory_size * image_bytes

    def __class_means(self, data_manager: Any) -> np.ndarray:
        """Each class's mean feature over its raw and coded exemplars, with the current network."""
        data, targets, means = self._data_memory, self._targets_memory, []
        for label in range(self._total_classes):
            members = targets == label
            if not members.any():
                raise ValueError(
                    f"Class {label} has no exemplar, and so no mean. "
                    "Raise max_error, raw_fraction or the memory's size."
                )
            dataset = data_manager.get_dataset(
                [], source="train", mode="test", appendent=(data[members], targets[members])
            )
            means.append(self.__unit_features(dataset).mean(0))
        return F.normalize(torch.stack(means).double()).numpy()

    def __unit_features(self, dataset: Dataset[Any]) -> Tensor:
        with torch.no_grad():
            vectors, _ = self._extract_vectors(DataLoader(dataset, batch_size=_FEATURE_BATCH))
        return F.normalize(torch.as_tensor(vectors))


class _AsStoredManager:
    """PyCIL's `DataManager`, except that new training images look like the learner's exemplars."""

    def __init__(self, manager: Any, learner: CompressedMemoryMixin) -> None:
        self._manager, self._learner = manager, learner

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_manager"), name)

    def get_dataset(self, indices: Any, source: str, mode: str, *more: Any, **named: Any) -> Any:
        result = self._manager.get_dataset(indices, source, mode, *more, **named)
        if source == mode == "train":
            self._pass_through(result[-1] if isinstance(result, tuple) else result, indices)
        return result

    def get_dataset_with_split(
        self, indices: Any, source: str, mode: str, *more: Any, **named: Any
    ) -> Any:
        datasets = self._manager.get_dataset_with_split(indices, source, mode, *more, **named)
        for dataset in datasets if source == mode == "train" else ():
            self._pass_through(dataset, indices)
        return datasets

    def _pass_through(self, dataset: Any, classes: Any) -> None:
        if memory := self._learner.tdmer_memory:
            is_new, images = np.isin(dataset.labels, classes), dataset.images.copy()
            decoded = memory.as_stored(images[is_new], layout="NHWC")
            images[is_new] = decoded.permute(0, 2, 3, 1).numpy()
            dataset.images = images


class _DecodingArray:
    """Stands for the uint8 (N, H, W, C) array of all exemplars, and decodes what is indexed."""

    dtype = np.dtype(np.uint8)

    def __init__(self, memory: ReplayMemory) -> None:
        self._memory = memory

    @property
    def shape(self) -> tuple[int, ...]:
        channels, height, width = self._memory.image_shape or (0, 0, 0)
        return len(self), height, width, channels

    def __len__(self) -> int:
        return len(self._memory)

    def __getitem__(self, index: Any) -> np.ndarray:
        positions = np.arange(len(self))[index]
        images, _, _ = self._memory.batch(np.ravel(positions))
        pixels = images.permute(0, 2, 3, 1).contiguous().numpy()
        return pixels.reshape(*np.shape(positions), *self.shape[1:])

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self[:], dtype)


def _refuse_paths(data_manager: Any) -> None:
    if getattr(data_manager, "use_path", False):
        raise ValueError(
            "This data set holds file paths (use_path), so PyCIL's memory has no pixels to "
            "compress. Use a data set of arrays, or give the settings file to tdmer run."
        )


def _memory_options(defaults: Mapping[str, Any], args: Mapping[str, Any]) -> dict[str, Any]:
    """Build all of `ReplayMemory`'s arguments except the budget."""
    given = args.get("tdmer", {})
    if not isinstance(given, Mapping):
        raise TypeError(f'"tdmer" must be an object such as {{"codec": "cp"}}, not {given!r}.')
    if "codec" in given:  # the default codec's parameters may not apply to this codec
        defaults = {name: value for name, value in defaults.items() if name in _MEMORY_OPTIONS}
    parameters = {**defaults, **given}
    options = {name: parameters.pop(name) for name in _MEMORY_OPTIONS if name in parameters}
    usual = CP.name if "rank" in parameters else _AUTO
    codec = _checked_codec(parameters.pop("codec", usual), parameters)
    seed = args.get("seed")
    options |= {"codec": codec, "seed": seed if isinstance(seed, int) else 0}
    ReplayMemory(bytes_per_class=1, **options)  # checks them before any training
    return options


def _checked_codec(codec: Codec | str, parameters: Mapping[str, Any]) -> Codec:
    own: list[str] = []
    if codec == _AUTO:
        codec = GRADED_CODEC.name if parameters else GRADED_CODEC
    if not isinstance(codec, Codec):
        _require_known("codec", codec, [_AUTO, *image_codecs()])
        own = [field.name for field in fields(CODECS[codec])]
    for name in parameters:
        _require_known("tdmer option", name, ["codec", *own, *_MEMORY_OPTIONS])
    return codec if isinstance(codec, Codec) else make_codec(codec, parameters)


def _require_known(kind: str, name: object, known: list[str]) -> None:
    if name not in known:
        nearest = difflib.get_close_matches(str(name).lower(), known, n=1)
        hint = f"Did you mean {nearest[0]!r}?" if nearest else f"Choose from {', '.join(known)}."
        raise ValueError(f"Unknown {kind} {name!r}. {hint}")
