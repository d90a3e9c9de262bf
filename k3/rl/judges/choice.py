"""Opens the judge that a recipe chose."""

from pathlib import Path

from k3.config.compute import Compute
from k3.config.judge import JudgeConfig
from k3.language import open_language_model
from k3.rl.judges.generative import GenerativeJudge
from k3.rl.judges.judge import Judge


def open_judge(config: JudgeConfig | None, compute: Compute, trained: Path | None) -> Judge | None:
    """`trained` is the artifact of the stage `reward-model`, where the recipe has that."""
    if config is None:
        return None
    if config.generative:
        return GenerativeJudge(
            open_language_model(config.generative), config.generative.concurrency
        )
    from k3.rl.judges.reward_model import RewardModel

    assert trained
    return RewardModel.load(trained, compute)
