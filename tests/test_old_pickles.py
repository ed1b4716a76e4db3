"""What an earlier release pickled still opens, although its classes have moved since."""

import importlib.util
import pickle
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

import tdmer

FIXTURES = Path(__file__).parent / "fixtures"
# A module on each line, and the names that the release's pickles look for in it.
PICKLED_NAMES = [x.split() for x in (FIXTURES / "pickled-names-1.txt").read_text().splitlines()]


@pytest.fixture
def stored():
    """Pairs of an object and what it gave in the release that saved it."""
    return torch.load(FIXTURES / "objects-1.pt", weights_only=False)


@pytest.mark.parametrize("line", PICKLED_NAMES, ids=lambda line: line[0])
def test_pickle_finds_every_name(line):
    module, *names = line
    for name in names:
        assert pickle.loads(f"c{module}\n{name}\n.".encode()).__name__ == name


def test_a_module_that_never_existed_is_not_found():
    assert importlib.util.find_spec("tdmer.ops._other") is None


CONTENTS = {
    "augment": lambda x, images: vars(x),
    "draws": lambda x, images: [x.crops, x.brightness],
    "factors": lambda x, images: x[:].to_tensor(),
    "dataset": lambda x, images: list(x),
    "quantized": lambda x, images: tdmer.reconstruct(x),
    "model": lambda x, images: x.scores(images),
    "timm": lambda x, images: x(images.float()),
}


@pytest.mark.parametrize("name", CONTENTS)
def test_a_stored_object_opens_whole_and_can_be_stored_again(name, stored):
    old, expected = stored[name]
    grey_level = {"atol": 1, "rtol": 0} if name in ("dataset", "quantized") else {}  # by backend
    for x in (old, pickle.loads(pickle.dumps(old))):
        assert_close(CONTENTS[name](x, stored["images"]), expected, **grey_level)


def test_a_network_with_a_fitted_head_loads_its_stored_weights(stored):
    model, expected = stored["model"]
    weights = {name: x.clone() for name, x in stored["weights"].items()}
    for tensor in model.network.state_dict().values():
        tensor.zero_()
    model.network.load_state_dict(weights)
    assert_close(model.scores(stored["images"]), expected)
