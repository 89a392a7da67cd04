"""Text files as lines of hashed words."""

from __future__ import annotations

import functools
import os
import re
import stat
import sysconfig
import unicodedata
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

VOCABULARY = 1 << 16

# These bound the memory: a word takes two bytes, and one file's lines are embedded together.
MAX_FILES, MAX_BYTES = 50_000, 1 << 30
MAX_FILE_LINES, MAX_FILE_BYTES = 200_000, 16 << 20

_TOKEN = re.compile(r"[^\W_]+|\n")
_INSTALLED = {"__pycache__", "dist-packages", "node_modules", "site-packages"}
# Generated tables, copied fixtures and stubs would fill the list of pairs.
_LEAST_MODULE_BYTES = 2048
_NOT_LIBRARY = _INSTALLED | {"encodings", "idle_test", "lib2to3", "test", "tests"}

Skip = Callable[[Path, str], None]
"""Is told of a file or folder that is left out, and why."""


class Document(NamedTuple):
    path: Path
    words: NDArray[np.uint16]
    lengths: NDArray[np.int32]  # of the lines that have words


def standard_library() -> tuple[Path, list[Path]]:
    """Its folder and its modules."""
    root = Path(sysconfig.get_path("stdlib"))
    found: list[Path] = []
    for parent, folders, names in os.walk(root):
        folders[:] = set(folders) - _NOT_LIBRARY
        found += (Path(parent, name) for name in names if name.endswith(".py"))
    return root, sorted(path for path in found if path.stat().st_size >= _LEAST_MODULE_BYTES)


def find(root: Path, skip: Skip) -> list[Path]:
    """The files under `root` that are worth opening. Too many of them is a ValueError."""
    if not root.is_dir():
        raise ValueError(f"{root} {'is not a folder' if root.exists() else 'does not exist'}")
    found, total = [], 0
    for path in _walk(root, skip):
        try:
            status = path.stat()
        except OSError as error:
            skip(path, error.strerror or str(error))
            continue
        if not stat.S_ISREG(status.st_mode):  # opening a pipe would block
            skip(path, "not a regular file")
        elif status.st_size > MAX_FILE_BYTES:
            skip(path, f"larger than {MAX_FILE_BYTES >> 20} MiB")
        else:
            found.append(path)
            total += status.st_size
        if len(found) > MAX_FILES or total > MAX_BYTES:
            raise ValueError(
                f"{root} holds more than {MAX_FILES:,} files or {MAX_BYTES >> 20:,} MiB; "
                "name a smaller folder"
            )
    return sorted(found)


def _walk(root: Path, skip: Skip) -> Iterator[Path]:
    for parent, folders, names in os.walk(root, onerror=lambda e: skip(Path(e.filename), str(e))):
        wanted = []
        for path in sorted(Path(parent, name) for name in folders):
            if path.name.startswith("."):
                skip(path, "a hidden folder")
            elif path.name in _INSTALLED:
                skip(path, "a folder of installed or cached files")
            elif path.is_symlink():
                skip(path, "a link to a folder")
            else:
                wanted.append(path.name)
        folders[:] = wanted
        yield from (Path(parent, name) for name in sorted(names))


def read(path: Path, skip: Skip) -> Document | None:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        problem = "not UTF-8 text"
    except OSError as error:
        problem = error.strerror or str(error)
    else:
        if "\0" in text:
            problem = "not text: it holds NUL bytes"
        elif not len((document := _parse(path, text)).words):
            problem = "no words"
        elif len(document.lengths) > MAX_FILE_LINES:
            problem = f"more than {MAX_FILE_LINES:,} lines"
        else:
            return document
    skip(path, problem)
    return None


def _parse(path: Path, text: str) -> Document:
    tokens = _TOKEN.findall(unicodedata.normalize("NFKC", text).casefold() + "\n")
    ids = np.fromiter(map(_token_id, tokens), np.int32, len(tokens))
    lengths = np.diff(np.flatnonzero(ids < 0), prepend=-1) - 1
    return Document(path, ids[ids >= 0].astype(np.uint16), lengths[lengths > 0].astype(np.int32))


@functools.lru_cache(VOCABULARY)
def _token_id(token: str) -> int:
    """-1 ends a line. Unlike `hash`, CRC-32 is the same in every process."""
    return -1 if token == "\n" else zlib.crc32(token.encode()) % VOCABULARY
