"""Plays episodes to their end under one model, for measuring it or for learning from it later."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby

from k3.chat import ChatFormat
from k3.config.rl import RolloutsConfig
from k3.config.sandbox import SandboxConfig
from k3.envs import InfrastructureError
from k3.infer import Engine
from k3.parallel.mesh import Group
from k3.records.trajectory import Trajectory
from k3.rl.episode import Assignment, Episode
from k3.rl.hosts import open_hosts
from k3.rl.judges import Judge, score
from k3.rl.scheduler import Scheduler
from k3.seeds import derive

__all__ = ["Assignment", "Player"]

ATTEMPTS = 3


@dataclass(frozen=True)
class Player:
    engine: Engine
    chat: ChatFormat
    sandbox: SandboxConfig | None = None
    judge: Judge | None = None
    """Without one, a verifier's part counts for the whole, and what has none scores 0."""
    ranks: Group = Group()  # noqa: RUF009
    """Those that call `play` together. Each plays a share of the episodes, and gets them all."""

    def play(
        self, assignments: Sequence[Assignment], seed: int, temperature: float = 1.0
    ) -> list[Trajectory]:
        """Each has a true reward: if an episode fails however often it is played, this raises."""
        shares = self.ranks.gather(
            [e.trajectory for e in self.episodes(assignments, seed, temperature)]
        )
        trajectories = [trajectory for share in shares for trajectory in share]
        for assignment, trajectory in zip(assignments, trajectories, strict=True):
            if trajectory.failure:
                raise InfrastructureError(
                    f"an episode of {assignment.problem.source.name} failed {ATTEMPTS} times: "
                    f"{trajectory.failure}"
                )
        return trajectories

    def episodes(
        self, assignments: Sequence[Assignment], seed: int, temperature: float = 1.0
    ) -> list[Episode]:
        """An episode that fails is played again, and stays masked if it keeps failing."""
        own = self.ranks.share(len(assignments))
        episodes = [Episode(assignments[index], derive(seed, index)) for index in own]
        self._finish(episodes, temperature)
        for _ in range(ATTEMPTS - 1):
            # On the same seed, so that a failure does not change what is sampled.
            again = {e: Episode(e.assignment, e.seed) for e in episodes if e.trajectory.failure}
            self._finish(list(again.values()), temperature)
            episodes = [again.get(episode, episode) for episode in episodes]
        return episodes

    def _finish(self, episodes: list[Episode], temperature: float) -> None:
        if not episodes:
            return
        groups = [list(group) for _, group in groupby(episodes, lambda e: id(e.assignment.problem))]
        with open_hosts(self.sandbox) as hosts:
            passes = RolloutsConfig().tool_passes
            scheduler = Scheduler(self.engine, self.chat, hosts, temperature, passes)
            for _ in scheduler.play(groups):
                pass
        judged = [episode for episode in episodes if episode.work]
        if self.judge:
            marks = score(self.judge, [episode.work for episode in judged if episode.work])
            for episode, mark in zip(judged, marks, strict=True):
                episode.credit(mark)
        else:
            for episode in judged:
                if episode.work and episode.work.share < 1:
                    episode.credit_unjudged()
