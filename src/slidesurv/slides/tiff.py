"""Aperio, OME and plain TIFF: which pages are the pyramid, and what scale they record."""

import logging
import re
from contextlib import ExitStack
from pathlib import Path
from xml.etree import ElementTree

from tifffile import TiffFile, TiffPage

from slidesurv.errors import InputError
from slidesurv.slides.levels import Box, Level
from slidesurv.slides.scale import RecordedScale, number
from slidesurv.slides.slide import Slide, downsample_of
from slidesurv.slides.stored import StoredFile
from slidesurv.slides.tiff_tiles import PageTiles

SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")

_MAX_PAGES = 256
# How a page's description, or the whole of its OME name, says that it is not the scan.
_SIDE_IMAGE = re.compile(r"(?i)(?:^|\n|<ImageType>)(label|macro|overview|thumbnail)( image)?\b")
_MICROMETRES = {"nm": 1e-3, "mm": 1e3, "cm": 1e4, "m": 1e6, "inch": 25400.0}
_MICROMETRES |= dict.fromkeys(["µm", "μm", "um", "micron", "microns", r"\u00B5m"], 1.0)
_RESOLUTION_UNITS = {2: "inch", 3: "cm", 4: "mm", 5: "um"}

# tifffile logs what it skips in a damaged file. Whatever matters is raised as an error here.
logging.getLogger("tifffile").addHandler(logging.NullHandler())


def open_tiff(path: Path) -> Slide:
    with ExitStack() as stack:
        tiff = stack.enter_context(TiffFile(path))
        file = StoredFile(path)
        stack.callback(file.close)
        pages = [page.aspage() for page in tiff.pages[:_MAX_PAGES]]
        if not pages:
            raise InputError(
                f"{path}: is cut short, and holds no image.\nCopy or download it again."
            )
        aperio = pages[0].description.startswith("Aperio")
        images = _ome_images(tiff)
        named_aside = {
            ifd for ifd, image in images.items() if _SIDE_IMAGE.fullmatch(image.get("Name", ""))
        }
        pages = [
            page
            for page in pages
            if page.index not in named_aside
            and not (page.index and _SIDE_IMAGE.search(page.description))
        ]
        planes = pages[:1] if aperio else _finest(path, pages)
        pixels = images[planes[0].index].find("{*}Pixels") if planes[0].index in images else None
        ome = {} if pixels is None else pixels.attrib
        white = 2 ** min(int(ome.get("SignificantBits", 0)), 16) - 1

        stored = [PageTiles(file, planes, white)]
        levels: list[Level] = [stored[0].level(1.0, None)]
        for reduced in _reduced(pages, planes, aperio=aperio):
            downsample = _factor(reduced[0], planes[0])
            if downsample > levels[-1].downsample:
                stored.append(PageTiles(file, reduced, white))
                stored[-1].distrust(stored[-2], downsample / levels[-1].downsample)
                levels.append(stored[-1].level(downsample, levels[-1]))
        return Slide(
            path,
            "aperio" if aperio else "ome-tiff" if tiff.is_ome else "tiff",
            tuple(levels),
            _recorded_scale(tiff, planes[0], ome),
            Box(0, 0, *stored[0].size),
            stack.pop_all().close,
        )


def _area(page: TiffPage) -> int:
    return page.imagewidth * page.imagelength


def _factor(page: TiffPage, finest: TiffPage) -> float:
    size, whole = ((one.imagewidth, one.imagelength) for one in (page, finest))
    return downsample_of(size, whole)


def _ome_images(tiff: TiffFile) -> dict[int, ElementTree.Element]:
    """The OME description of each image, by the number of its first page."""
    if not tiff.ome_metadata:
        return {}
    images: dict[int, ElementTree.Element] = {}
    for position, image in enumerate(
        ElementTree.fromstring(tiff.ome_metadata).iterfind("{*}Image")
    ):
        data = image.find("{*}Pixels/{*}TiffData")
        images.setdefault(position if data is None else int(data.get("IFD", 0)), image)
    return images


def _finest(path: Path, pages: list[TiffPage]) -> list[TiffPage]:
    """Level 0: one page, or a page each for red, green and blue."""
    largest = max(pages, key=_area)
    planes = [page for page in pages if page.shape == largest.shape]
    colours = len(planes) == 3 and largest.samplesperpixel == 1
    if colours and re.search(r'SizeC="3"|channels=3\b', largest.parent.pages.first.description):
        others = [page for page in pages if page not in planes]
    else:
        planes, others = [largest], [page for page in pages if page is not largest]
    rivals = [
        page
        for page in others
        if page.shape == largest.shape
        or (
            10 * _area(page) > _area(largest) and not page.is_reduced and not _covers(page, largest)
        )
    ]
    if rivals:
        raise InputError(
            f"{path}: holds {len(rivals) + 1} images (scenes, channels or focal planes), so it is "
            "unclear which is the slide.\nExport each brightfield scene as an RGB file of its own."
        )
    return planes


def _covers(page: TiffPage, finest: TiffPage) -> bool:
    """Whether a page has the shape of a smaller copy, give or take a pixel of rounding."""
    across, down = finest.imagewidth, finest.imagelength
    skew = abs(page.imagewidth * down - page.imagelength * across)
    return 0 < _area(page) < _area(finest) and skew <= 1.5 * (across + down)


def _reduced(
    pages: list[TiffPage], planes: list[TiffPage], *, aperio: bool
) -> list[list[TiffPage]]:
    """The planes of each further level, from fine to coarse."""
    finest = planes[0]
    below = [[page.aspage() for page in (plane.pages or [])[:_MAX_PAGES]] for plane in planes]
    found = [list(level) for level in zip(*below, strict=False)]
    if len(planes) == 1:
        # Not every writer flags its levels. No label is in tiles and a whole fraction of the scan.
        found += [
            [page]
            for page in pages
            if aperio or page.is_reduced or (page.is_tiled and _factor(page, finest).is_integer())
        ]
    levels = [
        level
        for level in found
        if _covers(level[0], finest)
        and level[0].samplesperpixel == finest.samplesperpixel
        # Aperio's thumbnail has a level's shape, and only its strips tell it apart.
        and (level[0].is_tiled or not aperio)
    ]
    return sorted(levels, key=lambda level: -_area(level[0]))


def _recorded_scale(tiff: TiffFile, page: TiffPage, ome: dict[str, str]) -> RecordedScale:
    def in_micrometres(length: float | None, unit: str | None) -> float | None:
        return length * _MICROMETRES[unit] if length and unit in _MICROMETRES else None

    def from_ome(axis: str) -> float | None:
        unit = ome.get(f"PhysicalSize{axis}Unit", "µm")
        return in_micrometres(number(ome.get(f"PhysicalSize{axis}")), unit)

    def from_tag(axis: str) -> float | None:
        pixels, units = page.tags.valueof(f"{axis}Resolution", (0, 0))[:2]
        unit = (tiff.imagej_metadata or {}).get("unit") or _RESOLUTION_UNITS.get(
            page.resolutionunit
        )
        return in_micrometres(units / pixels if pixels else None, unit)

    aperio = dict(re.findall(r"\|\s*(\w+)\s*=\s*([^|;]*)", page.description))
    magnification = re.search(r'NominalMagnification="([^"]*)"', tiff.ome_metadata or "")
    objective = number(aperio.get("AppMag") or (magnification and magnification[1]))
    if mpp := number(aperio.get("MPP")):
        return RecordedScale(mpp, mpp, objective)
    x, y = from_ome("X"), from_ome("Y")
    if not (x or y):
        x, y = from_tag("X"), from_tag("Y")
    return RecordedScale(x, y, objective)
