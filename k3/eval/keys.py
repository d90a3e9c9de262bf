"""The keys of the scores that a recipe will give, known before any model exists."""

from collections import Counter
from collections.abc import Iterator
from string import ascii_lowercase

from k3.config.evaluate import EvaluateConfig
from k3.config.recipe import Recipe
from k3.config.tasks import DOMAINS, EFFORTS, DomainConfig
from k3.envs.task import env_class

DRAFT_SPEED = "draft/tokens_per_pass"
QUANTIZATION_LOSS = "quantize/loss"
CENTRED_MEAN = "benchmarks"
BITS_PER_BYTE = "bits_per_byte"


def env_labels(config: DomainConfig) -> list[str]:
    """`mathematics`, `mathematics-3` at level 3, and `mathematics-b` for a second such entry."""
    labels, seen = [], Counter[str]()
    for source in config.envs:
        name = source.name.rpartition(":")[2] + (f"-{source.level}" if source.level > 1 else "")
        rounds, letter = divmod(seen[name], len(ascii_lowercase))
        labels.append(f"{name}-{ascii_lowercase[letter] * (rounds + 1)}" if seen[name] else name)
        seen[name] += 1
    return labels


def ks(samples: int) -> list[int]:
    return sorted({*(2**power for power in range(samples.bit_length())), samples})


def score_keys(recipe: Recipe) -> dict[str, bool]:
    """Each with whether it is a share, which cannot exceed 1."""
    config, texts = recipe.evaluate, {s.domain for s in recipe.data.named_sources.values()}
    shares = list(_needle(config))
    others = [DRAFT_SPEED, QUANTIZATION_LOSS, BITS_PER_BYTE]
    others += [f"{BITS_PER_BYTE}/{domain}" for domain in sorted(texts) if texts != {"general"}]
    for domain in DOMAINS:
        shares += _domain(domain, recipe.tasks.of(domain), config)
        others += [
            f"{kind}/{domain}/{e}" for kind in ("tokens", "tokens_per_success") for e in EFFORTS
        ]
    for name, benchmark in config.active_benchmarks.items():
        (others if benchmark.metric == BITS_PER_BYTE else shares).append(f"benchmark/{name}")
    if any(benchmark.chance is not None for benchmark in config.active_benchmarks.values()):
        shares.append(CENTRED_MEAN)
    return dict.fromkeys(shares, True) | dict.fromkeys(others, False)


def _domain(domain: str, task: DomainConfig, config: EvaluateConfig) -> Iterator[str]:
    yield from (f"success/{domain}/{effort}" for effort in (*EFFORTS, "greedy"))
    for label, source in zip(env_labels(task), task.envs, strict=True):
        if len(task.envs) > 1:
            yield from (f"success/{domain}/{label}/{effort}" for effort in EFFORTS)
        if env_class(source.name).needs_vision:
            yield from (f"vision/{domain}/{label}/{how}" for how in ("seen", "withheld"))
    if config.pass_at_k:
        yield from (f"pass@{k}/{domain}" for k in ks(config.pass_at_k.samples))


def _needle(config: EvaluateConfig) -> Iterator[str]:
    if config.needle:
        yield from ("needle", *(f"needle/{lines}" for lines in config.needle.lines))
