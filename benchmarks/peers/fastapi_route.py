"""A FastAPI route, as a careful user would write it.

It has uvloop and httptools, no access log, no validation and no batching. The handler runs the model on the event
loop, because a hop to a thread costs as much as a small model.
"""

import uvicorn
from fastapi import FastAPI, Request, Response

from benchmarks.peers import PORT, WORKERS
from benchmarks.peers.scoring import load_answerer


def build_app() -> FastAPI:
    app, answer = FastAPI(), load_answerer()

    @app.post("/predict")
    async def predict(request: Request) -> Response:
        return Response(answer([await request.body()])[0], media_type="application/json")

    return app


if __name__ == "__main__":
    uvicorn.run(
        "benchmarks.peers.fastapi_route:build_app",
        factory=True,
        host="127.0.0.1",
        port=PORT,
        workers=WORKERS,
        log_level="warning",
        timeout_worker_healthcheck=600,  # the benchmark suspends it between its turns
    )
