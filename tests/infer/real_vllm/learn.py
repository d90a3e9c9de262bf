"""RL through vLLM: SmolLM2 learns to begin a reply with the word that it is given."""

import json
import re
import sys
import tempfile
from itertools import product
from pathlib import Path

import k3

TOPICS = "parcel screen password refund coupon battery flight pizza invoice charger jacket printer"
WORDS = "Hello Thanks Sorry Dear Well Certainly Unfortunately Today Greetings Please Oh Yes"
REQUEST = 'Reply to a customer about their {} {}. Begin with "{}".'
SITE = {
    "compute": {
        "max_sequences": 32,
        "engine": {"name": "vllm", "kv_cache_mb": 256, "vllm": {"context": 128}},
    }
}


def begins(prompts, completions, word):
    """The word, and then at least four others that the request does not have."""
    rewards = []
    for prompt, completion, wanted in zip(prompts, completions, word, strict=True):
        asked, said = (re.findall(r"[a-z']+", text.lower()) for text in (prompt, completion))
        rewards.append(float(said[:1] == [wanted.lower()] and len(set(said) - set(asked)) >= 4))
    return rewards


def learn(folder: Path, steps: int, samples: int, until: str = "release"):
    prompts = folder / "prompts.jsonl"
    parts = product(("new", "old", "lost", "late"), TOPICS.split(), WORDS.split())
    rows = ({"prompt": REQUEST.format(*own), "word": own[-1]} for own in parts)
    prompts.write_text("\n".join(map(json.dumps, rows)))
    recipe = {
        "base": "HuggingFaceTB/SmolLM2-135M-Instruct",
        "tasks": {"reply": {"prompts": prompts, "rewards": [begins], "max_tokens": 8}},
        "rl": {"steps": steps, "problems": 4, "samples": samples, "validation_problems": 0},
        "evaluate": {"text_tokens": 256},
    }
    return k3.run(recipe, site=SITE, until=until)


if __name__ == "__main__":
    from tests.infer.real_vllm import learn as module  # Stages find a reward by its module.

    with tempfile.TemporaryDirectory() as scratch:
        run = module.learn(Path(scratch), steps=int(sys.argv[1]), samples=8)
    for name in ("rl-reply", "evaluate"):
        print(json.dumps(run.stages[name].metrics, indent=2))
