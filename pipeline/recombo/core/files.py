"""Writing files so that a reader sees the whole of one or none of it, and hashing them."""

import hashlib
import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from recombo.core.errors import RecomboError

PACKAGE = Path(__file__).parents[1]


@contextmanager
def replacing(target: Path) -> Iterator[Path]:
    """Yields a path to make a file or folder at, which becomes `target` only on success."""
    target.parent.mkdir(parents=True, exist_ok=True)
    partial = target.with_name(f".{target.name}.{os.getpid()}.partial")
    remove(partial)
    try:
        yield partial
        if partial.is_dir() and os.path.lexists(target):
            _swap_folder(partial, target)
        else:
            partial.replace(target)
    finally:
        remove(partial)


def _swap_folder(new: Path, target: Path) -> None:
    """Replaces `target`, and deletes the old folder only once the new one is in place."""
    old = new.with_suffix(".old.partial")
    target.replace(old)
    try:
        new.replace(target)
    except BaseException:
        old.replace(target)
        raise
    remove(old)


def remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as partial:
        partial.write_text(text, encoding="utf-8")


def write_json(path: Path, content: Any) -> None:
    write_text(path, json.dumps(content, indent=2, ensure_ascii=False, allow_nan=False) + "\n")


def read_json(path: Path, remedy: str = "Run `recombo run` to make it.") -> Any:
    try:
        return json.loads(path.read_text(encoding="utf-8"))
    except FileNotFoundError:
        raise RecomboError(f"{path} is missing. {remedy}") from None
    except ValueError as error:
        raise RecomboError(f"{path} is damaged ({error}). {remedy}") from error


def file_hash(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def code_hash(roots: list[Path]) -> str:
    files = [f for root in roots for f in sorted(root.rglob("*") if root.is_dir() else [root])]
    sources = [file for file in files if file.suffix in (".py", ".jinja") and file.is_file()]
    return content_hash(list(map(file_hash, sources)))


def content_hash(*content: Any) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:16]
