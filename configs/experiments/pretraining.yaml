# K3's ideas for pretraining, switched off one at a time and then all together.
name: pretraining
recipe: {extends: pico}
until: pretrain-1
flops: 1.2e11
lr: [1e-2, 2e-2]

arms:
  k3: {}
  # Without KDA nothing would tell positions apart, so MLA gets them from RoPE.
  no-kda:
    recipe: {model: {mla_every: 1, mla: {rope_base: 10000}}}
  no-attn-res:
    recipe: {model: {block_size: null}}
  # Half as many experts of twice the size keep both their parameters and their FLOPs.
  no-latent-moe:
    recipe: {model: {moe: {latent: null, experts: 8, chosen: 2}}}
  swiglu:
    recipe: {model: {situ: null}}
  sign-bias:
    recipe: {pretrain: {balance: sign, balance_rate: 1e-2}}
  balance-loss:
    recipe: {pretrain: {balance: loss, balance_rate: 1e-2}}
  whole-muon:
    recipe: {pretrain: {optimizer: {per_head: false}}}
  k2:
    recipe:
      model:
        mla_every: 1
        mla: {rope_base: 10000, output_gate: false}
        block_size: null
        moe: {latent: null, experts: 8, chosen: 2, shared: 1}
        situ: null
      pretrain: {balance: sign, balance_rate: 1e-2, optimizer: {per_head: false}}
