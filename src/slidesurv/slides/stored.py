"""Tiles as byte ranges of a file."""

import os
import threading
from pathlib import Path

from slidesurv.errors import InputError
from slidesurv.slides.levels import DamagedTileError, Size

_HEADERS_BYTES = 1 << 20


class StoredFile:
    """A file from which several threads read at once."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._file = path.open("rb", buffering=0)
        self._lock = threading.Lock()

    def read(self, offset: int, length: int, tile_size: Size) -> bytes:
        # Sixteen bytes a pixel is twice the most that a tile holds before compression.
        if length > 16 * tile_size[0] * tile_size[1] + _HEADERS_BYTES:
            raise DamagedTileError
        try:
            if hasattr(os, "pread"):
                return os.pread(self._file.fileno(), length, offset)
            with self._lock:
                self._file.seek(offset)
                return self._file.read(length)
        except OSError as error:  # The disk's fault, not the slide's: no patch is written off.
            raise InputError(f"{self.path}: cannot be read: {error.strerror}.") from error

    def require_length(self, end: int) -> None:
        if end > (length := os.fstat(self._file.fileno()).st_size):
            raise InputError(
                f"{self.path}: is cut short, at {length:,} of at least {end:,} bytes.\n"
                "Copy or download it again."
            )

    def close(self) -> None:
        self._file.close()
