"""Refusals, access, budgets, and clients that leave."""

import base64
import http.client
import io
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, HTTPServer
from random import Random

import openai
import PIL.Image
import pytest

from k3.serve.responses import StopStrings

HI = [{"role": "user", "content": "hi"}]
ENDLESS = {"prompt": " la", "max_tokens": 100_000, "temperature": 0}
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
    "presence_penalty": (CHAT, {"messages": HI, "presence_penalty": 1}, 400),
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
    chat = both | {"messages": showing(png((1, 1)))["messages"] + turns, "tools": tools[:1]}
    chat |= {"tool_choice": call, "response_format": {"type": "json_schema", "json_schema": {}}}

    def altered(value):
        yield from odd
        if isinstance(value, dict):
            yield from (value | {key: new} for key in value for new in altered(value[key]))
        if isinstance(value, list):
            for at, old in enumerate(value):
                yield from ([*value[:at], new, *value[at + 1 :]] for new in altered(old))

    statuses = set()
    for path, good in ((CHAT, chat), (TEXT, both | {"prompt": [[1], "a"], "logprobs": 1})):
        for body in altered(good):
            brief = body | {"max_tokens": 1} if isinstance(body, dict) else [body]
            statuses.add(status := send(server, path, brief)[0])
            assert status < 500, body
    assert statuses == {200, 400} and server.metric("k3_replica_restarts_total") == 0


def test_a_body_with_a_byte_order_mark_or_in_utf16_reads_like_a_clean_one(server):
    text = json.dumps({"messages": HI, "temperature": 0}, indent=1).replace("\n", "\r\n")
    replies = [send(server, CHAT, text.encode(c))[1] for c in ("utf-8", "utf-8-sig", "utf-16")]
    assert replies[0]["choices"] == replies[1]["choices"] == replies[2]["choices"]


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
