"""A finished run's network, ready to classify pictures."""

import os
from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import islice
from typing import Any, BinaryIO

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from tdmer.data import Source, as_rgb, decode, typed_source, view_of
from tdmer.experiment._checkpoint import Lineage
from tdmer.experiment._data import make_tasks, spans_ending_at
from tdmer.experiment._device import find_device
from tdmer.experiment._errors import SettingsError, require_known
from tdmer.experiment._evaluation import Calibration, Classifiers, fit_heads
from tdmer.experiment._export import export_network
from tdmer.experiment._inputs import Inputs
from tdmer.experiment._migrations import FIRST_RIDGE_PENALTY, usual_classifier
from tdmer.experiment._network import build_learner, grow, load_weights
from tdmer.experiment._paths import user_path
from tdmer.experiment._settings import Settings
from tdmer.experiment._store import read_finished
from tdmer.memory import ReplayMemory
from tdmer.models import Outputs, batch_size_for, infer
from tdmer.ops import Augment, as_images, check_number, prepare

Picture = str | os.PathLike[str] | Image.Image | bytes | BinaryIO
Pictures = Picture | Iterable[Picture] | Tensor | np.ndarray

_UNCALIBRATED = Calibration()


class Model:
    """A finished run's classifier. Get one from `tdmer.load_model`.

    `predict` and `scores` take pictures: a path, a PIL image, an image file's bytes or binary file
    object, a list of these, or uint8 (N, C, H, W) pixels. Pictures are resized as the run's test
    images were. Calling the model is the same as calling `scores`.
    """

    def __init__(
        self,
        network: nn.Module,
        head: Any,
        lineage: Lineage,
        device: torch.device,
        calibration: Calibration = _UNCALIBRATED,
    ) -> None:
        self._network, self._head, self._lineage, self._device = network, head, lineage, device
        self._calibration = calibration

    @property
    def class_names(self) -> list[str]:
        """The name of each class, in the order of the scores' columns."""
        return list(self._lineage.class_names)

    @property
    def image_shape(self) -> tuple[int, int, int]:
        """The shape (C, H, W) of the network's input."""
        return self._lineage.image_shape

    @cached_property
    def network(self) -> nn.Module:
        """Maps normalised images to `features`, and to the chosen classifier's `logits`."""
        if self._head is None and self._calibration.scale == 1:
            return self._network
        return _WithHead(self._network, self._head, self._calibration.scale).eval()

    @property
    def transform(self) -> Augment:
        """The normalisation that `network` expects."""
        return _normalisation(self._lineage)

    def scores(self, pictures: Pictures) -> Tensor:
        """float32 (N, classes) on the CPU: the probability of each class."""
        return self._logits(pictures).softmax(1)

    def familiarity(self, pictures: Pictures) -> Tensor:
        """float32 (N,) on the CPU: the share of the run's test images that looked less familiar.

        A picture of something that the run has not learnt tends to get a value near 0.
        """
        return self._calibrated().familiarity(self._logits(pictures))

    def assess(self, pictures: Pictures) -> tuple[Tensor, Tensor | None]:
        """`scores` and `familiarity` from one pass. The latter is None if the run lacks it."""
        logits, calibration = self._logits(pictures), self._calibration
        return logits.softmax(1), calibration.familiarity(logits) if calibration.quantiles else None

    def predict(self, pictures: Pictures, *, reject: float = 0.0) -> list[dict[str, float]]:
        """For each picture, every class's name and score, the best first.

        A picture whose `familiarity` is below `reject` gets an empty dict, for "none of these".
        About that share of the pictures of known classes is then rejected too.
        """
        calibration = self._calibrated() if check_number(reject, "reject", 0, 1) else None
        logits, names = self._logits(pictures), self._lineage.class_names
        scores, labels = logits.softmax(1).sort(descending=True, stable=True)
        familiarity = calibration.familiarity(logits).tolist() if calibration else [1] * len(logits)
        return [
            {names[label]: x for label, x in zip(*row, strict=True)} if share >= reject else {}
            for share, *row in zip(familiarity, labels.tolist(), scores.tolist(), strict=True)
        ]

    def pixels(self, picture: Picture) -> Tensor:
        """One picture as the network gets it: uint8, of `image_shape`."""
        if isinstance(picture, Image.Image):
            image = as_rgb(picture.copy(), "the image", self._lineage.bit_depth)
        elif isinstance(picture, str | os.PathLike):
            image = decode(typed_source(os.fspath(picture)), self._lineage.bit_depth)
        elif isinstance(content := getattr(picture, "read", lambda: picture)(), bytes):
            name = str(getattr(picture, "name", "the picture"))
            image = decode(Source(name, content), self._lineage.bit_depth)
        else:
            raise TypeError(
                "A picture must be a path, a PIL image, or a file's bytes or binary file object, "
                f"not {type(picture).__name__}. Stack pixels into one uint8 (N, C, H, W) tensor."
            )
        return torch.from_numpy(np.array(view_of(image, self._lineage.view))).permute(2, 0, 1)

    def export(
        self, path: str | os.PathLike[str], *, fixed_size: bool = False, familiarity: bool = False
    ) -> list[str]:
        """Write a file that gives the same scores without tdmer, and holds the class names.

        It takes upright RGB photos of any size as uint8 (N, 3, H, W), and resizes them as the
        run's test images were. Pixels of `image_shape` are taken as they are.

        Args:
            path: The file, whose name ends in `.pt2` or `.onnx`.
            fixed_size: Whether to take only pixels of `image_shape`, as OpenCV needs.
            familiarity: Whether to give the `familiarity` as a second output. An ONNX file for
                any size does so anyway, if the run has measured it.

        Returns:
            The names of the outputs, in order.
        """
        file, quantiles = user_path(path), self._calibration.quantiles
        if familiarity:
            self._calibrated()
        elif fixed_size or file.suffix.lower() != ".onnx":  # these are called for one result
            quantiles = ()
        export_network(
            self.network, self._lineage, file, fixed_size=fixed_size, quantiles=quantiles
        )
        return ["scores", "familiarity"] if quantiles else ["scores"]

    def __call__(self, pictures: Pictures) -> Tensor:
        return self.scores(pictures)

    def __repr__(self) -> str:
        return f"<Model: {len(self._lineage.class_names)} classes of {self.image_shape} images>"

    def _calibrated(self) -> Calibration:
        if not self._calibration.quantiles:
            raise SettingsError(
                "this run comes from an earlier release, which did not measure what looks "
                "familiar; repeat it with --overwrite, or go on with --from"
            )
        return self._calibration

    @torch.no_grad()
    def _logits(self, pictures: Pictures) -> Tensor:
        rows = [torch.empty(0, len(self._lineage.class_names))]
        for pixels in self._batches(pictures):
            images = prepare(pixels.to(self._device), augment=self.transform)
            rows.append(infer(self.network, images).logits.cpu())
        return torch.cat(rows)

    def _batches(self, pictures: Any) -> Iterator[Tensor]:
        size = batch_size_for(self.image_shape, self._device)
        if isinstance(pictures, Tensor | np.ndarray):
            pixels = as_images(pictures)
            if pixels.shape[1:] == self.image_shape:
                yield from (pixels[start : start + size] for start in range(0, len(pixels), size))
                return
            if pixels.shape[1] not in (1, 3):
                raise ValueError(
                    f"Images must be (N, 3, H, W) or (N, 1, H, W), not {tuple(pixels.shape)}."
                )
            pictures = (
                Image.fromarray(x.permute(1, 2, 0).squeeze(2).cpu().numpy()) for x in pixels
            )
        elif isinstance(pictures, str | os.PathLike | Image.Image | bytes) or hasattr(
            pictures, "read"
        ):
            pictures = [pictures]
        views = map(self.pixels, pictures)
        while batch := list(islice(views, size)):
            yield torch.stack(batch)


class _WithHead(nn.Module):
    """A network whose logits are scaled, and may come from a head fitted to its features."""

    def __init__(self, network: nn.Module, head: nn.Module | None, scale: float) -> None:
        super().__init__()
        self.network, self.head, self._scale = network, head, scale

    def forward(self, images: Tensor) -> Outputs:
        outputs = self.network(images)
        logits = outputs.logits if self.head is None else self.head(outputs.features)
        return Outputs(outputs.features, self._scale * logits)

    # Earlier releases held a head's tensors as buffers of this module, named `_NAME`.

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "_head" in state:
            head = vars(self).pop("_head")
            tensors = {name[1:]: self._buffers.pop(name) for name in list(self._buffers)}
            self.head = None if head is None else type(head)(**tensors)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *others: Any) -> None:
        for name, _ in self.head.named_buffers() if self.head else ():
            if f"{prefix}_{name}" in state_dict:
                state_dict[f"{prefix}head.{name}"] = state_dict.pop(f"{prefix}_{name}")
        super()._load_from_state_dict(state_dict, prefix, *others)


def load_model(
    run: str | os.PathLike[str],
    *,
    classifier: str | None = None,
    device: torch.device | str = "cpu",
) -> Model:
    """Load a finished run's network, to classify pictures. The run's data set is not needed.

    Args:
        run: The run's folder, as a string or a path.
        classifier: A classifier that the run scored: "softmax", "nme", "ridge" or "student". The
            default is the learner's own choice, which for most learners with a memory is "ridge".
        device: The torch device, or its name, for the network. The default is "cpu".

    Returns:
        A `Model`. Its `predict` method names the classes of pictures.

    Raises:
        SettingsError: The folder holds no finished run, or the run did not score this classifier.
    """
    torch_device = find_device(str(device))
    checkpoint, lineage = read_finished(run)
    scored = checkpoint.finished[-1].accuracy
    classifier = classifier or usual_classifier(checkpoint.config, scored)
    require_known("classifier for this run:", classifier, scored)
    settings = Settings(**checkpoint.config)
    learner = build_learner(settings, lineage, torch_device)
    spans = spans_ending_at([task.classes for task in checkpoint.finished])
    for task in make_tasks(spans, checkpoint.inventory.class_sizes):
        grow(learner, task, settings.seed, torch_device)
    load_weights(learner, checkpoint.learner, settings.learner)
    learner.eval().requires_grad_(False)

    others, head, calibration = learner.other_networks(), None, _UNCALIBRATED
    if checkpoint.classifiers is not None:
        stored = Classifiers.from_record(checkpoint.classifiers, torch_device)
        head, calibration = stored.heads.get(classifier), stored.calibrations[classifier]
    elif classifier != "softmax" and classifier not in others:
        assert checkpoint.memory is not None
        memory = ReplayMemory.from_record(checkpoint.memory, torch_device)
        classes = len(lineage.class_names)
        inputs = Inputs(lineage.image_shape, lineage.augment)
        heads = fit_heads(
            learner, memory, inputs, classes, settings.nme_raw_only, penalty=FIRST_RIDGE_PENALTY
        )
        head = heads[classifier]
    return Model(others.get(classifier, learner), head, lineage, torch_device, calibration)


def _normalisation(lineage: Lineage) -> Augment:
    return Augment(mean=lineage.augment.mean, std=lineage.augment.std)
