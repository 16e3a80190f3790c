"""The paper's ablations: attention heads, patches in training, and patches at test time."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

import pandas as pd
import torch

from slidesurv import execution
from slidesurv.settings import Settings
from slidesurv.training.fitting import best_of, train_all
from slidesurv.training.graph import Rows
from slidesurv.training.handover import survival_model
from slidesurv.training.jobs import TrainingData
from slidesurv.training.loop import repeatable
from slidesurv.training.model_file import SurvivalModel
from slidesurv.training.sampling import seed_of
from slidesurv.training.workbench import Workbench
from slidesurv.validation.nested import AllTrained, tuning_table
from slidesurv.validation.splits import Split

HEADS = (1, 4, 8, 16, 32)
TRAIN_PATCHES = (8, 16, 32, 64, 128, 256)
TEST_PATCHES = (8, 16, 32, 64, 128, 256, 512, 1000, 2000)
DRAWS = 10


def train_with(
    bench: Workbench, splits: Sequence[Split], settings: Settings, checkpoints: Path, **change: int
) -> AllTrained:
    """Nested cross-validation with one setting changed, on the same folds and seeds."""
    [(name, value)] = change.items()
    return train_all(
        bench,
        [split.partition for split in splits],
        settings.model_copy(update=change),
        checkpoints / f"{name}-{value}",
        f"{name.replace('_', ' ').capitalize()} {value}",
    )


def by_heads(
    bench: Workbench, splits: Sequence[Split], settings: Settings, checkpoints: Path
) -> pd.DataFrame:
    """Table 3: ``heads,repeat,fold,c_index`` on the outer folds."""
    parts = []
    for heads in (count for count in HEADS if count <= bench.data.bank.width):
        trained = train_with(bench, splits, settings, checkpoints, heads=heads)
        parts.append(tuning_table(trained, splits, bench.data).query("chosen").assign(heads=heads))
    table = pd.concat(parts, ignore_index=True).rename(columns={"outer_c_index": "c_index"})
    return table[["heads", "repeat", "fold", "c_index"]]


def by_train_patches(
    bench: Workbench, splits: Sequence[Split], settings: Settings, checkpoints: Path
) -> pd.DataFrame:
    """Table 4: ``patches,inner_fold,c_index``, validation scores inside the first outer fold."""
    rows = []
    for patches in TRAIN_PATCHES:
        [candidates] = train_with(
            bench, splits[:1], settings, checkpoints, train_patches=patches
        ).values()
        scores = enumerate(best_of(candidates).inner_c_indices, 1)
        rows += [(patches, fold, c_index) for fold, c_index in scores]
    return pd.DataFrame(rows, columns=["patches", "inner_fold", "c_index"])


def by_test_patches(
    bench: Workbench, splits: Sequence[Split], settings: Settings, checkpoints: Path
) -> pd.DataFrame:
    """Figure 6: ``patches,draw,c_index``, the mean over outer folds of each draw of patches."""
    trained = train_with(bench, splits, settings, checkpoints, heads=settings.heads)
    limits = [count for count in TEST_PATCHES if count < bench.data.bank.sizes.max()]
    draws = [(None, 1), *((count, draw) for count in limits for draw in range(1, DRAWS + 1))]

    def task(split: Split) -> execution.Task[list[float]]:
        method, part = bench.methods[0].name, split.partition
        chosen = best_of(trained[method, part.name])
        model = survival_model(method, chosen, part, bench, settings, "")
        work = partial(_score_draws, model, bench.data, part.test, draws, bench.devices)
        return execution.Task(part.name, work)

    with execution.progress("Test patches", len(splits)) as advance:
        ended = bench.workers.run(map(task, splits), advance)
        folds = pd.DataFrame({each.name: outcome.result() for each, outcome in ended})
    table = pd.DataFrame([(count or "all", draw) for count, draw in draws])
    table["c_index"] = folds.sort_index(axis=1).mean(axis=1)
    return table.set_axis(["patches", "draw", "c_index"], axis=1)


def _score_draws(
    model: SurvivalModel,
    data: TrainingData,
    test: Rows,
    draws: Sequence[tuple[int | None, int]],
    devices: Sequence[str],
) -> list[float]:
    device = torch.device(execution.own_device(devices))
    c_indices = []
    with repeatable():
        for done, (limit, draw) in enumerate(draws):
            seed = seed_of(model.card.settings["seed"], draw)
            scores = model.score(data.bank, device, test, limit=limit, seed=seed)
            c_indices.append(data.c_index(test, scores))
            execution.report(done / len(draws))
    return c_indices
