import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from random import Random

import pytest

from k3.chat import ChatFormat, train_tokenizer
from k3.cli.benchmarks.data import Prose
from k3.config.supervised import ConversationFiles
from k3.data.chats import Chats
from k3.data.clean.dedup import EvaluationSets


class Scrambled:
    """`Flow` in this process, with the results in another order each time, as Ray may give them."""

    def __init__(self, workers=1):
        self.workers = workers

    def map(self, readers, work, *, ordered=False, **placement):
        results = [work(batch) for reader in readers for batch in reader()]
        if not ordered:
            Random(self.workers).shuffle(results)
        return iter(results)


@pytest.fixture
def flow():
    return Scrambled


@pytest.fixture(scope="session")
def _prose():
    return Prose(0)


@pytest.fixture
def prose(_prose):
    _prose.rng.bit_generator.state = type(_prose.rng.bit_generator)(0).state
    return _prose


@pytest.fixture
def save(tmp_path):
    """Writes bytes, text, or a list of records as JSONL."""

    def write(name, content):
        if isinstance(content, list):
            content = "".join(json.dumps(record) + "\n" for record in content)
        (path := tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return str(path)

    return write


@pytest.fixture(scope="session")
def chat():
    return ChatFormat(train_tokenizer(["a few words to learn from"], 520), "short")


@pytest.fixture
def trained(chat, tmp_path):
    """The text that SFT puts under the loss, for each conversation of a file that it keeps."""

    def read(path):
        config = ConversationFiles(path=path, per_step=1, held_out=0, max_tokens=10**5)
        chats = Chats(config, chat, EvaluationSets(()), tmp_path / "scratch", vision=False)

        return [chat.tokenizer.decode(e.tokens[1:][e.weights > 0]) for e in chats]

    return read


@pytest.fixture
def endpoint():
    """An OpenAI-compatible server on loopback. `answer` gives text, a message, or a status."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            server.requests.append(request | {"key": self.headers["Authorization"]})
            answer = server.answer(request)
            message = {"content": answer} if isinstance(answer, str) else answer
            self.send_response(answer if isinstance(answer, int) else 200)
            self.end_headers()
            self.wfile.write(json.dumps({"choices": [{"message": message}]}).encode())

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.url, server.requests = f"http://127.0.0.1:{server.server_port}/v1", []
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()
