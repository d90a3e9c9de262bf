"""vLLM behind the `Engine` interface. Checked against its source; never yet run on a GPU."""

import hashlib
import importlib.util
import tempfile
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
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
from k3.checkpoint import hub
from k3.config.compute import VERSION, Compute, objections
from k3.config.model import ModelConfig
from k3.errors import UserError
from k3.infer.builtin import copy_weights, score
from k3.infer.engine import Completion, Engine, Finish, Request, Sampling, require_idle
from k3.infer.sampler import COLDEST
from k3.infer.scheduler import Prompt, PromptLimits
from k3.model import K3, CausalLM
from k3.records.batch import Example

if TYPE_CHECKING:
    from vllm.logprobs import Logprob
    from vllm.outputs import CompletionOutput, RequestOutput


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
    def __init__(
        self,
        source: CausalLM | Path,
        compute: Compute,
        draft_tokens: int = 0,
        *,
        serving: bool = False,
    ) -> None:
        """vLLM reads a folder as it is; a model in memory reaches it through a temporary one."""
        self.source, self.compute, self.version = source, compute, 0
        self.config, self.limits = _describe(source)
        """The config is K3's; a `transformers` model has none."""
        _require_vllm(self.config, compute)
        from vllm.engine.arg_utils import EngineArgs
        from vllm.v1.engine.llm_engine import LLMEngine

        vision = self.limits.placeholder >= 0
        if draft_tokens and self.config and not vision:
            warnings.warn("vLLM has no draft for a K3 without a vision tower", stacklevel=2)
            draft_tokens = 0
        # vLLM looks for an EAGLE-3 draft in the subfolder of that name.
        method = "mtp" if self.config else "eagle3"
        draft = {"method": method, "num_speculative_tokens": draft_tokens} if draft_tokens else None
        self._scratch = tempfile.TemporaryDirectory(prefix="k3-vllm-")
        settings = compute.engine.vllm
        # Each rank of a training stage has an engine of its own, on its own GPU.
        gpu = None if isinstance(source, Path) else source.device.index
        arguments = EngineArgs(
            model=str(source) if _is_readable(source) else self._export(),
            dtype="bfloat16",
            generation_config="vllm",
            trust_remote_code=self.config is None and hub.trusts_remote_code(),
            # Its image processor wants a tokenizer even though it is handed only ids.
            skip_tokenizer_init=not vision,
            mm_device_do_normalize=False,
            max_model_len=min(settings.context, self.limits.context or settings.context),
            max_num_seqs=compute.max_sequences,
            max_num_batched_tokens=compute.micro_batch_tokens,
            long_prefill_token_threshold=compute.micro_batch_tokens // 4 if serving else 0,
            gpu_memory_utilization=settings.gpu_memory,
            tensor_parallel_size=settings.tensor_parallel,
            device_ids=None if gpu is None or settings.tensor_parallel > 1 else [gpu],
            enable_prefix_caching=True,
            enable_sleep_mode=not serving,
            enable_return_routed_experts=bool(self.config) and not serving,
            logprobs_mode="processed_logprobs",
            speculative_config=draft,
            disable_log_stats=True,
        )
        self._llm: LLMEngine = LLMEngine.from_engine_args(arguments)
        self._open: dict[int, _Open] = {}
        self._tickets = count()
        self._claimed, self._asleep = 0, False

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
        # vLLM gives log-probabilities before the temperature, or after `top_p` and `top_k`.
        truncates = sampling.temperature >= COLDEST and (sampling.top_p < 1 or sampling.top_k > 0)
        if truncates and sampling.needs_log_probs:
            raise UserError(
                "log-probabilities together with top_p or top_k need the built-in engine, "
                "and this site's is vLLM"
            )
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
        self._llm.add_request(str(ticket), _engine_input(prompt), parameters)
        self._open[ticket] = _Open(length, request.claim, sampling.alternatives)
        self._claimed += request.claim
        return ticket

    def step(self) -> dict[int, Completion]:
        done = {}
        output: RequestOutput
        # With nothing open, vLLM's step would wait for ever.
        for output in self._llm.step() if self._open else ():
            delta: CompletionOutput = output.outputs[0]
            state = self._open[ticket := int(output.request_id)]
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
        self._llm.abort_request([str(ticket) for ticket in tickets])
        self._claimed -= sum(self._open.pop(ticket).claim for ticket in tickets)
        return paused

    def score(
        self, examples: Sequence[Example], temperature: float = 1.0
    ) -> list[NDArray[np.float32]]:
        """By k3's own model: vLLM's prompt log-probabilities know no temperature and no replay."""
        with self.model.frozen():
            return score(self.model, self.compute, examples, temperature)

    def load_weights(self, weights: Mapping[str, Tensor]) -> None:
        require_idle(self._open)
        copy_weights(self.model, weights)
        self.wake()
        self._llm.collective_rpc("reload_weights", kwargs={"weights_path": self._export()})
        self._llm.reset_encoder_cache()
        if not self._llm.reset_prefix_cache():
            raise RuntimeError("vLLM kept cached prefixes of the old weights")
        self.version += 1

    def sleep(self) -> None:
        require_idle(self._open)
        if not self._asleep:
            self._llm.sleep(level=1)
            self._asleep = True

    def wake(self) -> None:
        if self._asleep:
            torch.cuda.empty_cache()
            self._llm.wake_up()
            self._asleep = False

    def _export(self) -> str:
        model = self.model
        if self.config is None:
            from k3.checkpoint import published  # Late: `transformers` takes seconds to import.

            published.save(model, Path(self._scratch.name), rounded=True, alone=True)
            return self._scratch.name
        checkpoint.save(model, self._scratch.name, packed=model.precision.weights)
        if self.config.vision and not self.version:
            stand_in_tokenizer(self.config.vocab_size).save(self._scratch.name)
        return self._scratch.name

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


def _is_readable(source: CausalLM | Path) -> bool:
    """vLLM knows nothing of what k3's QAT rounds in a `transformers` model."""
    if not isinstance(source, Path):
        return False
    return not hub.is_published(source) or "k3" not in hub.read_options(source)


def _require_vllm(config: ModelConfig | None, compute: Compute) -> None:
    advice = "or set the site's compute.engine.name to builtin"
    if config and (causes := objections(config, compute.engine.vllm)):
        raise UserError(f"{'; '.join(causes)}. Change the model, {advice}")
    if not importlib.util.find_spec("vllm"):
        raise UserError(
            f"vLLM is not installed. Install vllm=={VERSION} on a GPU machine, {advice}"
        )
    if compute.device == "cpu":
        raise UserError(f"k3 runs vLLM only on a GPU. Set compute.device to cuda, {advice}")
    if not version("vllm").startswith(VERSION):
        warnings.warn(f"k3 was checked against vLLM {VERSION}, not {version('vllm')}", stacklevel=3)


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
