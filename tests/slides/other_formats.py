"""Small MIRAX and DICOM slides, laid out as OpenSlide's format pages and the standard describe."""

import configparser
import struct

import cv2
import imagecodecs
import numpy as np
import pydicom
from pydicom import uid
from pydicom.encaps import encapsulate

TILE = 256


def write_mirax(path, image, *, corner=(0, 0), mpp=0.5, holes=(), corrupt=()):
    """Two levels. ``image`` is whole tiles, and starts at the tile ``corner`` (column, row).

    Tiles (column, row) of level 0 in ``holes`` are not stored, and those in ``corrupt`` are noise.
    """
    scanned = np.pad(image, [(corner[1] * TILE, 2 * TILE), (corner[0] * TILE, 2 * TILE), (0, 0)])
    down, across = (side // TILE for side in scanned.shape[:2])
    data, records = bytearray(), []
    for level, step in enumerate((1, 2)):
        records.append([])
        for row in range(0, down, step):
            for column in range(0, across, step):
                part = scanned[row * TILE :, column * TILE :][: step * TILE, : step * TILE]
                if not part.any() or (not level and (column, row) in holes):
                    continue
                tile = cv2.resize(part, (TILE, TILE), interpolation=cv2.INTER_AREA)
                stream = bytes(imagecodecs.jpeg_encode(tile, level=95, subsampling="444"))
                if not level and (column, row) in corrupt:
                    stream = stream[::-1]
                records[-1].append(
                    struct.pack("<4i", row * across + column, len(data), len(stream), 0)
                )
                data += stream

    head = b"01.02" + b"0" * 32
    table = len(head) + 8
    pages, pointers = b"", []
    for entries in records:
        pointers.append(table + 4 * len(records) + len(pages))
        pages += struct.pack("<4i", 0, pointers[-1] + 8, len(entries), 0) + b"".join(entries)
    ini = configparser.ConfigParser()
    ini.optionxform = str
    ini["GENERAL"] = {
        "SLIDE_VERSION": "01.03",
        "SLIDE_ID": "0" * 32,
        "IMAGENUMBER_X": across,
        "IMAGENUMBER_Y": down,
        "OBJECTIVE_MAGNIFICATION": 20,
    }
    ini["HIERARCHICAL"] = {
        "HIER_COUNT": 1,
        "NONHIER_COUNT": 0,
        "INDEXFILE": "Index.dat",
        "HIER_0_NAME": "Slide zoom level",
        "HIER_0_COUNT": 2,
        "HIER_0_VAL_0_SECTION": "LEVEL_0",
        "HIER_0_VAL_1_SECTION": "LEVEL_1",
    }
    ini["DATAFILE"] = {"FILE_COUNT": 1, "FILE_0": "Data0000.dat"}
    for level in range(2):
        ini[f"LEVEL_{level}"] = {
            "IMAGE_CONCAT_FACTOR": level,
            "OVERLAP_X": 0,
            "OVERLAP_Y": 0,
            "MICROMETER_PER_PIXEL_X": mpp * 2**level,
            "MICROMETER_PER_PIXEL_Y": mpp * 2**level,
            "IMAGE_FILL_COLOR_BGR": 0xFFFFFF,
            "DIGITIZER_WIDTH": TILE,
            "DIGITIZER_HEIGHT": TILE,
            "IMAGE_FORMAT": "JPEG",
        }
    folder = path.with_suffix("")
    folder.mkdir(parents=True)
    with (folder / "Slidedat.ini").open("w") as file:
        ini.write(file)
    (folder / "Index.dat").write_bytes(head + struct.pack("<4i", table, 0, *pointers) + pages)
    (folder / "Data0000.dat").write_bytes(data)
    path.write_bytes(imagecodecs.jpeg_encode(np.zeros((600, 300, 3), np.uint8)))
    return path


def write_dicom_series(folder, image, *, name="im{}.dcm", mpp=(0.5, 0.5), subsampled=True):
    """A label, then levels 4 and 1. OpenSlide opens it only if ``subsampled``. Gives the paths."""
    folder.mkdir(parents=True, exist_ok=True)
    series = uid.generate_uid(entropy_srcs=[str(folder), name])
    quarter = cv2.resize(image, None, fx=0.25, fy=0.25, interpolation=cv2.INTER_AREA)
    label = np.zeros((TILE, TILE, 3), np.uint8)
    paths = []
    for kind, pixels, factor in [("LABEL", label, 9), ("VOLUME", quarter, 4), ("VOLUME", image, 1)]:
        height, width = pixels.shape[:2]
        padded = np.pad(pixels, [(0, -height % TILE), (0, -width % TILE), (0, 0)], "edge")
        options = {"level": 95, "subsampling": "422" if subsampled else "444"}
        frames = [
            bytes(imagecodecs.jpeg_encode(padded[y : y + TILE, x : x + TILE].copy(), **options))
            for y in range(0, height, TILE)
            for x in range(0, width, TILE)
        ]
        spacing_mm = [round(side * factor / 1000, 9) for side in mpp[::-1]]
        shared = _dataset(PixelMeasuresSequence=[_dataset(PixelSpacing=spacing_mm)])
        instance = _dataset(
            SOPClassUID=uid.VLWholeSlideMicroscopyImageStorage,
            SOPInstanceUID=uid.generate_uid(entropy_srcs=[series, str(factor)]),
            SeriesInstanceUID=series,
            ImageType=["ORIGINAL", "PRIMARY", kind, "NONE"],
            DimensionOrganizationType="TILED_FULL",
            TotalPixelMatrixColumns=width,
            TotalPixelMatrixRows=height,
            TotalPixelMatrixFocalPlanes=1,
            Rows=TILE,
            Columns=TILE,
            NumberOfFrames=len(frames),
            SamplesPerPixel=3,
            PhotometricInterpretation="YBR_FULL_422" if subsampled else "YBR_FULL",
            PlanarConfiguration=0,
            BitsAllocated=8,
            BitsStored=8,
            HighBit=7,
            PixelRepresentation=0,
            SharedFunctionalGroupsSequence=[shared],
            PixelData=encapsulate(frames),
        )
        instance.file_meta = pydicom.dataset.FileMetaDataset()
        instance.file_meta.TransferSyntaxUID = uid.JPEGBaseline8Bit
        paths.append(folder / name.format(len(paths)))
        instance.save_as(paths[-1], enforce_file_format=True)
    return paths


def _dataset(**values):
    dataset = pydicom.Dataset()
    dataset.update(values)
    return dataset
