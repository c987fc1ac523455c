import asyncio
import socket

import numpy as np
import pytest
import uvloop

from serrate.core.processes.channel import CHUNK_BYTES, Channel, pack, unpack


@pytest.mark.parametrize("run", [asyncio.run, uvloop.run])
def test_arrays_of_any_size_arrive_whole_aligned_and_stay_so(run):
    rng, heard = np.random.default_rng(0), []
    sizes = rng.choice([0, 1, 3, 1001, 70_000, CHUNK_BYTES + 1], 60)
    sent = [
        rng.integers(99, size=(size, 2)).astype(rng.choice(list("bel")))[:, :: rng.choice([1, 2])] for size in sizes
    ]

    async def send():
        near, far = Channel(heard.append), Channel(lambda packed: heard.append(unpack(packed)))
        for channel, end in zip((near, far), socket.socketpair(), strict=True):
            await channel.open(end)
        for array in sent:
            near.send(pack(array))
            if rng.random() < 0.7:
                near.flush()
        async with asyncio.timeout(60):
            while len(heard) < len(sent):
                await asyncio.sleep(0.001)
        near.close()
        far.close()

    run(send())
    for found, array in zip(heard, sent, strict=True):
        np.testing.assert_array_equal(found, array, strict=True)
        assert found.flags.aligned
