"""The pictures in a request: how many, how large, and from where."""

import base64
import io
from collections.abc import Collection, Iterator
from contextlib import suppress
from typing import Any

import aiohttp
from PIL import Image
from yarl import URL

from k3.chat.pictures import MAX_PIXELS
from k3.serve.errors import ApiError

MAX_PICTURES = 32
FETCH_SECONDS = 10
FORMATS = ("PNG", "JPEG", "GIF", "WEBP", "BMP", "TIFF")


def sources(messages: list[Any]) -> list[tuple[dict[str, Any], str]]:
    """Each picture's part and URL. What is malformed is left for the reader of messages to word."""

    def found() -> Iterator[tuple[dict[str, Any], str]]:
        for message in messages:
            content = message.get("content") if isinstance(message, dict) else None
            for part in content if isinstance(content, list) else ():
                if isinstance(part, dict) and part.get("type") in ("image_url", "image"):
                    source = part.get(part["type"])
                    url = source.get("url") if isinstance(source, dict) else source
                    if isinstance(url, str):
                        yield part, url

    if len(pictures := list(found())) > MAX_PICTURES:
        raise ApiError(400, f"messages: more than {MAX_PICTURES} pictures", param="messages")
    return pictures


def require_small(messages: list[Any]) -> None:
    """Goes by the headers, since a few kilobytes can unpack to gigabytes."""
    pixels = 0
    for _, url in sources(messages):
        # The reader of messages refuses a damaged file, with its place.
        with suppress(Exception):
            content = io.BytesIO(base64.b64decode(url.partition(",")[2]))
            with Image.open(content, formats=FORMATS) as image:
                pixels += image.width * image.height
    if pixels > MAX_PIXELS:
        message = f"messages: the pictures have {pixels:,} pixels; the limit is {MAX_PIXELS:,}"
        raise ApiError(400, message, param="messages")


async def inline(messages: list[Any], hosts: Collection[str], most_bytes: int) -> None:
    """Replaces addresses on the allowed hosts by data URLs. A redirect is never followed."""
    for part, address in sources(messages):
        if address.startswith("data:"):
            continue
        content = await _fetch(_allowed(address, hosts), most_bytes)
        most_bytes -= len(content)
        part[part["type"]] = "data:image/*;base64," + base64.b64encode(content).decode()


def _allowed(address: str, hosts: Collection[str]) -> URL:
    with suppress(ValueError):
        url = URL(address)
        if url.scheme in ("http", "https") and url.host_port_subcomponent in hosts:
            return url
    message = "messages: this server does not fetch that address; send a data:…;base64, URL"
    raise ApiError(400, message, param="messages", code="invalid_image_url")


async def _fetch(url: URL, most_bytes: int) -> bytes:
    content = bytearray()
    try:
        timeout = aiohttp.ClientTimeout(FETCH_SECONDS)
        async with aiohttp.request("GET", url, allow_redirects=False, timeout=timeout) as response:
            if response.status != 200:
                raise ValueError(f"the status is {response.status}")
            async for chunk in response.content.iter_any():
                content += chunk
                if len(content) > most_bytes:
                    raise ValueError("the pictures are larger than a request may be")
    except (aiohttp.ClientError, TimeoutError, ValueError) as error:
        message = f"messages: cannot fetch a picture from {url.host}: {str(error) or 'no answer'}"
        raise ApiError(400, message, param="messages", code="invalid_image_url") from None
    return bytes(content)
