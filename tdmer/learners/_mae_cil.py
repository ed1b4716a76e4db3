"""MAE-CIL (Zhai et al., 2023): DyTox++ that also learns to restore images from a few patches."""

import copy
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from tdmer.learners._base import Setup, Stage, Task, TaskImages
from tdmer.learners._dytox import DyToxPlusPlus, default_patch_size
from tdmer.models import BilateralAutoencoder, MaskedTransformer, high_pass

EPOCHS = 400
DETAIL_WEIGHT = 0.02
FEW_PATCHES, MORE_PATCHES = 1 / 4, 9 / 16  # shares of an image's patches


def reconstruction_losses(
    autoencoder: BilateralAutoencoder, images: Tensor
) -> tuple[Tensor, Tensor]:
    """Each image's pixel loss and detail loss, under a random mask of its own."""
    count = len(autoencoder.encoder.positions)
    order = torch.rand(len(images), count, device=images.device).argsort(dim=1)
    few, more = (order[:, : max(1, int(share * count))] for share in (FEW_PATCHES, MORE_PATCHES))
    restored, main, detail = autoencoder.reconstruct(images, few)
    with torch.no_grad():
        missed = autoencoder.decode(autoencoder.sequences(images, more)[0], more) - main
    pixel_loss = (restored - images).square().mean((1, 2, 3))
    return pixel_loss, high_pass(detail - missed).abs().mean((1, 2, 3))


class MAECIL(DyToxPlusPlus):
    """`mae_plain` leaves out MixUp and the sharpness-aware steps.

    It takes DyTox's options, and trains for 400 epochs. The loss gains the squared error of an
    image that is restored from a quarter of its patches, and 0.02 times an error in its high
    frequencies. Exemplars are restored by a copy of the weights from the end of the last main
    stage, so they look the same throughout a task. That work is not counted in the run's
    arithmetic.

    Any decoded copies of new images come from that copy too, which is untrained in the first task.
    With a codec other than `patches`, the losses stay, and that codec's images are replayed.
    `patches` is the codec unless you name another, even under a preset. Without the network, as in
    reports, its missing patches decode as grey.
    """

    classifier = "softmax"
    usual_settings = (("codec", "patches"),)

    def __init__(self, setup: Setup, *, mae_plain: bool = False, **options: Any) -> None:
        super().__init__(setup, **options)
        self._is_plain, self._shorter_side = mae_plain, min(setup.image_shape[1:])
        # Exemplars keep their looks throughout a task, while the model's own weights move.
        self.restorer = copy.deepcopy(self.model.autoencoder).requires_grad_(False)

    def build_model(self, setup: Setup) -> MaskedTransformer:
        return MaskedTransformer(setup.image_shape, *self.dimensions)

    def parameter_count(self) -> int:
        autoencoder = self.model.autoencoder
        unscored = self.model.divergence_head, autoencoder.decoder, autoencoder.mask_token
        return sum(parameter.numel() for parameter in self.all_but(*unscored))

    def statistics_bytes(self) -> int:
        return self.model.autoencoder.decoder_bytes()

    def stages(self, task: Task) -> list[Stage]:
        main, *others = super().stages(task)
        schedule: Any = replace(main.schedule, epochs=EPOCHS)  # type: ignore[type-var]
        main = replace(
            main,
            network=_Reconstructing(self.model),
            loss=partial(_with_reconstruction, main.loss, task.new_classes / task.seen_classes),
            schedule=replace(schedule, sharpness_radius=0.0) if self._is_plain else schedule,
        )
        return [replace(x, mix=None) if self._is_plain else x for x in (main, *others)]

    def finish(self, task: Task, images: TaskImages) -> None:
        self.restorer.load_state_dict(self.model.autoencoder.state_dict())

    def restore_exemplars(self, images: Tensor, known: Tensor) -> Tensor:
        return self.restorer.eval()(images, known)

    def objection(self, config: Mapping[str, Any]) -> str | None:
        if config["codec"] != "patches":
            return super().objection(config)
        stored = (config["options"] or {}).get("patch_side")
        if (stored or default_patch_size(self._shorter_side)) != (own := self.dimensions[0]):
            return f"the stored patches must be the network's; give --option patch_side={own}"
        return super().objection(config)


class _Reconstructed(NamedTuple):
    classified: Any
    reconstruction_loss: Tensor


class _Reconstructing(nn.Module):
    """The model itself, not a copy, which also reconstructs its input."""

    def __init__(self, model: MaskedTransformer) -> None:
        super().__init__()
        self.model = model

    def forward(self, images: Tensor) -> _Reconstructed:
        pixel_loss, detail_loss = reconstruction_losses(self.model.autoencoder, images)
        return _Reconstructed(self.model(images), pixel_loss + DETAIL_WEIGHT * detail_loss)


def _with_reconstruction(
    loss: Callable[[Any, Any], Tensor], weight: float, outputs: _Reconstructed, batch: Any
) -> Tensor:
    return loss(outputs.classified, batch) + weight * outputs.reconstruction_loss
