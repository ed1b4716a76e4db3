import pytest
import torch
from torchvision.transforms import RandomResizedCrop
from torchvision.transforms.functional import resized_crop

from tdmer import Augment
from tdmer.ops._batch import prepare

AUGMENT = Augment(resized_crop=True)


@pytest.mark.parametrize("size", [(64, 64), (40, 150), (300, 9), (1, 1)])
def test_boxes_are_distributed_like_torchvisions(size):
    boxes = AUGMENT.draw(20_000, size, torch.Generator().manual_seed(0)).crops[:, :4].float()
    assert (boxes[:, :2] >= 0).all() and (boxes[:, 2:] > 0).all()
    assert (boxes[:, :2] + boxes[:, 2:] <= torch.tensor(size)).all()
    crop, image = RandomResizedCrop(8), torch.empty(1, *size)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        theirs = torch.tensor([crop.get_params(image, crop.scale, crop.ratio) for _ in range(800)])
    for ours, expected in zip(boxes.T, theirs.T, strict=True):
        values = ours.unique()
        gap = (ours[:, None] <= values).float().mean(0) - (
            expected[:, None] <= values
        ).float().mean(0)
        assert gap.abs().max() < 0.07  # the Kolmogorov-Smirnov limit at p = 0.001


def test_the_batch_op_resizes_the_box(backend):
    generator = torch.Generator().manual_seed(0)
    images = torch.randint(256, (6, 3, 20, 28), dtype=torch.uint8, generator=generator)
    draws = AUGMENT.draw(6, (20, 28), generator)
    expected = [
        resized_crop(image / 255, *box[:4], [20, 28])
        for image, box in zip(images, draws.crops.tolist(), strict=True)
    ]
    actual = prepare(images.to(backend.device), augment=AUGMENT, draws=draws).cpu()
    torch.testing.assert_close(actual, torch.stack(expected), rtol=0, atol=1 / 255)


def test_it_excludes_padding():
    with pytest.raises(ValueError, match="Choose one"):
        Augment(pad=4, resized_crop=True)
