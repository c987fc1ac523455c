import sys

import pytest

from tests.exports import assert_close
from tests.gpu import kinds
from tests.servers import serving


@pytest.mark.slow
@pytest.mark.parametrize(
    ("broken", "level", "cause", "stages"),
    [
        ("wrong", "triton", "other scores", ["eager lookup", "eager in a CUDA graph"]),
        ("fault", "triton", "faulted the device", ["eager lookup", "eager in a CUDA graph"]),
        ("capture", "cuda graphs", "not permitted", ["triton lookup", "eager"]),
    ],
)
def test_a_broken_level_is_dropped_with_one_warning_and_the_model_serves(tmp_path, broken, level, cause, stages):
    kind = kinds.make(kinds.bags, 1)
    flags = ["--device=cuda", "--import=tests.gpu.broken_levels", "--layout=split", "--workers=1", "--batch-rows=16"]
    flags += ["--no-compile", f"--cache-dir={tmp_path / 'cache'}"]
    command = (sys.executable, "-m", "serrate")
    with serving(kind.save(tmp_path / "model.pt2"), *flags, env={"BROKEN_LEVEL": broken}, command=command) as server:
        for rows in (1, 7, 40):
            body, expected = kind.request(rows, rows)
            assert_close(server.predict(body)["output"], expected, 1e-4)
        (model,) = server.client.get("/models").json()["models"]
        assert list(model["engine"]["fallbacks"]) == [level]
        assert cause in model["engine"]["fallbacks"][level]
        assert model["engine"]["routes"][0]["stages"] == stages
        assert server.metric("serrate_model_fallback", rung=level) == 1
        assert server.output.count(f"runs without {level}") == 1
