# MOPD against the mean of the nine specialists' weights. Each seed has specialists of its own.
name: distillation
recipe: {extends: pico-drilled}
seeds_from: rl-general-max

arms:
  mopd: {until: distill, lr: [5e-4, 1e-3]}
  average: {until: average}
  # Where the specialists start.
  neither: {until: sft}
