"""Refusals, access, budgets, and clients that leave."""

import base64
import gc
import http.client
import io
import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor, as_completed
from http.server import BaseHTTPRequestHandler, HTTPServer
from random import Random

import openai
import PIL.Image
import pytest

from k3.serve import api, plans
from k3.serve.requests import ChatBody
from k3.serve.responses import StopStrings

HI = [{"role": "user", "content": "hi"}]
ENDLESS = {"prompt": " la", "max_tokens": 100_000, "temperature": 0}
UNSATISFIABLE = {"type": "json_schema", "json_schema": {"schema": {"$ref": "#/$defs/none"}}}
CHAT, TEXT = "/v1/chat/completions", "/v1/completions"


def connection(server):
    return http.client.HTTPConnection(server.url.removeprefix("http://"), timeout=120)


def send(server, path, body=None, **headers):
    raw = body if isinstance(body, bytes | None) else json.dumps(body)
    (link := connection(server)).request("GET" if body is None else "POST", path, raw, headers)
    with link.getresponse() as response:
        return response.status, json.loads(response.read())


def png(size, mode="RGB"):
    PIL.Image.new(mode, size).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def showing(*sources):
    urls = [
        s if isinstance(s, str) else f"data:image/png;base64,{base64.b64encode(s).decode()}"
        for s in sources
    ]
    parts = [{"type": "image_url", "image_url": {"url": url}} for url in urls]
    return {"messages": [{"role": "user", "content": [*parts, {"type": "text", "text": "shade"}]}]}


REFUSED = {
    "not JSON": (CHAT, b"{", 400),
    "JSON object": (CHAT, [], 400),
    "is not JSON": (CHAT, b"[" * 100_000, 400),
    "messages: Field required": (CHAT, {}, 400),
    "messages[0].role": (CHAT, {"messages": [{"role": "king"}]}, 400),
    "has no call": (CHAT, {"messages": [{"role": "tool", "content": "1"}]}, 400),
    "temperature": (CHAT, {"messages": HI, "temperature": float("nan")}, 400),
    "max_tokens: the limit is 100000": (CHAT, {"messages": HI, "max_tokens": 10**30}, 400),
    "reasoning_effort": (CHAT, {"messages": HI, "reasoning_effort": "much"}, 400),
    "presence_penalty": (CHAT, {"messages": HI, "presence_penalty": 3}, 400),
    "best_of: this server does not": (TEXT, {"prompt": "a", "best_of": 2}, 400),
    "logit_bias: token ids": (CHAT, {"messages": HI, "logit_bias": {"768": 1}}, 400),
    "0 needs echo": (TEXT, {"prompt": "a", "max_tokens": 0}, 400),
    "echo would give": (TEXT, {"prompt": [1] * 20_000, "echo": True, "logprobs": 20}, 400),
    "needs a last message": (CHAT, {"messages": HI, "continue_final_message": True}, 400),
    "cannot be enforced": (CHAT, {"messages": HI, "response_format": UNSATISFIABLE}, 400),
    "tool_choice": (CHAT, {"messages": HI, "tool_choice": "required"}, 400),
    "tools[0].name": (CHAT, {"messages": HI, "tools": [{}]}, 400),
    "top_logprobs": (CHAT, {"messages": HI, "top_logprobs": 2}, 400),
    "only `parrot`": (CHAT, {"messages": HI, "model": "other", "stream": True}, 404),
    "not in one of the formats": (CHAT, showing(b"text"), 400),
    "more than 32 images": (CHAT, showing(*[png((1, 1))] * 33), 400),
    "pixels; the limit": (CHAT, showing(*[png((6000, 6000), "1")] * 2), 400),
    "does not fetch": (CHAT, showing("file:///image.png"), 400),
    "tokens; the limit is 32768": (TEXT, {"prompt": [1] * 32769}, 400),
    "characters; the limit": (TEXT, {"prompt": "x" * 600_000}, 400),
    "token ids below": (TEXT, {"prompt": [-1]}, 400),
    "needs a prompt": (TEXT, {"prompt": [], "stream": True}, 400),
    "exceeds 16 MiB": (TEXT, b" " * (2**24 + 1), 413),
    "Method Not Allowed": (TEXT, None, 405),
    "Not Found": ("/v1/embeddings", {}, 404),
}


@pytest.mark.parametrize("cause", REFUSED)
def test_a_refusal_has_openais_shape_and_names_the_cause(server, cause):
    path, body, expected = REFUSED[cause]
    status, document = send(server, path, body)
    assert (status, document["error"].keys()) == (expected, {"message", "type", "param", "code"})
    assert cause in document["error"]["message"]


def test_no_value_in_any_place_of_a_request_is_a_server_error(server, tools):
    odd = [None, True, -1, 0, 1.5, 2**70, "", "\ud800", "\0", [], [None], [[]], {}, {"type": []}]
    call = {"id": "1", "type": "function", "function": {"name": "double", "arguments": "{}"}}
    turns = [{"role": "assistant", "reasoning_content": "x", "name": "n", "tool_calls": [call]}]
    turns += [{"role": "tool", "tool_call_id": "1", "content": "2"}]
    both = {"seed": 1, "stop": ["z"], "top_k": 2, "top_p": 0.5, "n": 1, "temperature": 1}
    both |= {"prompt_cache_key": "k", "stream_options": {"include_usage": True}}
    both |= {"min_p": 0.1, "repetition_penalty": 2, "logit_bias": {"1": 1}}
    chat = both | {"messages": showing(png((1, 1)))["messages"] + turns, "tools": tools[:1]}
    chat |= {"tool_choice": call, "response_format": {"type": "json_schema", "json_schema": {}}}
    typed = {"type": "string", "enum": ["a"], "pattern": "a", "maxLength": 3}
    schema = {"properties": {"a": typed, "b": {"anyOf": [{"type": "null"}]}}, "required": ["a"]}
    strict = {"messages": HI, "tools": [{"name": "f", "strict": True, "parameters": schema}]}

    def altered(value):
        yield from odd
        if isinstance(value, dict):
            yield from (value | {key: new} for key in value for new in altered(value[key]))
        if isinstance(value, list):
            for at, old in enumerate(value):
                yield from ([*value[:at], new, *value[at + 1 :]] for new in altered(old))

    statuses = set()
    text = both | {"prompt": [[1], "a"], "logprobs": 1, "echo": True}
    for path, good in ((CHAT, chat), (CHAT, strict), (TEXT, text)):
        for body in altered(good):
            brief = body | {"max_tokens": 1} if isinstance(body, dict) else [body]
            statuses.add(status := send(server, path, brief)[0])
            assert status < 500, body
    assert statuses == {200, 400} and server.metric("k3_replica_restarts_total") == 0


def test_a_body_with_a_byte_order_mark_or_in_utf16_reads_like_a_clean_one(server):
    text = json.dumps({"messages": HI, "temperature": 0}, indent=1).replace("\n", "\r\n")
    replies = [send(server, CHAT, text.encode(c))[1] for c in ("utf-8", "utf-8-sig", "utf-16")]
    assert replies[0]["choices"] == replies[1]["choices"] == replies[2]["choices"]


@pytest.fixture
def decoded(monkeypatch):
    """The images that the server has decoded."""
    images, read = [], plans.read_image

    def noting(content, max_tokens):
        images.append(read(content, max_tokens))
        return images[-1]

    monkeypatch.setattr(plans, "read_image", noting)
    return images


def test_a_phone_photo_is_scaled_to_the_limit_and_turned_upright(start, decoded):
    photo, turned = PIL.Image.new("RGB", (4000, 3000), "white"), PIL.Image.Exif()
    turned[0x0112] = 6
    photo.save(file := io.BytesIO(), "JPEG", exif=turned)
    server = start({"serve": {"image_tokens": 48}})
    large, small = (
        server.ask(showing(content)["messages"], max_tokens=1).usage.prompt_tokens
        for content in (file.getvalue(), png((8, 8)))
    )
    assert [image.frames.shape for image in decoded] == [(1, 224, 168, 3), (1, 8, 8, 3)]
    assert 47 <= large - small <= 47 + 4  # Its size is spelt with four more digits.


@pytest.mark.parametrize(
    "fault", [{"max_tokens": 10**6}, {"tool_choice": "required"}, {"logit_bias": {"9999": 1}}]
)
def test_a_refused_request_is_never_decoded_and_is_not_kept(server, decoded, fault):
    gc.collect()
    gc.disable()
    try:
        assert send(server, CHAT, showing(png((8000, 8000), "1")) | fault)[0] == 400
        send(server, "/health")
        kept = [thing for thing in gc.get_objects() if type(thing) is ChatBody]
    finally:
        gc.enable()
    assert (decoded, len(kept)) == ([], 0)


def test_while_images_wait_to_be_decoded_others_are_served(server, tools, monkeypatch):
    entered, proceed, read = threading.Event(), threading.Event(), plans.read_image

    def slowly(content, max_tokens):
        entered.set()
        proceed.wait(120)
        return read(content, max_tokens)

    monkeypatch.setattr(plans, "read_image", slowly)
    monkeypatch.setattr(api, "HELD_IMAGE_TOKENS", 3)
    with ThreadPoolExecutor(4) as pool:
        sent = [pool.submit(send, server, CHAT, showing(png((8, 8)))) for _ in range(4)]
        try:
            assert next(as_completed(sent)).result()[0] == 429 and entered.wait(120)
            assert server.ask("twice 21", tools=tools).choices[0].finish_reason == "tool_calls"
            assert sum(request.done() for request in sent) == 1
        finally:
            proceed.set()
    assert sorted(request.result()[0] for request in sent) == [200, 200, 200, 429]
    assert send(server, CHAT, showing(*[png((8, 8))] * 4) | {"max_tokens": 1})[0] == 200


def test_a_replica_that_is_stuck_in_a_pass_is_not_healthy(start, monkeypatch):
    server, proceed = start(), threading.Event()
    monkeypatch.setattr(server.router.replicas["0"].host.worker, "advance", stuck(proceed))
    monkeypatch.setattr("k3.serve.replica.STALLED_SECONDS", 1.5)
    try:
        assert any(send(server, "/health")[0] == 503 or proceed.wait(0.1) for _ in range(1000))
    finally:
        proceed.set()
    assert any(send(server, "/health")[0] == 200 or time.sleep(0.1) for _ in range(1000))


def stuck(until):
    return lambda orders, cancelled: until.wait(120) and {}


def test_a_key_guards_the_api_and_not_the_health(start, connect):
    server = start(key="sesame")
    assert server.ask("hi").choices[0].finish_reason == "stop"
    with pytest.raises(openai.AuthenticationError) as refusal:
        connect(server.url, "wrong").ask("hi")
    assert refusal.value.code == "invalid_api_key"
    assert send(server, "/v1/models")[0] == 401
    assert send(server, "/health") == (200, {"status": "ok", "replicas": 1, "up": 1})


def test_without_a_key_another_sites_page_is_refused(server):
    assert send(server, "/v1/models", Origin=server.url)[0] == 200
    assert send(server, "/v1/models", Origin="http://other.invalid")[0] == 403
    assert send(server, "/v1/models", Host="other.invalid")[0] == 403


@pytest.fixture
def gallery():
    """An image server of the test's own, and the paths that it was asked for."""
    asked = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            self.send_response(200 if self.path == "/dark.png" else 302)
            self.send_header("Location", "/dark.png")
            self.end_headers()
            self.wfile.write(png((8, 8)))

    with HTTPServer(("127.0.0.1", 0), Handler) as http_server:
        threading.Thread(target=http_server.serve_forever, args=[0.02], daemon=True).start()
        yield f"127.0.0.1:{http_server.server_port}", asked
        http_server.shutdown()


def test_a_url_is_fetched_only_from_a_host_that_was_allowed(server, start, gallery):
    host, asked = gallery
    dark, moved = (showing(f"http://{host}/{name}.png")["messages"] for name in ("dark", "moved"))
    with pytest.raises(openai.BadRequestError, match="does not fetch"):
        server.ask(dark)
    assert asked == []
    allowing = start(image_hosts=[host])
    assert allowing.ask(dark).choices[0].message.content == "dark"
    with pytest.raises(openai.BadRequestError, match="status is 302"):
        allowing.ask(moved)
    assert asked == ["/dark.png", "/moved.png"]


@pytest.mark.parametrize("stream", [True, False])
def test_a_client_that_leaves_frees_its_slot(start, stream):
    server = start(max_sequences=1)
    (link := connection(server)).request("POST", TEXT, json.dumps(ENDLESS | {"stream": stream}))
    server.until("k3_first_token_seconds_count", 1)
    link.close()
    assert server.ask("hi").choices[0].finish_reason == "stop"
    assert server.metric("k3_requests_total", status="499") == 1
    assert server.metric("k3_requests_running") == 0
    assert server.router.replicas["0"].host.worker.engine.pressure == 0


def test_long_requests_fill_their_own_budget_and_short_ones_pass_them(start):
    classes = [
        {"prompt_tokens": 50, "share": 0.5},
        {"prompt_tokens": 999, "share": 0.5, "queue": 1},
    ]
    server = start({"serve": {"classes": classes, "max_tokens": 100_000}}, max_sequences=2)
    long = " la" * 60
    with ThreadPoolExecutor() as pool:
        with server.complete(long, max_tokens=100_000, stream=True):
            waiting = pool.submit(server.complete, long)
            server.until("k3_requests_waiting", 1, size="999")
            with pytest.raises(openai.RateLimitError):
                server.complete(long)
            assert server.ask("hi").choices[0].finish_reason == "stop"
            assert not waiting.done()
        assert waiting.result().choices[0].text == " la" * 16


@pytest.mark.parametrize("seed", range(3))
def test_stop_strings_cut_where_a_search_of_each_prefix_would(seed):
    rng = Random(seed)

    def word(longest):
        return "".join(rng.choices("abc", k=rng.randint(1, longest)))

    for _ in range(300):
        stops, parts = [word(5) for _ in range(2)], [word(3) for _ in range(6)]
        text, finder, passed = "".join(parts), StopStrings(stops), ""
        cuts = (
            end - len(stop)
            for end in range(len(text) + 1)
            for stop in sorted(stops, key=len, reverse=True)
            if text[:end].endswith(stop)
        )
        for part in parts:
            passed += "" if finder.hit else finder.feed(part)
        assert passed + finder.held == text[: next(cuts, None)]
