"""`k3 serve` as a user starts it, and replicas that die."""

import socket
from collections import Counter

import openai
import psutil
import pytest

from k3.cli.main import main
from k3.config.compute import Compute
from k3.serve.replica import ranking
from k3.serve.worker import ThreadHost
from tests.serve.commands import command


def test_killing_a_ray_replica_loses_no_request(folder, connect):
    with command(folder, "--replicas", 2, "--name", "parrot", "--api-key", "k") as (process, url):
        server, family = connect(url, "k"), process.children(recursive=True)
        listening = [c for p in (process, *family) for c in p.net_connections() if not c.raddr]
        assert {c.laddr.ip.removeprefix("::ffff:") for c in listening} <= {"127.0.0.1", "::1"}

        def cached(key):
            response = server.ask("hi", prompt_cache_key=str(key))
            assert response.choices[0].message.content.startswith("Hello there")
            return response.usage.prompt_tokens_details.cached_tokens

        assert [cached(key) for key in range(12)].count(0) == 2

        streams = [server.complete(" la" * n, max_tokens=600, stream=True) for n in range(1, 7)]
        victim, _ = [p for p in family if "Replica" in p.name() + " ".join(p.cmdline()[:1])]
        victim.kill()
        for key in range(12):
            cached(key)
        texts = ["".join(chunk.choices[0].text for chunk in stream) for stream in streams]
        assert texts == [" la" * 600] * 6
        server.until("k3_replica_restarts_total", 1)
        server.until("k3_replica_up", 2)
        assert [cached(key) for key in range(12)].count(0) == 1
        family = process.children(recursive=True)
    _, alive = psutil.wait_procs(family, timeout=30)
    assert [p for p in alive if p.status() != psutil.STATUS_ZOMBIE] == []


class Failing(ThreadHost):
    """Fails once it has delivered so many tokens, and so many times."""

    def __init__(self, folder, tokens, times):
        super().__init__(folder, Compute(), draft=True)
        self.tokens, self.times, self.delivered = tokens, times, 0

    async def advance(self, orders, cancelled):
        if self.times and self.delivered >= self.tokens:
            self.times, self.delivered = self.times - 1, 0
            raise MemoryError
        report = await super().advance(orders, cancelled)
        self.delivered += sum(len(piece.tokens) for piece in report.values())
        return report


def test_a_sampled_reply_goes_on_unchanged_on_a_restarted_replica(server, start, folder):
    failing = start(hosts=[Failing(folder, tokens=1, times=2)])
    options = {"temperature": 1.2, "seed": 3, "max_tokens": 200}
    ours, theirs = (s.complete(" la la", **options) for s in (failing, server))
    assert ours.choices == theirs.choices
    assert failing.metric("k3_replica_restarts_total") == 2


def test_a_request_that_kills_every_replica_is_given_up(start, folder):
    failing = start(hosts=[Failing(folder, tokens=1, times=3)])
    with pytest.raises(openai.InternalServerError, match="3 replicas failed"):
        failing.complete(" la", max_tokens=1000)
    assert failing.complete(" la").choices[0].text == " la" * 16


def test_a_conversation_stays_on_the_replica_that_has_its_cache(start, folder):
    server = start(hosts=[ThreadHost(folder, Compute(), draft=False) for _ in range(3)])
    for system in "abcdef":
        messages = [{"role": "system", "content": system}, {"role": "user", "content": "hi"}]
        first = server.ask(messages, max_tokens=5)
        second = server.ask([*messages, first.choices[0].message, messages[1]], max_tokens=1)
        assert second.usage.prompt_tokens_details.cached_tokens >= first.usage.prompt_tokens


def test_when_a_replica_leaves_only_its_conversations_move_and_to_their_secondary():
    before, after = ([ranking(names, key) for key in range(2000)] for names in ("abcd", "abc"))
    assert all(400 < count < 600 for count in Counter(order[0] for order in before).values())
    assert [order[0] for order in after] == [order[order[0] == "d"] for order in before]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--replicas", "0"], "--replicas must be 1 or more"),
        (["--api-key", " "], "the API key is empty"),
        (["--port", "70000"], "--port 70000 cannot be used"),
        ([], "Address already in use"),
        (["--fetch-images-from", "http://images.invalid/"], "takes a host"),
    ],
)
def test_a_mistake_on_the_command_line_exits_with_its_cause(folder, capsys, arguments, cause):
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(SystemExit) as exited:
        main(["serve", str(folder), "--port", str(taken.getsockname()[1]), *arguments])
    assert exited.value.code == 2 and cause in capsys.readouterr().err
