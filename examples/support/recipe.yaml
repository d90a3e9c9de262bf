# Teaches a small published model to obey one rule in a reply to a customer. See docs/rl.md.
#   python examples/support/write_prompts.py && k3 run examples/support/recipe.yaml
name: support
base: HuggingFaceTB/SmolLM2-135M-Instruct
tasks:
  support: {prompts: prompts.jsonl, rewards: ["support_rewards:obeys"], max_tokens: 48}
rl: {steps: 40, problems: 8, samples: 8}
