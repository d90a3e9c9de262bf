# This machine's eight H100s:
#
#   k3 run one-node --site node
#
# It has been planned and never run. For other GPUs, change `hardware` and ask `k3 plan` for a mesh.
extends: gpu

compute:
  parallel: {expert: 8, recompute: true}
  # With the default, an eighth of the GPU, `one-node`'s evaluation would not fit.
  engine: {prefix_cache_mb: 4096}

hardware: {memory: 79Gi, tflops: 989, memory_gb_per_second: 3000, link_gb_per_second: 360}
