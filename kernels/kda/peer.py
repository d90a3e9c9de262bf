"""`fla-core`'s chunked KDA, which runs on a GPU only."""

from fla.ops.kda import chunk_kda
from torch import Tensor

from k3.kernels.kda.gate import DecayGate
from k3.kernels.transfer import upload


def kda_with_state(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    z: Tensor,
    beta: Tensor,
    gate: DecayGate,
    cu_seqlens: Tensor,
    start: Tensor | None,
) -> tuple[Tensor, Tensor]:
    o, end = chunk_kda(
        *(x[None] for x in (q, k, v, z, beta)),
        A_log=gate.log_rate,
        dt_bias=gate.bias,
        lower_bound=gate.bound,
        safe_gate=gate.bound is not None,
        use_gate_in_kernel=True,
        use_qk_l2norm_in_kernel=True,
        initial_state=start,
        output_final_state=True,
        cu_seqlens=upload(cu_seqlens, q.device),
        cu_seqlens_cpu=cu_seqlens,
    )
    return o[0], end
