# A K3 of about a billion parameters, for one GPU of 80 GB:
#
#   k3 run one-gpu --site gpu --set data.text=/path/to/corpus
#
# It has never been run, so its settings are starting points. Pretraining reads 5 billion tokens,
# and repeats a smaller corpus; the data stages need about four times the corpus in memory.
# Heads and latents have the released model's sizes, which serving kernels are built for.
# The environments are nano's; a model of this size needs harder ones.
extends: nano
name: one-gpu

model:
  vocab_size: 32768
  width: 1024
  layers: 16
  block_size: 4
  dense_hidden: 4096
  kda: {heads: 8, head_dim: 128}
  mla: {heads: 8, q_rank: 512, kv_rank: 512, key_dim: 128, shared_key_dim: 64, value_dim: 128}
  moe: {experts: 64, chosen: 4, shared: 2, hidden: 512, latent: 512}
  vision: {layers: 6, width: 512, heads: 4, qkv_width: 512, hidden: 2048, positions: [32, 32]}

data: {held_out: 0.002, drills: 0}

chat: {bodies: official}

pretrain:
  phases:
    - {context: 2048, steps: 16000}
    - {context: 4096, steps: 2000}
    - {context: 8192, steps: 1500}
    - {context: 16384, steps: 500}
  batch_tokens: 262144
  batch_pictures: 32
  balance_smoothing: 0
  optimizer: {lr: 1.5e-3}
  validate_every: 500
  validation_tokens: 1048576

tasks:
  general: {max_tokens: 1024}
  agent: {max_tokens: 2048}
  coding: {max_tokens: 1024}

sft:
  steps: 1000
  conversations: {general: 48, agent: 32, coding: 48}
  optimizer: {lr: 2e-4}

budgets: {problems: 8192, samples: 8, quantile: 0.75}

rl:
  start_from: previous
  problems: 64
  samples: 8
  optimizer: {lr: 1e-5, momentum: 0.95}
  general:
    max: {budget: 4.0, steps: 300, problems: null, lr: null}
    high: {budget: 1.5, steps: 100, problems: null, lr: null}
    low: {budget: 0.75, steps: 100, problems: null, lr: null}
  agent:
    max: {budget: 4.0, steps: 300, problems: null, lr: null}
    high: {budget: 1.5, steps: 100, problems: null, lr: null}
    low: {budget: 0.9, steps: 100, problems: null, lr: null}
  coding:
    max: {budget: 4.0, steps: 300, problems: null, lr: null}
    high: {budget: 1.5, steps: 100, problems: null, lr: null}
    low: {budget: 0.75, steps: 100, problems: null, lr: null}

distill:
  steps: 400
  problems: {low: 16, high: 16, max: 32}
  optimizer: {lr: 3e-5, momentum: 0.95}

draft:
  steps: 2000
  episodes: 16384
  batch_episodes: 32
  optimizer: {lr: 5e-4}

evaluate:
  problems: 1000
  pass_at_k: {problems: 200, samples: 16}
  needle: {lines: [64, 256, 768], samples: 16}
