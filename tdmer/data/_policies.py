"""Augmentation policies, applied to the batch op's uint8 output one image at a time."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from tdmer.data._dataset import SMALL_SIDE

Transform = Callable[[Image.Image], Image.Image]  # draws from torch's global CPU generator

_GREY = (128, 128, 128)  # fills the corners that a rotation or a shear uncovers


def _autoaugment(side: int) -> Transform:
    """The policy that was learnt on CIFAR-10 for small images, and ImageNet's for others."""
    from torchvision import transforms  # slow to import

    policies = transforms.AutoAugmentPolicy
    policy = policies.CIFAR10 if side <= SMALL_SIDE else policies.IMAGENET
    return transforms.AutoAugment(policy, transforms.InterpolationMode.BILINEAR, _GREY)


def _randaugment(side: int) -> Transform:
    """DyTox's setting: two operations, each with probability ½, of magnitude 9 ± 0.5 out of 10."""
    from torchvision import transforms  # slow to import

    bilinear = transforms.InterpolationMode.BILINEAR
    operations = [transforms.RandAugment(1, level, 11, bilinear, _GREY) for level in range(11)]

    def transform(image: Image.Image) -> Image.Image:
        for _ in range(2):
            if torch.rand(()) < 0.5:
                level = round(9 + 0.5 * torch.randn(()).item())
                image = operations[min(max(level, 0), 10)](image)
        return image

    return transform


def _cutout(side: int) -> Transform:
    """A black square of half the side, centred on any pixel, so that an edge may cut it."""
    reach = max(1, side // 4)

    def transform(image: Image.Image) -> Image.Image:
        x, y = (int(torch.randint(extent, ())) for extent in image.size)
        image.paste((0, 0, 0), (x - reach, y - reach, x + reach, y + reach))
        return image

    return transform


POLICIES: dict[str, Sequence[Callable[[int], Transform]]] = {
    "none": (),
    "autoaugment": (_autoaugment,),
    "randaugment": (_randaugment,),
    "cutout": (_cutout,),
    "autoaugment+cutout": (_autoaugment, _cutout),
}


def apply_policy(transforms: Sequence[Transform], images: Tensor, seeds: Tensor) -> Tensor:
    """Transform uint8 RGB `images` on the CPU. Each result depends on its own seed alone."""
    pixels = images.permute(0, 2, 3, 1).cpu().numpy().copy()
    with torch.random.fork_rng(devices=[]):
        for row, seed in enumerate(seeds.tolist()):
            torch.default_generator.manual_seed(seed)
            image = Image.fromarray(pixels[row])
            for transform in transforms:
                image = transform(image)
            pixels[row] = np.asarray(image)
    return torch.from_numpy(pixels).to(images.device).permute(0, 3, 1, 2)
