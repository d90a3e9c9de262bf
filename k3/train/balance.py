"""The balancers, under the name by which stages import them."""

from k3.model.balance import QuantileBalancer, SignBalancer, qk_clip

__all__ = ["QuantileBalancer", "SignBalancer", "qk_clip"]
