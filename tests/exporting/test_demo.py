from importlib.resources import files

import torch


def test_the_shipped_demo_has_learnt_its_made_up_world(serve):
    demo = serve(files("serrate") / "demo/model.pt2")
    columns = {"history": [[13, 23, 53]] * 3, "item": [[73], [73], [78]], "price": torch.tensor([10.0, 90.0, 10.0])}
    cheap, dear, other_genre = demo.predict(3, columns)["click"].values
    assert cheap > dear > 0.5 > other_genre
    assert demo.report.path == "fused"
