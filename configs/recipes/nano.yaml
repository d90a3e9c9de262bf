# A K3 of 1.8 million parameters, through its whole life, in under 30 minutes on two cores.
name: nano

model:
  vocab_size: 2048
  width: 128
  layers: 4
  block_size: 2
  dense_hidden: 256
  kda: {heads: 4, head_dim: 32}
  mla: {heads: 4, q_rank: 64, kv_rank: 64, key_dim: 16, shared_key_dim: 16, value_dim: 32}
  moe: {experts: 16, chosen: 2, shared: 2, hidden: 64, latent: 64}
  vision: {layers: 1, width: 64, heads: 2, qkv_width: 64, hidden: 128, positions: [2, 2]}

data:
  text: python-stdlib  # or your own folder of text or JSONL
  held_out: 0.04
  drills: 600
  pictures: digits

pretrain:
  phases:
    - {context: 128, steps: 360, drill_tokens: 1280}
    - {context: 256, steps: 120, drill_tokens: 1280}
    - {context: 512, steps: 60, drill_tokens: 512}
    - {context: 1024, steps: 40, drill_tokens: 256}
  batch_tokens: 3072
  batch_pictures: 4
  balance_smoothing: 0.95
  optimizer: {lr: 6e-3}
  validation_tokens: 16384

tasks: &tasks
  general:
    envs: [{name: arithmetic, weight: 5}, {name: digits}]
    max_tokens: 64
  agent:
    envs: [{name: ledger}, {name: assistant}]
    max_tokens: 200
  coding:
    envs: [{name: linear-function}, {name: repair}]
    max_tokens: 96

chat: {bodies: short, samples: *tasks}

sft:
  steps: 760
  conversations: {general: 16, agent: 6, coding: 10}
  optimizer: {lr: 2.5e-3, final_lr: 0.02}
  validate_every: 190

# The longest of six samples is nearly always the long style, so a budget can tell styles apart.
budgets: {problems: 256, samples: 6, quantile: 1}

rl:
  # `max` soon writes only the long style, and would leave `high` and `low` nothing to choose from.
  start_from: sft
  problems: 32
  samples: 8
  policy: {updates: 4}
  # In so few steps, a momentum of 0.95 repeats the first batches' noise to the end. Above 2e-4,
  # `max` gains as much when sampled but loses greedy accuracy.
  optimizer: {lr: 5e-4, momentum: 0.5, final_lr: 0.03, weight_decay: 0}
  general:
    max: {budget: 2.0, steps: 24, lr: 1.5e-4}
    high: {budget: 0.85, steps: 10}
    low: {budget: 0.55, steps: 10}
  agent:
    max: {budget: 2.0, steps: 14, problems: 24, lr: 2e-4}
    high: {budget: 0.94, steps: 9, problems: 20, lr: 3.5e-4}
    low: {budget: 0.85, steps: 9, problems: 20, lr: 4e-4}
  coding:
    max: {budget: 2.0, steps: 18, lr: 1.5e-4}
    high: {budget: 0.88, steps: 7, problems: 24}
    low: {budget: 0.69, steps: 8, problems: 20}

distill:
  steps: 50
  problems: {low: 8, high: 8, max: 32}
  policy: {updates: 4}
  optimizer: {lr: 4e-4, momentum: 0.5, final_lr: 0.02, weight_decay: 0}

draft:
  steps: 80
  episodes: 480
  batch_episodes: 6
  optimizer: {lr: 5e-3}

evaluate:
  problems: 400
  targets:
    - {score: pretrain/less_xz, below: 0}
    - {score: pretrain/dead_experts, at_most: 0}
    - {score: pretrain/busiest_expert, at_most: 1.5}
    - {score: sft/parsed, at_least: 0.95}
    # Enough for RL to find a signal, and room for it to gain.
    - {score: sft/success/*/max, at_least: 0.15, at_most: 0.8}
    - {score: rl-*/gain/success/*/max, at_least: 0.1}
    - {score: rl-*/gain/in_budget/*/*, above: 0}
    - {score: rl-*-high/tokens/*/high, above: rl-*-low/tokens/*/low}
    - {score: rl-*-max/tokens/*/max, at_least: rl-*-high/tokens/*/high}
    - {score: distill/kept, at_least: 0.8}
    - {score: tokens/*/high, above: tokens/*/low}
    - {score: tokens/*/max, at_least: tokens/*/high}
    - {score: vision/*/*/seen, at_least: 0.8}
    - {score: quantize/logit_change, at_most: 0}
    - {score: draft/tokens_per_pass, at_least: 2, above: draft/untuned}
    - {score: draft/unchanged, at_least: 1}
