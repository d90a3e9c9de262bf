# A K3 of about four billion parameters, from public data, on a node of eight 80 GB GPUs:
#
#   k3 run one-node --site node
#
# It has been planned and never run, so its settings are starting points. It needs the extras `data`,
# `eval` and `gpu`, and ends with the scores that nanochat reports: see docs/evaluation.md.
extends: one-gpu
name: one-node

model:
  vocab_size: 65536
  width: 2048
  layers: 24
  dense_hidden: 9216
  kda: {heads: 16}
  mla: {heads: 16, q_rank: 1024}
  moe: {experts: 64, chosen: 6, hidden: 768, latent: 768}
  vision: {layers: 12, width: 768, heads: 8, qkv_width: 1024, hidden: 3072, positions: [64, 64]}

data:
  text: null
  sources:
    - {path: "hf://datasets/HuggingFaceFW/fineweb-edu/sample/100BT", domain: web}
    - {path: "hf://datasets/HuggingFaceTB/finemath/finemath-4plus", domain: math}
    - {path: "hf://datasets/codeparrot/codeparrot-clean/file-*.json.gz", domain: code}
  evaluation_sets:
    - hf://datasets/allenai/ai2_arc/ARC-Easy/test-00000-of-00001.parquet
    - hf://datasets/allenai/ai2_arc/ARC-Challenge/test-00000-of-00001.parquet
    - hf://datasets/cais/mmlu/all/test-00000-of-00001.parquet
    - &gsm8k hf://datasets/openai/gsm8k/main/test-00000-of-00001.parquet
    - &humaneval hf://datasets/openai/openai_humaneval/openai_humaneval/test-00000-of-00001.parquet
  held_out: 0.0002

pretrain:
  phases:
    - {context: 4096, steps: 42000}
    - {context: 16384, steps: 4000}
    - {context: 32768, steps: 1500}
    - {context: 65536, steps: 500}
  batch_tokens: 2097152
  batch_pictures: 128
  optimizer: {lr: 8e-4}

tasks:
  general:
    envs:
      - name: mathematics
        file: hf://datasets/openai/gsm8k/main/train-00000-of-00001.parquet
        weight: 4
      - name: knowledge
        file: hf://datasets/cais/mmlu/all/auxiliary_train-00000-of-00001.parquet
        weight: 4
      - {name: mathematics, level: 2}
      - {name: digits}
    max_tokens: 4096
  agent:
    envs: [{name: assistant}, {name: assistant, level: 2}, {name: search}]
    max_tokens: 8192
  coding:
    envs:
      - {name: functions, file: "hf://datasets/google-research-datasets/mbpp/full/*.parquet"}
      - {name: functions}
      - {name: repair, level: 2}
    max_tokens: 4096

sft:
  steps: 2000
  conversations: {general: 32, agent: 16, coding: 16}
  files:
    - {path: "hf://datasets/HuggingFaceTB/smol-smoltalk/data/train-*.parquet", per_step: 192}
  optimizer: {lr: 8e-5}

budgets: {problems: 32768}

rl:
  problems: 128
  optimizer: {lr: 3e-6}

distill:
  problems: {low: 32, high: 32, max: 64}
  optimizer: {lr: 1e-5}

draft:
  steps: 4000
  episodes: 65536
  optimizer: {lr: 3e-4}

evaluate:
  needle: {lines: [256, 1024, 3072], depths: 11}
  # As in nanochat: conversations with no examples, and of a question's letters the likeliest.
  # The questions are worded as the `knowledge` environment words them.
  benchmarks:
    arc-easy:
      task: arc_easy
      chat: true
      chance: 0.25
      options: &arc
        doc_to_text: |-
          {{question}}
          {% for text in choices.text %}{{"ABCDE"[loop.index0]}}. {{text}}
          {% endfor %}Answer with the letter.

          End your reply with one line, "Answer: " and the answer alone.
        doc_to_choice: '{{["A", "B", "C", "D", "E"][:choices.text|length]}}'
        gen_prefix: "Answer:"
    arc-challenge: {task: arc_challenge, chat: true, chance: 0.25, options: *arc}
    mmlu:
      task: mmlu
      chat: true
      chance: 0.25
      options:
        description: ""
        doc_to_text: |-
          {{question.strip()}}
          {% for text in choices %}{{"ABCD"[loop.index0]}}. {{text}}
          {% endfor %}Answer with the letter.

          End your reply with one line, "Answer: " and the answer alone.
        gen_prefix: "Answer:"
    gsm8k: {env: {name: mathematics, file: *gsm8k}, max_tokens: 4096, chance: 0}
    humaneval: {env: {name: functions, file: *humaneval}, max_tokens: 4096, chance: 0}
  gates:
    # The ChatCORE of nanochat's four-hour run, after SFT.
    - {score: benchmarks, at_least: 0.0884, confident: true}
    - {score: needle/1024, at_least: 0.5}
