"""Published models: from a Hub name to a pinned folder, and what a config.json alone tells.

Nothing here imports torch. The token, the cache and offline mode are `huggingface_hub`'s own.
"""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from k3.checkpoint import schema
from k3.config.compute import ParallelConfig
from k3.config.model import check_sizes
from k3.errors import UserError

CONFIG, GENERATION = "config.json", "generation_config.json"
K3_TYPES = ("kimi_k3", "kimi_linear", "k3_variant")
"""The model types that k3's own code computes."""
TRUST = "K3_TRUST_REMOTE_CODE"

_NAME = re.compile(r"(?P<name>\w[\w.-]*/\w[\w.-]*)(@(?P<revision>[\w./-]+))?", re.ASCII)
_SMALL_FILES = ("*.json", "*.jinja", "*.txt", "*.model", "*.tiktoken", "README*", "LICEN[CS]E*")
# Subfolders and `consolidated` files hold the same weights again, for other runtimes.
_OTHER_RUNTIMES = ("*/*", "consolidated*")


def trusts_remote_code() -> bool:
    """Only the user's environment can say so: no file that comes with a model has a say."""
    return os.environ.get(TRUST) == "1"


def is_name(text: str) -> bool:
    """Whether this reads as `owner/model` or `owner/model@revision`. A path that exists wins."""
    return bool(_NAME.fullmatch(text)) and not Path(text).exists()


@dataclass(frozen=True)
class HubModel:
    name: str
    revision: str
    """A commit, which never moves."""

    def __str__(self) -> str:
        return f"{self.name}@{self.revision}"

    def folder(self, *, weights: bool = True) -> Path:
        """Downloads what the cache lacks. Pickles are never fetched."""
        from huggingface_hub import snapshot_download

        wanted = [*_SMALL_FILES, "NOTICE*"]
        wanted += ["*.safetensors"] * weights + ["*.py"] * trusts_remote_code()
        with _explained(self.name):
            found = snapshot_download(
                self.name,
                revision=self.revision,
                allow_patterns=wanted,
                ignore_patterns=list(_OTHER_RUNTIMES),
            )
        folder = Path(str(found))
        if not (folder / CONFIG).is_file():
            raise UserError(f"{self.name}: holds no `transformers` model: it has no {CONFIG}")
        if weights and not any(folder.glob("*.safetensors")):
            raise UserError(f"{self.name}: has no safetensors files, and pickles are never read")
        return folder


def pin(text: str) -> HubModel:
    """Asks the Hub which commit a name means now; where it cannot be reached, the cache."""
    from huggingface_hub import resolve_revision

    if not (match := _NAME.fullmatch(text)):
        raise UserError(f"`{text}` is no Hub name, such as owner/model or owner/model@revision")
    with _explained(text):
        revision = resolve_revision(match["name"], revision=match["revision"])
    return HubModel(match["name"], revision.resolved)


def locate(model: str | Path, *, weights: bool = True) -> Path:
    """A folder as it is, or a Hub name's."""
    if isinstance(model, str) and is_name(model):
        return pin(model).folder(weights=weights)
    return Path(model).expanduser()


@contextmanager
def _explained(name: str) -> Iterator[None]:
    from huggingface_hub import errors

    sign_in = "set HF_TOKEN or run `hf auth login`"
    try:
        yield
    except errors.GatedRepoError:
        raise UserError(
            f"{name}: is gated; accept its terms on its Hub page, then {sign_in}"
        ) from None
    except errors.RepositoryNotFoundError:
        raise UserError(
            f"{name}: is no folder and no model on the Hub; for a private one, {sign_in}"
        ) from None
    except errors.RevisionNotFoundError:
        raise UserError(f"{name}: the Hub knows the model, but not this revision") from None
    except (errors.RevisionResolutionError, errors.LocalEntryNotFoundError):
        raise UserError(
            f"{name}: is no folder, is not in the Hub's cache, and the Hub cannot be reached"
        ) from None
    except (errors.HfHubHTTPError, errors.HFValidationError) as error:
        raise UserError(f"{name}: the Hub refused it: {str(error).splitlines()[0]}") from None


def read_options(folder: Path) -> dict[str, Any]:
    """A folder's config.json."""
    path = folder / CONFIG
    if not folder.is_dir():
        raise UserError(f"{folder}: not a folder; a checkpoint is the folder that holds {CONFIG}")
    options = schema.parse(schema.read_bytes(path), path)
    check_sizes(options, str(path))
    return options


def is_published(folder: Path) -> bool:
    """Whether `transformers` computes this folder's model, and not k3's own K3."""
    return read_options(folder).get("model_type") not in (*K3_TYPES, None)


def require_data_parallel(parallel: ParallelConfig) -> None:
    """Only ZeRO spreads a `transformers` model."""
    for key in ("expert", "context", "pipeline"):
        if getattr(parallel, key) > 1:
            raise UserError(
                f"compute.parallel.{key} works only on K3; "
                "spread a `transformers` model with compute.parallel.data and zero"
            )
    if parallel.offload:
        raise UserError("compute.parallel.offload works only on K3; use compute.parallel.recompute")
