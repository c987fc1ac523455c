"""The toy engine as a model for `serrate predict`. It raises where `x` is 13, and flags the rows where it is 14."""

import numpy as np

from serrate.cli.predict.command import score_file
from serrate.core.rows import FlaggedRows
from serrate.core.settings import Settings
from serrate.errors import SerrateError
from serrate.serving.local import LocalModel
from serrate.serving.model import ModelInfo
from tests.serving.batching.toy import REPORT, ToyEngine, toy_signature

SETTINGS = Settings(batch_rows=16, max_body_bytes=500)


class PickyEngine(ToyEngine):
    def run(self, staged):
        if 13 in (x := staged.rows.dense[0]):
            raise ValueError("unlucky")
        scores = super().run(staged)
        if 14 in x:
            raise FlaggedRows(scores, dict.fromkeys(np.flatnonzero(x == 14).tolist(), "an index is out of range"))
        return scores


def toy_model(**shapes):
    engine = PickyEngine(signature := toy_signature(**shapes))
    return LocalModel(ModelInfo("toy", "1", signature, REPORT), engine, SETTINGS), engine


def try_to_score(model, source, target, keep=()):
    """What it says of the rows that failed."""
    try:
        score_file(model, source, target, list(keep), SETTINGS)
    except SerrateError as error:
        return str(error)
    return ""
