"""A whole copy of a model that is spread over ranks, to sample from."""

import copy

import torch

from k3.model import K3
from k3.model.initialize import allocate
from k3.parallel.share import Share, is_routed


class Replica:
    def __init__(self, share: Share) -> None:
        self.share, self.model = share, copy.deepcopy(share.outline)
        allocate(self.model, share.device)
        self.model.requires_grad_(False)

    @torch.no_grad()
    def refresh(self) -> K3:
        """All ranks call this together."""
        share, mesh = self.share, self.share.mesh
        held = share.state_dict()
        for name, whole in self.model.state_dict().items():
            holder = share.stage_of(name) % mesh.pipeline.size
            if holder == mesh.pipeline.rank:
                own = held[name]
                whole.copy_(mesh.expert.stack(own).flatten(0, 1) if is_routed(name) else own)
            mesh.pipeline.broadcast(whole, holder)
        self.model.quantize(share.precision)
        return self.model
