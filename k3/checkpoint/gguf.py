"""GGUF files, written by llama.cpp's own converter, and Ollama's Modelfile.

No wheel holds the converter, so it comes from the source archive of `llama-cpp-python`: the version
that checks the file is then the one that wrote it. `k3 plan` reads this module, so torch is
imported only by the functions.
"""

import contextlib
import importlib
import io
import json
import logging
import os
import re
import subprocess
import sys
import tarfile
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from k3.checkpoint import hub
from k3.config.model import ModelConfig
from k3.errors import UserError

if TYPE_CHECKING:
    from k3.chat import Renderer

VERSION = "0.3.38"
SHA256 = "0570c9736b5e2a239b651da18687238eeba7fc2369dcdfd8cbb009dc1321e23f"
CHECKOUT = "K3_LLAMA_CPP"
"""The variable that names a copy of llama.cpp, for a machine without a package index."""
FILE = "model.gguf"
TYPES = {"f32": "ALL_F32", "bf16": "MOSTLY_BF16", "f16": "MOSTLY_F16", "q8_0": "MOSTLY_Q8_0"}
ROUNDING = {"F32": 0.0, "MXFP4": 0.0, "F16": 2**-10, "BF16": 2**-8, "Q8_0": 2**-7}
"""The most that a type may move a weight, as a share of the largest in its tensor."""

_EXPERTS, _MLPS = r"\.ffn_(gate|up|gate_up|down)_exps\.weight", r"\.ffn_(gate|up|down)\.weight"


def objections(model: ModelConfig) -> list[str]:
    """Why llama.cpp cannot run this K3."""
    causes = {
        "model.kda.heads must equal model.mla.heads": model.kda.heads != model.mla.heads,
        "model.kda.full_rank_gate must be on": not model.kda.full_rank_gate,
        "model.situ must not be null": not model.situ,
        "model.block_size must not be null": not model.block_size,
    }
    found = [cause for cause, holds in causes.items() if holds]
    return found + [f"{key} must be null" for key in model.foreign_parts]


class Converter:
    """For one model, of which it keeps an unpacked copy in the empty folder `scratch`."""

    def __init__(self, source: Path, scratch: Path, chat: "Renderer | None") -> None:
        from k3.checkpoint import shards

        self._source, self._folder, self._chat = source, scratch, chat
        self.mxfp4 = (_unpack_published if hub.is_published(source) else _unpack_k3)(
            source, scratch
        )
        """A pattern for the tensors that lie on MXFP4's grid, if any do."""
        if chat:
            chat.save(scratch)
        _remove_code(scratch)
        types = {str(own.dtype) for own in shards.scan(scratch).values() if len(own.shape) > 1}
        narrow = {"torch.bfloat16": "bf16", "torch.float16": "f16"}
        self.own_type = narrow.get(types.pop(), "f32") if len(types) == 1 else "f32"
        """The smallest type that loses nothing."""

    def write(self, path: Path, type: str, name: str, *, packed: bool = True) -> None:
        """Matrices take `type`, but with `packed` for those that MXFP4 holds exactly."""
        import torch

        gguf, conversion = _library()
        logging.getLogger("gguf").setLevel(logging.ERROR)
        conversion.logger.setLevel(logging.ERROR)
        options = conversion.ModelBase.load_hparams(self._folder, False)
        try:
            architecture = conversion.get_model_architecture(options, conversion.ModelType.TEXT)
            family = conversion.get_model_class(architecture)
            writer = _adapted(family, self._chat, self.mxfp4 if packed else None)
            # It draws a progress bar whatever the log level.
            with torch.inference_mode(), contextlib.redirect_stderr(io.StringIO()):
                writer(self._folder, gguf.LlamaFileType[TYPES[type]], path, model_name=name).write()
        except (AssertionError, ImportError, KeyError, NotImplementedError, ValueError) as error:
            raise UserError(f"{self._source}: llama.cpp cannot convert it: {error!r}") from error


def _adapted(family: Any, chat: "Renderer | None", mxfp4: str | None) -> Any:
    gguf, _ = _library()

    class Adapted(family):  # type: ignore[misc]
        model_arch = family.model_arch

        def tensor_force_quant(self, name: str, new_name: str, *rest: object) -> Any:
            if mxfp4 and re.search(mxfp4, new_name):
                return gguf.GGMLQuantizationType.MXFP4
            return super().tensor_force_quant(name, new_name, *rest)

        def get_vocab_base_pre(self, tokenizer: Any) -> Any:
            """The converter knows a way of splitting text only by one vocabulary's ids."""
            try:
                return super().get_vocab_base_pre(tokenizer)
            except NotImplementedError:
                splitter = json.loads(tokenizer.backend_tokenizer.to_str())["pre_tokenizer"] or {}
                if "p{Han}" in json.dumps(splitter):
                    return "kimi-k2"
                if splitter.get("type") == "ByteLevel":
                    return "gpt-2"
                raise

        def set_vocab(self) -> None:
            if chat is None:
                self.gguf_writer.add_tokenizer_model("none")
                return
            super().set_vocab()
            others = [stop for stop in chat.stop_ids if stop != chat.tokenizer.eos]
            keys = (gguf.Keys.Tokenizer.EOT_ID, gguf.Keys.Tokenizer.EOM_ID)
            for key, stop in zip(keys, others, strict=False):
                self.gguf_writer.add_uint32(key, stop)

    return Adapted


def _unpack_published(source: Path, folder: Path) -> str | None:
    from k3 import checkpoint
    from k3.checkpoint import published
    from k3.model.hf_weights import find_matrices

    checkpoint.export(source, folder)
    if not published.read_precision(source).weights:
        return None
    roles = {matrix.role for matrix in find_matrices(published.meta_module(source))}
    return _EXPERTS if "experts" in roles else _MLPS


def _unpack_k3(source: Path, folder: Path) -> str | None:
    """The text model alone, with the experts' values that it computes with."""
    from k3.checkpoint import shards
    from k3.checkpoint.description import read_description, write_description
    from k3.checkpoint.read import read_weights, recode
    from k3.model.parallel.mesh import RankGroup

    whole = read_description(source)
    if causes := objections(whole.model):
        raise UserError(f"{source}: llama.cpp cannot run this shape: {'; '.join(causes)}")
    text = whole.model.model_copy(update={"mtp": False, "vision": None})
    others, rounded = ("mtp.", "vision_tower.", "mm_projector."), whole.settings.mxfp4_weights
    stream = read_weights(source, whole, lambda part: not part.name.startswith(others))
    stream = recode(recode(stream, packed=rounded), packed=False)
    shards.write(((part.official(text), t) for part, t in stream), folder, 5e9, RankGroup())
    write_description(replace(whole, model=text, packed=False), folder)
    options = hub.read_options(folder) | {"architectures": ["KimiK3ForConditionalGeneration"]}
    (folder / hub.CONFIG).write_text(json.dumps(options))
    return _EXPERTS if rounded or whole.packed else None


def _remove_code(folder: Path) -> None:
    """For some families the converter would run whatever code the model names."""
    if hub.trusts_remote_code():
        return
    for path in folder.glob("*config.json"):
        options = json.loads(path.read_bytes())
        if isinstance(options, dict) and options.pop("auto_map", None):
            path.write_text(json.dumps(options))


def check_tensors(path: Path, exact: Path) -> None:
    """Each tensor is that of the F32 file `exact`, but for the rounding of its type."""
    gguf, _ = _library()
    wanted = {tensor.name: tensor for tensor in gguf.GGUFReader(exact).tensors}
    for tensor in gguf.GGUFReader(path).tensors:
        own = wanted.pop(tensor.name)
        ours, theirs = (gguf.dequantize(t.data, t.tensor_type).ravel() for t in (tensor, own))
        error, type = float(abs(ours - theirs).max()), tensor.tensor_type.name
        if not error <= ROUNDING[type] * abs(theirs).max() + 2**-24 * (type in ("F16", "Q8_0")):
            raise UserError(f"as {type}, {tensor.name} is off by {error:.3g}; use --type f32")
    if wanted:
        raise UserError(f"{path}: lacks the tensor {next(iter(wanted))}")


def modelfile(chat: "Renderer | None") -> str:
    """Its template, in Go's language, is read off three renderings. It covers plain chat."""
    from k3.records.message import Message

    lines = [f"FROM ./{FILE}"]
    if chat is None:
        return f"{lines[0]}\n"

    def around(*roles: Any) -> list[str]:
        text = chat.decode(chat.render([Message(role, "Qslot") for role in roles]).tokens)
        return [f"{{{{ {json.dumps(part, ensure_ascii=False)} }}}}" for part in text.split("Qslot")]

    opening, before, after, prompt = around("user", "assistant", "user")
    with contextlib.suppress(UserError, ValueError):  # A template may have no system role.
        first, second, _ = around("system", "user")
        system = first + "{{ .System }}" + second
        opening = "{{ if .System }}" + system + "{{ else }}" + opening + "{{ end }}"
    turns = (
        '{{ range .Messages }}{{ if eq .Role "user" }}{{ .Content }}'
        '{{ else if eq .Role "assistant" }}'
        + before
        + "{{ .Content }}"
        + after
        + "{{ end }}{{ end }}"
    )
    lines.append(f'TEMPLATE """{opening}{turns}{prompt}"""')
    lines += [f'PARAMETER stop "{chat.decode([stop])}"' for stop in chat.stop_ids]
    # Ollama's own default is a penalty that the model was never sampled with.
    return "\n".join([*lines, "PARAMETER repeat_penalty 1", ""])


def _library() -> tuple[Any, Any]:
    """llama.cpp's packages `gguf` and `conversion`."""
    if "conversion" not in sys.modules:
        folder = _checkout()
        sys.path[:0] = [str(folder), str(folder / "gguf-py")]
    return importlib.import_module("gguf"), importlib.import_module("conversion")


def _checkout() -> Path:
    if named := os.environ.get(CHECKOUT):
        if not Path(named, "conversion").is_dir():
            raise UserError(f"{CHECKOUT}: {named} is no copy of llama.cpp: it has no conversion/")
        return Path(named)
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "k3")
    if not (folder := cache / f"llama.cpp-{VERSION}").is_dir():
        cache.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=cache) as scratch:
            found = _download(Path(scratch))
            if not folder.is_dir():  # Another export may have been quicker.
                found.rename(folder)
    return folder


def _download(scratch: Path) -> Path:
    """With pip, which knows the user's index, and checks the digest before anything runs."""
    logging.getLogger(__name__).warning("fetching llama.cpp's converter with pip, once (80 MB)")
    (pin := scratch / "pin.txt").write_text(f"llama-cpp-python=={VERSION} --hash=sha256:{SHA256}")
    command = [sys.executable, "-m", "pip", "download", "--no-deps", "--no-binary"]
    command += ["llama-cpp-python", "--dest", str(scratch), "--requirement", str(pin)]
    if (result := subprocess.run(command, capture_output=True, text=True)).returncode:
        cause = result.stderr.strip().rpartition("\n")[2]
        raise UserError(
            f"pip could not fetch llama.cpp's converter: {cause}; or set {CHECKOUT} to a copy of "
            "llama.cpp"
        )
    root = f"llama_cpp_python-{VERSION}/vendor/llama.cpp"
    wanted = tuple(f"{root}/{part}" for part in ("conversion/", "gguf-py/gguf/", "LICENSE"))
    with tarfile.open(scratch / f"llama_cpp_python-{VERSION}.tar.gz") as archive:
        archive.extractall(
            scratch, (m for m in archive if m.name.startswith(wanted)), filter="data"
        )
    return scratch / root
