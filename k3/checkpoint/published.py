"""A published model's folder: what `transformers` writes, and MXFP4 weights where it is packed.

The key `k3` in config.json says what QAT rounds. A packed folder has its weights in `mxfp4/`, where
`transformers` does not look: it would take the packed matrices for missing, and draw new ones.
"""

import json
import logging
import math
import shutil
import tempfile
from collections.abc import Callable, Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from huggingface_hub.errors import StrictDataclassError
from safetensors import safe_open
from torch import Tensor
from torch.nn import Parameter
from torch.nn.modules.module import register_module_parameter_registration_hook
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    GenerationConfig,
    PreTrainedConfig,
    PreTrainedModel,
)
from transformers.initialization import no_init_weights
from transformers.models.auto.configuration_auto import CONFIG_MAPPING
from transformers.utils.logging import disable_progress_bar

from k3.checkpoint import adapters, hub, published_shards, schema, shards
from k3.checkpoint.hub import CONFIG, GENERATION
from k3.checkpoint.schema import Settings
from k3.config.compute import ParallelConfig
from k3.config.model import LoRAConfig
from k3.errors import UserError
from k3.kernels.mx import round_mxfp4
from k3.model import CausalLM, Quantization, eagle, hf_weights
from k3.model.hf import Layout, TransformersLM
from k3.model.hf_weights import Matrix
from k3.model.mx import pack_mxfp4, unpack_mxfp4
from k3.model.parallel.fsdp import assign
from k3.model.parallel.mesh import Mesh, RankGroup
from k3.records.storage import demand

PACKED, DRAFT = "mxfp4", eagle.FOLDER

disable_progress_bar()


def check(
    folder: Path,
    parallel: ParallelConfig | None = None,
    qat: Quantization | None = None,
    loras: Sequence[LoRAConfig] = (),
) -> None:
    """Refuses what config.json alone shows that the model cannot do. No weight is read."""
    if parallel:
        hub.require_data_parallel(parallel)
    matrices = hf_weights.find_matrices(meta_module(folder))
    hf_weights.check_quantization(matrices, qat or Quantization())
    for lora in loras:
        hf_weights.adaptable(matrices, lora)


def parameter_counts(folder: Path) -> tuple[int, int]:
    """All parameters, and those that a token uses."""
    module = meta_module(folder)
    return hf_weights.parameter_counts(module, hf_weights.find_matrices(module))


def meta_module(folder: Path) -> PreTrainedModel:
    try:
        with torch.device("meta"):
            return _unfilled(folder)
    except (ArithmeticError, KeyError, RuntimeError, TypeError, ValueError) as error:
        raise UserError(f"{folder / CONFIG}: describes no possible model: {error!r}") from None


def _unfilled(folder: Path) -> PreTrainedModel:
    config = _read_config(folder)
    with no_init_weights():
        module: PreTrainedModel = AutoModelForCausalLM.from_config(
            config, dtype=torch.float32, trust_remote_code=hub.trusts_remote_code()
        )
    module.tie_weights()
    return module


def _read_config(folder: Path) -> PreTrainedConfig:
    options, path = hub.read_options(folder), folder / CONFIG
    kind, brings_code = options.get("model_type"), "auto_map" in options
    if not (isinstance(kind, str) and kind in CONFIG_MAPPING):
        if not brings_code:
            raise UserError(f"{path}: model_type: this `transformers` knows no {kind!r}")
        if not hub.trusts_remote_code():
            raise UserError(
                f"{path}: a model of type {kind} runs code that comes with it; once you have read "
                f"that code, set base.trust_remote_code, or {hub.TRUST}=1 for other commands"
            )
    if quantized := options.get("quantization_config"):
        method = quantized.get("quant_method") if isinstance(quantized, dict) else quantized
        raise UserError(
            f"{path}: quantization_config: the weights are stored as {method}, which k3 cannot "
            "train; start from the model's fp32, bf16 or fp16 weights"
        )
    # Either would make the library read files other than those that are checked here.
    if "transformers_weights" in options:
        raise UserError(f"{path}: transformers_weights is not implemented")
    if (folder / "adapter_config.json").exists():
        raise UserError(f"{folder}: holds a PEFT adapter; merge it into its model first")
    try:
        config: PreTrainedConfig
        if brings_code and hub.trusts_remote_code():
            config = AutoConfig.from_pretrained(folder, trust_remote_code=True)
        else:
            with tempfile.TemporaryDirectory() as clean:  # The library takes no byte-order mark.
                _write_options(options, Path(clean))
                config = AutoConfig.from_pretrained(clean, trust_remote_code=False)
    except (ArithmeticError, KeyError, TypeError, ValueError, StrictDataclassError) as error:
        raise UserError(f"{path}: {' '.join(str(error).split())}") from None
    has_class = type(config) in MODEL_FOR_CAUSAL_LM_MAPPING
    if config.is_encoder_decoder or not (has_class or (brings_code and hub.trusts_remote_code())):
        raise UserError(f"{path}: a model of type {kind} is no causal language model")
    # These may name kernels to fetch from the Hub.
    config._attn_implementation = config._experts_implementation = None
    return config


def read_precision(folder: Path) -> Quantization:
    settings = schema.check(Settings, hub.read_options(folder).get("k3", {}), folder / CONFIG)
    return Quantization(settings.mxfp4_weights, settings.mxfp8_activations)


def is_packed(folder: Path) -> bool:
    return (folder / PACKED).is_dir()


def load(folder: Path, device: str | torch.device = "cpu") -> TransformersLM:
    module = _read_packed(folder) if is_packed(folder) else _read_plain(folder)
    return _wrap(folder, torch.nn.Module.to(module, device))


def blank(folder: Path, device: torch.device) -> TransformersLM:
    """From config.json alone. Its weights are drawn, since the probes need some."""
    module = _unfilled(folder)
    module.init_weights()
    return _wrap(folder, torch.nn.Module.to(module, device))


def _wrap(
    folder: Path, module: PreTrainedModel, place: Callable[[TransformersLM], None] | None = None
) -> TransformersLM:
    try:
        model = TransformersLM(module, place)
    except UserError as error:
        raise UserError(f"{folder}: {str(error).removeprefix(f'{folder}: ')}") from None
    model.quantize(read_precision(folder))
    model.draft = eagle.load_draft(folder, model)
    return model.eval()


def load_by_layer(folder: Path, mesh: Mesh, device: torch.device, layout: Layout) -> TransformersLM:
    """It never holds the model in fp32. Under ZeRO-3 each rank reads its own rows, in step."""
    stored = _scan(folder)
    # Unlike on the meta device, the buffers that no file holds are computed.
    with register_module_parameter_registration_hook(_on_meta):
        module = _unfilled(folder)
    module.generation_config = _read_generation(folder, module.config)

    def place(model: TransformersLM) -> None:
        model.allocate(mesh, device, layout)
        if is_packed(folder):
            _fill_packed(folder, model.plain_state(), model.matrices)
        else:
            _refuse(folder, published_shards.receive(model, _slices(stored)))

    return _wrap(folder, module, place)


def _on_meta(_: torch.nn.Module, __: str, weight: Parameter) -> Any:
    return weight if weight.is_meta else Parameter(weight.to("meta"), weight.requires_grad)


def _slices(stored: dict[str, shards.TensorLocation]) -> Iterator[tuple[str, Any]]:
    """A file is mapped anew for each, or the pages that were read would stay resident."""
    for name in sorted(stored, key=shards.layer_of):
        file: Any = safe_open(stored[name].path, "pt")
        yield name, file.get_slice(name)


def _scan(folder: Path) -> dict[str, shards.TensorLocation]:
    """Checks the files' headers, and that a config cannot claim far more memory than they hold."""
    needed = sum(weight.numel() for weight in meta_module(folder).parameters())
    stored = shards.scan(folder / PACKED if is_packed(folder) else folder)
    held = sum(math.prod(tensor.shape) for tensor in stored.values())
    if needed > 4 * held:
        raise UserError(f"{folder}: {CONFIG} implies {needed} weights, and the files hold {held}")
    demand(*{tensor.path for tensor in stored.values()})  # The library opens them itself.
    return stored


def _read_plain(folder: Path) -> PreTrainedModel:
    _scan(folder)
    config = _read_config(folder)
    loaded: Any = AutoModelForCausalLM.from_pretrained(
        folder,
        config=config,
        generation_config=_read_generation(folder, config),
        dtype=torch.float32,
        use_safetensors=True,
        trust_remote_code=hub.trusts_remote_code(),
        ignore_mismatched_sizes=True,
        output_loading_info=True,
    )
    module: PreTrainedModel = loaded[0]
    report = loaded[1]
    faults = [f"missing {name}" for name in sorted(report["missing_keys"])]
    faults += [f"misshapen {name}" for name, *_ in sorted(report["mismatched_keys"])]
    _refuse(folder, faults)
    return module


def _refuse(folder: Path, faults: list[str]) -> None:
    if faults:
        more = f" and {len(faults) - 5} more" if len(faults) > 5 else ""
        raise UserError(
            f"{folder}: the tensors do not match {CONFIG}: {', '.join(faults[:5])}{more}"
        )


def _read_packed(folder: Path) -> PreTrainedModel:
    _scan(folder)
    module = _unfilled(folder)
    _fill_packed(folder, module.state_dict(keep_vars=True), hf_weights.find_matrices(module))
    module.generation_config = _read_generation(folder, module.config)
    return module


def _fill_packed(folder: Path, state: dict[str, Tensor], matrices: Sequence[Matrix]) -> None:
    stored, state = shards.scan(folder / PACKED), _untied(state)
    packed = {m.name: m for m in hf_weights.quantizable(matrices)}
    names = {
        name: [f"{name}_packed", f"{name}_scale"] if name in packed else [name] for name in state
    }
    _refuse(folder, [f"missing {n}" for own in names.values() for n in own if n not in stored])
    for name, target in state.items():
        parts = [stored[own].read() for own in names[name]]
        values = packed[name].upright(unpack_mxfp4(*parts)) if name in packed else parts[0]
        _refuse(folder, [f"misshapen {name}"] * (values.shape != target.shape))
        assign(target, values)


def _read_generation(folder: Path, config: PreTrainedConfig) -> GenerationConfig:
    """The library would pass over a file that it cannot parse, and lose its stop ids."""
    if not (path := folder / GENERATION).is_file():
        return GenerationConfig.from_model_config(config)
    try:
        return GenerationConfig.from_dict(schema.parse(schema.read_bytes(path), path))
    except (TypeError, ValueError) as error:
        raise UserError(f"{path}: {' '.join(str(error).split())}") from None


def _untied(state: dict[str, Tensor]) -> dict[str, Tensor]:
    """Each tensor once, under the first of its names in the alphabet."""
    names = {id(state[name]): name for name in sorted(state, reverse=True)}
    return {name: state[name] for name in sorted(names.values())}


def save(model: CausalLM, folder: Path, *, packed: bool = False, shard_bytes: float = 5e9) -> None:
    """The first rank writes, or under ZeRO-3 each writes files of its own.

    Unless they are `packed`, the weights are unrounded: those that training goes on from.
    """
    assert isinstance(model, TransformersLM)
    precision = Quantization(model.precision.weights or packed, model.precision.activations)
    hf_weights.check_quantization(model.matrices, precision)
    world, sharded = model.mesh.world, model.mesh.sharded
    if world.rank == 0:
        _clear(folder)
    world.wait()
    if sharded or (packed and world.rank == 0):
        writers, weights = world if sharded else RankGroup(), folder / PACKED if packed else folder
        sections = published_shards.own_sections(model, rounded=False)
        tensors = _packed_state(model, writers) if packed else chain.from_iterable(sections)
        weights.mkdir(parents=True, exist_ok=True)
        shards.write(tensors, weights, shards.file_bytes(model, shard_bytes), writers)
    if world.rank == 0:
        if sharded or packed:
            model.module.config.save_pretrained(folder)
            model.module.generation_config.to_json_file(folder / GENERATION)
        else:
            _save_pretrained(model.module, dict(model.plain_weights()), folder, shard_bytes)
        _record(folder, precision)
        adapters.save(model.matrices, folder)
        if model.draft:
            model.draft.save(folder)
    world.wait()


def _clear(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for part in (PACKED, adapters.FOLDER):
            shutil.rmtree(folder / part, ignore_errors=True)
        for stale in (folder / CONFIG, folder / shards.INDEX, *folder.glob("model*.safetensors")):
            stale.unlink(missing_ok=True)
    except OSError as error:
        raise UserError(f"{folder}: cannot be written: {error.strerror}") from None


def _packed_state(model: TransformersLM, writers: RankGroup) -> Iterator[tuple[str, Tensor]]:
    packed = {matrix.name: matrix for matrix in model.rounded_matrices}
    untied = _untied(model.plain_state())
    for turn, (name, tensor) in enumerate(model.plain_weights()):
        if name not in untied or turn % writers.size != writers.rank:
            continue
        if name in packed:
            codes, scale = pack_mxfp4(packed[name].upright(tensor).contiguous())
            yield from ((f"{name}_packed", codes), (f"{name}_scale", scale))
        else:
            yield name, tensor


def _save_pretrained(
    module: PreTrainedModel, state: dict[str, Tensor], folder: Path, shard_bytes: float
) -> None:
    # The library refuses to write generation settings that it gladly reads, such as a temperature
    # without sampling.
    generation, module.generation_config = module.generation_config, GenerationConfig()
    try:
        with shards.naming_os_errors(folder):
            module.save_pretrained(folder, state_dict=state, max_shard_size=int(shard_bytes))
    finally:
        module.generation_config = generation
    generation.to_json_file(folder / GENERATION)
    for path in folder.glob("*.safetensors"):
        shutil.copymode(folder / CONFIG, path)


def _record(folder: Path, precision: Quantization) -> None:
    options = hub.read_options(folder)
    options.pop("k3", None)
    if precision != Quantization():
        settings = Settings(
            mxfp4_weights=precision.weights, mxfp8_activations=precision.activations
        )
        options["k3"] = settings.model_dump(exclude={"draft_fusion"})
    _write_options(options, folder)


def _write_options(options: dict[str, Any], folder: Path) -> None:
    (folder / CONFIG).write_text(json.dumps(options, indent=2, sort_keys=True) + "\n")


def copy(source: Path, destination: Path, shard_bytes: float) -> None:
    """The weights with their types and bits, the draft and the config."""
    stored = _scan(source)
    _clear(destination)
    weights = destination / PACKED if is_packed(source) else destination
    weights.mkdir(exist_ok=True)
    tensors = ((name, tensor.read()) for name, tensor in stored.items())
    shards.write(tensors, weights, shard_bytes, RankGroup())
    _copy_draft(source, destination)
    _write_options(hub.read_options(source), destination)


def export(source: Path, destination: Path) -> None:
    """A folder that plain `transformers` computes as k3 does: what QAT rounds comes out rounded."""
    precision = read_precision(source)
    if precision.activations:
        logging.getLogger(__name__).warning(
            "%s: was trained with MXFP8 activations, which `transformers` does not round, "
            "so the export's replies may differ",
            source,
        )
    if not precision.weights:
        copy(source, destination, 5e9)
        return _record(destination, Quantization())
    module = _read_packed(source) if is_packed(source) else _read_plain(source)
    with torch.no_grad():
        for matrix in hf_weights.quantizable(hf_weights.find_matrices(module)):
            weight = matrix.upright(matrix.original)
            weight.copy_(round_mxfp4(weight))
    _clear(destination)
    _save_pretrained(module, module.state_dict(), destination, 5e9)
    _copy_draft(source, destination)
    _record(destination, Quantization())


def _copy_draft(source: Path, destination: Path) -> None:
    if (source / DRAFT).is_dir():
        shutil.copytree(source / DRAFT, destination / DRAFT, copy_function=shutil.copyfile)
