"""vLLM behind the `Engine` interface. It has run on a CPU, and never yet on a GPU."""

import hashlib
import importlib.util
import json
import re
import shutil
import tempfile
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from functools import cached_property
from importlib.metadata import version
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from numpy.typing import NDArray
from tokenizers.models import BPE
from torch import Tensor

import k3.local  # noqa: F401
from k3 import checkpoint
from k3.chat import Tokenizer
from k3.chat.tokenizer import RESERVED_IDS, byte_level_bpe, spell
from k3.checkpoint import hub, shards, stream
from k3.checkpoint.description import read_description, write_description
from k3.checkpoint.read import FUSION
from k3.checkpoint.schema import Settings
from k3.checkpoint.write import describe
from k3.config.compute import VERSION, Compute, ParallelConfig, objections
from k3.config.model import ModelConfig
from k3.errors import UserError
from k3.infer.builtin import copy_weights, score
from k3.infer.engine import Completion, Engine, Finish, Request, Sampling, Weights, require_idle
from k3.infer.sampler import COLDEST
from k3.infer.scheduler import Prompt, PromptLimits
from k3.infer.vllm_instance import Instance
from k3.model import K3, CausalLM, Quantization, eagle
from k3.model.lora import Adapter
from k3.model.parallel.mesh import Mesh
from k3.model.parallel.shard import meta_model_of
from k3.records.batch import Example

if TYPE_CHECKING:
    from vllm.engine.arg_utils import EngineArgs
    from vllm.logprobs import Logprob
    from vllm.outputs import CompletionOutput, RequestOutput

LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)
"""The sizes of vLLM's slots for adapters."""
_ADAPTABLE = re.compile(r"(self_attn\.[qkvo]|mlp\.(gate|up|down))_proj\.weight$")

_Running = tuple[Instance, "tempfile.TemporaryDirectory[str]"]
"""With the folder that it was started on."""
_spares: ContextVar[dict[str, _Running] | None] = ContextVar("spares", default=None)


@contextmanager
def reusing_engines() -> Iterator[None]:
    """Within it, a closed engine's vLLM sleeps on, and takes the next model of the same shape.

    Starting one takes minutes on a GPU. Ranks enter and leave together.
    """
    spares: dict[str, _Running] = {}
    outer = _spares.set(spares)
    try:
        yield
    finally:
        _spares.reset(outer)
    for instance, scratch in spares.values():
        instance.close()
        scratch.cleanup()


@dataclass
class _Open:
    prompt_tokens: int
    claim: int
    alternatives: int
    tokens: list[int] = field(default_factory=list)
    likeliest: list[dict[int, float]] = field(default_factory=list)
    """At each position, in falling order; the sampled token is always among them."""
    passes: int = 0
    cached: int = 0


class VLLMEngine(Engine):
    """A model's ranks open it, load weights, sleep and close together, and sample as each likes."""

    def __init__(
        self,
        source: CausalLM | Path,
        compute: Compute,
        draft_tokens: int = 0,
        *,
        serving: bool = False,
        awaits: Quantization | None = None,
    ) -> None:
        """vLLM reads a folder as it is. For a model in memory it starts empty, and gets a stream.

        With `awaits`, a folder gives only the shape: the first weights come by `load_weights`,
        from a model of that precision.
        """
        self.source, self.compute, self.version = source, compute, 0
        self.config, self.limits = _describe(source)
        """The config is K3's; a `transformers` model has none."""
        mesh = Mesh.of(ParallelConfig()) if isinstance(source, Path) else source.mesh
        _require_vllm(self.config, compute, mesh.config)
        if draft_tokens and self.config and not self.config.vision:
            warnings.warn("vLLM has no draft for a K3 without a vision tower", stacklevel=2)
            draft_tokens = 0
        self._drafts_with_mtp = bool(draft_tokens and self.config)
        self._open: dict[int, _Open] = {}
        self._tickets = count()
        self._claimed, self._asleep, self._loaded = 0, False, awaits is None
        self._stored = isinstance(source, Path)
        """Whether the weights are still those of the folder."""

        self._scratch = tempfile.TemporaryDirectory(prefix="k3-vllm-")
        folder = Path(self._scratch.name)
        arguments = self._arguments(mesh.config, draft_tokens, serving)
        origin = source
        if isinstance(source, Path) and awaits is None and _is_rounded_by_k3(source):
            origin = checkpoint.load(source, keep_packed=self.config is not None)
        if isinstance(origin, Path) and awaits is None:
            shards.scan(origin)  # It refuses a folder of pickles, in k3's words.
            arguments.model, arguments.load_format = str(origin), "safetensors"
        else:
            _write_shape(origin, folder, awaits, draft=bool(draft_tokens))
        self._shape = repr((arguments, mesh.world.members, _digest(folder)))
        arguments.model = arguments.model or str(folder)

        self._adapters = {} if arguments.nnodes > 1 else _separate_adapters(source, arguments)
        if self._adapters:
            rank = max(adapter.lora_b.shape[-1] for adapter in self._adapters.values())
            arguments.enable_lora = True
            arguments.max_lora_rank = next(slot for slot in LORA_RANKS if slot >= rank)
            self._shape += f"adapters of rank {rank}"
        # One that reads a folder is not streamed to, so it cannot take over another's weights.
        spares = (_spares.get() or {}) if arguments.load_format == "dummy" else {}
        if self._shape in spares:
            self._instance, self._scratch = spares.pop(self._shape)
        else:
            self._instance = Instance(arguments, mesh.world)
        if isinstance(origin, CausalLM):
            self._send(origin)

    def _arguments(self, mesh: ParallelConfig, draft_tokens: int, serving: bool) -> "EngineArgs":
        from vllm.engine.arg_utils import EngineArgs

        compute, settings, source = self.compute, self.compute.engine.vllm, self.source
        device = torch.device(compute.device) if isinstance(source, Path) else source.device
        on_gpu, workers = device.type == "cuda", settings.tensor_parallel
        local = workers if mesh.ranks == 1 else min(workers, mesh.ranks // mesh.nodes)
        gpus = None if device.index is None else list(range(device.index, device.index + local))
        draft: dict[str, Any] = {"method": "mtp", "num_speculative_tokens": draft_tokens}
        if self.config is None:
            # vLLM reads an EAGLE-3 draft from the subfolder of that name.
            draft |= {"method": "eagle3", "draft_load_config": {"load_format": "safetensors"}}
        return EngineArgs(
            model="",
            load_format="dummy",
            dtype="bfloat16" if on_gpu or compute.precision == "bf16" else "float32",
            generation_config="vllm",
            trust_remote_code=self.config is None and hub.trusts_remote_code(),
            # Its image processor wants a tokenizer even though it is handed only ids.
            skip_tokenizer_init=self.limits.placeholder < 0,
            mm_device_do_normalize=False,
            max_model_len=min(settings.context, self.limits.context or settings.context),
            max_num_seqs=compute.max_sequences * (1 if mesh.ranks == 1 else workers),
            max_num_batched_tokens=compute.micro_batch_tokens,
            long_prefill_token_threshold=compute.micro_batch_tokens // 4 if serving else 0,
            gpu_memory_utilization=settings.gpu_memory,
            kv_cache_memory_bytes=(
                None if on_gpu else int((compute.engine.kv_cache_mb or 2048) * 2**20)
            ),
            tensor_parallel_size=workers,
            enable_expert_parallel=settings.expert_parallel,
            nnodes=workers // local,
            device_ids=gpus,
            enable_prefix_caching=True,
            enable_sleep_mode=on_gpu and not serving,
            enable_return_routed_experts=bool(self.config) and not serving,
            logprobs_mode="processed_logits",
            logits_processors=["k3.infer.vllm_worker:Normalizer"],
            worker_extension_cls="k3.infer.vllm_worker.Extension",
            weight_transfer_config={"backend": "k3"},
            speculative_config=draft if draft_tokens else None,
            disable_log_stats=True,
        )

    @cached_property
    def model(self) -> CausalLM:
        if isinstance(self.source, Path):
            return checkpoint.load_frozen(self.source, torch.device(self.compute.device))
        return self.source

    @property
    def batch_size(self) -> int:
        return self.compute.max_sequences

    @property
    def pressure(self) -> float:
        return self._claimed / self.compute.engine.cache_tokens

    def submit(self, request: Request, sampling: Sampling) -> int:
        from vllm.sampling_params import RequestOutputKind, SamplingParams

        if sampling.steerer or sampling.score_prompt:
            raise UserError(
                "penalties, logit_bias, min_p, an enforced format or tool call, and a prompt's "
                "log-probabilities need the built-in engine, and this site's is vLLM"
            )
        truncates = sampling.top_p < 1 or 0 < sampling.top_k < sampling.alternatives
        if sampling.alternatives and truncates and sampling.temperature >= COLDEST:
            raise UserError(
                "the log-probabilities of tokens that top_p or top_k cuts off need the built-in "
                "engine, and this site's is vLLM"
            )
        if not self._loaded:
            raise RuntimeError("vLLM has no weights yet; load them first")
        prompt = Prompt.of(request, self.limits, self.compute.engine.vllm.context)
        stops = [*sampling.stop_ids, self.limits.placeholder]
        parameters = SamplingParams(
            max_tokens=prompt.max_tokens,
            temperature=sampling.temperature,
            top_p=max(sampling.top_p, 1e-9),
            top_k=sampling.top_k,
            seed=(sampling.seed if request.seed is None else request.seed) % 2**63,
            stop_token_ids=[token for token in stops if token >= 0],
            ignore_eos=True,
            logprobs=sampling.alternatives if sampling.needs_log_probs else None,
            detokenize=False,
            output_kind=RequestOutputKind.DELTA,
        )
        ticket, length = next(self._tickets), len(prompt.tokens)
        self.wake()
        self._instance.add(ticket, _engine_input(prompt), parameters)
        self._open[ticket] = _Open(length, request.claim, sampling.alternatives)
        self._claimed += request.claim
        return ticket

    def step(self) -> dict[int, Completion]:
        done = {}
        output: RequestOutput
        # With nothing open, vLLM's step would wait for ever.
        for ticket, output in self._instance.step() if self._open else ():
            delta: CompletionOutput = output.outputs[0]
            state = self._open[ticket]
            state.tokens += delta.token_ids
            state.likeliest += map(_ranked, delta.logprobs or ())
            state.passes += 1
            state.cached = output.num_cached_tokens or 0
            if delta.finish_reason in ("stop", "length"):
                done[ticket] = self._completion(state, delta.finish_reason, delta.routed_experts)
                self._claimed -= self._open.pop(ticket).claim
            elif output.finished:
                raise RuntimeError(f"vLLM ended a request with `{delta.finish_reason}`")
        return done

    def peek(self, ticket: int, start: int = 0) -> Completion:
        return self._completion(self._open[ticket], "paused", None, start)

    def pause(self, tickets: Sequence[int]) -> list[Completion]:
        paused = [self.peek(ticket) for ticket in tickets]
        self._instance.abort(tickets)
        self._claimed -= sum(self._open.pop(ticket).claim for ticket in tickets)
        return paused

    def score(
        self, examples: Sequence[Example], temperature: float = 1.0
    ) -> list[NDArray[np.float32]]:
        """By k3's own model: vLLM's prompt log-probabilities know no temperature and no replay."""
        if isinstance(self.source, Path) and not self._stored:
            raise RuntimeError("only vLLM has these weights; score with the model that they left")
        with self.model.frozen():
            return score(self.model, self.compute, examples, temperature)

    def load_weights(self, weights: Weights) -> None:
        require_idle(self._open)
        if isinstance(self.source, CausalLM) or isinstance(weights, Mapping):
            copy_weights(self.model, weights)
            self.source = self.model
            # Adapters train on a frozen base.
            self._send(self.model, base=weights is not self.model)
        else:
            self._stored = False
            self._instance.load(_known(weights))
        self._asleep, self._loaded = False, True
        self.version += 1

    def sleep(self) -> None:
        require_idle(self._open)
        self._instance.sleep()
        self._asleep = True

    def wake(self) -> None:
        if self._asleep:
            torch.cuda.empty_cache()
            self._instance.wake()
            self._asleep = False

    def close(self) -> None:
        require_idle(self._open)
        spares = _spares.get()
        if spares is None or self._shape in spares:
            self._instance.close()
            return self._scratch.cleanup()
        # No stream brings back an EAGLE-3 draft.
        self._instance.sleep(keep_weights=Path(self._scratch.name, eagle.FOLDER).exists())
        spares[self._shape] = self._instance, self._scratch

    def _send(self, model: CausalLM, *, base: bool = True) -> None:
        if base or not self._adapters:
            with _switched_off(self._adapters.values()):
                self._instance.load(_known(model))
        if self._drafts_with_mtp:
            assert self.config
            layer = f".layers.{self.config.layers}."
            self._instance.load((pair for pair in _known(model) if layer in pair[0]), draft=True)
        if self._adapters:
            folder = Path(self._scratch.name, "adapters")
            _write_adapters(model, self._adapters, folder)
            self._instance.load_adapters(folder)

    def _completion(
        self, state: _Open, finish: Finish, routed: NDArray[np.integer] | None, start: int = 0
    ) -> Completion:
        tokens, likeliest = state.tokens[start:], state.likeliest[start:]
        read = state.prompt_tokens + len(state.tokens) - 1
        wanted, dense = state.alternatives, self.config.dense_layers if self.config else 0
        log_probs = np.full(len(tokens), np.nan, np.float32)
        if likeliest:
            log_probs[:] = [top[token] for top, token in zip(likeliest, tokens, strict=True)]
        return Completion(
            tokens,
            log_probs,
            finish,
            self.version,
            None if routed is None else routed[:read, dense:].astype(np.int16),
            state.passes,
            cached=state.cached,
            alternatives=[dict(list(top.items())[:wanted]) for top in likeliest if wanted],
        )


def _describe(source: CausalLM | Path) -> tuple[ModelConfig | None, PromptLimits]:
    if isinstance(source, CausalLM):
        return source.config if isinstance(source, K3) else None, PromptLimits.of(source)
    if not hub.is_published(source):
        config = checkpoint.read_config(source)
        return config, PromptLimits.of(config)
    from k3.checkpoint import published

    text = published.meta_module(source).config.get_text_config()
    return None, PromptLimits(text.vocab_size, getattr(text, "max_position_embeddings", None))


def _is_rounded_by_k3(folder: Path) -> bool:
    """Whether vLLM would compute with other weights than QAT's, if it read the folder itself."""
    if hub.is_published(folder):
        return "k3" in hub.read_options(folder)
    description = read_description(folder)
    return description.settings.mxfp4_weights and not description.packed


def _require_vllm(config: ModelConfig | None, compute: Compute, mesh: ParallelConfig) -> None:
    advice, settings = "or set the site's compute.engine.name to builtin", compute.engine.vllm
    if config and (causes := objections(config, settings)):
        raise UserError(f"{'; '.join(causes)}. Change the model, {advice}")
    if cause := settings.objection(mesh):
        raise UserError(cause)
    if not importlib.util.find_spec("vllm"):
        raise UserError(f"vLLM is not installed. Install vllm=={VERSION}, {advice}")
    if config and compute.device == "cpu":
        raise UserError(f"vLLM runs K3 only on a GPU. Set compute.device to cuda, {advice}")
    if not version("vllm").startswith(VERSION):
        warnings.warn(f"k3 was checked against vLLM {VERSION}, not {version('vllm')}", stacklevel=3)


# What vLLM is given of a model.


def _write_shape(
    source: CausalLM | Path, folder: Path, precision: Quantization | None, *, draft: bool
) -> None:
    """A model's folder without its weights. Models that can take each other's get the same."""
    if isinstance(source, CausalLM):
        precision = source.precision
    assert precision
    if config := _describe(source)[0]:
        own = (
            describe(meta_model_of(source), packed=False)
            if isinstance(source, K3)
            else read_description(Path(str(source)))
        )
        write_description(replace(own, packed=precision.weights, settings=Settings()), folder)
        if config.vision:
            stand_in_tokenizer(config.vocab_size).save(folder)
        return
    from k3.checkpoint import published  # Late: `transformers` takes seconds to import.
    from k3.model.hf import TransformersLM

    if isinstance(source, TransformersLM):
        module = source.module
        if draft and source.draft:
            source.draft.save(folder)
    else:
        assert isinstance(source, Path)
        module = published.meta_module(source)
        if draft:
            shutil.copytree(source / eagle.FOLDER, folder / eagle.FOLDER)
    module.config.save_pretrained(folder)
    options = hub.read_options(folder)
    options.pop("k3", None)
    options["architectures"] = options.get("architectures") or [type(module).__name__]
    (folder / hub.CONFIG).write_text(json.dumps(options, sort_keys=True))


def _digest(folder: Path) -> str:
    files = sorted(path for path in folder.rglob("*") if path.is_file())
    return hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()


def _known(weights: CausalLM | Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
    """vLLM's MTP layer has no fusion."""
    tensors = stream.tensors(weights) if isinstance(weights, CausalLM) else weights
    return (pair for pair in tensors if pair[0] != FUSION)


def _separate_adapters(source: CausalLM | Path, arguments: "EngineArgs") -> dict[str, Adapter]:
    """All of a model's adapters, by their matrices' names, if vLLM can apply them itself.

    It has none for K3, and cannot round the sum as QAT does. They then reach it merged.
    """
    if isinstance(source, Path | K3) or source.precision != Quantization():
        return {}
    from k3.model.hf import TransformersLM

    assert isinstance(source, TransformersLM)
    own = {m.name: e.adapter for m in source.matrices if (e := m.effective) and e.adapter}
    fits = all(
        _ADAPTABLE.search(n) and a.lora_b.shape[-1] <= LORA_RANKS[-1] for n, a in own.items()
    )
    return own if own and fits and arguments.create_model_config().is_lora_supported else {}


@contextmanager
def _switched_off(adapters: Iterable[Adapter]) -> Iterator[None]:
    scales = {adapter: adapter.scale for adapter in adapters}
    try:
        for adapter in scales:
            adapter.scale = 0.0
        yield
    finally:
        for adapter, scale in scales.items():
            adapter.scale = scale


def _write_adapters(model: CausalLM, own: Mapping[str, Adapter], folder: Path) -> None:
    """vLLM's public way to take adapters is PEFT's folder."""
    from k3.checkpoint import adapters
    from k3.model.hf import TransformersLM

    assert isinstance(model, TransformersLM)
    factors = {name: (a.lora_a.detach(), a.lora_b.detach()) for name, a in own.items()}
    first = next(iter(own.values()))
    folder.mkdir(exist_ok=True)
    together = adapters.Adapters(factors, first.lora_b.shape[-1], first.scale)
    adapters.write_peft(together, model.matrices, folder)


# Requests and replies.


def _ranked(position: Mapping[int, "Logprob"]) -> dict[int, float]:
    pairs = [(token, entry.logprob) for token, entry in position.items()]
    return dict(sorted(pairs, key=lambda pair: -pair[1]))


def _engine_input(prompt: Prompt) -> Any:
    """In the form that follows vLLM's own preprocessing, so that it sees the trainer's patches."""
    from vllm.inputs.engine import mm_input, tokens_input
    from vllm.multimodal.inputs import (
        MultiModalFieldConfig,
        MultiModalKwargsItems,
        PlaceholderRange,
    )

    if not prompt.images:
        return tokens_input(prompt.tokens.tolist())
    pixels, grids = zip(*prompt.images.values(), strict=True)
    grid_thws = torch.tensor(grids)
    items = MultiModalKwargsItems.from_hf_inputs(
        {
            "pixel_values": torch.from_numpy(np.concatenate(pixels)).bfloat16(),
            "grid_thws": grid_thws,
        },
        {
            "pixel_values": MultiModalFieldConfig.flat_from_sizes("image", grid_thws.prod(1)),
            "grid_thws": MultiModalFieldConfig.batched("image", keep_on_cpu=True),
        },
    )
    contents = (repr(grid).encode() + patches.tobytes() for patches, grid in prompt.images.values())
    hashes = [hashlib.sha256(content).hexdigest() for content in contents]
    places = [PlaceholderRange(offset=span.start, length=len(span)) for span in prompt.images]
    whole = mm_input(prompt.tokens.tolist(), items, {"image": hashes}, {"image": places})
    return whole | {"skip_mm_cache": True}


def stand_in_tokenizer(vocab_size: int) -> Tokenizer:
    """Bytes, filler, and the reserved tokens in their true places."""
    tokens = (i.to_bytes(1 if i < 256 else 4) for i in range(vocab_size - RESERVED_IDS))
    vocab = {spell(token): index for index, token in enumerate(tokens)}
    return Tokenizer(byte_level_bpe(BPE(vocab, []), "."))
