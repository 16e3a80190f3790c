"""Which patches hold tissue."""

from typing import Literal

import numpy as np
from numpy.typing import NDArray

from slidesurv.slides.levels import Pixels

Rule = Literal["default", "purple", "purple-pixels", "all"]
#: A patch is judged by the mean colours of this many squares across and down.
SQUARES = 16


def is_purple(colours: NDArray[np.generic], slack: float = 0) -> NDArray[np.bool_]:
    red, green, blue = np.moveaxis(colours.astype(np.float32), -1, 0)
    green = green - slack
    return (red > green - 10) & (blue > green - 10) & ((red + blue) / 2 > green + 20)


def glass_colour(squares: Pixels) -> NDArray[np.float32]:
    return np.full(3, 245, np.float32)


def screen(rule: Rule, squares: Pixels, glass: NDArray[np.float32]) -> NDArray[np.bool_]:
    return (is_purple(squares).mean(axis=(1, 2)) > 0.25) | (rule == "all")


def confirm(rule: Rule, patches: Pixels, glass: NDArray[np.float32]) -> NDArray[np.bool_]:
    return np.ones(len(patches), np.bool_)
