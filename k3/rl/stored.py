"""Episodes on disk: a JSON document, with its arrays in a safetensors file beside it."""

import json
from dataclasses import fields
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors.numpy import load_file, save_file

from k3.envs import Work
from k3.errors import UserError
from k3.records.message import Message, Picture, Tool, ToolCall
from k3.records.trajectory import Segment, Trajectory

FORMAT_VERSION = 1

# Reading builds these and nothing else, so a checkpoint cannot run code.
_RECORDS: dict[str, Any] = {
    cls.__name__: cls for cls in (Trajectory, Segment, Message, Picture, Tool, ToolCall, Work)
}


def write(path: Path, value: object) -> None:
    arrays: dict[str, NDArray[Any]] = {}

    def encode(x: Any) -> Any:
        """Every JSON object has one key, which names its kind."""
        if isinstance(x, list):
            return list(map(encode, x))
        if isinstance(x, tuple):
            return {"tuple": list(map(encode, x))}
        if isinstance(x, dict):
            return {"dict": [[key, encode(item)] for key, item in x.items()]}
        if isinstance(x, np.ndarray):
            name = str(len(arrays))
            arrays[name] = np.ascontiguousarray(x)
            return {"array": name}
        if type(x) in _RECORDS.values():
            return {type(x).__name__: [encode(getattr(x, field.name)) for field in fields(x)]}
        return x

    try:
        text = json.dumps({"version": FORMAT_VERSION, "value": encode(value)})
    except TypeError as error:
        raise UserError(f"a paused environment's state must be JSON values: {error}") from error
    path.write_text(text)
    save_file(arrays, path.with_suffix(".safetensors"))


def read(path: Path) -> Any:
    document = json.loads(path.read_bytes())
    if (version := document.get("version")) != FORMAT_VERSION:
        raise UserError(f"{path}: version: this k3 reads {FORMAT_VERSION}, got {version!r}")
    arrays = load_file(path.with_suffix(".safetensors"))

    def decode(x: Any) -> Any:
        if isinstance(x, list):
            return list(map(decode, x))
        if not isinstance(x, dict):
            return x
        ((kind, content),) = x.items()
        match kind:
            case "tuple":
                return tuple(decode(content))
            case "dict":
                return {key: decode(item) for key, item in content}
            case "array":
                return arrays[content]
        return _RECORDS[kind](*decode(content))

    return decode(document["value"])
