import base64

import imagecodecs
import numpy as np
import pytest

from slidesurv.slides import codecs
from slidesurv.slides.levels import DamagedTileError
from tests.slides.builders import mottle

# 32 × 32, left (200, 110, 180) and right (90, 60, 150), as YCbCr 4:2:2 like Aperio's J2K/YUV16.
# Made by opj_compress -F 32,32,3,8,u@1x1:2x1:2x1 -mct 0, since no wheel writes subsampled streams.
SUBSAMPLED = base64.b64decode(
    "/0//UQAvAAAAAAAgAAAAIAAAAAAAAAAAAAAAIAAAACAAAAAAAAAAAAADBwEBBwIBBwIB/1IADAAAAAEAAwQEAAH/XAAN"
    "QEBISFBISFBISFD/ZAAEAAH/kAAKAAAAAACTAAH/k8fUGCFn3xJh3T4zgGBAn8fUEBfXTvmnIuAHx9QMFA61lVyrw+oH"
    "ABfYdYIRkmHA+QIAEV3aZsHzhQAUDePM38PqCwAiGg8YvmQtZeyGfMD5AoAXLMJ+J8HziAAX2MXQya7JD8PqCgA2nkHj"
    "jLTRAAAvwPkDgCFuEOvqkWDB84UAIhoS7tf/2Q=="
)


@pytest.mark.parametrize("reduction", [1, 2, 4])
def test_subsampled_jpeg2000_is_converted_once(reduction):
    pixels = codecs.decode_jpeg2000(SUBSAMPLED, (32, 32), reduction, ycbcr=True)
    assert pixels.shape == (32 // reduction, 32 // reduction, 3)
    assert pixels[0, [0, -1]] == pytest.approx(np.array([[200, 110, 180], [90, 60, 150]]), abs=4)


@pytest.mark.parametrize("size", [(256, 256), (1001, 3), (9, 9), (1, 1)])
@pytest.mark.parametrize("reduction", codecs.REDUCTIONS)
def test_a_reduction_shrinks_by_just_that_factor(size, reduction):
    image = mottle(size)
    shape = -(-size[1] // reduction), -(-size[0] // reduction), 3
    assert codecs.decode_jpeg(imagecodecs.jpeg_encode(image), size, reduction).shape == shape
    stream = imagecodecs.jpeg2k_encode(image, codecformat="j2k")
    assert codecs.decode_jpeg2000(stream, size, reduction, ycbcr=False).shape == shape


def test_a_subsampled_jpeg_is_ycbcr_even_if_tagged_rgb():
    jfif = imagecodecs.jpeg_encode(mottle(), subsampling="420")
    stream = codecs.jpeg_opening(None, rgb=True) + jfif[jfif.index(b"\xff\xdb") :]
    np.testing.assert_array_equal(
        codecs.decode_jpeg(stream, (512, 512), 1), imagecodecs.jpeg_decode(jfif)
    )


def test_a_tile_larger_than_its_place_is_not_decoded():
    with pytest.raises(DamagedTileError):
        codecs.decode_jpeg(imagecodecs.jpeg_encode(mottle()), (256, 256), 1)
    with pytest.raises(DamagedTileError):
        codecs.decode_jpeg2000(SUBSAMPLED, (16, 16), 1, ycbcr=True)


def test_half_a_tile_is_damage():
    stream = imagecodecs.jpeg_encode(mottle())
    with pytest.raises(DamagedTileError):
        codecs.decode_jpeg(stream[: len(stream) // 2], (512, 512), 2)
    with pytest.raises(DamagedTileError):
        codecs.decode_jpeg2000(SUBSAMPLED[:150], (32, 32), 1, ycbcr=True)
