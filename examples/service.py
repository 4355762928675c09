"""An HTTP service that batches requests, with Prometheus metrics. Needs fastapi, uvicorn and prometheus-client.

BUNDLE=bundle/ uvicorn --factory examples.service:create_app
curl --data-binary @image.png http://127.0.0.1:8000/check
"""

import asyncio
import contextlib
import io
import os
from collections.abc import AsyncIterator
from typing import Any

import numpy as np
import prometheus_client as prometheus
from fastapi import FastAPI, HTTPException, Request, Response

from sdk import Guard, GuardError, Monitor, Reason
from sdk.files import read_image

MAX_BATCH, MAX_WAITING, MAX_BYTES = 32, 1024, 2**25


def create_app() -> FastAPI:
    guard = Guard.load(os.environ["BUNDLE"], public_key=os.environ.get("PUBLIC_KEY"))
    monitor, registry = Monitor(guard), prometheus.CollectorRegistry()
    verdicts = prometheus.Counter("advguard_verdicts", "Images judged", ["reason"], registry=registry)
    alerts = prometheus.Counter("advguard_alerts", "Monitor alerts", ["kind"], registry=registry)
    for reason in Reason:  # a series that appears only with its first event hides that event from rate()
        verdicts.labels(reason.value)
    for kind in monitor.alerts:
        alerts.labels(kind)
    batch_sizes = prometheus.Histogram("advguard_batch_size", "Images per batch", buckets=(1, 4, 16), registry=registry)
    waiting: asyncio.Queue[tuple[np.ndarray, asyncio.Future[dict[str, Any]]]] = asyncio.Queue(MAX_WAITING)

    async def serve_batches() -> None:
        """Whatever arrives while one batch runs forms the next, so a lone request never waits."""
        while True:
            jobs = [await waiting.get()]
            jobs += [waiting.get_nowait() for _ in range(min(waiting.qsize(), MAX_BATCH - 1))]
            batch_sizes.observe(len(jobs))
            try:
                verdict = await asyncio.to_thread(guard.check, [image for image, _ in jobs], channels_last=False)
            except Exception as error:  # every caller gets an error, never an unchecked label
                for _, answer in jobs:
                    answer.set_exception(error)
                continue
            for alert in monitor.update(verdict):
                alerts.labels(alert.kind).inc()
            for (_, answer), record in zip(jobs, verdict.records(), strict=True):
                verdicts.labels(record["reason"]).inc()
                answer.set_result(record)

    @contextlib.asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        worker = asyncio.create_task(serve_batches())
        yield
        worker.cancel()

    app = FastAPI(lifespan=lifespan)

    @app.post("/check")
    async def check(request: Request) -> dict[str, Any]:
        body = bytearray()
        async for piece in request.stream():
            body += piece
            if len(body) > MAX_BYTES:
                raise HTTPException(413, f"Images may take at most {MAX_BYTES} bytes.")
        try:
            image = await asyncio.to_thread(read_image, io.BytesIO(body), guard.contract)
        except GuardError as error:
            raise HTTPException(400, str(error)) from error
        answer = asyncio.get_running_loop().create_future()
        await waiting.put((image, answer))
        record = await asyncio.shield(answer)
        # Scores would guide an attacker who can query the service.
        return {"class": None if record["flagged"] else record["class"], "flagged": record["flagged"]}

    @app.get("/metrics")
    def metrics() -> Response:
        return Response(prometheus.generate_latest(registry), media_type=prometheus.CONTENT_TYPE_LATEST)

    return app
