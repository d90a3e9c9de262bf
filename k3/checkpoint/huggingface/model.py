"""Padded batches and `generate` on top of `K3`, which does all the computing."""

# The base classes are typed in part, and for their own cache and far wider signatures.
# mypy: allow-untyped-calls, disable-error-code="override, arg-type, misc"

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
from huggingface_hub import snapshot_download
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence
from transformers import (
    AutoModelForCausalLM,
    GenerationConfig,
    GenerationMixin,
    PreTrainedConfig,
    PreTrainedModel,
)
from transformers.modeling_outputs import CausalLMOutputWithPast

from k3.chat.images import MERGE
from k3.checkpoint import load, save
from k3.checkpoint.huggingface.config import K3Config, K3TextConfig
from k3.config.compute import ParallelConfig
from k3.errors import UserError
from k3.kernels.dispatch import use_native
from k3.kernels.native import bf16_unit
from k3.model import K3, Cache
from k3.model.basic import Linear
from k3.model.moe import StackedLinear
from k3.model.parallel.shard import save_memory
from k3.records.batch import Batch, Images, offsets

IGNORED_LABEL = -100
HUB_OPTIONS = ("revision", "cache_dir", "token", "local_files_only", "force_download")


@dataclass
class K3Cache:
    """Our cache, in the terms of `generate`."""

    rows: Cache
    columns: int = 0
    """Of the input so far, with its padding, and with one for each placeholder."""
    is_compileable = False

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self.columns

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self.rows = self.rows.fork(beam_idx.cpu())


class K3ForCausalLM(PreTrainedModel, GenerationMixin):
    config_class: type[PreTrainedConfig] = K3TextConfig
    base_model_prefix = "model"
    supports_gradient_checkpointing = True
    _is_stateful = True

    def __init__(self, config: PreTrainedConfig, model: K3) -> None:
        super().__init__(config)
        self.model, self.gradient_checkpointing = model, False
        self.post_init()

    @classmethod
    def from_pretrained(cls, name_or_path: str | Path, **options: Any) -> Self:
        """Loads onto one device, in fp32 unless `dtype` is bf16."""
        device = options.get("device_map") or "cpu"
        if device == "auto":
            device = "cuda" if torch.cuda.is_available() else "cpu"
        if isinstance(device, dict) or options.get("quantization_config"):
            raise UserError("K3 takes one device as device_map, and no quantization_config")
        dtype = options.get("dtype") or options.get("torch_dtype")
        in_bf16 = dtype in ("bfloat16", torch.bfloat16)
        if not in_bf16 and dtype not in (None, "auto", "float32", torch.float32):
            raise UserError(f"K3 computes in float32 or in bfloat16, not in {dtype}")

        folder = Path(name_or_path)
        if not folder.is_dir():
            hub = {key: options[key] for key in HUB_OPTIONS if key in options}
            folder = Path(snapshot_download(str(name_or_path), **hub))
        folder /= options.get("subfolder") or ""
        config = options.get("config") or cls.config_class.from_pretrained(folder)
        if not isinstance(model := load(folder), K3):
            raise UserError(f"{folder}: holds no K3; load it with AutoModelForCausalLM")
        adapter = cls(config, (_with_bf16_matrices(model) if in_bf16 else model).to(device))
        if (folder / "generation_config.json").exists():
            adapter.generation_config = GenerationConfig.from_pretrained(folder)
        adapter.eval()
        return adapter

    def save_pretrained(self, save_directory: str | Path, **options: Any) -> None:
        save(self.model, save_directory)
        self.generation_config.save_pretrained(save_directory)

    def init_weights(self) -> None:
        """The model comes with its weights."""

    def get_input_embeddings(self) -> nn.Module:
        table: nn.Module = self.model.embed_tokens
        return table

    def _products(self) -> AbstractContextManager[object]:
        """With bf16 matrices, the precision that multiplies them."""
        weight = self.model.lm_head.weight
        # The C++ kernels widen them, where the processor cannot multiply bf16.
        if weight.dtype != torch.bfloat16 or (use_native(weight) and not bf16_unit()):
            return nullcontext()
        return torch.autocast(weight.device.type, torch.bfloat16)

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        pixel_values: Tensor | None = None,
        grid_thws: Tensor | None = None,
        labels: Tensor | None = None,
        cache: K3Cache | None = None,
        use_cache: bool = False,
        logits_to_keep: int = 0,
        return_dict: bool = True,
    ) -> CausalLMOutputWithPast:
        """input_ids: [batch, time]. Pictures lengthen rows, which are then padded on the left."""
        columns = input_ids.shape[1]
        real = torch.ones_like(input_ids) if attention_mask is None else attention_mask
        real, images = real[:, -columns:].bool(), None
        if pixel_values is not None and not (cache and cache.columns):
            if grid_thws is None:
                raise UserError("pixel_values needs grid_thws")
            images = Images(pixel_values, [tuple(grid) for grid in grid_thws.tolist()])
            placeholders = real & (input_ids == self.model.config.placeholder)
            if int(placeholders.sum()) == len(grid_thws):
                repeats = torch.ones_like(input_ids)
                repeats[placeholders] = grid_thws[:, 1:].prod(1).to(repeats) // MERGE**2
                input_ids, real = _widen(input_ids, repeats, 0), _widen(real, repeats, 0)
                if labels is not None:
                    labels = labels.masked_fill(placeholders, IGNORED_LABEL)
                    labels = _widen(labels, repeats, IGNORED_LABEL)

        batch = Batch(input_ids[real], offsets(real.sum(1).tolist()), images)
        window = None
        if use_cache or cache:
            cache = cache or K3Cache(Cache(len(real), self.model.device))
            cache.columns += columns
            window = cache.rows.extend(batch.cu_seqlens)
        recompute = self.gradient_checkpointing and self.training
        save_memory(self.model, ParallelConfig(recompute=recompute))
        with torch.set_grad_enabled(torch.is_grad_enabled() and window is None), self._products():
            packed = self.model(batch, window).hidden
            hidden = packed.new_zeros(*real.shape, packed.shape[1]).index_put((real,), packed)
            logits = self.model.lm_head(hidden[:, -logits_to_keep:])

        loss = None
        if labels is not None:
            targets = labels[:, 1:].masked_fill(~(real[:, :-1] & real[:, 1:]), IGNORED_LABEL)
            loss = F.cross_entropy(logits[:, :-1].flatten(0, 1).float(), targets.flatten())
        return CausalLMOutputWithPast(loss=loss, logits=logits, cache=cache)

    def generate(self, *inputs: Any, **options: Any) -> Any:
        with self.model.frozen():
            return super().generate(*inputs, **options)

    @classmethod
    def _supports_default_dynamic_cache(cls) -> bool:
        return False

    def _expand_inputs_for_generation(self, expand_size: int = 1, **inputs: Any) -> Any:
        """Repeats each row's pictures whole, where the library would repeat patch by patch."""
        pixels, grids = inputs.pop("pixel_values", None), inputs.pop("grid_thws", None)
        if pixels is not None and grids is not None and expand_size > 1:
            tokens = (inputs["input_ids"] == self.model.config.placeholder).sum(1)
            if int(tokens.sum()) != len(grids):
                raise UserError("beams and several samples need one placeholder for each picture")
            rows = torch.arange(len(grids)).split(tokens.tolist())
            order = torch.cat([row.repeat(expand_size) for row in rows])
            pictures = pixels.split(grids.prod(1).tolist())
            pixels, grids = torch.cat([pictures[index] for index in order]), grids[order]
        input_ids, inputs = super()._expand_inputs_for_generation(expand_size, **inputs)
        return input_ids, inputs | {"pixel_values": pixels, "grid_thws": grids}


class K3ForConditionalGeneration(K3ForCausalLM):
    config_class = K3Config


@torch.no_grad()
def _with_bf16_matrices(model: K3) -> K3:
    """Norms, routers, gates' biases and the residual stream stay fp32, as under autocast."""
    for name, module in model.named_modules():
        if isinstance(module, StackedLinear):
            # MXFP4's values are exact in bf16; rounding in the other order would give others.
            module.weight = nn.Parameter(module.matrices().bfloat16())
        elif isinstance(module, Linear | nn.Embedding) and not name.endswith("res_proj"):
            module.weight = nn.Parameter(module.weight.bfloat16())
    return model


def _widen(values: Tensor, repeats: Tensor, padding: int) -> Tensor:
    rows = [row.repeat_interleave(counts) for row, counts in zip(values, repeats, strict=True)]
    return pad_sequence(rows, batch_first=True, padding_value=padding, padding_side="left")


AutoModelForCausalLM.register(K3TextConfig, K3ForCausalLM)
AutoModelForCausalLM.register(K3Config, K3ForConditionalGeneration)
