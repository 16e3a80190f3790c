"""Patches to feature vectors, at the fastest precision that keeps them right."""

import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from slidesurv.encoders.devices import cpu_has_bf16
from slidesurv.encoders.presets import NORMALISATIONS, EncoderSpec
from slidesurv.encoders.resnet import ResNet
from slidesurv.encoders.weights import read_tensors
from slidesurv.errors import InputError

Pixels = NDArray[np.uint8]
Features = NDArray[np.float32]

PRECISIONS = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}

# Patches at once in a ResNet's stem and four stages. The last in use is a call's size, and
# a transformer takes the second stage's.
_CPU_BATCHES = (2, 2, 4, 12, 24)
_GPU_BATCHES = (256,) * 5
# cuDNN plans anew for each shape, so a slide's last batch is padded to a multiple of this.
_GPU_BATCH_STEP = 64


def load_encoder(spec: EncoderSpec, device: str, precision: str) -> "Encoder":
    """``precision`` is "auto" or one of ``PRECISIONS``."""
    if device.startswith("cuda"):
        try:
            return CudaEncoder(spec, device, "fp16" if precision == "auto" else precision)
        except torch.OutOfMemoryError:
            raise InputError(
                f"--device {device}: has too little free memory for {spec.preset.name}.\n"
                "End what else runs on it, or choose another --device."
            ) from None
    if precision == "auto":
        precision = "bf16" if device == "cpu" and cpu_has_bf16() else "fp32"
    return Encoder(spec, device, precision)


class Encoder:
    """Thread-safe. On a CPU it is fastest as one single-threaded caller per core."""

    def __init__(self, spec: EncoderSpec, device: str, precision: str) -> None:
        preset = spec.preset
        self.precision = precision
        self.device = torch.device(device)
        self._preset = preset
        batches = _CPU_BATCHES if device == "cpu" else _GPU_BATCHES
        #: The best number of patches for one call.
        self.batch = batches[len(preset.resnet_blocks) or 2]
        try:
            self._network = _build(spec, batches, self.device, PRECISIONS[precision])
            glass = torch.full((1, preset.patch_px, preset.patch_px, 3), 255, device=device)
            trial = self._encode(glass.byte())
        except torch.OutOfMemoryError:
            raise
        except (KeyError, RuntimeError) as error:
            raise _misfit(spec, str(error).partition("\n")[0]) from None
        if trial.shape[1] != preset.width:
            raise _misfit(spec, f"{trial.shape[1]} features, not {preset.width}")
        if not trial.isfinite().all():
            raise _misfit(spec, "its features are NaN or infinite")

    def __call__(self, parts: Sequence[Pixels]) -> Features:
        """Features ``[n, d]`` of the RGB patches in some arrays ``[k, side, side, 3]``."""
        return self._encode(torch.from_numpy(np.concatenate(parts)).to(self.device)).cpu().numpy()

    @torch.inference_mode()
    def _encode(self, pixels: Tensor) -> Tensor:
        output = self._network(pixels)
        if self._preset.pooling == "cls":
            return output[:, 0].float().contiguous()
        return output.mean((2, 3), dtype=torch.float32)


class CudaEncoder(Encoder):
    """Callers fill pinned memory and upload bytes while the GPU works on another's batch."""

    def __init__(self, spec: EncoderSpec, device: str, precision: str) -> None:
        torch.backends.cudnn.allow_tf32 = False  # Or fp32 would not be fp32.
        with torch.cuda.device(device):
            super().__init__(spec, device, precision)
        self._uploads = torch.cuda.Stream(device)
        self._turn = threading.Lock()
        self._fitting = self.batch

    def __call__(self, parts: Sequence[Pixels]) -> Features:
        n = sum(len(part) for part in parts)
        with torch.cuda.device(self.device):
            shape = n + -n % _GPU_BATCH_STEP, *parts[0].shape[1:]
            pixels = torch.empty(shape, dtype=torch.uint8, pin_memory=True)
            np.concatenate(parts, out=pixels.numpy()[:n])
            pixels[n:] = 255
            features = torch.empty(len(pixels), self._preset.width, pin_memory=True)
            done = torch.cuda.Event(
                blocking=True
            )  # Wait without spinning: decoding needs the core.
            with self._turn:
                self._enqueue(pixels, features)
                done.record()
            done.synchronize()
        return features.numpy()[:n].copy()

    def _enqueue(self, pixels: Tensor, features: Tensor) -> None:
        start = 0
        while start < len(pixels):
            span = slice(start, start + self._fitting)
            try:
                features[span].copy_(self._encode(self._upload(pixels[span])), non_blocking=True)
                start = span.stop
            except torch.OutOfMemoryError:
                if self._fitting == 1:
                    raise
                self._fitting //= 2

    def _upload(self, pixels: Tensor) -> Tensor:
        compute = torch.cuda.current_stream()
        with torch.cuda.stream(self._uploads):
            uploaded = pixels.to(self.device, non_blocking=True)
        compute.wait_stream(self._uploads)
        uploaded.record_stream(compute)
        return uploaded


def _build(
    spec: EncoderSpec, batches: tuple[int, ...], device: torch.device, dtype: torch.dtype
) -> Callable[[Tensor], Tensor]:
    """A network from RGB bytes ``[n, side, side, 3]`` to a feature map or tokens."""
    preset, side = spec.preset, spec.preset.patch_px
    mean, std = torch.tensor(NORMALISATIONS[spec.normalisation], device=device)
    # Repeated along a row of pixels, since arithmetic on runs of three is slow.
    gain, offset = (1 / (255 * std)).repeat(side), (-mean / std).repeat(side)

    def normalise(pixels: Tensor) -> Tensor:
        rows = pixels.flatten(2).float().mul_(gain).add_(offset)
        return rows.view(pixels.shape).permute(0, 3, 1, 2)

    tensors = {name: torch.tensor(t, device=device) for name, t in read_tensors(spec.weights)}
    if blocks := preset.resnet_blocks:
        return ResNet(tensors, blocks, normalise, side=side, batches=batches, dtype=dtype)
    import timm

    model: Any = timm.create_model(preset.architecture, num_classes=0, **preset.arguments)
    model.to(device).eval().requires_grad_(False).load_state_dict(tensors)

    def tokens(pixels: Tensor) -> Tensor:
        with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
            return model.forward_features(normalise(pixels))

    return tokens


def _misfit(spec: EncoderSpec, detail: str) -> InputError:
    return InputError(
        f"{spec.weights}: these are not weights for {spec.preset.name} ({detail}).\n"
        f"Use a file with the layers of {spec.preset.repository}, or choose another --encoder."
    )
