"""`k3 serve` in a process of its own, and a client that times its streams."""

import asyncio
import json
import re
import sys
import tempfile
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import aiohttp
import psutil
import yaml

from k3.config.compute import Compute
from k3.errors import UserError

Json = dict[str, Any]


@dataclass
class Answer:
    status: int
    """500 for a stream that ended in an error."""
    first: float = 0.0
    last: float = 0.0
    """Seconds from the request to the first chunk, and to the last."""
    thinking: str = ""
    text: str = ""
    calls: str = ""
    prompt_tokens: int = 0
    cached_tokens: int = 0
    tokens: int = 0

    @property
    def output(self) -> tuple[str, str, str]:
        return self.thinking, self.text, self.calls

    def read(self, chunk: Json) -> None:
        if "error" in chunk:
            self.status = 500
        for choice in chunk.get("choices", ()):
            delta = choice.get("delta", {})
            self.thinking += delta.get("reasoning_content", "")
            self.text += delta.get("content", "") + choice.get("text", "")
            self.calls += "".join(str(call["function"]) for call in delta.get("tool_calls", ()))
        if usage := chunk.get("usage"):
            self.prompt_tokens, self.tokens = usage["prompt_tokens"], usage["completion_tokens"]
            self.cached_tokens = usage["prompt_tokens_details"]["cached_tokens"]


@dataclass(frozen=True)
class Client:
    session: aiohttp.ClientSession
    server: psutil.Process

    async def send(self, body: Json | bytes, *, leave: bool = False) -> Answer:
        """With `leave`, it hangs up after the first chunk."""
        path = "completions" if isinstance(body, dict) and "prompt" in body else "chat/completions"
        if isinstance(body, dict):
            streamed = {"stream": True, "stream_options": {"include_usage": True}}
            body = json.dumps(streamed | body).encode()
        started = time.perf_counter()
        async with self.session.post(f"/v1/{path}", data=body) as response:
            answer = Answer(response.status)
            async for line in response.content:
                if line.startswith(b"data: {"):
                    answer.last = time.perf_counter() - started
                    answer.first = answer.first or answer.last
                    answer.read(json.loads(line.removeprefix(b"data: ")))
                    if leave:
                        response.close()
                        break
        return answer

    async def ask(self, body: Json) -> Answer:
        if (answer := await self.send(body)).status != 200:
            raise UserError(f"the server answered {answer.status}; check the site's engine.serve")
        return answer


@asynccontextmanager
async def served(folder: Path, compute: Compute, *options: str) -> AsyncIterator[Client]:
    with tempfile.TemporaryDirectory(prefix="k3-bench-") as scratch:
        site = Path(scratch, "site.yaml")
        site.write_text(yaml.safe_dump({"compute": compute.model_dump(mode="json")}))
        process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-c", "from k3.cli.main import main; main()", "serve", str(folder)),
            *("--site", str(site), "--port", "0", "--api-key", "bench", *options),
            stdout=asyncio.subprocess.PIPE,
        )
        assert process.stdout
        try:
            while not (url := re.search(rb"(http://\S+)/v1", await process.stdout.readline())):
                if process.stdout.at_eof():
                    raise UserError(f"`k3 serve {folder}` did not start")
            async with aiohttp.ClientSession(
                url[1].decode(), headers={"Authorization": "Bearer bench"}
            ) as session:
                yield Client(session, psutil.Process(process.pid))
        finally:
            if process.returncode is None:
                process.terminate()
            await process.communicate()
