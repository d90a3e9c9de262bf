# The smallest K3 that still has every text part, for experiments of many trials. One takes seconds.
extends: nano
name: pico

model:
  vocab_size: 768
  width: 64
  dense_hidden: 128
  kda: {heads: 2, head_dim: 32}
  mla: {heads: 2, q_rank: 32, kv_rank: 32}
  moe: {experts: 16, chosen: 4, shared: 2, hidden: 32, latent: 32}
  mtp: false
  vision: null

data: {max_bytes: 3_000_000, held_out: 0.1, drills: 200, pictures: null}

pretrain:
  # The experiments stop after the first phase, which has all of the cosine but three steps.
  phases:
    - {context: 128, steps: 140}
    - {context: 128, steps: 1}
    - {context: 128, steps: 1}
    - {context: 128, steps: 1}
  batch_tokens: 512
  batch_pictures: 0
  balance_smoothing: 0.8
  optimizer: {lr: 1e-2}
  validate_every: 10_000
  validation_tokens: 1024

# Short episodes matter more here than real domains, so `agent` has no tools.
tasks: &tasks
  general: {envs: [{name: arithmetic, options: {operations: 2}}], max_tokens: 40}
  agent: {envs: [{name: arithmetic}], max_tokens: 56}
  coding: {envs: [{name: linear-function}], max_tokens: 96}

chat: {samples: *tasks}

sft:
  steps: 700
  conversations: {general: 6, agent: 6, coding: 6}
  optimizer: {lr: 6e-3}
  validate_every: 10_000
  validation_problems: 8

budgets: {problems: 128, samples: 2}

rl:
  problems: 16
  optimizer: {lr: 1e-3}
  policy: {updates: 2}
  general: &ladder
    max: {budget: 2.0, steps: 8, problems: null, lr: null}
    high: {budget: 0.85, steps: 3, problems: null, lr: null}
    low: {budget: 0.6, steps: 3, problems: null, lr: null}
  agent: *ladder
  coding: *ladder

distill: {steps: 12, problems: {low: 4, high: 4, max: 16}, policy: {updates: 2}}
