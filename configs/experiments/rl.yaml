# RL against more SFT, from the same model and for the same FLOPs.
name: rl
recipe: {extends: pico-drilled}
seeds_from: rl-general-max

arms:
  rl: {until: rl-agent-max, lr: [5e-4, 1.5e-3]}
  more-sft: {until: more-sft, lr: [5e-4, 1.5e-3]}
