"""What `k3.auto_classes` does to each module of `transformers`, once that is imported."""

from types import ModuleType
from typing import Any

from k3.checkpoint.description import REFUSAL


def claim_kimi_k3(auto: ModuleType) -> None:
    from k3.checkpoint.huggingface.config import K3Config

    if K3Config.model_type not in auto.CONFIG_MAPPING:
        auto.AutoConfig.register(K3Config.model_type, K3Config)


def share_kimi_linear(kimi_linear: ModuleType) -> None:
    """Diverts our text-only checkpoints alone; registering the model type would take them all."""
    native = kimi_linear.KimiLinearConfig.from_dict.__func__

    def from_dict(cls: type, /, options: dict[str, Any], **overrides: Any) -> Any:
        from k3.checkpoint.huggingface.config import K3TextConfig

        ours = options.get("experts_implementation") == REFUSAL
        return native(K3TextConfig if ours else cls, options, **overrides)

    kimi_linear.KimiLinearConfig.from_dict = classmethod(from_dict)
