import re
import runpy
from pathlib import Path

import pytest
import torch


@pytest.mark.parametrize("name", ["plain_loop", "latent_replay"])
def test_the_example_forgets_less_with_replay(name, capsys):
    with torch.random.fork_rng(devices=[]):
        runpy.run_path(Path(__file__).parents[2] / f"examples/{name}.py", run_name="__main__")
    without, with_replay = re.findall(r"(\d+)% of the earlier", capsys.readouterr().out)
    assert int(with_replay) > int(without) + 25
