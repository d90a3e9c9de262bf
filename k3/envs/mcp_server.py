"""The tools of an MCP server. A process has one connection to it, which all episodes share."""

import asyncio
import atexit
import base64
import os
import sys
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from typing import Any, TypeVar

from k3.chat.images import read_image
from k3.config.section import needs_extra
from k3.config.tasks import McpConfig
from k3.envs.env import ToolResult
from k3.errors import InfrastructureError, UserError
from k3.records.message import Image, Tool, ToolCall

with needs_extra("mcp", "an MCP server's tools"):
    from mcp import Client, MCPError, StdioServerParameters, stdio_client
    from mcp.types import INVALID_PARAMS, ImageContent, TextContent

T = TypeVar("T")


class McpServer:
    def __init__(self, config: McpConfig) -> None:
        self.config, self.name = config, config.url or " ".join(config.command)
        if missing := [name for name in config.variables if name not in os.environ]:
            raise UserError(f"{self.name}: the environment variable {missing[0]} is not set")
        self._lock, self._loop = threading.Lock(), asyncio.new_event_loop()
        self._client: Future[Client] = Future()
        self._holder: Future[None] | None = None
        threading.Thread(target=self._loop.run_forever, daemon=True).start()
        atexit.register(self.close)
        self.tools = self._ask(_list_tools)

    def call(self, call: ToolCall) -> ToolResult:
        """It is never sent twice, since the first may have had its effect."""
        return self._ask(lambda client: _call_tool(client, call))

    def close(self) -> None:
        """The next call connects again."""
        with self._lock:
            if holder := self._holder:
                self._holder = None
                self._loop.call_soon_threadsafe(self._done.set)
                holder.exception()

    def _ask(self, request: Callable[[Client], Awaitable[T]]) -> T:
        async def ask(client: Client) -> T:
            return await asyncio.wait_for(request(client), self.config.timeout_seconds)

        with self._lock:
            if not self._holder or self._holder.done():
                self._client, self._done = Future(), asyncio.Event()
                self._holder = asyncio.run_coroutine_threadsafe(self._hold(), self._loop)
            connecting = self._client
        try:
            return asyncio.run_coroutine_threadsafe(ask(connecting.result()), self._loop).result()
        except Exception as error:
            self.close()
            while isinstance(error, ExceptionGroup):
                error = error.exceptions[0]
            cause = str(error) or type(error).__name__
            raise InfrastructureError(f"the MCP server {self.name} failed: {cause}") from error

    async def _hold(self) -> None:
        """A connection must be opened and closed by one task."""
        config, ready, done = self.config, self._client, self._done
        server: Any = config.url
        if not server:
            command, *arguments = config.command
            shown = {name: os.environ[name] for name in config.variables}
            started = StdioServerParameters(
                command=command, args=arguments, env=shown, cwd=config.folder
            )
            server = stdio_client(started, sys.__stderr__ or sys.stderr)
        try:
            async with Client(server, read_timeout_seconds=config.timeout_seconds) as client:
                ready.set_result(client)
                await done.wait()
        except Exception as error:
            if ready.done():
                raise
            ready.set_exception(error)


async def _list_tools(client: Client) -> list[Tool]:
    tools, cursor = [], None
    while True:
        page = await client.list_tools(cursor=cursor)
        tools += [Tool(t.name, t.description or "", t.input_schema) for t in page.tools]
        if not (cursor := page.next_cursor):
            return tools


async def _call_tool(client: Client, call: ToolCall) -> ToolResult:
    if not isinstance(call.arguments, dict):
        return "error: the arguments are not an object"
    try:
        result = await client.call_tool(call.name, call.arguments)
    except MCPError as error:
        if error.code != INVALID_PARAMS:
            raise
        return f"error: {error.message}"
    parts = [_part(block) for block in result.content]
    if any(isinstance(part, Image) for part in parts):
        return tuple(parts)
    return "error: " * result.is_error + "\n".join(map(str, parts))


def _part(block: Any) -> str | Image:
    if isinstance(block, ImageContent):
        return read_image(base64.b64decode(block.data))
    return (
        block.text if isinstance(block, TextContent) else block.model_dump_json(exclude_none=True)
    )
