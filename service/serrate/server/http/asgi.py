"""The routes that score, for an ASGI server that is not serrate's own, such as Ray Serve's."""

import asyncio

from starlette.types import ASGIApp, Receive, Scope, Send

from serrate.errors import CallerLeft
from serrate.server.http.predict import route_of
from serrate.server.http.replies import Reply, to_pairs
from serrate.serving.call import Gateway


class PredictRoutes:
    """Passes other routes on to `rest`."""

    def __init__(self, gateway: Gateway, rest: ASGIApp) -> None:
        self._gateway, self._rest = gateway, rest

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        route = route_of(scope["path"]) if scope["type"] == "http" else None
        if route is None:
            await self._rest(scope, receive, send)
            return
        replies: asyncio.Queue[Reply] = asyncio.Queue()
        call, body = route.call(self._gateway, dict(scope["headers"])), bytearray()
        try:
            call.start(route, scope["method"].encode(), lambda *reply: replies.put_nowait(Reply(*reply)))
            while not call.ended:
                message = await receive()
                if message["type"] == "http.disconnect":
                    return
                body += message.get("body", b"")
                call.grow(len(body))
                if not message.get("more_body"):
                    call.headers.setdefault(b"content-length", b"%d" % len(body))  # HTTP/2 needs none
                    call.submit(bytes(body), call.headers.get(b"content-encoding"))
                    break
            reply = await replies.get()
        finally:
            call.fail(CallerLeft("the caller left"))
        await send({"type": "http.response.start", "status": reply.status, "headers": to_pairs(reply.headers)})
        await send({"type": "http.response.body", "body": reply.body})
