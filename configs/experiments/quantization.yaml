# QAT against rounding afterwards, in a short SFT on one domain.
name: quantization
recipe:
  extends: pico-drilled
  sft: {steps: 120, conversations: {general: 12, agent: 0, coding: 0}}
until: sft
seeds_from: sft
lr: [6e-3, 1.2e-2]

arms:
  qat: {}
  rounded-afterwards: {recipe: {sft: {qat: false}}, rounded: true}
  never-rounded: {recipe: {sft: {qat: false}}}
