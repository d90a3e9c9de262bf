# K3 against a K2-style baseline over a 36-fold range of compute.
name: ladder
recipe: {extends: pico}
until: pretrain-1
lr: [1e-2, 2e-2]

rungs:
  - {flops: 1e10, recipe: {model: {layers: 2, block_size: 1, width: 32}}}
  - {flops: 2.4e10, recipe: {model: {layers: 2, block_size: 1}}}
  - {flops: 5.5e10, recipe: {model: {layers: 3}}}
  - {flops: 1.2e11}
  - {flops: 3.6e11, recipe: {model: {layers: 6}}}

arms:
  k3: {}
  k2:
    recipe:
      model:
        mla_every: 1
        mla: {rope_base: 10000, output_gate: false}
        block_size: null
        moe: {latent: null, experts: 8, chosen: 2, shared: 1}
        situ: null
      pretrain: {balance: sign, balance_rate: 1e-2, optimizer: {per_head: false}}
