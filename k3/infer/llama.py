"""A GGUF file in llama.cpp, through the C interface that `llama-cpp-python` exposes."""

import ctypes
import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Self

import llama_cpp as lib
import numpy as np
import torch
from llama_cpp.llama_chat_format import Jinja2ChatFormatter
from numpy.typing import NDArray
from torch import Tensor

from k3.errors import UserError

NAME = f"llama-cpp-python {lib.__version__}"
BATCH = 512
_ERROR = 4
"""Among ggml's log levels. The binding's own logger has older numbers, and would hide errors."""


def _log(level: int, text: bytes, _: object) -> None:
    if level == _ERROR:
        logging.getLogger(__name__).error("%s", text.decode(errors="replace").strip())


_callback = lib.llama_log_callback(_log)
lib.llama_log_set(_callback, ctypes.c_void_p())


class LlamaCpp:
    """On the CPU, with as many threads as torch has. Close it, or use it as a context."""

    def __init__(
        self,
        path: Path,
        context: int,
        *,
        sequences: int = 1,
        exact: bool = False,
        unified: bool = False,
        overrides: Mapping[str, float] | None = None,
    ) -> None:
        """`context` is each sequence's. With `exact` the KV cache is F32, where llama.cpp's is F16.

        `unified` keeps all sequences in one cache. `overrides` replace the file's metadata.
        """
        lib.llama_backend_init()
        loading = lib.llama_model_default_params()
        table = (lib.llama_model_kv_override * (len(overrides or {}) + 1))()
        for entry, (key, value) in zip(table, (overrides or {}).items(), strict=False):
            entry.key, entry.tag = key.encode(), lib.LLAMA_KV_OVERRIDE_TYPE_FLOAT
            entry.value.val_f64 = value
        loading.n_gpu_layers, loading.kv_overrides = 0, table
        options = lib.llama_context_default_params()
        options.n_ctx, options.n_seq_max, options.n_batch = context * sequences, sequences, BATCH
        options.n_threads = options.n_threads_batch = torch.get_num_threads()
        options.kv_unified = unified
        if exact:
            options.type_k = options.type_v = lib.GGML_TYPE_F32
            options.flash_attn_type = lib.LLAMA_FLASH_ATTN_TYPE_DISABLED
        with ExitStack() as stack:
            if not (model := lib.llama_model_load_from_file(bytes(path), loading)):
                raise UserError(f"{path}: llama.cpp cannot load it")
            stack.callback(lib.llama_model_free, model)
            if not (state := lib.llama_init_from_model(model, options)):
                raise UserError(f"{path}: llama.cpp cannot run it")
            stack.callback(lib.llama_free, state)
            self._batch = lib.llama_batch_init(BATCH, 0, 1)
            stack.callback(lib.llama_batch_free, self._batch)
            self.close = stack.pop_all().close
        self._model, self._state, self._vocab = model, state, lib.llama_model_get_vocab(model)
        self._vocab_size = lib.llama_vocab_n_tokens(self._vocab)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def prompt(self, messages: list[Any], tools: list[Any] | None) -> list[int]:
        """By the file's own template and tokenizer."""
        eos, bos = (
            lib.llama_vocab_get_text(self._vocab, token).decode() if token >= 0 else ""
            for token in (lib.llama_vocab_eos(self._vocab), lib.llama_vocab_bos(self._vocab))
        )
        template = lib.llama_model_chat_template(self._model, None) or b""
        formatter = Jinja2ChatFormatter(template.decode(), eos, bos)
        text = formatter(messages=messages, tools=tools).prompt.encode()
        ids = (lib.llama_token * (2 * len(text) + 1))()
        count = lib.llama_tokenize(self._vocab, text, len(text), ids, len(ids), False, True)
        return list(ids[:count])

    def stops_at(self, token: int) -> bool:
        return bool(lib.llama_vocab_is_eog(self._vocab, token))

    def logits(self, prompt: Sequence[int], reply: Sequence[int]) -> Tensor:
        """[reply, vocabulary]: before each of its tokens, which are fed one at a time."""
        self._clear()
        runs = [(0, 0, prompt), *((0, i, [t]) for i, t in enumerate(reply[:-1], len(prompt)))]
        return torch.from_numpy(np.stack([row.copy() for run in runs for row in self._feed([run])]))

    def greedy(self, prompts: Sequence[Sequence[int]], lengths: Sequence[int]) -> list[list[int]]:
        """Replies of so many tokens, decoded together."""
        self._clear()
        replies: list[list[int]] = [[] for _ in prompts]
        runs = [(index, 0, prompt) for index, prompt in enumerate(prompts)]
        while runs:
            for (index, _, _), row in zip(runs, self._feed(runs), strict=True):
                replies[index].append(int(row.argmax()))
            runs = [
                (index, len(prompts[index]) + len(reply) - 1, reply[-1:])
                for index, reply in enumerate(replies)
                if len(reply) < lengths[index]
            ]
        return replies

    def _clear(self) -> None:
        lib.llama_memory_clear(lib.llama_get_memory(self._state), False)

    def _feed(
        self, runs: Sequence[tuple[int, int, Sequence[int]]]
    ) -> Iterator[NDArray[np.float32]]:
        """runs: a sequence, a position, and tokens from there on.

        Yields the logits after each run, in llama.cpp's own memory: use one before taking the next.
        """
        entries = [
            (sequence, start + offset, token, offset == len(tokens) - 1)
            for sequence, start, tokens in runs
            for offset, token in enumerate(tokens)
        ]
        batch = self._batch
        for first in range(0, len(entries), BATCH):
            some = entries[first : first + BATCH]
            batch.n_tokens = len(some)
            for i, (sequence, position, token, last) in enumerate(some):
                batch.token[i], batch.pos[i], batch.logits[i] = token, position, last
                batch.n_seq_id[i], batch.seq_id[i][0] = 1, sequence
            if status := lib.llama_decode(self._state, batch):
                raise RuntimeError(f"llama_decode returned {status}")
            if count := sum(entry[3] for entry in some):
                first_logit = lib.llama_get_logits(self._state).contents
                logits = (ctypes.c_float * (count * self._vocab_size)).from_address(
                    ctypes.addressof(first_logit)
                )
                yield from np.frombuffer(logits, np.float32).reshape(count, -1)


def is_optimised(library: ctypes.CDLL = lib.llama_cpp._lib) -> bool:
    """Only a build without inlining has a function for `std::vector<int>::size`."""
    return not hasattr(library, "_ZNKSt6vectorIiSaIiEE4sizeEv")


def write_q4_0(source: Path, path: Path) -> None:
    """As `llama-quantize` would."""
    options = lib.llama_model_quantize_default_params()
    options.ftype, options.nthread = lib.LLAMA_FTYPE_MOSTLY_Q4_0, torch.get_num_threads()
    by_reference: Any = ctypes.byref(options)
    if lib.llama_model_quantize(bytes(source), bytes(path), by_reference):
        raise UserError(f"{source}: llama.cpp cannot quantize it")
