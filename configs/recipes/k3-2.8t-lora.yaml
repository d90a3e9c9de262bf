# K3's post-training on the released weights: adapters beside experts that stay frozen in MXFP4.
#
# It has been planned (`k3 plan k3-2.8t-lora`, which needs no weights) and never run. It has the
# stages of `k3-2.8t`, with episodes and batches for 128 H100s. Every number is our own guess.
extends: k3-2.8t
name: k3-2.8t-lora
base: moonshotai/Kimi-K3

tasks:
  general: {max_tokens: 8192}
  agent: {max_tokens: 16384}
  coding: {max_tokens: 16384}

qat: {activations: true}
quantize: true

sft:
  steps: 500
  conversations: {general: 48, agent: 32, coding: 48}
  lora: &lora {rank: 32, alpha: 32, targets: [attention, mlp], quantize_base: true}
  optimizer: {lr: 2e-4}
  validate_every: 500

budgets: {problems: 1024, samples: 4}

rl:
  problems: 128
  samples: 8
  lora: *lora
  optimizer: {lr: 1e-5}
  general: &ladder {max: {steps: 30}, high: {steps: 10}, low: {steps: 10}}
  agent: *ladder
  coding: *ladder

distill:
  steps: 40
  lora: *lora
  optimizer: {lr: 3e-5}

draft: {steps: 1000, episodes: 8192}
