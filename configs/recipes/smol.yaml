# K3's post-training for a published model: SmolLM2 learns to follow rules and call functions.
name: smol
base: HuggingFaceTB/SmolLM2-135M-Instruct

tasks:
  instructions:
    envs:
      - {name: instructions, level: 1}
      - {name: instructions, level: 2}
    max_tokens: 64
  functions:
    envs: [{name: function_calls, level: 2}]
    max_tokens: 88

sft:
  steps: 90
  conversations: {instructions: 5, functions: 3}
  optimizer: {lr: 3.0e-4}
  replay: &replay {passages: 64, context: 64, per_step: 1}
  validation_problems: 24

rl:
  optimizer: {lr: 6.0e-5}
  samples: 6
  instructions: {steps: 20}
  functions: {steps: 14}
  problems: 8
  replay: *replay
  validate_every: 20
  validation_problems: 32

distill:
  steps: 24
  problems: 5
  top_k: 16
  optimizer: {lr: 6.0e-5}
  replay: *replay
  validate_every: 24
  validation_problems: 0

quantize: true
draft: true

evaluate:
  problems: 100
  draft_problems: 16
  text_tokens: 4096
  targets:
    - {score: rl-*/gain/success/*/greedy, at_least: 0.1}
    - {score: distill/kept/*, at_least: 0.8}
    - {score: gain/repeats, at_most: 0.02}
    - {score: gain/text_loss, at_most: 0.05}
    - {score: quantize/kl_ratio, at_most: 0.5}
    - {score: draft/tokens_per_pass, at_least: 1.8}
