"""The adapter and the checkpoints, held against the source of the pinned vLLM, which needs no GPU.

`make test` fetches its wheel, without installing it, and names it in `K3_VLLM_SOURCE`. That may
also be a folder that holds the package, and an installed vLLM serves too.
"""

import ast
import contextlib
import functools
import importlib.util
import json
import logging
import os
import re
import sys
import types
import zipfile
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from safetensors import safe_open

from k3 import checkpoint
from k3.chat import Tokenizer, pictures
from k3.cli.main import main
from k3.config import load_recipe
from k3.config.compute import KDA_HEAD, MLA_SIZES, VERSION, Compute, VLLMConfig, objections
from k3.errors import UserError
from k3.infer import vllm as adapter
from k3.infer import vllm_instance
from k3.infer.site import open_engine
from k3.model import Quantization, eagle
from k3.records.message import Picture

K3_MODULES = "vllm.models.kimi_k3.nvidia"
VISION = {"layers": 1, "width": 16, "heads": 2, "qkv_width": 16, "hidden": 16, "positions": (2, 2)}


@functools.cache
def package():
    if named := os.environ.get("K3_VLLM_SOURCE"):
        root = zipfile.Path(named) if Path(named).is_file() else Path(named)
    elif installed := importlib.util.find_spec("vllm"):
        root = Path(installed.origin).parents[1]
    else:
        pytest.skip("K3_VLLM_SOURCE is not set; `make test` sets it")
    return root / "vllm"


def source(module):
    path = module.removeprefix("vllm.").replace(".", "/")
    return (package() / f"{path}.py").read_text(encoding="utf-8")


@functools.cache
def tree(module):
    return ast.parse(source(module))


def nodes(root, *kinds):
    return [node for node in ast.walk(root) if isinstance(node, kinds)]


def member(parent, name):
    found = [n for n in parent.body if getattr(n, "name", None) == name]
    assert found, f"vLLM has no {name}"
    return found[-1]


@functools.cache
def assignments(root):
    pairs = [(keyword.arg, keyword.value) for keyword in nodes(root, ast.keyword)]
    for node in nodes(root, ast.Assign, ast.AnnAssign):
        targets = node.targets if isinstance(node, ast.Assign) else [node.target]
        pairs += [(ast.unparse(target), node.value) for target in targets if node.value]
    return pairs


def assigned(root, name):
    """Every value that is given to a variable or a keyword of this name."""
    return [value for target, value in assignments(root) if target == name]


def parameters(definition):
    """Those of a function or a constructor, in order, and those of them that have no default."""
    if isinstance(definition, ast.ClassDef):
        if own := [node for node in definition.body if getattr(node, "name", "") == "__init__"]:
            return parameters(own[0])
        fields = [node for node in definition.body if isinstance(node, ast.AnnAssign)]
        return [f.target.id for f in fields], {f.target.id for f in fields if f.value is None}
    names = [a.arg for a in definition.args.args if a.arg not in ("self", "cls")]
    required = set(names[: len(names) - len(definition.args.defaults)])
    return names + [a.arg for a in definition.args.kwonlyargs], required


@pytest.fixture
def ours():
    return ast.parse("".join(Path(own.__file__).read_text() for own in (adapter, vllm_instance)))


@pytest.fixture
def imported(ours):
    imports = [n for n in nodes(ours, ast.ImportFrom) if n.module.startswith("vllm")]
    return {a.name: member(tree(n.module), a.name) for n in imports for a in n.names}


def test_the_source_is_the_pinned_release():
    assert VERSION in {node.value for node in nodes(tree("vllm._version"), ast.Constant)}


def test_every_call_binds_to_vllms_signature(ours, imported):
    owners, checked = imported | {"self._llm": imported["LLMEngine"]}, set()
    for call in nodes(ours, ast.Call):
        name = ast.unparse(call.func)
        owner, _, method = name.rpartition(".")
        if name in imported or owner in owners:
            known, required = parameters(imported.get(name) or member(owners[owner], method))
            given = [*known[: len(call.args)], *(keyword.arg for keyword in call.keywords)]
            assert len(call.args) <= len(known) and len(set(given)) == len(given), name
            assert required <= set(given) <= set(known), name
            checked.add(name)
    assert len(checked) >= 17 and "self._llm.add_request" in checked


def test_every_attribute_that_is_read_exists(ours, imported):
    kinds = {"output": "RequestOutput", "delta": "CompletionOutput", "entry": "Logprob"}
    kinds["RequestOutputKind"] = "RequestOutputKind"
    read = {(ast.unparse(n.value), n.attr) for n in nodes(ours, ast.Attribute)}
    read = {(imported[kinds[owner]], name) for owner, name in read if owner in kinds}
    for definition, name in read:
        stored = [n for n in nodes(definition, ast.Name, ast.Attribute) if type(n.ctx) is ast.Store]
        assert {name, f"self.{name}"} & set(map(ast.unparse, stored)), name
    assert len(read) >= 10


def test_the_names_that_travel_as_strings_exist(ours, imported):
    def strings(*roots):
        return {n.value for root in roots for n in nodes(root, ast.Constant)}

    def keys(root):
        return {key.value for node in nodes(root, ast.Dict) for key in node.keys}

    calls = [c for c in nodes(ours, ast.Call) if c.args and strings(c.args[0]) == {"rpc"}]
    methods = strings(*(call.args[1] for call in calls))
    worker = member(tree("vllm.v1.worker.gpu_worker"), "Worker")
    assert len(methods) == 4 and all(member(worker, method) for method in methods)
    ranks = strings(*assigned(tree("vllm.config.lora"), "MaxLoRARanks"))
    assert set(adapter.LORA_RANKS) < ranks
    modes = strings(*assigned(tree("vllm.config.model"), "LogprobsMode"))
    assert strings(*assigned(ours, "logprobs_mode")) < modes
    speculative = tree("vllm.config.speculative")
    (draft,) = [value for value in assigned(ours, "draft") if isinstance(value, ast.Dict)]
    assert keys(draft) <= set(parameters(member(speculative, "SpeculativeConfig"))[0])
    assert draft.values[0].value in strings(*assigned(speculative, "MTPModelTypes"))
    assert eagle.FOLDER in strings(*assigned(speculative, "EagleModelTypes"))
    assert {"stop", "length"} < strings(
        *assigned(tree("vllm.v1.engine.__init__"), "FINISH_REASON_STRINGS")
    )
    fields = member(tree("vllm.models.kimi_k3.common.mm_preprocess"), "_get_image_fields")
    known = {keyword.arg for keyword in nodes(fields, ast.keyword)} | strings(fields)
    known |= set(parameters(member(tree("vllm.inputs.engine"), "MultiModalInput"))[0])
    assert keys(member(ours, "_engine_input")) <= known


def test_the_size_limits_are_vllms():
    heads = set()
    for backend in ("flash_attn", "flashinfer", "trtllm_ragged", "tokenspeed_mla"):
        calls = nodes(tree(f"vllm.v1.attention.backends.mla.prefill.{backend}"), ast.Call)
        for call in (call for call in calls if ast.unparse(call.func) == "MLADimensions"):
            sizes = {keyword.arg: keyword.value.value for keyword in call.keywords}
            heads.add((sizes["qk_nope_head_dim"], sizes["qk_rope_head_dim"], sizes["v_head_dim"]))
    rank, key, shared_key, value = MLA_SIZES.values()
    assert {head for head in heads if head[:2] == (key, shared_key)} == {(key, shared_key, value)}
    # The CUDA sources are not in the wheel, but the messages of their checks are.
    compiled = (package() / "_C_stable_libtorch.abi3.so").read_bytes()
    for name, size in {"kv_c_normed": rank, "k_nope": key, "k_pe": shared_key}.items():
        assert f"{name} shape [Tp, {'H, ' * (name == 'k_nope')}{size}]".encode() in compiled
    assert "fused_mla_key_concat_kv_cache_insert(" in source(f"{K3_MODULES}.mla")
    assert f"assert K <= {KDA_HEAD}" in source(
        "vllm.third_party.flash_linear_attention.ops.chunk_delta_h"
    )


@pytest.mark.parametrize("name", ["one-gpu", "one-node", "k3-2.8t"])
def test_the_gpu_recipes_fit_vllm(name):
    assert objections(load_recipe(name).model, VLLMConfig(tensor_parallel=8)) == []


def test_a_shape_that_vllm_cannot_run_is_refused_with_its_keys(tiny):
    site = Compute(engine={"name": "vllm", "vllm": {"tensor_parallel": 4}})
    with pytest.raises(
        UserError, match=r"model\.mla's .* \(16, 8, 4, 12\).*kda\.heads is 2.*builtin"
    ):
        open_engine(tiny(), site)


def test_k3_plan_warns_of_a_shape_that_vllm_cannot_run(capsys):
    main(["plan", "smoke", "--json"])
    warnings = json.loads(capsys.readouterr().out)["warnings"]
    assert any("vLLM cannot run" in warning and "model.mla" in warning for warning in warnings)


def test_the_stand_in_tokenizer_has_the_placeholder_in_its_place(tiny, tmp_path):
    adapter.stand_in_tokenizer(1024).save(tmp_path)
    tokenizer = Tokenizer.load(tmp_path)
    assert tokenizer.media_pad == tiny(vocab_size=1024).config.placeholder
    assert tokenizer.decode(tokenizer.encode("image 8x8")) == "image 8x8"


@pytest.fixture(params=[VISION, None], ids=["vision", "text"])
def release(request, tiny, tmp_path):
    model = tiny(vision=request.param)
    model.mtp.add_fusion()
    model.quantize(Quantization(True, True))
    checkpoint.save(model, tmp_path, packed=True)
    return tmp_path, model.config, json.loads((tmp_path / "config.json").read_text())


def test_vllms_config_classes_read_the_release(release, monkeypatch):
    """These two modules need nothing of vLLM but a logger, so they really run."""
    pytest.importorskip("transformers")
    _, config, document = release
    modules = [f"vllm.transformers_utils.configs.{name}" for name in ("kimi_linear", "kimi_k3")]
    texts = {name: source(name) for name in modules}
    assert document["architectures"][0] in source("vllm.model_executor.models.registry")
    logger = types.SimpleNamespace(init_logger=logging.getLogger)
    monkeypatch.setitem(sys.modules, "vllm.logger", logger)
    for name, text in texts.items():
        monkeypatch.setitem(sys.modules, name, module := types.ModuleType(name))
        exec(text, vars(module))
    whole = (module.KimiK3Config if config.vision else module.KimiLinearConfig).from_dict(document)
    text, mla, moe = whole.text_config if config.vision else whole, config.mla, config.moe
    kinds = [text.is_kda_layer(layer) for layer in range(text.num_hidden_layers)]
    assert kinds == [not config.uses_mla(layer) for layer in range(config.layers)]
    assert (text.mla_use_nope, text.mla_use_output_gate, text.hidden_act) == (True, True, "situ")
    assert (text.qk_nope_head_dim, text.qk_rope_head_dim) == (mla.key_dim, mla.shared_key_dim)
    assert (text.q_lora_rank, text.kv_lora_rank) == (mla.q_rank, mla.kv_rank)
    assert (text.num_experts, text.num_experts_per_token) == (moe.experts, moe.chosen)
    assert (text.routed_expert_hidden_size, text.latent_moe_use_norm) == (moe.latent, True)
    assert (text.activation_situ_beta, text.activation_situ_linear_beta) == config.situ
    assert (text.attn_res_block_size, text.rms_norm_eps) == (config.block_size, config.norm_eps)
    assert (text.num_nextn_predict_layers, text.num_expert_group) == (1, 1)
    assert whole.quantization_config["format"] == "mxfp4-pack-quantized"
    wanted = re.findall(r'kda_config(?:\[|\.get\(\s*)"(\w+)"', source(f"{K3_MODULES}.kda"))
    assert len(wanted) > 3 and set(wanted) <= set(text.linear_attn_config)
    if config.vision:
        vision = whole.vision_config
        assert (vision.hidden_size, vision.qkv_hidden_size, vision.num_attention_heads) == (
            16,
            16,
            2,
        )


def test_every_tensor_of_the_release_has_a_place_in_vllms_model(release):
    folder, config, document = release
    model = tree(f"{K3_MODULES}.model")
    modules = [f"{K3_MODULES}.{name}" for name in ("model", "kda", "mla", "mtp")]
    modules.append("vllm.model_executor.models.kimi_k25_vit")
    classes = {node.name: node for module in modules for node in nodes(tree(module), ast.ClassDef)}
    # These are built through a registry or a factory, which hides their class.
    hidden = {"language_model": "KimiLinearForCausalLM", "layers": "KimiDecoderLayer"}

    def exists(kind, path):
        name, *rest = path
        if name in hidden:
            named = any(f"self.{name}" in str(target) for target, _ in assignments(classes[kind]))
            return named and exists(hidden[name], rest)
        if assigned(classes[kind], "self." + ".".join(path)):
            return True
        values = assigned(classes[kind], f"self.{name}")
        called = {ast.unparse(call.func) for value in values for call in nodes(value, ast.Call)}
        if "FusedMoEFactory" in called:
            stacks = [
                assigned(model, f"ckpt_{p}_proj_name")[0].value for p in ("gate", "down", "up")
            ]
            return rest[0] in stacks and rest[1] in ("weight_packed", "weight_scale")
        if rest == ["weight"]:
            return bool(called)
        return any(exists(child, rest) for child in called & classes.keys())

    loader = member(classes["KimiLinearModel"], "load_weights")
    rows = [row.elts for row in nodes(loader, ast.Tuple) if len(row.elts) == 3]
    fused = [(b.value, a.value) for a, b, _ in rows if isinstance(a, ast.Constant)]
    prefixes = ast.literal_eval(assigned(model, "orig_to_new_prefix")[0])
    rewrite = member(classes["KimiK3MTP"], "_rewrite_spec_layer_name")
    beside_block = ast.literal_eval(assigned(rewrite, "spec_layer_weight_names")[0])

    def loads(name):
        root = document["architectures"][0]
        for old, new in prefixes.items():
            name = new + name.removeprefix(old) if name.startswith(old) else name
        if draft := name.partition(f".layers.{config.layers}.")[2]:
            root = "KimiK3MultiTokenPredictorLayer"
            name = draft if draft.split(".")[0] in beside_block else f"mtp_block.{draft}"
        spellings = {name, *(name.replace(old, new) for old, new in fused)}
        return any(exists(root, [p for p in s.split(".") if not p.isdigit()]) for s in spellings)

    names = [name for file in folder.glob("*.safetensors") for name in safe_open(file, "pt").keys()]  # noqa: SIM118
    assert len(names) > 200 and [name for name in names if not loads(name)] == []
    assert not any(loads(name.replace("_proj", "_projection")) for name in names if "_proj" in name)


def test_vllm_expects_only_the_routed_experts_to_be_packed(release):
    """It rewrites the scheme for a model with vision; otherwise it goes by `ignore`."""
    _, config, document = release
    hooks = assigned(tree("vllm.model_executor.models.config"), "MODELS_CONFIG_MAP")[0]
    rewritten = document["architectures"][0] in {key.value for key in hooks.keys}
    assert rewritten == bool(config.vision)
    if not rewritten:
        ignored = [rule.removeprefix("re:") for rule in document["quantization_config"]["ignore"]]
        moe = member(tree(f"{K3_MODULES}.model"), "KimiMoE")
        for name in ("routed_expert_down_proj", "routed_expert_up_proj", "shared_experts"):
            assert "quant_config=quant_config" in ast.unparse(assigned(moe, f"self.{name}")[0])
            assert any(
                re.match(rule, f"model.layers.1.block_sparse_moe.{name}") for rule in ignored
            )


@pytest.mark.parametrize("release", [VISION], indirect=True)
def test_vllms_own_processor_cuts_pictures_as_training_did(release, monkeypatch):
    """It really runs, with Python's loops in place of Numba's."""
    pytest.importorskip("transformers")
    stand_ins = {
        "numba": {"njit": lambda **_: lambda function: function, "prange": range},
        "pybase64": {},
        "vllm.multimodal.image": {"open_image": Image.open},
        "vllm.utils.import_utils": {"is_numba_available": lambda: True},
        "vllm.utils.jit_monitor": {"numba_workqueue_threading_layer": contextlib.nullcontext},
    }
    text = source("vllm.transformers_utils.processors.kimi_k25_vision_fused")
    importlib.import_module("transformers.image_processing_utils")
    for name, members in stand_ins.items():
        monkeypatch.setitem(sys.modules, name, types.SimpleNamespace(**members))
    exec(text, module := {"__name__": "processor"})
    processor = module["KimiK25FusedVisionProcessor"].from_pretrained(release[0])
    for shape in [(8, 8, 3), (30, 61, 4)]:
        frame = np.random.default_rng(0).integers(0, 256, shape, np.uint8)
        theirs = processor.preprocess([{"type": "image", "image": Image.fromarray(frame)}], "np")
        pixels, grid = pictures.patchify(Picture(frame[None]))
        assert theirs["grid_thws"].tolist() == [list(grid)]
        np.testing.assert_allclose(theirs["pixel_values"], pixels, atol=1e-6)


def test_vllms_eagle3_has_a_place_for_each_tensor_and_reads_each_key(tmp_path):
    eagle.Eagle(eagle.EagleShape(128, 384, 100, (0, 1, 2), 2048)).save(tmp_path)
    config = json.loads((tmp_path / "eagle3/config.json").read_text())
    models = "vllm.model_executor.models"
    modules = [tree(f"{models}.{name}") for name in ("llama_eagle3", "llama")]
    registry = assigned(tree(f"{models}.registry"), "_SPECULATIVE_DECODING_MODELS")[0]
    assert ast.literal_eval(registry)[config["architectures"][0]][0] == "llama_eagle3"
    renames = ast.literal_eval(assigned(modules[0], "orig_to_new_substr")[0])
    stacks = ast.literal_eval(assigned(modules[0], "orig_to_new_stacked")[0])
    renames |= {old: new for old, (new, _) in stacks.items()}
    places = {target for module in modules for target, _ in assignments(module)}
    names = set(safe_open(tmp_path / "eagle3/model.safetensors", "pt").keys())
    loader = member(member(modules[0], "Eagle3LlamaForCausalLM"), "load_weights")
    assert names & {node.value for node in nodes(loader, ast.Constant)} == {"d2t", "t2d"}
    for name in names - {"d2t", "t2d"}:
        for old, new in renames.items():
            name = name.replace(old, new)
        parts = [part for part in name.split(".")[:-1] if not part.isdigit()]
        assert {f"self.{part}" for part in parts} <= places, name
    readers = [f"{models}.llama_eagle3", "vllm.v1.worker.gpu.spec_decode.eagle.eagle3_utils"]
    own = config.keys() - vars(importlib.import_module("transformers").LlamaConfig()).keys()
    own -= {"k3_format", "model_type"}
    assert len(own) == 3 and all(f'"{key}"' in "".join(map(source, readers)) for key in own)
