"""`k3 export`. `FORMATS`, at the end, has one function for each form that a model can leave in.

Each writes its files and returns their proof, or why there is none. The command line reads that
table, so torch is imported only by the functions.
"""

import importlib.util
import logging
import shutil
import tempfile
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from k3.checkpoint import gguf, hub
from k3.config.site import Site
from k3.config.supervised import ConversationFiles
from k3.errors import UserError
from k3.lineage.log import Log
from k3.lineage.outbox import Outbox
from k3.pipeline.models import model_folder
from k3.pipeline.run import Journal
from k3.records.manifest import Manifest
from k3.records.results import RESULTS_FILE, Results
from k3.records.store import Store

if TYPE_CHECKING:
    from torch import Tensor

    from k3.chat import Renderer
    from k3.model import CausalLM
    from k3.model.hf import TransformersLM
    from k3.pipeline.proof import Comparison, Data, Difference, Proof

CARD = "README.md"
_KEEP_WEIGHTS = ("draft", "release")
"""Stages that hand their parent's weights on."""


@dataclass(frozen=True)
class ExportOptions:
    format: str = "hf"
    type: str | None = None
    """Of a GGUF's matrices; None keeps the model's."""
    data: str | None = None
    """Conversations in the place of the recipe's."""
    proof: bool = True


@dataclass(frozen=True)
class Export:
    site: Site
    store: Store
    model: Manifest | Path
    source: Path
    """The model's folder."""
    destination: Path
    """An empty folder."""
    options: ExportOptions

    @cached_property
    def ancestry(self) -> tuple[Manifest, ...]:
        """Parents first, and the model last. A folder outside the store has none."""
        return self.store.ancestry([self.model]) if isinstance(self.model, Manifest) else ()

    @cached_property
    def chat(self) -> "Renderer | None":
        from k3.chat import load_renderer
        from k3.chat.tokenizer import has_tokenizer

        return load_renderer(self.source) if has_tokenizer(self.source) else None

    @cached_property
    def data(self) -> "Data":
        from k3.pipeline.proof import Data

        if path := self.options.data:
            return Data.of_file(ConversationFiles(path=path, held_out=0.1))
        return Data.of_recipe(self.ancestry, self.site.compute, self.options.format == "awq")

    def obstacle(self, runtime: str = "transformers", package: str = "") -> str | None:
        """Why the export cannot be checked in the module `runtime`."""
        if not self.options.proof:
            return "--no-proof was given"
        if not importlib.util.find_spec(runtime):
            return f"{package or runtime} is not installed"
        return None if self.chat else "the model has no tokenizer"

    def compare(self, model: "CausalLM") -> "Comparison":
        from k3.pipeline.proof import Comparison

        assert self.chat
        return Comparison.of(model, self.chat, self.data.held_out)


def export_model(
    site: Site, model: Manifest | Path, destination: Path, options: ExportOptions
) -> "Proof | None":
    """An export that fails leaves nothing behind."""
    if options.type and options.format != "gguf":
        raise UserError(f"--type is for `--format gguf`, not for {options.format}")
    store = Store(site.store_url)
    try:
        existed = destination.exists()
        if existed and (not destination.is_dir() or any(destination.iterdir())):
            raise UserError(f"{destination}: exists, and is not an empty folder")
        export = Export(site, store, model, model_folder(store, model), destination, options)
        destination.mkdir(parents=True, exist_ok=True)
        try:
            proof = FORMATS[options.format](export)
            text = f"Not checked: {proof}.\n" if isinstance(proof, str) else proof.markdown()
            _add_to_card(export, "Proof of this export", text)
        except BaseException:
            for path in destination.iterdir() if existed else [destination]:
                shutil.rmtree(path) if path.is_dir() else path.unlink()
            raise
    except OSError as error:
        raise UserError(f"{error.filename or destination}: {error.strerror}") from error
    if isinstance(proof, str):
        logging.getLogger(__name__).warning("the export was not checked: %s", proof)
    checked = None if isinstance(proof, str) else proof
    _track(export, checked, text)
    return checked


def _track(export: Export, proof: "Proof | None", text: str) -> None:
    """In MLflow, as a child of the latest run that has the model."""
    model, options, volume = export.model, export.options, export.store.volume
    if not isinstance(model, Manifest):
        return
    for run in Journal(volume):
        if stages := [n for n, own in run.outcomes.items() if own.address == model.address]:
            name = "-".join(filter(None, ["export", stages[0], options.format, options.type]))
            with Log(Outbox(volume, export.site.mlflow_uri), run.name, run.id, name) as log:
                log.descend_from({"model": stages[0]})
                log.tag(format=options.format, runtime=proof.runtime if proof else "not checked")
                log.conclude(proof.metrics if proof else {})
                log.attach("proof.md", text)
            return


def _hugging_face(export: Export) -> "Proof | str":
    from k3 import checkpoint

    checkpoint.export(export.source, export.destination)
    is_published = hub.is_published(export.source)
    if is_published and export.chat:
        export.chat.save(export.destination)
    _write_card(export)
    if not is_published and checkpoint.read_config(export.source).foreign_parts:
        return "`transformers` cannot run this variant of K3"
    if obstacle := export.obstacle():
        return obstacle
    model = checkpoint.load(export.source)
    comparison = export.compare(model)
    # There a K3 runs on k3's own layers, which round as they did in training.
    expected, known = (
        _with_exact_activations(comparison, model) if is_published else (comparison.source, [])
    )
    del model
    return _in_transformers(export, comparison, _reopen(export.destination), expected, known)


def _with_exact_activations(
    comparison: "Comparison", model: "CausalLM"
) -> "tuple[Tensor, list[Difference]]":
    """No other runtime rounds activations to MXFP8. The model stays so."""
    from k3.pipeline.proof import Difference, divergence

    if not model.precision.activations:
        return comparison.source, []
    model.quantize(replace(model.precision, activations=False))
    logits = comparison.in_k3(model)
    cause = "not rounding activations to MXFP8"
    return logits, [Difference("activations", cause, divergence(comparison.source, logits))]


def _reopen(folder: Path, **options: Any) -> Any:
    import torch
    from transformers import AutoModelForCausalLM

    if not hub.is_published(folder):
        importlib.import_module("k3.checkpoint.huggingface.model")
    return AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, trust_remote_code=hub.trusts_remote_code(), **options
    )


def _in_transformers(
    export: Export,
    comparison: "Comparison",
    module: Any,
    expected: "Tensor",
    known: "Sequence[Difference]",
) -> "Proof":
    """`expected` are the source's logits with the `known` differences."""
    import transformers

    from k3.pipeline.proof import Transformers, divergence

    tokenizer = transformers.AutoTokenizer.from_pretrained(
        export.destination, trust_remote_code=hub.trusts_remote_code()
    )
    runtime, name = Transformers(module, tokenizer), f"transformers {transformers.__version__}"
    same_ids, logits = comparison.same_ids(runtime, name), comparison.in_runtime(runtime)
    return comparison.verdict(name, same_ids, logits, divergence(expected, logits), known)


def _gguf(export: Export) -> "Proof | str":
    path = export.destination / gguf.FILE
    # Beside the export, since the system's temporary folder may have no room for a model.
    with tempfile.TemporaryDirectory(dir=export.destination) as scratch:
        unpacked, exact = Path(scratch, "model"), Path(scratch, "f32.gguf")
        unpacked.mkdir()
        converter = gguf.Converter(export.source, unpacked, export.chat)
        type = export.options.type or converter.own_type
        converter.write(path, type, export.destination.resolve().name)
        (export.destination / "Modelfile").write_text(gguf.modelfile(export.chat), encoding="utf-8")
        _write_card(replace(export, destination=unpacked))
        for own in (CARD, "LICEN[CS]E*", "NOTICE*"):
            for file in unpacked.glob(own):
                shutil.copyfile(file, export.destination / file.name)
        stored = type.upper() + (", with MXFP4 where the model has it" if converter.mxfp4 else "")
        _add_to_card(export, "GGUF", _ABOUT_GGUF.format(file=gguf.FILE, stored=stored))
        if obstacle := export.obstacle("llama_cpp", "llama-cpp-python"):
            return obstacle
        if type == "f32" and not converter.mxfp4:
            return _in_llama_cpp(export, path, path)
        converter.write(exact, "f32", "exact", packed=False)
        gguf.check_tensors(path, exact)
        return _in_llama_cpp(export, path, exact)


_ABOUT_GGUF = """\
This folder holds the text model as `{file}`, in {stored}. In place of any code above:

```sh
llama-server --model {file} --jinja
ollama create my-model --file Modelfile
```
"""


def _in_llama_cpp(export: Export, path: Path, exact: Path) -> "Proof":
    """`exact` holds the same weights as F32, with which llama.cpp rounds nothing."""
    from k3 import checkpoint
    from k3.infer.llama import NAME, LlamaCpp
    from k3.model import K3
    from k3.model.attention import LATENT_EPS
    from k3.model.basic import RMSNorm
    from k3.pipeline.proof import PROMPT_TOKENS, REPLY_TOKENS, Difference, divergence

    def run_exact(overrides: dict[str, float]) -> "Tensor":
        with LlamaCpp(exact, context, exact=True, overrides=overrides) as runtime:
            return comparison.in_runtime(runtime)

    model, context = checkpoint.load(export.source), PROMPT_TOKENS + REPLY_TOKENS
    comparison, is_k3 = export.compare(model), isinstance(model, K3)
    expected, known = _with_exact_activations(comparison, model)
    unrounded = control = run_exact({})
    if isinstance(model, K3) and model.config.norm_eps != LATENT_EPS:
        # llama.cpp has one epsilon for all norms. With K3's smaller one on both sides they agree.
        cause = "llama.cpp's epsilon in KDA's and MLA's inner norms"
        known.append(Difference("epsilon", cause, divergence(expected, unrounded)))
        for norm in (part for part in model.modules() if isinstance(part, RMSNorm)):
            norm.eps = LATENT_EPS
        expected = comparison.in_k3(model)
        control = run_exact({"kimi-k3.attention.layer_norm_rms_epsilon": LATENT_EPS})
    del model
    with LlamaCpp(path, context) as runtime:
        same_ids = comparison.same_ids(runtime, NAME, splits_otherwise=is_k3)
        logits = comparison.in_runtime(runtime)
    cause = "llama.cpp's rounding to the file's types, and of its KV cache,"
    known.append(Difference("rounding", cause, divergence(unrounded, logits)))
    return comparison.verdict(NAME, same_ids, logits, divergence(expected, control), known)


def _awq(export: Export) -> "Proof | str":
    model = _open_for_compression(export, rounded=False)
    from k3.checkpoint import compressed, published
    from k3.model import awq
    from k3.pipeline.proof import Difference, calibration_text, divergence

    awq.group_size(model.matrices)
    if not export.chat:
        raise UserError(f"{export.source}: has no tokenizer, so AWQ has no text to calibrate on")
    obstacle, text = export.obstacle(), calibration_text(model, export.chat, export.data)
    comparison = None if obstacle else export.compare(model)
    compressed.save_awq(model, awq.calibrate(model, text), export.source, export.destination)
    tokens = sum(map(len, text))
    _describe_compressed(export, f"4-bit integers, by AWQ on {tokens:,} tokens")
    if comparison is None:
        return str(obstacle)
    expected = comparison.in_k3(model)
    del model
    known = [Difference("rounding", "rounding to 4 bits", divergence(comparison.source, expected))]
    proof = _in_transformers(export, comparison, _decompress(export), expected, known)
    awq.round_to_nearest(plain := published.load(export.source))
    kl = divergence(comparison.source, comparison.in_k3(plain))
    return replace(proof, baselines=[Difference("plain", "plain rounding to 4 bits", kl)])


def _mxfp4(export: Export) -> "Proof | str":
    model = _open_for_compression(export, rounded=True)
    from k3.checkpoint import compressed

    compressed.save_mxfp4(model, export.source, export.destination)
    _describe_compressed(export, "MXFP4")
    if obstacle := export.obstacle():
        return obstacle
    comparison = export.compare(model)
    expected, known = _with_exact_activations(comparison, model)
    del model
    return _in_transformers(export, comparison, _decompress(export), expected, known)


def _open_for_compression(export: Export, *, rounded: bool) -> "TransformersLM":
    if not hub.is_published(export.source):
        raise UserError(
            f"`--format {export.options.format}` is for published models; a K3's release is in "
            "compressed-tensors' MXFP4 as it is, and `--format hf` writes that"
        )
    if not importlib.util.find_spec("compressed_tensors"):
        raise UserError("this format needs k3's `export` extra: pip install '.[export]'")
    from k3.checkpoint import published

    if published.read_precision(export.source).weights != rounded:
        raise UserError(
            "this model is not rounded to MXFP4; its recipe needs `quantize` or `qat`"
            if rounded
            else "this model is rounded to MXFP4 already; use `--format mxfp4`, or export a stage "
            "without qat and before quantize"
        )
    return published.load(export.source)


def _describe_compressed(export: Export, packing: str) -> None:
    from k3.checkpoint.write import copy_companions

    folder = export.destination
    copy_companions(export.source, folder)
    if export.chat:
        export.chat.save(folder)
    _write_card(export, export.source)
    _add_to_card(export, "Four bits", _ABOUT_COMPRESSED.format(packing=packing))


_ABOUT_COMPRESSED = """\
Its projections are packed as {packing}, in the format of `compressed-tensors`. `transformers` needs
that package, and unpacks them with `quantization_config=CompressedTensorsConfig(dequantize=True)`.
"""


def _decompress(export: Export) -> Any:
    from transformers import CompressedTensorsConfig

    config = CompressedTensorsConfig(dequantize=True)
    # The library warns that it takes only `dequantize` from this, which is the intent.
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        return _reopen(export.destination, quantization_config=config)


def _add_to_card(export: Export, heading: str, text: str) -> None:
    """In the place of such a section that an earlier export left."""
    path, title = export.destination / CARD, f"\n## {heading}\n\n"
    before, _, rest = path.read_text("utf-8", "replace").partition(title)
    after = "".join(rest.partition("\n## ")[1:])
    path.write_text(before + after + title + text, encoding="utf-8")


def _write_card(export: Export, source: Path | None = None) -> None:
    """A model that k3 did not train keeps its makers' card."""
    from k3.pipeline.report.card import write_card

    store, model, ancestry = export.store, export.model, export.ancestry
    is_ours = isinstance(model, Manifest) and model.parents
    if (export.destination / CARD).exists() and not is_ours:
        return
    name, results = model.address if isinstance(model, Manifest) else model.name, None
    if isinstance(model, Manifest) and model.stage == "release":
        name, path = str(model.config["name"]), f"{model.parents.get('evaluate')}/{RESULTS_FILE}"
        raw = store.volume.read(path) if "evaluate" in model.parents else None
        results = Results.loads(raw, store.volume.url(path)) if raw else None
    base = next((own for own in ancestry if own.stage == "base"), None)
    theirs = (store.volume.read(f"{base.address}/{CARD}") if base else None) or b""
    write_card(export.destination, name, ancestry, results, theirs.decode(errors="replace"), source)


def _peft(export: Export) -> "Proof | str":
    """The adapters of all LoRA stages since the last one that trained whole weights."""
    if not hub.is_published(export.source):
        raise UserError("PEFT cannot adapt K3's layers; `--format hf` has the adapters merged")
    from k3.chat import load_renderer
    from k3.checkpoint import adapters, published
    from k3.model.hf_weights import find_matrices

    if published.read_precision(export.source).weights:
        raise UserError(
            "this model computes with its weights rounded to MXFP4, adapters included, which PEFT "
            "does not do; use `--format hf`, or export a stage without qat and before quantize"
        )
    folders, start = _lora_stages(export, adapters.SETTINGS)
    if not folders:
        raise UserError("this model's last training was not LoRA, so it has no adapters to export")
    name = revision = None
    if start and start.stage == "base":
        name, revision, path = (start.config.get(key) for key in ("name", "revision", "path"))
        name = name or (None if "://" in str(path) else path)
    summed = adapters.summed([adapters.read(folder) for folder in folders])
    matrices = find_matrices(published.meta_module(export.source))
    named = (str(own) if own else None for own in (name, revision))
    adapters.write_peft(summed, matrices, export.destination, *named)
    load_renderer(export.source).save(export.destination)
    if name:
        base = f"`{name}`"
    elif start:
        base = f"the model that `k3 export {start.address} DIR` writes"
    else:
        base = "the model that its stage started from"
    head = "---\nlibrary_name: peft\npipeline_tag: text-generation\ntags: [k3, lora]\n---"
    (export.destination / CARD).write_text(
        f"{head}\n\nLoRA adapters of rank {summed.rank}, trained with k3, for {base}. Load them "
        "with `PeftModel.from_pretrained`, and use this folder's tokenizer: its chat template is "
        "the one that they were trained with.\n",
        encoding="utf-8",
    )
    if start is None:
        return "the model that these adapters started from is not known"
    if obstacle := export.obstacle("peft"):
        return obstacle
    from peft import PeftModel
    from transformers import GenerationConfig

    comparison = export.compare(published.load(export.source))
    module = PeftModel.from_pretrained(_reopen(export.store.fetch(start)), export.destination)
    adapted: Any = module.get_base_model()
    adapted.generation_config = GenerationConfig.from_pretrained(export.destination)
    return _in_transformers(export, comparison, module, comparison.source, [])


def _lora_stages(export: Export, marker: str) -> tuple[list[Path], Manifest | None]:
    """Their folders, the first first, and the artifact that the first started from."""
    if isinstance(export.model, Path):
        return [export.source] * (export.source / marker).is_file(), None
    store, stage, folders = export.store, export.model, list[Path]()
    while marker in stage.files or stage.stage in _KEEP_WEIGHTS:
        folders += [store.fetch(stage)] if marker in stage.files else []
        stage = store.get(stage.parents["model"])
    return folders[::-1], stage


FORMATS: dict[str, Callable[[Export], "Proof | str"]] = {
    "hf": _hugging_face,
    "peft": _peft,
    "gguf": _gguf,
    "awq": _awq,
    "mxfp4": _mxfp4,
}
