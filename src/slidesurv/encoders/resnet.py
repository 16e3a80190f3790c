"""A ResNet for inference, straight from its weights. It equals timm's, and is faster.

BatchNorm is folded into the convolutions. Not importing timm also saves two seconds of each start.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from slidesurv.encoders.convolutions import Convolution, Direct, fastest_convolution

_BATCH_NORM_EPSILON = 1e-5
_STEM_PADDING = 3


@dataclass(frozen=True)
class _Block:
    convolutions: list[Convolution]
    shortcut: Convolution | None

    def __call__(self, x: Tensor) -> Tensor:
        residual = x if self.shortcut is None else self.shortcut(x)
        for convolution in self.convolutions[:-1]:
            x = convolution(x)
        return self.convolutions[-1](x, residual)


class ResNet:
    """Patches, which ``normalise`` makes ``[n, 3, side, side]``, to the last stage's feature map.

    ``batches`` is how many patches go through the stem and each stage at once. Early stages have
    large maps and want few, to stay in the cache; late ones have large weights and want many.
    """

    def __init__(
        self,
        tensors: dict[str, Tensor],
        blocks: tuple[int, ...],
        normalise: Callable[[Tensor], Tensor],
        *,
        side: int,
        batches: tuple[int, ...],
        dtype: torch.dtype,
    ) -> None:
        self._unused = dict(tensors)
        self._normalise, self._batches, self._dtype = normalise, batches, dtype
        self._stem = self._fold("conv1", "bn1", side, 2, padding=0, relu=False)
        side //= 4
        self._stages: list[list[_Block]] = []
        for stage, n_blocks in enumerate(blocks, start=1):
            self._stages.append([])
            for index in range(n_blocks):
                stride = 2 if stage > 1 and not index else 1
                block = self._block(f"layer{stage}.{index}", side, stride)
                self._stages[-1].append(block)
                side //= stride
        if extra := [name for name in self._unused if not name.startswith(f"layer{stage + 1}.")]:
            raise KeyError(extra[0])
        self._unused.clear()

    def _block(self, name: str, side: int, stride: int) -> _Block:
        shortcut = None
        if f"{name}.downsample.0.weight" in self._unused:
            names = f"{name}.downsample.0", f"{name}.downsample.1"
            shortcut = self._fold(*names, side, stride, relu=False)
        # A bottleneck has three convolutions, and strides in the second.
        strides = (1, stride, 1) if f"{name}.conv3.weight" in self._unused else (stride, 1)
        convolutions = []
        for k, step in enumerate(strides, start=1):
            convolutions.append(self._fold(f"{name}.conv{k}", f"{name}.bn{k}", side, step))
            side //= step
        return _Block(convolutions, shortcut)

    def _fold(
        self,
        convolution: str,
        norm: str,
        side: int,
        stride: int,
        *,
        padding: int | None = None,
        relu: bool = True,
    ) -> Convolution:
        take = self._unused.pop
        gain = take(f"{norm}.weight") * (take(f"{norm}.running_var") + _BATCH_NORM_EPSILON).rsqrt()
        bias = take(f"{norm}.bias") - gain * take(f"{norm}.running_mean")
        weight = take(f"{convolution}.weight") * gain[:, None, None, None]
        padding = weight.shape[-1] // 2 if padding is None else padding
        weight = weight.to(self._dtype, memory_format=torch.channels_last)
        return fastest_convolution(
            Direct(weight, bias.to(self._dtype), stride, padding, relu), side
        )

    def __call__(self, patches: Tensor) -> Tensor:
        return self._through(len(self._stages), patches)

    def _through(self, stage: int, patches: Tensor) -> Tensor:
        if not stage:
            # oneDNN's kernel for three channels is a fifth faster when it need not pad.
            x = functional.pad(self._normalise(patches).to(self._dtype), (_STEM_PADDING,) * 4)
            return functional.max_pool2d(self._stem(x), 3, 2, 1).relu_()
        parts = [self._through(stage - 1, some) for some in patches.split(self._batches[stage - 1])]
        x = parts[0] if len(parts) == 1 else torch.cat(parts)
        del parts
        for block in self._stages[stage - 1]:
            x = block(x)
        return x
