import pandas as pd
import pytest
import torch

import slidesurv
from slidesurv.training import fitting, workbench

pytestmark = pytest.mark.usefixtures("no_figures")


def test_stacks_split_when_memory_runs_out(bags, quick, tmp_path, monkeypatch):
    single = slidesurv.cv(
        bags.features, bags.outcomes, out=tmp_path / "a", precision="fp32", **quick
    )
    train, sizes = fitting.train_members, []

    def cramped(jobs, *args):
        sizes.append(len(jobs))
        if len(jobs) > 5:
            raise torch.OutOfMemoryError
        return train(jobs, *args)

    monkeypatch.setattr(fitting, "train_members", cramped)
    monkeypatch.setattr(workbench, "resolve_devices", lambda _: ("cpu:0",))
    stacked = slidesurv.cv(
        bags.features, bags.outcomes, out=tmp_path / "b", precision="fp32", **quick
    )
    assert sizes == [20, 10, 5, 5, 10, 5, 5]
    pd.testing.assert_frame_equal(stacked.predictions, single.predictions, atol=1e-4)


@pytest.mark.cuda
def test_a_gpu_gives_the_cpus_study(bags, quick, tmp_path):
    options = quick | {"models": "all", "outer_folds": 2}
    on_cpu, on_gpu = (
        slidesurv.cv(
            bags.features, bags.outcomes, out=tmp_path / name, **options | {"device": name}
        )
        for name in ("cpu", "cuda")
    )
    assert on_cpu.predictions["risk"].corr(on_gpu.predictions["risk"]) > 0.99
