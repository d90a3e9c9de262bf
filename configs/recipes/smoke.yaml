# nano's graph in under three minutes. It shows that every stage runs, not that it learns.
extends: nano
name: smoke

model:
  vocab_size: 1024
  width: 64
  dense_hidden: 128
  kda: {heads: 2}
  mla: {heads: 2, q_rank: 32, kv_rank: 32}
  moe: {experts: 8, hidden: 32, latent: 32}

data: {max_bytes: 400000, drills: 20}

pretrain:
  phases:
    - {context: 32, steps: 20, drill_tokens: 128}
    - {context: 64, steps: 10}
    - {context: 128, steps: 5}
    - {context: 256, steps: 5}
  batch_tokens: 1024
  validation_tokens: 2048

sft:
  steps: 150
  conversations: {general: 4, agent: 2, coding: 3}
  optimizer: {lr: 8e-3}
  validate_every: 150
  validation_problems: 8

budgets: {problems: 12, samples: 2}

rl:
  problems: 4
  samples: 4
  policy: {updates: 2}
  general: &brief
    max: {steps: 2, problems: null}
    high: {steps: 2, problems: null}
    low: {steps: 2, problems: null}
  agent: *brief
  coding: *brief

distill: {steps: 3, problems: {low: 1, high: 1, max: 1}, policy: {updates: 2}}

draft: {steps: 8, episodes: 12, batch_episodes: 3, validation_problems: 3}

evaluate:
  problems: 12
  draft_problems: 3
  pass_at_k: {problems: 4, samples: 2}
  needle: {lines: [16], depths: 3, samples: 2}
