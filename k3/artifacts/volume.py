"""A folder on any fsspec file system. A local one is used in place; a remote one is mirrored."""

import shutil
import uuid
from pathlib import Path

import fsspec
from fsspec.implementations.local import LocalFileSystem

from k3.artifacts.digest import digest, files_in
from k3.config.site import home
from k3.errors import UserError


class Volume:
    def __init__(self, url: str) -> None:
        try:
            self.fs, root = fsspec.url_to_fs(url)
        except (ImportError, ValueError) as error:
            raise UserError(f"the store {url} cannot be opened: {error}") from error
        self._root: str = root.rstrip("/")
        self.is_local = isinstance(self.fs, LocalFileSystem)
        self._mirror = Path(root) if self.is_local else home() / "mirror" / digest(url)[:12]

    def path(self, name: str) -> str:
        return f"{self._root}/{name}"

    def url(self, name: str) -> str:
        return self.path(name) if self.is_local else self.fs.unstrip_protocol(self.path(name))

    def local(self, name: str) -> Path:
        return self._mirror / name

    def names(self, folder: str) -> list[str]:
        self.fs.invalidate_cache()
        try:
            paths = self.fs.ls(self.path(folder), detail=False)
        except FileNotFoundError:
            return []
        return sorted(path.rstrip("/").rpartition("/")[2] for path in paths)

    def read(self, name: str) -> bytes | None:
        try:
            return bytes(self.fs.cat_file(self.path(name)))
        except (FileNotFoundError, NotADirectoryError):
            return None

    def write(self, name: str, content: str) -> None:
        """A reader sees the old content or the new, never a part."""
        if self.is_local:
            partial = self.local(f"{name}.{uuid.uuid4().hex}.partial")
            partial.parent.mkdir(parents=True, exist_ok=True)
            partial.write_bytes(content.encode())
            partial.replace(self.local(name))
        else:
            self.fs.pipe_file(self.path(name), content.encode())

    def scratch(self, name: str) -> Path:
        """An empty local folder, from which `put` can move files without copying them."""
        folder = self.local(name)
        if folder.exists():
            shutil.rmtree(folder)
        folder.mkdir(parents=True)
        return folder

    def put(self, folder: Path, name: str) -> None:
        self.remove(name)
        if not self.is_local:
            for relative, file in files_in(folder):
                self.fs.put_file(str(file), self.path(f"{name}/{relative}"))
        self.local(name).parent.mkdir(parents=True, exist_ok=True)
        folder.rename(self.local(name))

    def get(self, name: str) -> Path:
        if not self.is_local and not self.local(name).exists():
            partial = self.scratch(f"{name}.{uuid.uuid4().hex}.partial")
            for path in self.fs.find(self.path(name)):
                file = partial / path.removeprefix(self.path(name) + "/")
                file.parent.mkdir(parents=True, exist_ok=True)
                self.fs.get_file(path, str(file))
            partial.rename(self.local(name))
        return self.local(name)

    def remove(self, name: str) -> None:
        self.fs.invalidate_cache()
        if self.fs.exists(self.path(name)):
            self.fs.rm(self.path(name), recursive=True)
        if self.local(name).is_dir():
            shutil.rmtree(self.local(name))
