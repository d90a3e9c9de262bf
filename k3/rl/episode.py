"""One episode in play: what the engine wrote and the environment answered, turn by turn."""

from dataclasses import dataclass, field

from k3.chat import ChatFormat
from k3.chat.pictures import patchify
from k3.config.tasks import Effort
from k3.envs import Problem, Step, Task, Work
from k3.infer import Completion, Request
from k3.records.message import Message
from k3.records.trajectory import Segment, Trajectory
from k3.rl.hosts import Answer
from k3.seeds import derive


@dataclass(frozen=True)
class Assignment:
    task: Task
    problem: Problem
    effort: Effort


@dataclass(eq=False)
class Episode:
    assignment: Assignment
    seed: int
    """Also its key among the open episodes."""
    trajectory: Trajectory = field(default_factory=Trajectory)
    written: int = 0
    """Tokens sampled so far, in all turns."""
    in_turn: int = 0
    """Those of them that belong to a reply which a pause cut short."""
    work: Work | None = None
    """What it ended with, if that is for a judge to score."""
    done: bool = False

    @property
    def started(self) -> bool:
        return bool(self.trajectory.segments)

    @property
    def allowance(self) -> int:
        return self.assignment.task.config.max_tokens - self.written

    def request(self) -> Request:
        segments = self.trajectory.segments
        # The sampler's noise goes by position, and positions start again in each segment.
        seed = derive(self.seed, len(segments))
        return Request(segments[-1].tokens, self.allowance, segments[-1].pictures, seed)

    def take(self, completion: Completion, version: int) -> None:
        """Records a reply, or a part of one."""
        if not completion.tokens:
            return
        trajectory, log_probs = self.trajectory, completion.log_probs
        trajectory.segments[-1].add_sampled(completion.tokens, log_probs.tolist(), version)
        if completion.experts is not None:
            trajectory.segments[-1].add_experts(completion.experts)
        trajectory.passes += completion.passes
        # −log p of a sampled token is an unbiased estimate of the entropy where it was drawn.
        entropies = -log_probs if completion.entropies is None else completion.entropies
        trajectory.entropy += float(entropies.sum())
        self.written += len(completion.tokens)
        self.in_turn += len(completion.tokens)

    def reply(self, chat: ChatFormat) -> Message | None:
        """Ends the turn. None if it is malformed, which ends the episode."""
        trajectory, segment = self.trajectory, self.trajectory.segments[-1]
        reply = chat.parse(segment.tokens[len(segment.tokens) - self.in_turn :])
        general = self.assignment.task.domain == "general"
        trajectory.spent += reply.thinking_tokens if general else self.in_turn
        trajectory.parsed.append(reply.well_formed)
        segment.replies.append(len(segment.messages))
        segment.messages.append(reply.message)
        self.in_turn = 0
        return reply.message if reply.well_formed else None

    def hear(self, answer: Answer, chat: ChatFormat) -> None:
        step, segments = answer.step, self.trajectory.segments
        if not (step.messages and self.allowance):
            self.trajectory.reward, self.work, self.done = step.reward, step.judged, True
            return
        if step.fresh:
            segments.append(Segment(tools=answer.tools))
            rendered = chat.render(step.messages, tools=answer.tools, effort=self.assignment.effort)
        else:
            rendered = chat.continuation(segments[-1].messages[-1], step.messages)
        segments[-1].messages += step.messages
        segments[-1].add_given(rendered.tokens)
        segments[-1].pictures += map(patchify, rendered.pictures)

    def credit(self, mark: float | None) -> None:
        """Adds the judge's part to the reward. None says that the judge failed."""
        assert self.work
        if mark is None:
            self.mask("the judge gave no verdict")
        else:
            self.trajectory.reward += self.work.share * mark

    def credit_unjudged(self) -> None:
        self.trajectory.reward = Step(reward=self.trajectory.reward, judged=self.work).unjudged

    def mask(self, failure: str) -> None:
        self.trajectory.failure, self.trajectory.reward = failure, float("nan")
        self.work, self.done = None, True
