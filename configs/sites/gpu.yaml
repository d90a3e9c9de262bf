# One CUDA GPU in this machine. This site has not been run on a GPU yet.
extends: local

compute:
  device: cuda
  precision: bf16
  micro_batch_tokens: 16384
  max_sequences: 1024
  checkpoint_seconds: 300
