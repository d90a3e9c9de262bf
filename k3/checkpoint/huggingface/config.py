"""config.json as `transformers` holds it. The model itself reads the file, not these."""

# mypy: allow-untyped-calls

import importlib
from types import ModuleType
from typing import Any

from transformers import PreTrainedConfig

from k3.checkpoint.description import REFUSAL


class K3TextConfig(PreTrainedConfig):
    model_type = "kimi_linear"

    def __post_init__(self, **options: Any) -> None:
        options.pop("experts_implementation", None)
        super().__post_init__(**options)
        # Configs are registered in the midst of the library's own imports, too early for models.
        importlib.import_module("k3.checkpoint.huggingface.model")


class K3Config(PreTrainedConfig):
    model_type = "kimi_k3"
    sub_configs = {"text_config": K3TextConfig}

    def __post_init__(self, **options: Any) -> None:
        self.text_config = K3TextConfig(**options.pop("text_config", {}))
        super().__post_init__(**options)


# What `k3.auto_classes` does to each of two modules of `transformers`, once that is imported.


def claim_kimi_k3(auto: ModuleType) -> None:
    if K3Config.model_type not in auto.CONFIG_MAPPING:
        auto.AutoConfig.register(K3Config.model_type, K3Config)


def share_kimi_linear(kimi_linear: ModuleType) -> None:
    """Diverts our text-only checkpoints alone; registering the model type would take them all."""
    native = kimi_linear.KimiLinearConfig.from_dict.__func__

    def from_dict(cls: type, /, options: dict[str, Any], **overrides: Any) -> Any:
        ours = options.get("experts_implementation") == REFUSAL
        return native(K3TextConfig if ours else cls, options, **overrides)

    kimi_linear.KimiLinearConfig.from_dict = classmethod(from_dict)
