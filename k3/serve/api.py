"""The HTTP routes."""

import asyncio
import json
import logging
import secrets
import time
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing, contextmanager
from dataclasses import dataclass
from functools import partial
from importlib.resources import files
from ipaddress import ip_address

from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from k3.errors import UserError
from k3.serve.metrics import Metrics
from k3.serve.plans import ChoicePlan, Planner
from k3.serve.replica import ReplicaRouter
from k3.serve.requests import ApiError, Body, ChatBody, TextBody, image_sources, inline_images
from k3.serve.responses import (
    Choice,
    Json,
    Piece,
    ReplyReader,
    Responses,
    merged,
    usage_of,
)

PAGE = {"/": "index.html", "/chat.js": "chat.js", "/chat.css": "chat.css"}
MEDIA = {"html": "text/html", "js": "text/javascript", "css": "text/css"}
POLICY = "default-src 'self'; img-src data:; frame-ancestors 'none'; form-action 'none'"
SMALL_BYTES = 4096
"""A larger body, or one with an image or a grammar, is planned off the event loop."""
HELD_IMAGE_TOKENS = 32_768
"""Of all open requests together: 300 MB once decoded. One request alone may hold more."""

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Access:
    name: str
    """The model's, in requests and responses."""
    key: str | None = None
    local: bool = True
    """Whether only this machine can connect."""
    image_hosts: Sequence[str] = ()


class Api:
    def __init__(self, router: ReplicaRouter, planner: Planner, access: Access) -> None:
        self.router, self.planner, self.access = router, planner, access
        self.metrics = Metrics(router)
        self._most_bytes = planner.config.body_mb * 2**20
        self._planning = ThreadPoolExecutor(2, "k3-planning")
        # An image may take hundreds of megabytes until it is scaled down, so one does at a time.
        self._decoding = ThreadPoolExecutor(1, "k3-images")
        self._image_tokens = 0
        self._created = int(time.time())

    def application(self) -> web.Application:
        app = web.Application(middlewares=[self._guard], client_max_size=self._most_bytes)
        app.router.add_post("/v1/chat/completions", self._chat)
        app.router.add_post("/v1/completions", self._text)
        app.router.add_get("/v1/models", self._models)
        app.router.add_get("/v1/models/{name:.+}", self._models)
        app.router.add_get("/health", self._health)
        app.router.add_get("/metrics", self._metrics)
        for path in PAGE:
            app.router.add_get(path, _page)
        return app

    @web.middleware
    async def _guard(
        self, request: web.Request, handler: Callable[[web.Request], Awaitable[web.StreamResponse]]
    ) -> web.StreamResponse:
        status = 499
        try:
            if request.path.startswith("/v1/"):
                self._authorise(request)
            response = await handler(request)
            status = getattr(response, "outcome", response.status)
        except Exception as error:
            refusal = self._refusal(error, request)
            response = web.json_response(refusal.body, status=(status := refusal.status))
            # Its frames hold the body, in a cycle that only a full collection would find.
            error.__traceback__ = None
        finally:
            resource = request.match_info.route.resource
            self.metrics.requests.labels(resource.canonical if resource else "other", status).inc()
        return response

    def _refusal(self, error: Exception, request: web.Request) -> ApiError:
        match error:
            case ApiError():
                return error
            case UserError():
                return ApiError(400, str(error))
            case RecursionError():
                return ApiError(400, "the request is nested too deeply")
            case web.HTTPRequestEntityTooLarge():
                return ApiError(413, f"the body exceeds {self.planner.config.body_mb} MiB")
            case web.HTTPException():
                return ApiError(error.status, f"{request.method} {request.path}: {error.reason}")
            case web.RequestPayloadError():
                return ApiError(400, "the body is damaged")
            case ConnectionError():
                return ApiError(499, "the client left")
        log.error("a request failed", exc_info=error)
        return ApiError(500, "the server failed; its log says why")

    def _authorise(self, request: web.Request) -> None:
        """Without a key, a web page from elsewhere must not use the browser that shows it."""
        if key := self.access.key:
            scheme, _, given = request.headers.get("Authorization", "").partition(" ")
            pair = (text.encode(errors="surrogateescape") for text in (given, key))
            if not secrets.compare_digest(*pair) or scheme.lower() != "bearer":
                raise ApiError(401, "the API key is missing or wrong", code="invalid_api_key")
            return
        foreign = request.headers.get("Origin", f"//{request.host}").partition("//")[2]
        if foreign != request.host or (self.access.local and not _is_literal(request.host)):
            raise ApiError(403, "to be reached from another site or name, the server needs a key")

    async def _chat(self, request: web.Request) -> web.StreamResponse:
        started, body = time.monotonic(), ChatBody.read(raw := await request.read())
        self._require_model(body.model)
        await inline_images(body.messages, self.access.image_hosts, self._most_bytes)
        plain = not (body.tools or body.response_format or image_sources(body.messages))
        plans = await self._plan(
            partial(self.planner.for_chat, body), plain and len(raw) <= SMALL_BYTES
        )
        with self._holding(plans[0].image_tokens):
            if plans[0].image_tokens:
                decoded = self._decoding.submit(self.planner.for_chat, body, decode=True)
                plans = await asyncio.wrap_future(decoded)
            return await self._answer(request, body, plans, body.logprobs, started)

    @contextmanager
    def _holding(self, image_tokens: int) -> Iterator[None]:
        held = self._image_tokens
        if image_tokens and held and held + image_tokens > HELD_IMAGE_TOKENS:
            message = "too many images are waiting; try again soon"
            raise ApiError(429, message, code="rate_limit_exceeded")
        self._image_tokens += image_tokens
        try:
            yield
        finally:
            self._image_tokens -= image_tokens

    async def _text(self, request: web.Request) -> web.StreamResponse:
        started, body = time.monotonic(), TextBody.read(raw := await request.read())
        self._require_model(body.model)
        small = len(raw) <= SMALL_BYTES and not body.response_format
        plans = await self._plan(partial(self.planner.for_text, body), small)
        return await self._answer(request, body, plans, body.logprobs is not None, started)

    async def _plan(self, work: Callable[[], list[ChoicePlan]], small: bool) -> list[ChoicePlan]:
        return work() if small else await asyncio.wrap_future(self._planning.submit(work))

    async def _answer(
        self,
        request: web.Request,
        body: Body,
        plans: list[ChoicePlan],
        scores: bool,
        started: float,
    ) -> web.StreamResponse:
        chat, rules = self.planner.chat, plans[0].rules
        live = body.stream or bool(body.stops) or bool(rules and rules.most_calls)
        choices = [Choice(p, ReplyReader(chat, rules, body.stops, scores), live) for p in plans]
        responses = Responses(self.access.name, chat.tokenizer, chat=bool(rules), scores=scores)
        async with aclosing(merged(choices, self.router, self.metrics, started)) as pieces:
            if not body.stream:
                wholes = [Piece() for _ in choices]
                async for index, piece in pieces:
                    wholes[index].add(piece)
                return web.json_response(responses.whole(wholes, usage_of(choices, body.n)))

            async def chunks() -> AsyncGenerator[Json, None]:
                async for numbered in pieces:
                    if chunk := responses.chunk(*numbered):
                        yield chunk
                if body.stream_options.include_usage:
                    yield responses.last_chunk(usage_of(choices, body.n))

            async with aclosing(chunks()) as events:
                return await self._stream(request, events)

    async def _stream(
        self, request: web.Request, chunks: AsyncGenerator[Json, None]
    ) -> web.StreamResponse:
        """The headers wait for the first chunk, so that a refusal still gets its status."""
        first = await anext(chunks)
        response = _Events(
            headers={"Content-Type": "text/event-stream", "Cache-Control": "no-cache"}
        )
        try:
            await response.prepare(request)
            await response.send(first)
            async for chunk in chunks:
                await response.send(chunk)
            await response.write(b"data: [DONE]\n\n")
        except ConnectionError:
            response.outcome = 499
        except Exception as error:
            refusal = self._refusal(error, request)
            response.outcome = refusal.status
            error.__traceback__ = None
            await response.send(refusal.body)
        return response

    def _require_model(self, name: str | None) -> None:
        if name not in (None, self.access.name):
            message = f"model: this server has only `{self.access.name}`"
            raise ApiError(404, message, param="model", code="model_not_found")

    async def _models(self, request: web.Request) -> web.Response:
        self._require_model(name := request.match_info.get("name"))
        model = {
            "id": self.access.name,
            "object": "model",
            "created": self._created,
            "owned_by": "k3",
        }
        return web.json_response(model if name else {"object": "list", "data": [model]})

    async def _health(self, request: web.Request) -> web.Response:
        up = [replica.healthy for replica in self.router.replicas.values()]
        state = "ok" if all(up) else "degraded" if any(up) else "down"
        document = {"status": state, "replicas": len(up), "up": sum(up)}
        return web.json_response(document, status=200 if any(up) else 503)

    async def _metrics(self, request: web.Request) -> web.Response:
        text = generate_latest(self.metrics.registry)
        return web.Response(body=text, headers={"Content-Type": CONTENT_TYPE_LATEST})


class _Events(web.StreamResponse):
    outcome = 200
    """For the metrics: the status that it would have had, had the headers not gone out."""

    async def send(self, document: Json) -> None:
        await self.write(f"data: {json.dumps(document)}\n\n".encode())


async def _page(request: web.Request) -> web.Response:
    name = PAGE[request.path]
    return web.Response(
        text=(files("k3.serve") / "page" / name).read_text(encoding="utf-8"),
        content_type=MEDIA[name.rpartition(".")[2]],
        headers={"Content-Security-Policy": POLICY, "X-Content-Type-Options": "nosniff"},
    )


def _is_literal(authority: str) -> bool:
    """Whether a Host header is a name that no outside DNS record can stand behind."""
    host = authority[1:].partition("]")[0] if authority[:1] == "[" else authority.partition(":")[0]
    try:
        ip_address(host)
    except ValueError:
        return host.lower() == "localhost"
    return True
