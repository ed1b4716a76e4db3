import pytest
import torch

from tdmer import Augment
from tdmer.data._dataset import Dataset, TensorSplit
from tdmer.data._registry import DATASETS
from tdmer.experiment._plan import make_plan
from tdmer.experiment._settings import Settings


def colour_patches(_folder):
    """Six classes of noisy 8×8 patches: 40 of each to train on and 20 to test."""
    generator = torch.Generator().manual_seed(0)
    colours = 80 + 100 * torch.cat([torch.eye(3), 1 - torch.eye(3)])

    def split(count):
        classes = torch.arange(6).repeat(count)
        noise = 4 * torch.randn(len(classes), 3, 8, 8, generator=generator)
        return TensorSplit((colours[classes, :, None, None] + noise).byte(), classes)

    augment = Augment(pad=1, flip=True, brightness=0.1, mean=(0.5,), std=(0.25,))
    return Dataset(list("abcdef"), (3, 8, 8), augment, split(40), split(20))


@pytest.fixture
def plan(monkeypatch):
    """Plans a run of three tasks on the patches. A raw one takes 192 bytes, a coded one 42."""
    monkeypatch.setitem(DATASETS, "patches", colour_patches)
    defaults = {
        "dataset": "patches",
        "increment": 2,
        "backbone": "resnet8",
        "memory": 24,
        "rank": 2,
        "max_error": 0.5,
        "batch_size": 16,
        "epoch_scale": 0.01,
        "device": "cpu",
    }
    return lambda **changes: make_plan(Settings(**defaults | changes))
