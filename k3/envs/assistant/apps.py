"""The four apps. What has not arrived yet is hidden, and what the model does is dated."""

from k3.envs.env import Content
from k3.envs.toolbox import ToolEnv, ToolError, tool

DAYS = ("Monday", "Tuesday", "Wednesday", "Thursday", "Friday")


class Apps(ToolEnv):
    """`state` has `mail`, `chat`, `notes` and `courses`, today's `day`, and the model's `acts`."""

    @tool
    def inbox(self) -> str:
        """Lists today's mail."""
        return _lines([_header(m) for m in self._arrived("mail") if m["day"] == self.state["day"]])

    @tool
    def send(self, to: str, text: str) -> str:
        """Sends a chat message."""
        return self._act("chat", self._person(to), text)

    @tool
    def search_mail(self, words: str) -> str:
        """Lists the mail of any day that has all the words."""
        wanted = words.casefold().split()
        found = [
            m for m in self._arrived("mail") if all(w in _letter(m).casefold() for w in wanted)
        ]
        return _lines([_header(mail) for mail in found])

    @tool
    def read_mail(self, id: str) -> str:
        """Shows a mail, by an id such as m4."""
        return _letter(self._mail(id))

    @tool
    def reply_mail(self, id: str, text: str) -> str:
        """Answers a mail."""
        return self._act("mail", self._mail(id)["sender"], text)

    @tool
    def list_channels(self) -> str:
        """Lists the chat's channels, and how many posts each has today."""
        today = {post["channel"]: 0 for post in self._arrived("chat")}
        for post in self._arrived("chat"):
            today[post["channel"]] += post["day"] == self.state["day"]
        return _lines([f"{channel}: {count} new" for channel, count in sorted(today.items())])

    @tool
    def read_channel(self, channel: str) -> str:
        """Shows a channel's posts, the oldest first."""
        name = channel.strip().lstrip("#").casefold()
        posts = [post for post in self._arrived("chat") if post["channel"] == name]
        if not posts:
            raise ToolError("no such channel")
        return _lines([f"{DAYS[post['day']]}, {post['sender']}: {post['text']}" for post in posts])

    @tool
    def list_notes(self) -> str:
        """Lists the titles of the notes."""
        return _lines(sorted(self.state["notes"]))

    @tool
    def read_note(self, title: str) -> str:
        """Shows a note."""
        return str(self.state["notes"][self._title(title)])

    @tool
    def edit_note(self, title: str, old: str, new: str) -> str:
        """Replaces a piece of a note, which must occur in it exactly once."""
        title, notes = self._title(title), self.state["notes"]
        if (count := notes[title].count(old)) != 1:
            raise ToolError(f"the old text occurs {count} times")
        notes[title] = notes[title].replace(old, new)
        return "ok"

    @tool
    def read_courses(self) -> str:
        """Shows all courses' assignments and announcements, the oldest first."""
        posts = self._arrived("courses")
        return _lines([f"{DAYS[post['day']]}, {post['course']}: {post['text']}" for post in posts])

    @tool
    def submit(self, course: str, answer: str) -> str:
        """Hands in a course's open assignment. The last submission that is on time counts."""
        for post in self._arrived("courses"):
            if post["course"].casefold() == course.strip().casefold():
                return self._act("course", post["course"], answer)
        raise ToolError("no such course")

    def _arrived(self, app: str) -> list[Content]:
        return [item for item in self.state[app] if item["day"] <= self.state["day"]]

    def _act(self, app: str, to: str, text: str) -> str:
        self.state["acts"].append({"app": app, "to": to, "text": text, "day": self.state["day"]})
        return "ok"

    def _mail(self, id: str) -> Content:
        for mail in self._arrived("mail"):
            if mail["id"] == id.strip():
                return mail
        raise ToolError("no such mail")

    def _person(self, name: str) -> str:
        if (person := name.strip().lstrip("@").capitalize()) not in self.state["people"]:
            raise ToolError("no such person")
        return person

    def _title(self, title: str) -> str:
        for known in self.state["notes"]:
            if known.casefold() == title.strip().casefold():
                return str(known)
        raise ToolError("no such note")


def _lines(lines: list[str]) -> str:
    return "\n".join(lines) or "nothing"


def _header(mail: Content) -> str:
    return f"{mail['id']} {mail['sender']}: {mail['subject']}"


def _letter(mail: Content) -> str:
    sent = f"From: {mail['address']}\nDate: {DAYS[mail['day']]}"
    return f"{sent}\nSubject: {mail['subject']}\n\n{mail['body']}"
