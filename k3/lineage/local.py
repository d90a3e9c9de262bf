"""MLflow on this machine: its web interface, and its database after `K3_HOME` has moved."""

import os
import sqlite3
import sys
from contextlib import closing
from pathlib import Path
from typing import NoReturn

from k3.lineage.outbox import POINTER, StoredModel

SQLITE = "sqlite:///"
FILES = "mlflow-files"
"""The folder of MLflow's artifacts, beside its database."""

# MLflow stores absolute paths, and has no call that changes them.
_PATHS = {
    "experiments": ["artifact_location"],
    "runs": ["artifact_uri"],
    "logged_models": ["artifact_location"],
    "model_versions": ["source", "storage_location"],
    "model_version_tags": ["value"],
    "tags": ["value"],
}


def serve_ui(uri: str, port: int) -> NoReturn:
    """Becomes MLflow's server, on loopback only."""
    relocate(uri)
    command = [sys.executable, "-m", "mlflow", "server", "--backend-store-uri", uri]
    command += ["--host", "127.0.0.1", "--port", str(port), "--workers", "1"]
    os.execve(sys.executable, command, os.environ | {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"})


def relocate(uri: str) -> None:
    """Points a database that was moved or copied, with its files, at the folder that it is in."""
    database = Path(uri.removeprefix(SQLITE)).resolve()
    files = database.with_name(FILES)
    if not (uri.startswith(SQLITE) and files.is_dir() and os.access(database, os.W_OK)):
        return
    with closing(sqlite3.connect(database, timeout=60)) as connection, connection:
        if not connection.execute("SELECT 1 FROM sqlite_master WHERE name = 'runs'").fetchone():
            return
        known = connection.execute("SELECT artifact_location FROM experiments").fetchall()
        for old in {Path(path) for (path,) in known if path and Path(path).is_absolute()}:
            if old.name == FILES and old != files:
                _move(connection, old.parent, files.parent)


def _move(connection: sqlite3.Connection, old: Path, new: Path) -> None:
    """The pointers go first, so that a move which broke off is finished by the next."""
    folders = {
        f"{old / name}": f"{new / name}" for name in (FILES, "store") if (new / name).is_dir()
    }
    for pointer in new.glob(f"{FILES}/models/*/artifacts/{POINTER}"):
        stored = StoredModel.model_validate_json(pointer.read_bytes())
        if store := folders.get(stored.store.rstrip("/")):
            # Written anew, since a copy may share its files with the original through hard links.
            fresh = pointer.with_suffix(".new")
            fresh.write_text(stored.model_copy(update={"store": store}).model_dump_json(indent=2))
            fresh.replace(pointer)
    for before, after in folders.items():
        for table, columns in _PATHS.items():
            for column in columns:
                connection.execute(
                    f"UPDATE {table} SET {column} = ?2 || substr({column}, length(?1) + 1) "
                    f"WHERE instr({column} || '/', ?1 || '/') = 1",
                    (before, after),
                )
