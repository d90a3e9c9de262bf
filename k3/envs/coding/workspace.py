"""A folder that the model works on with tools, and that a verifier reads at the end."""

from abc import abstractmethod
from collections.abc import Mapping

from k3.envs.env import Content
from k3.envs.toolbox import ToolEnv, ToolError, tool
from k3.envs.turns import call, say
from k3.errors import UserError
from k3.records.message import Message
from k3.sandbox import open_sandbox, require_isolation

OUTPUT_CHARACTERS = 12_000


class Workspace(ToolEnv):
    @abstractmethod
    def files(self, problem: Content) -> Mapping[str, str | bytes]:
        """What the folder holds at first."""

    def start(self, problem: Content) -> list[Message]:
        for path, content in self.files(problem).items():
            self.sandbox.write(path, content)
        return super().start(problem)

    @tool
    def shell(self, command: str) -> str:
        """Runs a command in the working folder. Files last between commands; processes do not."""
        return self.sandbox.shell(command).report(OUTPUT_CHARACTERS)

    @tool
    def write(self, path: str, content: str) -> str:
        """Creates or replaces a file."""
        try:
            self.sandbox.write(path.removeprefix("./"), content)
        except ValueError as error:
            raise ToolError(str(error)) from error
        return "ok"

    @tool
    def edit(self, path: str, old: str, new: str) -> str:
        """Replaces text that occurs exactly once in a file."""
        content = self.sandbox.files.get(path.removeprefix("./"))
        if content is None:
            raise ToolError(f"there is no file {path!r}")
        text = content.decode(errors="replace")
        if (count := text.count(old)) != 1:
            raise ToolError(f"that text occurs {count} times")
        return self.write(path, text.replace(old, new))

    def require_in_sandbox(self, name: str, trial: str, lacking: str) -> None:
        """It is the sandbox that must have a program, and that may be on another machine."""
        require_isolation(self.sandbox_config, name)
        if not open_sandbox(self.sandbox_config).shell(trial).succeeded:
            raise UserError(f"{name} needs {lacking} in the sandbox")


def writing(files: Mapping[str, str]) -> list[Message]:
    """The turns that write these files and stop."""
    return [*(call("write", path=path, content=text) for path, text in files.items()), say("Done.")]
