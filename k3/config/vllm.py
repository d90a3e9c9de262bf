"""A site's settings for vLLM, and the shapes that vLLM runs. This imports no torch."""

from pydantic import Field, PositiveInt

from k3.config.model import ModelConfig
from k3.config.section import Section

VERSION = "0.35.0"
"""The release whose source the adapter and these limits are tested against."""
MLA_SIZES = {"kv_rank": 512, "key_dim": 128, "shared_key_dim": 64, "value_dim": 128}
"""Its kernels for K3 are compiled for the official sizes alone."""
KDA_HEAD = 256


class VLLMConfig(Section):
    gpu_memory: float = Field(0.5, gt=0, le=1)
    """The share of each GPU that vLLM takes. In RL the trainer's weights need the rest."""
    tensor_parallel: PositiveInt = 1
    """GPUs that one engine spans."""
    context: PositiveInt = 40960
    """The most tokens in a prompt and its reply."""


def objections(model: ModelConfig, vllm: VLLMConfig) -> list[str]:
    """Why vLLM cannot run this shape: a sentence for each cause, which names the recipe's key."""
    found, mla, gpus = [], model.mla, vllm.tensor_parallel
    found += [f"{key} is set; vLLM runs only the official layers" for key in model.foreign_parts]
    if any(getattr(mla, key) != size for key, size in MLA_SIZES.items()):
        sizes = tuple(getattr(mla, key) for key in MLA_SIZES)
        found.append(
            f"model.mla's ({', '.join(MLA_SIZES)}) are {sizes}; "
            f"vLLM takes only {tuple(MLA_SIZES.values())}"
        )
    if model.kda.head_dim > KDA_HEAD:
        found.append(f"model.kda.head_dim is {model.kda.head_dim}; vLLM takes at most {KDA_HEAD}")
    if not model.moe.shared and model.dense_layers < model.layers:
        found.append("model.moe.shared is 0; vLLM always builds shared experts")
    split = {
        "mla.heads": mla.heads,
        "kda.heads": model.kda.heads,
        "dense_hidden": model.dense_hidden,
    }
    found += [
        f"model.{key} is {size}; vLLM cannot split that over {gpus} GPUs"
        for key, size in split.items()
        if size % gpus
    ]
    return found
