"""Our models and endpoints, as `lm-eval` asks for a language model."""

import json
from collections.abc import Generator, Sequence
from functools import partial
from itertools import chain, islice
from typing import Any

from lm_eval.api.model import LM
from lm_eval.models.utils import normalize_gen_kwargs
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window

from k3.config.evaluate import BenchmarkConfig
from k3.config.tasks import Effort
from k3.errors import UserError
from k3.eval.evaluator import Evaluated, LoadedModel, Local
from k3.eval.remote import Remote
from k3.eval.text import Continuation, likelihoods
from k3.infer.engine import Engine, Request, Sampling
from k3.records.message import Message
from k3.seeds import derive


def language_model(
    subject: LoadedModel | Remote, player: Evaluated, config: BenchmarkConfig, effort: Effort | None
) -> LM:
    if isinstance(subject, Remote):
        return RemoteModel(subject, config, effort)
    assert isinstance(player, Local)
    return LocalLM(subject, player.engine, config, effort)


class _Model(LM):  # type: ignore[misc]
    tokenizer_name = "k3"

    def __init__(self, config: BenchmarkConfig, effort: Effort | None) -> None:
        super().__init__()
        self.settings, self.effort = config, effort

    def apply_chat_template(self, chat_history: list[dict[str, str]], **_: Any) -> str:
        """A message a line. Markup would not survive as text, since no text encodes to it."""
        return "".join(json.dumps(message) + "\n" for message in chat_history)

    def _conversation(self, context: str) -> tuple[list[Message], str]:
        """The messages, and the words that the task puts at the start of the reply."""
        if not self.settings.chat:
            return [Message("user", context)], ""
        messages = [Message(m["role"], m["content"]) for m in map(json.loads, context.splitlines())]
        started = bool(messages) and messages[-1].role == "assistant"
        return (messages[:-1], messages[-1].text) if started else (messages, "")


class LocalLM(_Model):
    def __init__(
        self, loaded: LoadedModel, engine: Engine, config: BenchmarkConfig, effort: Effort | None
    ) -> None:
        super().__init__(config, effort)
        self.loaded, self.engine, self.chat = loaded, engine, loaded.chat

    def loglikelihood(self, requests: Sequence[Any]) -> list[tuple[float, bool]]:
        return likelihoods(self.loaded, [self._pair(*request.args) for request in requests])

    def loglikelihood_rolling(self, requests: Sequence[Any]) -> list[float]:
        tokenizer, window = self.chat.tokenizer, self.settings.window
        texts = (tokenizer.encode(request.args[0]) for request in requests)
        rolling = (get_rolling_token_windows(ids, tokenizer.bos, window, 1) for ids in texts)
        documents = [list(map(make_disjoint_window, parts)) for parts in rolling]
        found = iter(likelihoods(self.loaded, list(chain(*documents))))
        return [sum(value for value, _ in islice(found, len(pairs))) for pairs in documents]

    def generate_until(self, requests: Sequence[Any]) -> list[str]:
        items = [(self.settings, self.effort, *request.args) for request in requests]
        replies = partial(self._replies, requests)
        return self.loaded.cache.map(self.loaded.ranks, items, replies)

    def _replies(
        self, requests: Sequence[Any], places: Sequence[int]
    ) -> Generator[dict[int, str], None, None]:
        """A conversation's reply ends by itself, and may think first."""
        tokenizer, chat, opened = self.chat.tokenizer, self.settings.chat, {}
        for place in places:
            context, given = requests[place].args
            asked = normalize_gen_kwargs(given)
            sampling = Sampling(
                self.chat.stop_ids if chat else tokenizer.eos,
                asked.get("temperature", 0.0),
                derive("benchmark", place),
                top_p=asked.get("top_p", 1.0),
            )
            tokens, thinks = self._prompt(context)
            room = self.settings.max_tokens if chat else asked["max_gen_toks"]
            ticket = self.engine.submit(Request(tokens, room), sampling)
            opened[ticket] = (place, asked["until"], thinks)
        while opened:
            ended = [(done.tokens, *opened.pop(t)) for t, done in self.engine.step().items()]
            yield {i: _until(self._text(ids, thinks), stops) for ids, i, stops, thinks in ended}

    def _text(self, tokens: list[int], thinks: bool) -> str:
        if thinks:
            return self.chat.parse(tokens).message.text
        tokenizer = self.chat.tokenizer
        ends = (i for i, token in enumerate(tokens) if tokenizer.is_special(token))
        return tokenizer.decode(tokens[: next(ends, None)])

    def _prompt(self, context: str) -> tuple[list[int], bool]:
        messages, start = self._conversation(context)
        if self.settings.chat and not start:
            return self.chat.render(messages, effort=self.effort).tokens, True
        opening, text = self._opening(context)
        return [*opening, *self.chat.tokenizer.encode(text)], False

    def _opening(self, context: str) -> tuple[list[int], str]:
        """The tokens after which plain text goes on, with no thought before it; and its start."""
        if not self.settings.chat:
            return [self.chat.tokenizer.bos], context
        messages, start = self._conversation(context)
        replies = ([*messages, Message("assistant", text)] for text in "ab")
        both = [self.chat.render(r, effort=self.effort, prompt=False).tokens for r in replies]
        return both[0][: _shared(*both)], start

    def _pair(self, context: str, continuation: str) -> Continuation:
        """Cut where the whole text's tokens leave the context's, as a token may span the two."""
        opening, text = self._opening(context)
        given, whole = map(self.chat.tokenizer.encode, (text.rstrip(), text + continuation))
        shared = _shared(given, whole)
        return [*opening, *whole[:shared]], whole[shared:]


class RemoteModel(_Model):
    def __init__(self, remote: Remote, config: BenchmarkConfig, effort: Effort | None) -> None:
        super().__init__(config, effort)
        self.remote = remote

    def loglikelihood(self, requests: Sequence[Any]) -> list[Any]:
        raise UserError("a chat endpoint gives no likelihoods")

    loglikelihood_rolling = loglikelihood

    def generate_until(self, requests: Sequence[Any]) -> list[str]:
        def reply(index: int) -> str:
            context, given = requests[index].args
            asked, (messages, _) = normalize_gen_kwargs(given), self._conversation(context)
            said = self.remote.say(
                messages,
                (),
                self.effort,
                max_tokens=self.settings.max_tokens,
                temperature=asked.get("temperature", 0.0),
                seed=derive("benchmark", index) % 2**31,
            )
            return _until(said.message.text, asked["until"])

        return self.remote.each(reply, range(len(requests)))


def _shared(a: Sequence[int], b: Sequence[int]) -> int:
    """The length of their common start."""
    return [*(x == y for x, y in zip(a, b, strict=False)), False].index(False)


def _until(text: str, stops: Sequence[str]) -> str:
    return text[: min((text.index(stop) for stop in stops if stop and stop in text), default=None)]
