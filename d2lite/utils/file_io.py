"""Paths, downloads and writes that are whole or absent."""

import fcntl
import hashlib
import http.client
import logging
import os
import shutil
import urllib.parse
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from iopath.common.file_io import PathHandler
from iopath.common.file_io import PathManager as PathManagerBase
from tqdm import tqdm

from .errors import UserError

__all__ = ["PathHandler", "PathManager"]

logger = logging.getLogger(__name__)

DETECTRON2_URL = "https://dl.fbaipublicfiles.com/detectron2/"
DOWNLOAD_TIMEOUT_S = 60.0

StrPath = str | os.PathLike[str]


@contextmanager
def atomic_write(path: StrPath) -> Iterator[IO[bytes]]:
    """Opens a temporary file that replaces `path` once it is complete and on the disk."""
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    folder = os.open(path.parent, os.O_RDONLY)
    with suppress(OSError):  # some network file systems cannot sync a folder
        os.fsync(folder)
    os.close(folder)


def write_text(path: StrPath, text: str) -> None:
    with atomic_write(path) as file:
        file.write(text.encode(errors="backslashreplace"))


def read_text(path: StrPath) -> str:
    """A text file as editors save it: UTF-8 or UTF-16, with or without a mark, or Windows-1252."""
    try:
        with PathManager.open(os.fspath(path), "rb") as file:
            content = file.read()
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror or error}.") from error
    is_utf16 = content[:2] in (b"\xff\xfe", b"\xfe\xff")
    with suppress(UnicodeDecodeError):
        return content.decode("utf-16" if is_utf16 else "utf-8-sig")
    logger.warning("%s is not UTF-8, so it is read as Windows-1252.", path)
    return content.decode("cp1252", errors="replace")


def cache_dir() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME", "~/.cache"), "d2lite")
    return Path(os.environ.get("D2LITE_CACHE", default)).expanduser()


def download(url: str) -> Path:
    """The local copy of `url`, fetched by the first process on this machine that asks."""
    name = Path(urllib.parse.urlsplit(url).path).name or "download"
    path = cache_dir() / hashlib.sha256(url.encode()).hexdigest()[:16] / name
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with open(f"{path}.lock", "w") as lock:
            fcntl.lockf(lock, fcntl.LOCK_EX)  # the system releases it if its holder dies
            if not path.exists():
                _fetch(url, path)
    return path


def _fetch(url: str, path: Path) -> None:
    logger.info("Downloading %s to %s", url, path)
    try:
        with (
            urllib.request.urlopen(url, timeout=DOWNLOAD_TIMEOUT_S) as response,
            atomic_write(path) as file,
        ):
            size = int(response.headers.get("Content-Length", 0)) or None
            with tqdm.wrapattr(response, "read", size, desc=path.name, mininterval=1) as source:
                shutil.copyfileobj(source, file)
            if size and file.tell() != size:
                raise OSError(f"the server sent {file.tell():,} of {size:,} bytes")
    except (OSError, http.client.HTTPException) as error:
        raise UserError(
            f"cannot download {url}: {getattr(error, 'reason', error)}.\n"
            "If this machine is offline, download the file elsewhere and give its path instead."
        ) from error


class _DownloadHandler(PathHandler):
    def _get_supported_prefixes(self) -> list[str]:
        return ["detectron2://", "https://", "http://"]

    def _get_local_path(self, path: str, **kwargs: Any) -> str:
        return str(download(path.replace("detectron2://", DETECTRON2_URL, 1)))

    def _open(self, path: str, mode: str = "r", buffering: int = -1, **kwargs: Any) -> IO[Any]:
        return open(self._get_local_path(path), mode, buffering)


PathManager = PathManagerBase()
PathManager.set_logging(False)  # iopath 0.1.9's telemetry prints a traceback
PathManager.register_handler(_DownloadHandler())
