"""How ranks share the work."""

from k3.parallel.mesh import Mesh

__all__ = ["Mesh"]
