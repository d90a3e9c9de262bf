"""Per-head Muon, QK-clip, Quantile Balancing and the schedule."""

from k3.optim.balance import QuantileBalancer, SignBalancer
from k3.optim.muon import Muon
from k3.optim.qk_clip import qk_clip
from k3.optim.schedule import learning_rate
from k3.optim.sharded import ShardedMuon

__all__ = ["Muon", "QuantileBalancer", "ShardedMuon", "SignBalancer", "learning_rate", "qk_clip"]
