# A K3 of about ten billion parameters, sized for a node of eight 80 GB GPUs.
#
# It has never been run, so its settings are starting points. Pretraining reads 100 billion tokens:
# point data.text at a corpus of that size. Weights, gradients and momentum exceed one GPU, so
# training needs them sharded over the node.
extends: one-gpu
name: one-node

model:
  vocab_size: 65536
  width: 2048
  layers: 24
  dense_hidden: 9216
  kda: {heads: 16}
  mla: {heads: 16, q_rank: 1024}
  moe: {experts: 128, chosen: 8, hidden: 1024, latent: 1024}
  vision: {layers: 12, width: 768, heads: 8, qkv_width: 1024, hidden: 3072, positions: [64, 64]}

data: {held_out: 0.0002}

pretrain:
  phases:
    - {context: 4096, steps: 42000}
    - {context: 16384, steps: 4000}
    - {context: 32768, steps: 1500}
    - {context: 65536, steps: 500}
  batch_tokens: 2097152
  batch_pictures: 128
  optimizer: {lr: 8e-4}

tasks:
  general: {max_tokens: 4096}
  agent: {max_tokens: 8192}
  coding: {max_tokens: 4096}

sft:
  steps: 2000
  conversations: {general: 96, agent: 64, coding: 96}
  optimizer: {lr: 8e-5}

budgets: {problems: 32768}

rl:
  problems: 128
  optimizer: {lr: 3e-6}

distill:
  problems: {low: 32, high: 32, max: 64}
  optimizer: {lr: 1e-5}

draft:
  steps: 4000
  episodes: 65536
  optimizer: {lr: 3e-4}
