import pytest

from tests.cuda_emu import emulator as emulator_module


@pytest.fixture
def gpu() -> emulator_module.Emulator:
    """The emulated device, with an empty record."""
    device = emulator_module.load()
    device.take_record()
    return device
