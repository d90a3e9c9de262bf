"""The bytes that the backward pass needs of each token, counted along the model's code."""

from k3.config.model import ModelConfig

FP32 = 4


def layer_bytes(config: ModelConfig, index: int, inner: int) -> int:
    """`inner` is the size of a number between products. The index after the last is the MTP's."""
    is_mtp = index == config.layers
    attention = _mla(config) if is_mtp or config.uses_mla(index) else _kda(config)
    mlp = _moe(config) if index >= config.dense_layers else 3 * config.dense_hidden
    # Each of the two modules keeps a running sum, the AttnRes mix, and that mix normalised.
    streams = 2 * (2 if is_mtp or config.block_size is None else 3)
    # The MTP layer also keeps its two inputs, alone and side by side, and its output.
    streams += 5 * is_mtp
    return FP32 * streams * config.width + inner * (attention + mlp)


def _kda(config: ModelConfig) -> int:
    """q, k and v before and after the convolution; both gates; the output and its norm."""
    kda = config.kda
    return 10 * kda.heads * kda.head_dim + kda.head_dim + 2 * kda.heads


def _mla(config: ModelConfig) -> int:
    """Both latents and their norms; q and k; v, the output, its gate and their product."""
    mla = config.mla
    latents = 2 * (mla.q_rank or 0) + 2 * mla.kv_rank
    values = (4 if mla.output_gate else 2) * mla.value_dim
    return latents + mla.heads * (2 * (mla.key_dim + mla.shared_key_dim) + values + 1)


def _moe(config: ModelConfig) -> int:
    """Scores; each pair's input, gate, up, hidden and output; the sum; the shared experts."""
    moe, latent = config.moe, config.moe.latent or config.width
    pairs = moe.chosen * (2 * latent + 3 * moe.hidden)
    return moe.experts + pairs + 2 * (moe.latent or 0) + 3 * moe.shared * moe.hidden
