"""Atomic file writes: after a crash or a full disk, a file has either its old or its new content."""

import os
import uuid
from pathlib import Path

from .errors import InputError


def write_atomically(path: Path, data: bytes | memoryview, durable: bool = True, is_only_writer: bool = True) -> None:
    """`durable` also calls fsync on the file and its directory, so that the content survives a power failure."""
    partial_path = path.with_name(f".{path.name}{'' if is_only_writer else uuid.uuid4().hex}.partial")
    try:
        with partial_path.open("wb") as file:
            file.write(data)
            file.flush()
            if durable:
                os.fsync(file.fileno())
        partial_path.replace(path)
    finally:
        partial_path.unlink(missing_ok=True)
    if durable:
        directory_descriptor = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(directory_descriptor)
        finally:
            os.close(directory_descriptor)


def remove_partial_files(directory: Path) -> None:
    """Delete the temporary files of killed writers. Only the sole writer of `directory` may call this."""
    for partial_path in directory.glob(".*.partial"):
        partial_path.unlink()


def write_output(path: Path, data: bytes | memoryview) -> None:
    """Write a command's --out file."""
    try:
        write_atomically(path, data)
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}. Choose another --out.") from None
