from pathlib import Path

import pytest

from tests.cuda_emu import emulator as emulator_module


@pytest.hookimpl(tryfirst=True)  # before `-m` selects
def pytest_collection_modifyitems(items):
    for item in items:
        if Path(__file__).parent in item.path.parents:
            item.add_marker(pytest.mark.exhaustive)


@pytest.fixture
def gpu() -> emulator_module.Emulator:
    """The emulated device, with an empty record."""
    device = emulator_module.load()
    device.take_record()
    return device
