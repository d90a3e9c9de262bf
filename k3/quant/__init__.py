"""The bytes of the OCP Microscaling formats."""

from k3.quant.mx import pack_mxfp4, pack_mxfp8, unpack_mxfp4, unpack_mxfp8

__all__ = ["pack_mxfp4", "pack_mxfp8", "unpack_mxfp4", "unpack_mxfp8"]
