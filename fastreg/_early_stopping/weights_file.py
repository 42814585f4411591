"""The file in which EarlyStopping keeps the best weights. Other processes may write it too."""

import contextlib
import fcntl
import hashlib
import os
import re
import shutil
import stat
import warnings
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, cast

import torch
from torch.utils.serialization import config

from fastreg._early_stopping.weights import Weights

_NAME = "fastreg.EarlyStopping"


class WeightsFile:
    """Writes a plain `state_dict`, and reads back only what it wrote."""

    def __init__(self) -> None:
        # Two while the file is being replaced, since Ctrl-C can come before or after that.
        self.fingerprints: list[str | None] = []

    def save(self, path: Path, weights: Weights, *, keep_previous: bool) -> None:
        """Replace the file whole. With `keep_previous`, other weights in it get another name."""
        target = path.resolve()
        with _naming(path):
            if target.exists() and not target.is_file():
                raise OSError("it is not a regular file")
            target.parent.mkdir(parents=True, exist_ok=True)
            _remove_abandoned_drafts(target)
            with _draft(target) as draft:
                # The fingerprint needs the checksums, which a user may have turned off.
                with config.patch({"save.compute_crc32": True}):  # type: ignore[attr-defined]
                    torch.save(weights, draft)
                fingerprint = _fingerprint(draft)
                if keep_previous:
                    _set_aside(target, unless=fingerprint)
                self.fingerprints.append(fingerprint)
                _publish(draft, target)
                self.fingerprints = [fingerprint]

    def load(self, path: Path) -> Weights:
        """The weights last saved, also if a later run has set them aside."""
        if not self.fingerprints:  # a stopper that was pickled up to 0.2.2 does not know its file
            return cast(Weights, torch.load(path, "cpu", weights_only=True))
        target = path.resolve()
        for candidate in _file_and_previous(target):
            with contextlib.suppress(FileNotFoundError), candidate.open("rb") as file:
                if _fingerprint(file) in self.fingerprints:
                    file.seek(0)
                    return cast(Weights, torch.load(file, "cpu", weights_only=False, mmap=False))
        if not target.exists():
            raise FileNotFoundError(f"{_NAME}: the best weights were in {path}, which is gone")
        raise RuntimeError(
            f"{_NAME}: {path} no longer holds this run's best weights: something else has written "
            "it. Give each run, and each rank with weights of its own, its own path"
        )


@contextlib.contextmanager
def _naming(path: Path) -> Iterator[None]:
    """Name the file in an error. torch.save hides a failed write behind an error of its own."""
    try:
        yield
    except (OSError, RuntimeError) as error:
        cause = error if isinstance(error, OSError) else error.__context__
        if not isinstance(cause, OSError):
            raise
        message = f"{_NAME} cannot save the best weights in {path}: {cause.strerror or cause}"
        raise (OSError(cause.errno, message) if cause.errno else OSError(message)) from error


def _fingerprint(file: BinaryIO) -> str | None:
    """Equal for equal weights, on whichever GPU they were. None if torch.save did not write it.

    The pickle is hashed whole. The tensors' checksums are in the archive's directory already, so
    their data is not read.
    """
    digest = hashlib.sha256()
    try:
        with zipfile.ZipFile(file) as archive:
            for record in archive.infolist():
                name = record.filename.partition("/")[2]
                if name.startswith("data/"):
                    digest.update(f"{name} {record.file_size} {record.CRC}".encode())
                elif name == "data.pkl":
                    digest.update(re.sub(rb"cuda:\d+", b"cuda", archive.read(record)))
    except zipfile.BadZipFile:
        return None
    return digest.hexdigest()


def _set_aside(target: Path, unless: str | None) -> None:
    """Keep the file under a name made from its contents.

    It is copied from an open handle, because a replica may replace it at any moment. Replicas that
    do this together write the same bytes to the same name.
    """
    with contextlib.suppress(FileNotFoundError), target.open("rb") as previous:
        if not previous.read(1) or _fingerprint(previous) == unless:
            return
        digest = tag = _digest(previous)
        while _holds_other(aside := _previous_name(target, tag), digest):
            tag = hashlib.sha256(tag.encode()).hexdigest()
        with _draft(target) as draft:
            previous.seek(0)
            shutil.copyfileobj(previous, draft)
            _publish(draft, aside)
        warnings.warn(
            f"{_NAME}: {target} held other weights, which are now in {aside}", stacklevel=5
        )


def _digest(file: BinaryIO) -> str:
    file.seek(0)
    digest = hashlib.sha256()
    while block := file.read(2**20):
        digest.update(block)
    return digest.hexdigest()


def _holds_other(path: Path, digest: str) -> bool:
    with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
        return _digest(file) != digest
    return False


def _previous_name(target: Path, tag: str) -> Path:
    return target.with_stem(f"{target.stem}.previous-{tag[:8]}")


def _file_and_previous(target: Path) -> Iterator[Path]:
    yield target
    prefix = f"{target.stem}.previous-"
    yield from (path for path in target.parent.iterdir() if path.name.startswith(prefix))


@contextlib.contextmanager
def _draft(target: Path) -> Iterator[BinaryIO]:
    """A new file beside `target`, with its permissions. A lock shows that its writer is alive."""
    while True:
        path = target.with_name(f".{target.name}.{os.urandom(4).hex()}.draft")
        try:
            with path.open("x+b") as draft:
                with contextlib.suppress(OSError):  # where nothing can lock, nothing is removed
                    fcntl.flock(draft, fcntl.LOCK_EX)
                if path.exists():  # else a replica removed it before the lock was taken
                    _copy_permissions(target, draft)
                    yield draft
                    return
        finally:
            path.unlink(missing_ok=True)


def _copy_permissions(target: Path, draft: BinaryIO) -> None:
    """As far as this user and this file system allow."""
    try:
        status = target.stat()
    except FileNotFoundError:
        return
    for owner in -1, status.st_uid:  # only root may give a file away
        with contextlib.suppress(OSError):
            os.fchown(draft.fileno(), owner, status.st_gid)
    with contextlib.suppress(OSError):
        os.fchmod(draft.fileno(), stat.S_IMODE(status.st_mode))


def _publish(draft: BinaryIO, path: Path) -> None:
    draft.flush()
    os.fsync(draft.fileno())
    os.replace(draft.name, path)


def _remove_abandoned_drafts(target: Path) -> None:
    """A killed writer's lock has died with it."""
    pattern = re.compile(rf"\.{re.escape(target.name)}\.\w{{8}}(\.draft)?")
    for match in filter(None, map(pattern.fullmatch, os.listdir(target.parent))):
        found = target.with_name(match[0])
        path = found if match[1] else found / "weights"  # up to 0.2.2, a draft had its own folder
        with contextlib.suppress(OSError), path.open("rb") as draft:
            fcntl.flock(draft, fcntl.LOCK_SH | fcntl.LOCK_NB)
            path.unlink()
            if path != found:
                found.rmdir()
