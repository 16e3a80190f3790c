"""Aperio-style slides for tests and benchmarks, written without any of slidesurv's own code."""

import functools
import itertools
import struct

import cv2
import imagecodecs
import numpy as np
import openslide
import tifffile

GLASS = (243, 242, 244)
#: File, (x, y, width, height) of solid tissue, and µm/px (judged by eye where the file has none).
REAL_TISSUES = {
    "squamous": ("tcga-cr-7395-01a-01-ts1.svs", (800, 1050, 1536, 1536), 0.5),
    "lobules": ("CropBreastSlide.tiff", (300, 130, 1536, 1024), 0.5),
    "stroma": ("CropBreastSlide.tiff", (120, 0, 800, 480), 0.5),
    "carcinoma": ("OS-1-detail.ome.tif", (0, 0, 1101, 1101), 0.227),
    "skin": ("cmu_small_region.svs", (900, 1750, 560, 1100), 0.499),
}
_COMPRESSION = {"jpeg": 7, "jpeg-ycbcr": 7, "jpeg2000": 33005, "jpeg2000-ycbcr": 33003}


def real_tissue(data, kind="lobules", mpp=0.5):
    """A rectangle of real H&E, RGB, at ``mpp``. ``data`` is the fixture of that name."""
    name, (x, y, width, height), own_mpp = REAL_TISSUES[kind]
    path = data / "slides" / name
    if name.endswith(".ome.tif"):
        pixels = tifffile.imread(path)[y : y + height, x : x + width]
    else:
        with openslide.OpenSlide(path) as slide:
            pixels = np.asarray(slide.read_region((x, y), 0, (width, height)).convert("RGB"))
    zoom = own_mpp / mpp
    method = cv2.INTER_AREA if zoom < 1 else cv2.INTER_LANCZOS4
    return cv2.resize(pixels, None, fx=zoom, fy=zoom, interpolation=method)


def mottle(size=(512, 512), seed=0):
    """Pink and purple blotches of ``size`` (width, height), for tests that need no real data."""
    rng = np.random.default_rng(seed)
    coarse = rng.random((size[1] // 12 + 2, size[0] // 12 + 2), dtype=np.float32)
    share = cv2.resize(coarse, size, interpolation=cv2.INTER_CUBIC).clip(0, 1)[..., None]
    return (np.float32([232, 165, 205]) - share * np.float32([110, 95, 45])).astype(np.uint8)


def write_slide(path, size, tissue=None, *, box=None, regions=None, tile=256, **options):
    """Write a slide of any ``size`` (width, height), quickly and in bounded memory.

    The image ``tissue`` is mirrored and repeated over ``box`` (x, y, width, height), by default the
    middle three quarters each way, with glass around it. ``regions`` gives several (tissue, box)
    pairs in their place; ``regions=[]`` gives a blank slide. ``options`` are ``write_tiles``'s:

        write_slide(path, (30_000, 20_000), real_tissue(data), mpp=0.5)  # 20×; levels 1, 4, 16
        write_slide(path, (60_000, 40_000), real_tissue(data, mpp=0.25), mpp=0.25)  # 40×
        write_slide(path, (40_000, 40_000), downsamples=[1], codec="jpeg2000")  # no pyramid
    """
    if regions is None:
        middle = (size[0] // 8, size[1] // 8, size[0] * 3 // 4, size[1] * 3 // 4)
        regions = [(mottle() if tissue is None else tissue, box or middle)]

    @functools.cache
    def pattern(index, downsample):
        # Its period is a whole number of tiles, so that each different tile is encoded once.
        image = regions[index][0]
        height, width = (side - side % (tile // 2) for side in image.shape[:2])
        mirrored = np.pad(image[:height, :width], [(0, height), (0, width), (0, 0)], "symmetric")
        return _reduce(mirrored, downsample)

    def describe(downsample, x, y):
        parts = []
        for index, (_, area) in enumerate(regions):
            left, top, width, height = (value // downsample for value in area)
            x0, y0 = max(left - x, 0), max(top - y, 0)
            x1, y1 = min(left + width - x, tile), min(top + height - y, tile)
            if x0 < x1 and y0 < y1:
                rows, columns, _ = pattern(index, downsample).shape
                parts.append((index, downsample, x % columns, y % rows, x0, y0, x1, y1))
        return tuple(parts)

    def draw(parts):
        pixels = np.full((tile, tile, 3), GLASS, np.uint8)
        for index, downsample, x, y, x0, y0, x1, y1 in parts:
            source = pattern(index, downsample)
            rows = np.arange(y + y0, y + y1) % source.shape[0]
            columns = np.arange(x + x0, x + x1) % source.shape[1]
            pixels[y0:y1, x0:x1] = source[rows].take(columns, axis=1)
        return pixels

    return write_tiles(path, size, describe, draw, tile=tile, **options)


def write_image(path, image, *, tile=256, **options):
    """Write an RGB array as a slide. ``options`` are ``write_tiles``'s."""
    level = functools.cache(lambda downsample: _reduce(image, downsample))

    def draw(place):
        downsample, x, y = place
        part = level(downsample)[y : y + tile, x : x + tile]
        return np.pad(part, [(0, tile - part.shape[0]), (0, tile - part.shape[1]), (0, 0)], "edge")

    return write_tiles(path, image.shape[1::-1], lambda *place: place, draw, tile=tile, **options)


def write_tiles(
    path,
    size,
    describe,
    draw,
    *,
    tile,
    mpp=0.5,
    objective=None,
    downsamples=(1, 4, 16),
    codec="jpeg",
    quality=70,
    label=None,
):
    """Write the tiles ``draw(describe(downsample, x, y))`` as Aperio scanners lay them out.

    ``codec`` is "jpeg" (RGB components and shared tables), "jpeg-ycbcr" (4:2:0), "jpeg2000" or
    "jpeg2000-ycbcr". ``mpp`` and ``objective`` may be None or any text. ``label`` is an image.
    """
    encode = functools.lru_cache(2048)(lambda key: _encode(draw(key), codec, quality)[1])
    tables = _encode(np.zeros((tile, tile, 3), np.uint8), codec, quality)[0]
    heading = "Aperio Image Library v12.0.0\n"
    fields = {"AppMag": objective, "MPP": mpp}
    description = f"{heading}{size[0]}x{size[1]} ({tile}x{tile}) {codec} Q={quality}" + "".join(
        f"|{name} = {value}" for name, value in fields.items() if value is not None
    )
    path.parent.mkdir(parents=True, exist_ok=True)
    with tifffile.TiffWriter(path, bigtiff=size[0] * size[1] > 2**31) as tiff:
        for downsample in downsamples:
            width, height = size[0] // downsample, size[1] // downsample
            corners = itertools.product(range(0, height, tile), range(0, width, tile))
            tiff.write(
                (encode(describe(downsample, x, y)) for y, x in corners),
                shape=(height, width, 3),
                dtype=np.uint8,
                tile=(tile, tile),
                compression=_COMPRESSION[codec],
                compressionargs={"outcolorspace": "rgb"} if codec == "jpeg" else None,
                photometric="rgb",
                jpegtables=tables,
                description=description,
                metadata=None,
            )
            if downsample == 1:
                thumbnail = np.full((max(1, 64 * height // width), 64, 3), GLASS, np.uint8)
                tiff.write(thumbnail, description=heading, metadata=None)
        if label is not None:
            tiff.write(label, subfiletype=1, description=f"{heading}label", metadata=None)
    return path


def spoil_tile(path, column, row, *, level=0, how="corrupt"):
    """Overwrite a tile of a TIFF with noise, or with ``how="empty"`` give it a length of zero."""
    with tifffile.TiffFile(path, mode="r+") as tiff:
        page = [page for page in tiff.pages if page.is_tiled][level]
        index = row * -(-page.imagewidth // page.tilewidth) + column
        lengths = list(page.databytecounts)
        if how == "empty":
            lengths[index] = 0
            page.tags["TileByteCounts"].overwrite(lengths)
        else:
            tiff.filehandle.seek(page.dataoffsets[index])
            tiff.filehandle.write(np.random.default_rng(0).bytes(lengths[index]))


def _reduce(image, downsample):
    height, width = (side // downsample for side in image.shape[:2])
    whole = image[: height * downsample, : width * downsample]
    return cv2.resize(whole, (width, height), interpolation=cv2.INTER_AREA)


def _encode(pixels, codec, quality):
    """A tile's shared tables, if any, and its own bytes."""
    if codec.startswith("jpeg2000"):
        ycbcr = codec.endswith("ycbcr")
        if ycbcr:
            pixels = cv2.cvtColor(pixels, cv2.COLOR_RGB2YCrCb).take([0, 2, 1], axis=2)
        options = {"codecformat": "j2k", "mct": not ycbcr, "reversible": False, "resolutions": 6}
        return None, imagecodecs.jpeg2k_encode(pixels, level=quality // 2 + 3, **options)
    if codec == "jpeg-ycbcr":
        return None, imagecodecs.jpeg_encode(pixels, level=quality, subsampling="420")
    stream = imagecodecs.jpeg_encode(
        pixels, level=quality, outcolorspace="rgb", subsampling="444", optimize=False
    )
    # Like Aperio's: tables apart, components numbered 0, 1, 2, and nothing that says they are RGB.
    tables, own, at = bytearray(), bytearray(), 2
    while True:
        marker, length = struct.unpack_from(">xBH", stream, at)
        segment = bytearray(stream[at : at + 2 + length])
        at += 2 + length
        if marker in (0xDB, 0xC4):
            tables += segment
        elif marker == 0xC0:
            segment[10::3] = range(3)
            own += segment
        elif marker == 0xDA:
            segment[5:11:2] = range(3)
            start, end = b"\xff\xd8", b"\xff\xd9"
            return start + tables + end, start + own + segment + stream[at:]
