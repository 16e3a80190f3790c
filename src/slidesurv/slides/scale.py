"""How many micrometres a pixel spans, and who says so."""

import math
from dataclasses import dataclass
from typing import Literal

from slidesurv.errors import InputError

#: From beyond a 100× oil objective to a 1.25× one. Outside lie print and screen resolutions.
USABLE_MPP = (0.05, 8.0)
_MPP_AT_1X = 10.0
_SQUARE_WITHIN = 0.01
_MOST_OBLONG = 2.0

Source = Literal["table", "slide", "objective", "--mpp"]


@dataclass(frozen=True)
class RecordedScale:
    """What a slide file says, be it absurd."""

    mpp_x: float | None = None
    mpp_y: float | None = None
    objective: float | None = None


@dataclass(frozen=True)
class Scale:
    """Micrometres per level-0 pixel, across and down."""

    mpp_x: float
    mpp_y: float
    source: Source

    @property
    def mpp(self) -> float:
        """One figure for the record: the side of a square pixel of the same area."""
        return self.mpp_x if self.mpp_x == self.mpp_y else math.sqrt(self.mpp_x * self.mpp_y)


def choose_scale(
    name: str, recorded: RecordedScale, *, mpp: float | None = None, slide_mpp: float | None = None
) -> Scale:
    """The first usable of: this slide's value in a table, its measured scale, its objective, --mpp.

    ``name`` is how a message calls the slide. Nothing is guessed: with none of the four, this
    raises ``InputError``.
    """
    if slide_mpp is not None and not math.isnan(slide_mpp):
        return _given(f"{name}: its mpp in the table, {slide_mpp:g},", slide_mpp, "table")
    x, y = recorded.mpp_x or recorded.mpp_y, recorded.mpp_y or recorded.mpp_x
    if x and y and _usable(x) and _usable(y) and max(x / y, y / x) <= _MOST_OBLONG:
        return Scale(x, x if abs(x / y - 1) <= _SQUARE_WITHIN else y, "slide")
    if recorded.objective and _usable(nominal := _MPP_AT_1X / recorded.objective):
        return Scale(nominal, nominal, "objective")
    if mpp is not None:
        return _given(f"--mpp {mpp:g}", mpp, "--mpp")
    claim = f"{x:.5g}" if x and x == y else f"{x:.5g} by {y:.5g}" if x and y else None
    fault = f"records {claim} µm/px, which no slide scanner gives" if claim else "records no scale"
    raise InputError(
        f"{name}: {fault}.\n"
        "Give its micrometres per pixel with --mpp (about 0.5 for a 20× scan, 0.25 for 40×), "
        "or in a column mpp of the table."
    )


def number(text: object) -> float | None:
    """A positive number from a slide's metadata, which may have a decimal comma."""
    try:
        value = float(str(text).replace(",", "."))
    except ValueError:
        return None
    return value if 0 < value < math.inf else None


def _usable(mpp: float) -> bool:
    return USABLE_MPP[0] <= mpp <= USABLE_MPP[1]


def _given(subject: str, mpp: float, source: Source) -> Scale:
    require_usable_mpp(subject, mpp)
    return Scale(mpp, mpp, source)


def require_usable_mpp(subject: str, mpp: float) -> None:
    """Refuse a scale that a user typed, if it is more likely a magnification or another unit."""
    if not _usable(mpp):
        raise InputError(
            f"{subject} is outside {USABLE_MPP[0]:g} to {USABLE_MPP[1]:g} µm/px.\n"
            "Give micrometres per pixel, not magnification: about 0.5 for 20×, 0.25 for 40×."
        )
