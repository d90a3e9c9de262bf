"""Finished artifacts, each at its address `<stage>/<key>`."""

from collections.abc import Iterable
from pathlib import Path

from pydantic import ValidationError

from k3.artifacts.digest import digest, file_digests, files_in
from k3.artifacts.volume import PARTIAL, Volume
from k3.errors import UserError
from k3.records.manifest import Identity, Manifest
from k3.records.saved import Corrupt

MANIFEST = "manifest.json"


def key_of(identity: Identity, parents: dict[str, Manifest]) -> str:
    """Parents count by content, so an edit that changes no output reruns nothing downstream."""
    contents = {role: parent.files for role, parent in parents.items()}
    return digest([identity.settings, identity.source, contents])[:16]


def contents(folder: Path) -> dict[str, str]:
    return file_digests((name, path) for name, path in files_in(folder) if name != MANIFEST)


def parse_manifest(raw: bytes, folder: str) -> Manifest:
    try:
        return Manifest.model_validate_json(raw)
    except ValidationError as error:
        newer = error.errors()[0]["loc"] == ("version",)
        cause = "has a format version that this k3 does not read" if newer else "is damaged"
        raise UserError(
            f"{folder}/{MANIFEST} {cause}; delete its folder to run the stage again"
        ) from error


class Store:
    def __init__(self, url: str) -> None:
        self.volume = Volume(url)

    def find(self, address: str) -> Manifest | None:
        raw = self.volume.read(f"{address}/{MANIFEST}")
        return None if raw is None else parse_manifest(raw, self.volume.url(address))

    def get(self, address: str) -> Manifest:
        if manifest := self.find(address):
            return manifest
        raise UserError(f"{self.volume.url(address)} is no longer in the store")

    def fetch(self, manifest: Manifest) -> Path:
        """A local folder whose files are proven to be the ones that the manifest lists."""
        volume = self.volume
        try:
            folder = volume.get(manifest.address, manifest.files)
        except Corrupt as error:
            place = volume.url(manifest.address)
            raise UserError(f"{error}; delete {place} to have it made again") from error
        if not volume.is_local:
            # The mirror may hold an artifact that was since deleted and made again.
            for name, file in files_in(folder):
                if name not in (*manifest.files, MANIFEST) and file.suffix != PARTIAL:
                    file.unlink(missing_ok=True)
            Volume(str(folder)).write(MANIFEST, manifest.model_dump_json(indent=2))
        return folder

    def publish(self, folder: Path, manifest: Manifest) -> None:
        """The manifest goes last, so a folder without one is unfinished."""
        # A stage that starts from a copy of its parent has the parent's manifest.
        (folder / MANIFEST).unlink(missing_ok=True)
        self.volume.remove(manifest.address)
        self.volume.put(folder, manifest.address)
        self.volume.write(f"{manifest.address}/{MANIFEST}", manifest.model_dump_json(indent=2))

    def ancestry(self, manifests: Iterable[Manifest]) -> tuple[Manifest, ...]:
        """These artifacts and all their ancestors that are still in the store, parents first."""
        seen: set[str] = set()
        ordered: list[Manifest] = []

        def visit(manifest: Manifest) -> None:
            seen.add(manifest.address)
            for address in manifest.parents.values():
                if address not in seen and (parent := self.find(address)):
                    visit(parent)
            # A stage that ran again with the same result is one ancestor, not two.
            if all((m.stage, m.files) != (manifest.stage, manifest.files) for m in ordered):
                ordered.append(manifest)

        for manifest in manifests:
            visit(manifest)
        return tuple(ordered)
