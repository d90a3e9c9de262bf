"""A week as it is being written: what arrives, what is owed, and a plan that does it all."""

from dataclasses import dataclass, field
from random import Random
from typing import Any

from k3.envs.env import Content
from k3.envs.names import FIRST_NAMES

DOMAIN = "lab.example"
_TOPICS = "atlas basalt cobalt delta ember fjord garnet harbor indigo juniper krypton lumen"
_COURSES = "Optics Botany Acoustics Geology Genetics Rheology Ecology Metrology Robotics Hydrology"


@dataclass
class Week:
    """No person, topic or course is in two stories, so an act belongs to one duty at most."""

    rng: Random
    days: int
    tricky: bool
    """Facts are corrected and requests withdrawn, in other apps and on other days."""
    mail: list[Content] = field(default_factory=list)
    chat: list[Content] = field(default_factory=list)
    courses: list[Content] = field(default_factory=list)
    notes: dict[str, str] = field(default_factory=dict)
    duties: list[Content] = field(default_factory=list)
    plan: list[Content] = field(default_factory=list)
    secrets: list[Content] = field(default_factory=list)

    def __post_init__(self) -> None:
        pools = (FIRST_NAMES, _TOPICS.split(), _COURSES.split())
        self.people, self.topics, self.subjects = (self.rng.sample(p, len(p)) for p in pools)

    def day(self, first: int = 0, last: int | None = None) -> int:
        return self.rng.randint(first, self.days - 1 if last is None else last)

    def twist(self) -> bool:
        return self.tricky and self.rng.random() < 0.75

    def write(
        self, day: int, sender: str, subject: str, body: str, domain: str = DOMAIN
    ) -> Content:
        address = f"{sender.lower()}@{domain}"
        mail = {"day": day, "sender": sender, "address": address, "subject": subject, "body": body}
        self.mail.append(mail)
        return mail

    def post(self, day: int, channel: str, sender: str, text: str) -> None:
        self.chat.append({"day": day, "channel": channel, "sender": sender, "text": text})

    def announce(self, day: int, course: str, text: str) -> None:
        self.courses.append({"day": day, "course": course, "text": text})

    def note(self, title: str, *lines: str) -> None:
        self.notes[title] = "\n".join([*self.notes.get(title, "").splitlines(), *lines])

    def owe(self, app: str, to: str, answer: int, first: int, last: int | None = None) -> None:
        days = [first, first if last is None else last]
        self.duties.append({"app": app, "to": to, "answer": answer, "days": days})

    def do(self, day: int, tool: str, why: str = "", /, **arguments: Any) -> None:
        """A mail stands for its id, which it gets only when all have been written."""
        self.plan.append({"day": day, "tool": tool, "why": why, "arguments": arguments})

    def content(self) -> Content:
        self.rng.shuffle(self.mail)
        for items in (self.mail, self.chat, self.courses):
            items.sort(key=lambda item: item["day"])
        for number, mail in enumerate(self.mail, 1):
            mail["id"] = f"m{number}"
        for step in self.plan:
            if "id" in step["arguments"]:
                step["arguments"]["id"] = step["arguments"]["id"]["id"]
        parts = ("days", "mail", "chat", "courses", "notes", "duties", "plan", "secrets")
        return {"people": FIRST_NAMES, **{part: getattr(self, part) for part in parts}}
