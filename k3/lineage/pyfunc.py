"""What `mlflow.pyfunc.load_model` calls. Weights come from the store, and nothing is unpickled."""

import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from k3.config import load_site
from k3.config.tasks import EFFORTS
from k3.errors import UserError
from k3.lineage.outbox import StoredModel
from k3.records.storage import digest
from k3.records.store import Store
from k3.seeds import derive


def signature(stored: StoredModel) -> dict[str, str]:
    """Text in, text out. A model that has had no SFT continues the text, and others answer it."""
    chats = not stored.address.startswith("pretrain")
    defaults = [
        ("max_tokens", "long", 256),
        ("temperature", "double", 0.0),
        ("seed", "long", 0),
        ("effort", "string", "max"),
        ("chat", "boolean", chats),
    ]
    params = [{"name": n, "type": kind, "default": v, "shape": None} for n, kind, v in defaults]
    text = json.dumps([{"type": "string", "required": True}])
    return {"inputs": text, "outputs": text, "params": json.dumps(params)}


class Replies:
    def __init__(self, folder: Path) -> None:
        from k3.chat import load_renderer
        from k3.infer.site import open_served

        self.chat = load_renderer(folder)
        self.engine = open_served(folder, load_site().compute)

    def predict(self, table: Any, params: Mapping[str, Any]) -> list[str]:
        """MLflow hands over the prompts as a data frame of one column, and fills in `params`."""
        from k3.infer.engine import Request, Sampling
        from k3.records.message import Message

        if params["effort"] not in EFFORTS:
            raise UserError(f"effort must be one of {', '.join(EFFORTS)}, not {params['effort']!r}")
        if params["max_tokens"] < 1 or not 0 <= params["temperature"] < math.inf:
            raise UserError("max_tokens must be 1 or more, and temperature 0 or more")
        chat, tokenizer = self.chat, self.chat.tokenizer

        def prompt(text: str) -> list[int]:
            if params["chat"]:
                effort = params["effort"] if chat.default_effort else None
                return chat.render([Message("user", text)], effort=effort).tokens
            return [tokenizer.bos, *tokenizer.encode(text)]

        requests = [
            Request(prompt(text), int(params["max_tokens"]), seed=derive(int(params["seed"]), row))
            for row, text in enumerate(table.iloc[:, 0])
        ]
        stop = chat.stop_ids if params["chat"] else (tokenizer.eos,)
        written = self.engine.generate(requests, Sampling(stop, float(params["temperature"])))
        if params["chat"]:
            return [chat.parse(each.tokens).message.text for each in written]
        return [tokenizer.decode([t for t in each.tokens if t not in stop]) for each in written]


def _load_pyfunc(pointer: str) -> Replies:
    stored = StoredModel.model_validate_json(Path(pointer).read_bytes())
    # The site's store comes first, since `K3_HOME` may have been moved or copied.
    store = Store(load_site().store_url)
    if not ((found := store.find(stored.address)) and digest(found.files) == stored.digest):
        store = Store(stored.store)
    manifest = store.get(stored.address)
    if digest(manifest.files) != stored.digest:
        place = store.volume.url(stored.address)
        raise UserError(f"{place} was made again, and no longer holds the model that was logged")
    return Replies(store.fetch(manifest))
