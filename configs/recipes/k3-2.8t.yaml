# Kimi K3 at full size: the released shape, and the MTP layer that the release leaves out.
#
# It has been planned (`k3 plan k3-2.8t`) and never run. The shape and the four context lengths are
# Moonshot's; step counts, batch sizes, learning rates and budgets are our own guesses.
extends: one-node
name: k3-2.8t

model:
  vocab_size: 163840
  width: 7168
  layers: 93
  block_size: 12
  dense_hidden: 33792
  kda: {heads: 96, head_dim: 128}
  mla: {heads: 96, q_rank: 1536, kv_rank: 512, key_dim: 128, shared_key_dim: 64, value_dim: 128}
  moe: {experts: 896, chosen: 16, shared: 2, hidden: 3072, latent: 3584}
  vision: {layers: 27, width: 1024, heads: 12, qkv_width: 1536, hidden: 4096, positions: [64, 64]}

data: {held_out: 0.00001}

pretrain:
  phases:
    - {context: 8192, steps: 260000}
    - {context: 65536, steps: 30000}
    - {context: 262144, steps: 8000}
    - {context: 1048576, steps: 2000}
  batch_tokens: 67108864
  batch_pictures: 4096
  optimizer: {lr: 2e-4}
  validation_tokens: 16777216

tasks:
  general: {max_tokens: 65536}
  agent: {max_tokens: 131072}
  coding: {max_tokens: 131072}

sft:
  steps: 4000
  conversations: {general: 384, agent: 256, coding: 384}
  optimizer: {lr: 2e-5}

budgets: {problems: 262144}

rl:
  problems: 512
  samples: 16
  optimizer: {lr: 1e-6}

distill:
  problems: {low: 128, high: 128, max: 256}
  optimizer: {lr: 3e-6}

draft:
  steps: 10000
  episodes: 524288
  batch_episodes: 128
  optimizer: {lr: 1e-4}
