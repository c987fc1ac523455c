import gc
from contextlib import suppress

import pytest

from serrate.errors import MalformedBody
from serrate.wire.decode import Decoder
from serrate.wire.parse import SMALL_BODY
from serrate.wire.request import Encoding, Limits
from tests.serving.batching.toy import toy_signature


@pytest.mark.parametrize("enabled", [True, False])
@pytest.mark.parametrize("body", [b'{"instances": [{"x": 1}]}', b"{"])
def test_a_large_body_leaves_the_garbage_collector_as_it_was(body, enabled):
    (gc.enable if enabled else gc.disable)()
    try:
        with suppress(MalformedBody):
            Decoder(toy_signature(), Limits()).decode(body + b" " * SMALL_BODY, Encoding.JSON)
        assert gc.isenabled() == enabled
    finally:
        gc.enable()
