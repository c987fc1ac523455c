import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from tests.exporting.sharded_training import DENSE, LISTS, build_model, example_inputs, recipe


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:torch.distributed is disabled, unavailable or uninitialized")
def test_the_manuals_recipe_serves_the_scores_of_a_model_sharded_over_two_ranks(serve, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    env = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": str(Path(__file__).parents[2])}
    ranks = [
        subprocess.Popen([sys.executable, "-m", "tests.exporting.sharded_training", rank], env=env) for rank in "01"
    ]
    try:
        assert [rank.wait(timeout=180) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
            rank.wait()
    assert "load its checkpoint into the unsharded model" in Path("refusal-0.txt").read_text()

    exec(recipe()[1], {"build_model": build_model, "example_inputs": example_inputs()})

    found = serve(tmp_path / "model.pt2").predict(3, LISTS | {"dense_features": DENSE})
    np.testing.assert_allclose(found["output"].values, torch.load("scores-0.pt"), atol=1e-5)
