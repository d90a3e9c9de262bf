"""One person's chat with a model."""

from collections.abc import Sequence
from pathlib import Path

from k3.chat import Reply, load_renderer
from k3.chat.pictures import patchify
from k3.config.compute import Compute
from k3.config.tasks import Effort
from k3.infer.engine import Request, Sampling
from k3.infer.site import open_served
from k3.records.message import Message, Picture
from k3.seeds import derive


class ChatSession:
    def __init__(
        self,
        folder: Path,
        compute: Compute,
        *,
        effort: Effort = "max",
        temperature: float = 1.0,
        max_tokens: int = 512,
        draft: bool = True,
        seed: int = 0,
    ) -> None:
        """Speculates if `draft` is set and the model has a trained draft."""
        self.chat = load_renderer(folder)
        self.engine = open_served(folder, compute, draft=draft)
        self.effort, self.temperature = effort, temperature
        self.max_tokens, self.seed = max_tokens, seed
        self.messages: list[Message] = []

    def say(self, text: str, pictures: Sequence[Picture] = ()) -> Reply:
        self.messages.append(Message("user", (*pictures, text) if pictures else text))
        prompt = self.chat.render(self.messages, effort=self.effort)
        request = Request(prompt.tokens, self.max_tokens, [patchify(p) for p in prompt.pictures])
        seed = derive(self.seed, len(self.messages))
        sampling = Sampling(self.chat.stop_ids, self.temperature, seed)
        reply = self.chat.parse(self.engine.generate([request], sampling)[0].tokens)
        self.messages.append(reply.message)
        return reply
