"""LitServe with batching. Bodies cross to the workers as bytes, which is cheaper than pickling them parsed."""

from typing import Annotated

import litserve
from fastapi import Depends, Request, Response

from benchmarks.peers import BATCH, PORT, WORKERS
from benchmarks.peers.scoring import Scorer

# It takes requests from its queue one by one until the wait is over, so a shorter wait means small batches.
WAIT_SECONDS = 0.005


async def raw_body(request: Request) -> bytes:
    return await request.body()


class Api(litserve.LitAPI):
    def setup(self, device: str) -> None:
        self._scorer = Scorer()

    def decode_request(self, request: Annotated[bytes, Depends(raw_body)]) -> bytes:
        return request

    def batch(self, inputs: list[bytes]) -> list[bytes]:
        return inputs

    def predict(self, x: list[bytes]) -> list[bytes]:
        return self._scorer.answer(x)

    def encode_response(self, output: bytes) -> Response:
        return Response(output, media_type="application/json")


if __name__ == "__main__":
    api = Api(max_batch_size=BATCH, batch_timeout=WAIT_SECONDS)
    server = litserve.LitServer(api, accelerator="cpu", workers_per_device=WORKERS, timeout=False)
    server.run(host="127.0.0.1", port=PORT, num_api_servers=1, log_level="warning", generate_client_file=False)
