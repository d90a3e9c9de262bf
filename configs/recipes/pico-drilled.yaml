# pico for experiments after pretraining: a base model that has mostly seen arithmetic facts.
extends: pico
name: pico-drilled

pretrain:
  phases:
    - {context: 64, steps: 240, drill_tokens: 896}
    - {context: 128, steps: 10, drill_tokens: 896}
    - {context: 128, steps: 10, drill_tokens: 896}
    - {context: 128, steps: 10, drill_tokens: 896}
  batch_tokens: 128
