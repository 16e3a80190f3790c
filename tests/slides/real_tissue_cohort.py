"""A small cohort of slides made of real tissue, with simulated outcomes that the tissue decides."""

import numpy as np
import pandas as pd

from tests.slides.builders import GLASS, real_tissue, write_image

_HARMFUL, _HARMLESS = "carcinoma", ("lobules", "stroma", "skin", "squamous")
_PATCH_PX = 448


def build_cohort(data, folder, *, n_patients=40, columns=4, rows=3, seed=0):
    """Write ``slides/`` and ``outcomes.csv``, and return the table with each true ``risk``.

    A slide is ``columns`` × ``rows`` patches at 20×, each a turned crop of one real tissue, beside
    a column of glass. The log hazard is 6 × the share of patches that show carcinoma.
    """
    rng = np.random.default_rng(seed)
    tissues = {kind: real_tissue(data, kind) for kind in (_HARMFUL, *_HARMLESS)}
    n_patches = columns * rows
    counts = rng.permutation(np.linspace(0, n_patches, n_patients).round().astype(int))
    ids = [f"R{number:03d}" for number in range(1, n_patients + 1)]
    for patient, count in zip(ids, counts, strict=True):
        kinds = rng.permutation([_HARMFUL] * count + list(rng.choice(_HARMLESS, n_patches - count)))
        image = np.full((rows, _PATCH_PX, columns + 1, _PATCH_PX, 3), GLASS, np.uint8)
        for index, kind in enumerate(kinds):
            y, x = (rng.integers(side - _PATCH_PX + 1) for side in tissues[kind].shape[:2])
            crop = tissues[kind][y : y + _PATCH_PX, x : x + _PATCH_PX]
            image[index // columns, :, index % columns] = np.rot90(crop, rng.integers(4))
        path = folder / "slides" / f"{patient}.svs"
        write_image(path, image.reshape(rows * _PATCH_PX, -1, 3), mpp=0.5, objective=20)

    risk = 6 * (counts / n_patches - 0.5)
    death, last_contact = 700 * rng.exponential(np.exp(-risk)), rng.uniform(1000, 5000, n_patients)
    table = pd.DataFrame(
        {
            "patient_id": ids,
            "time_days": np.ceil(np.minimum(death, last_contact)).astype(int),
            "event": (death <= last_contact).astype(int),
        }
    )
    table.to_csv(folder / "outcomes.csv", index=False)
    return table.assign(risk=risk)
