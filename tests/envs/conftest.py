import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import islice
from random import Random

import pytest

from k3.config.tasks import EnvConfig
from k3.envs.play import play, script
from k3.envs.task import draw


@pytest.fixture
def problems():
    def some(name, count=1, split="train", **entry):
        return list(islice(draw(EnvConfig(name=name, **entry), split, Random(1)), count))

    return some


@pytest.fixture
def outcome():
    """The last step of an episode in which the model plays these turns."""
    return lambda problem, turns: list(play(problem, script(turns)))[-1]


@pytest.fixture
def endpoint():
    """Serves a function from a request's body to a reply, as OpenAI's API on loopback."""
    servers = []

    def serve(respond):
        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                reply = respond(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
                message = {"content": reply} if isinstance(reply, str) else reply
                self.send_response(400 if reply is None else 200)
                self.end_headers()
                self.wfile.write(json.dumps({"choices": [{"message": message}]}).encode())

            def log_message(self, *_):
                pass

        servers.append(server := ThreadingHTTPServer(("127.0.0.1", 0), Handler))
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        return f"http://127.0.0.1:{server.server_port}/v1"

    yield serve
    for server in servers:
        server.shutdown()
        server.server_close()
