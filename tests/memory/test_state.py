import copy
import io
import pickle
from pathlib import Path

import pytest
import torch

import tdmer
from tests.memory.tagged import CODEC, saved_bytes, tagged

FIXTURES = Path(__file__).parents[1] / "fixtures"


def step(memory, start, classes):
    numbers = torch.arange(start, start + 20)
    memory.add(tagged(numbers), numbers % classes, extras={"number": numbers})
    return memory.sample(5, tdmer.Augment(pad=2))[0].tolist()


def through_torch(memory):
    file = io.BytesIO()
    torch.save({"memory": memory.state_dict()}, file)
    other = tdmer.ReplayMemory(1000, tdmer.Raw())
    other.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True)["memory"])
    return other


def through_pickle(memory):
    return pickle.loads(pickle.dumps(memory))


@pytest.mark.parametrize("duplicate", [through_torch, through_pickle, copy.deepcopy])
@pytest.mark.parametrize("codec", [CODEC, tdmer.SparseTucker()], ids=repr)
@pytest.mark.parametrize("steps", [0, 3])
def test_a_copy_carries_on_like_the_original(duplicate, codec, steps, tmp_path):
    memory = tdmer.ReplayMemory(3000, codec, max_error=None, seed=2**64 - 1)
    for number in range(steps):
        step(memory, 20 * number, 2)
    other = duplicate(memory)
    for start, classes in [(100, 2), (120, 3), (140, 3)]:
        assert step(other, start, classes) == step(memory, start, classes)
    assert saved_bytes(other, tmp_path) == saved_bytes(memory, tmp_path)


@pytest.mark.parametrize("version", [1, 2])
def test_a_stored_pickle_opens_whole(version, tmp_path):
    first, memory = (
        pickle.loads((FIXTURES / f"memory-{x}.pickle").read_bytes()) for x in (1, version)
    )
    assert memory.sample_positions(6).tolist() == [7, 3, 13, 3, 0, 5]
    first.sample_positions(6)
    assert saved_bytes(memory, tmp_path) == saved_bytes(first, tmp_path)


def test_stored_pickled_codes_open_whole():
    codes = pickle.loads((FIXTURES / "codes-1.pickle").read_bytes())
    assert codes.decode().flatten().tolist() == list(range(0, 216, 3))
    assert (codes.labels.tolist(), codes.class_names) == ([1, 0, 1], ["a", "b"])


def test_a_pickle_names_no_class_but_the_memory_and_keeps_a_users_attributes():
    memory = tdmer.ReplayMemory(3000, CODEC)
    step(memory, 0, 2)
    memory.note = "mine"
    assert pickle.dumps(memory).count(b"tdmer.") == 1
    assert memory.__getstate__()["attributes"] == {"note": "mine"}
    assert through_pickle(memory).note == "mine"


def test_a_state_is_a_copy_and_a_pickle_holds_no_unused_bytes(tmp_path):
    memory = tdmer.ReplayMemory(10**7, CODEC)
    step(memory, 0, 1)
    state, before = memory.state_dict(), saved_bytes(memory, tmp_path)
    for _ in range(2):
        memory.set_extras([0], {"number": [-1]})
        step(memory, 20, 2)
        memory.load_state_dict(state)
        assert saved_bytes(memory, tmp_path) == before
    assert len(pickle.dumps(memory)) < memory.nbytes + 4096


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda state: {"memory": state}, "not a memory's"),
        (lambda state: "state.pt", "not a memory's"),
        (lambda state: state | {"format": 2}, "upgrade"),
        (lambda state: state | {"tensors": {}}, "lacks the tensors"),
        (lambda state: {k: v for k, v in state.items() if k != "counter"}, "lacks the fields"),
    ],
)
def test_a_bad_state_changes_nothing(damage, message, tmp_path):
    memory = tdmer.ReplayMemory(3000, CODEC)
    step(memory, 0, 2)
    before = saved_bytes(memory, tmp_path)
    with pytest.raises(ValueError, match=f"Cannot load the state: .*{message}"):
        memory.load_state_dict(damage(memory.state_dict()))
    assert saved_bytes(memory, tmp_path) == before
