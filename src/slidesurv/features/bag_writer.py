"""Writing our feature file a batch at a time, so that a bag need never be in memory."""

import io
import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from numpy.typing import NDArray

from slidesurv import files
from slidesurv.features.definition import FeatureDefinition
from slidesurv.features.toolkits import FORMAT_NAME, FORMAT_VERSION

_CHUNK_ROWS = 256


class _Disk(io.FileIO):
    """A file that keeps a full disk from HDF5, which crashes when it cannot finish a write."""

    failure: OSError | None = None

    def write(self, content: Any) -> int:
        left = whole = memoryview(content).cast("B")
        try:
            while left:
                left = left[super().write(left) :]
        except OSError as error:
            self.failure = error
        return len(whole)

    def truncate(self, size: int | None = None) -> int:
        try:
            super().truncate(size)
        except OSError as error:
            self.failure = error
        return size or 0


class BagWriter:
    def __init__(self, file: h5py.File, disk: _Disk) -> None:
        self._file, self._disk = file, disk
        self._features, self._coords = file["features"], file.get("coords")
        self.n_patches = 0

    def append(self, features: NDArray[Any], coords: NDArray[Any] | None) -> None:
        start, self.n_patches = self.n_patches, self.n_patches + len(features)
        for array, rows in (self._features, features), (self._coords, coords):
            if array is not None:
                array.resize(self.n_patches, axis=0)
                array[start:] = rows
        if self._disk.failure:
            raise self._disk.failure

    def annotate(self, attributes: Mapping[str, Any]) -> None:
        stated = {name: value for name, value in attributes.items() if value is not None}
        self._file.attrs.update(stated)
        if self._coords is not None and "patch_size_level0" in stated:  # Where TRIDENT looks.
            self._coords.attrs["patch_size_level0"] = stated["patch_size_level0"]


@contextmanager
def writing_bag(
    path: Path, definition: FeatureDefinition, expected_patches: int, *, has_coords: bool = True
) -> Iterator[BagWriter]:
    """Write a feature file, which appears whole when the block ends well, or not at all."""
    expected_patches = max(expected_patches, 1)
    # Chunks of equal size waste little of the last one.
    rows = math.ceil(expected_patches / math.ceil(expected_patches / _CHUNK_ROWS))
    arrays = [("features", definition.width, np.float32), ("coords", 2, np.int64)]
    with files.atomic_path(path) as partial, _Disk(partial, "w+") as disk:
        with h5py.File(disk, "w") as file:
            for name, width, dtype in arrays if has_coords else arrays[:1]:
                shapes = {"maxshape": (None, width), "chunks": (rows, width)}
                file.create_dataset(name, (0, width), dtype, **shapes)
            writer = BagWriter(file, disk)
            writer.annotate({"format": FORMAT_NAME, "format_version": FORMAT_VERSION})
            writer.annotate(asdict(definition))
            yield writer
        if disk.failure:
            raise disk.failure
