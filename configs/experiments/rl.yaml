# RL against more SFT, from the same model and for the same FLOPs.
name: rl
recipe: {extends: pico-drilled}
lr: [5e-4, 1e-3]
seeds_from: rl-general-max

arms:
  rl: {until: rl-general-max}
  more-sft: {until: more-sft}
  # Where both start.
  neither: {until: sft, lr: []}
