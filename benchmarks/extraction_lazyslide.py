"""LazySlide's side of ``benchmarks.extraction``, for an interpreter that has it.

It takes a file of weights and JSON lists of slides, and prints each list's patches per second.
"""

import json
import os
import sys
import time
import warnings


def main(weights: str, groups: list[list[str]]) -> None:
    os.environ |= {"HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_OFFLINE": "1"}
    warnings.simplefilter("ignore")
    import lazyslide
    import timm
    import torch
    from safetensors.torch import load_file
    from torchvision.transforms import v2
    from wsidata import open_wsi

    model = timm.create_model("resnet18", num_classes=0).eval()
    model.load_state_dict(load_file(weights), strict=False)
    normalise = v2.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
    transform = v2.Compose([v2.ToImage(), v2.ToDtype(torch.float32, scale=True), normalise])

    def count_features(path: str) -> int:
        slide = open_wsi(path, store=None)
        lazyslide.pp.find_tissues(slide)
        lazyslide.pp.tile_tissues(slide, 224, mpp=1.0)
        options = {"device": "cpu", "pbar": False, "return_features": True}
        return len(
            lazyslide.tl.feature_extraction(
                slide, model, model_name="resnet18", transform=transform, **options
            )
        )

    rates = []
    for paths in groups:
        start = time.perf_counter()
        n_patches = sum(map(count_features, paths))
        rates.append(n_patches / (time.perf_counter() - start))
    print(json.dumps(rates))


if __name__ == "__main__":
    main(sys.argv[1], json.loads(sys.argv[2]))
