from importlib.resources import files

import torch

import serrate
from serrate.cli.main import DEMO, DEMO_MODELS


def test_the_shipped_demo_has_learnt_its_made_up_world(serve):
    demo = serve(files("serrate") / "demo/model.pt2")
    columns = {"history": [[13, 23, 53]] * 3, "item": [[73], [73], [78]], "price": torch.tensor([10.0, 90.0, 10.0])}
    cheap, dear, other_genre = demo.predict(3, columns)["click"].values
    assert cheap > dear > 0.5 > other_genre
    assert demo.report.path == "fused"


def test_the_shipped_feed_finds_cheap_items_of_the_users_genre():
    with serrate.load(DEMO_MODELS / "feed", device="cpu") as feed:
        found = feed.predict(shared={"history": [13, 23, 53]}, top_k=10, filter={"price": {"max": 50}}, explain=True)
    assert (found["items"] % 10).tolist() == [3] * 10
    assert max(found["model_inputs"]["price"]) <= 50
    assert (DEMO_MODELS / "demo.pt2").read_bytes() == DEMO.read_bytes()
