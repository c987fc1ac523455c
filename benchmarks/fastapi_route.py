"""The baseline: a FastAPI route around the eager model, as a careful user would first write it.

    python -m benchmarks.fastapi_route WORKLOAD PORT

It has uvloop and httptools, no access log, no validation and no autograd. The handler runs the model on the event
loop, because threads would only fight over the GIL in a model that is mostly Python.
"""

import sys

import torch
import uvicorn
from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse

from benchmarks.workloads import WORKLOADS, Workload


def build_app(workload: Workload) -> FastAPI:
    app, model = FastAPI(), workload.model()

    @app.get("/health/ready")
    async def ready() -> bool:
        return True

    @app.post("/predict")
    async def predict(request: Request) -> JSONResponse:
        body = await request.json()
        with torch.inference_mode():
            scores = model(*workload.arguments(body["instances"]))
        return JSONResponse({"outputs": {"output": scores.tolist()}})

    return app


if __name__ == "__main__":
    torch.set_num_threads(1)  # One row is too small to share out, and more threads would spin on the load's core.
    uvicorn.run(build_app(WORKLOADS[sys.argv[1]]), host="127.0.0.1", port=int(sys.argv[2]), log_level="warning")
