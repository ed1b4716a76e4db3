import pytest
import torch

from tests.experiment.conftest import patches, plan  # noqa: F401


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)
