import json
import threading
from contextlib import ExitStack
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import pytest

from k3 import checkpoint
from k3.chat import ChatFormat, train_tokenizer
from k3.chat.markup import text_pieces
from k3.cli.main import main
from k3.config.compute import Compute
from k3.config.model import ModelConfig
from k3.config.optimizer import OptimizerConfig
from k3.config.tasks import EFFORTS
from k3.eval.evaluator import LoadedModel
from k3.model import K3
from k3.model.initialize import initialize
from k3.records.batch import Example
from k3.records.message import Message
from k3.records.results import Results
from k3.train import Learner
from k3.train.next_token import NextToken

STEPS = 60
SHAPE = {
    "vocab_size": 576,
    "width": 32,
    "layers": 2,
    "block_size": 1,
    "dense_hidden": 32,
    "kda": {"heads": 2, "head_dim": 16},
    "mla": dict(heads=2, q_rank=12, kv_rank=16, key_dim=8, shared_key_dim=4, value_dim=12),  # noqa: C408
    "moe": {"experts": 4, "chosen": 2, "shared": 1, "hidden": 32, "latent": 32},
}


class Server(ThreadingHTTPServer):
    request_queue_size = 64


@pytest.fixture(scope="session")
def tosser(tmp_path_factory):
    """A model that answers `Toss` with H or T, at even odds, and goes on `one` with ` two`."""
    tosses = [[Message("user", "Toss"), Message("assistant", side)] for side in "HT"]
    pieces = [*text_pieces(tosses[0], bodies="short"), "one two three"]
    chat = ChatFormat(train_tokenizer(pieces * 2, SHAPE["vocab_size"]), "short")
    tokenizer = chat.tokenizer
    examples = [Example([tokenizer.bos, *tokenizer.encode("one two three"), tokenizer.eos])]
    for text in (chat.render(m, effort=e, prompt=False) for m in tosses for e in EFFORTS):
        examples.append(Example(text.tokens, np.array(text.mask[1:], np.float32)))
    model = K3(ModelConfig(**SHAPE))
    initialize(model, 0)
    learner = Learner(model, OptimizerConfig(lr=3e-2, weight_decay=0), STEPS, Compute())
    for _ in range(STEPS):
        learner.step(NextToken(mtp_weight=0.3), examples)
    checkpoint.save(model, folder := tmp_path_factory.mktemp("tosser"))
    chat.save(folder)
    return folder


@pytest.fixture
def loaded(tosser):
    return LoadedModel.load(tosser, Compute())


@pytest.fixture
def recipe(tmp_path, monkeypatch):
    """Writes a recipe whose domains all toss a coin, but for the given ones."""
    monkeypatch.syspath_prepend(Path(__file__).parent)

    def write(evaluate=None, **domains):
        toss = {"envs": [{"name": "coins:Toss"}], "max_tokens": 40}
        tasks = dict.fromkeys(("general", "agent", "coding"), toss) | domains
        document = {"extends": "smoke", "tasks": tasks, "evaluate": evaluate or {}}
        (path := tmp_path / "recipe.yaml").write_text(json.dumps(document))
        return path

    return write


@pytest.fixture
def evaluated(capsys):
    """Runs `k3 eval --json`, and returns its findings by stage and key, and its whole results."""

    def run(*arguments):
        main(["eval", *map(str, arguments), "--json"])
        results = Results.loads(capsys.readouterr().out.encode())
        return {(f.stage, f.key): f for f in results.findings}, results

    return run


@pytest.fixture
def refused(capsys):
    def run(*arguments):
        with pytest.raises(SystemExit) as stop:
            main(list(map(str, arguments)))
        assert stop.value.code == 2
        return capsys.readouterr().err

    return run


@pytest.fixture
def endpoint():
    """Serves `answer(request)`: a text, or a status and a whole document. Returns the URL."""
    with ExitStack() as stack:

        def start(answer):
            class Handler(BaseHTTPRequestHandler):
                def do_POST(self):
                    request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
                    given = answer(request | {"key": self.headers["Authorization"]})
                    if isinstance(given, str):
                        given = 200, {"choices": [{"message": {"content": given}}]}
                    self.send_response(given[0])
                    self.end_headers()
                    self.wfile.write(json.dumps(given[1]).encode())

                def log_message(self, *_):
                    pass

            server = stack.enter_context(Server(("127.0.0.1", 0), Handler))
            threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
            stack.callback(server.shutdown)
            return f"http://127.0.0.1:{server.server_port}/v1"

        yield start
