import numpy as np
import pytest

import slidesurv
from slidesurv.workflows import ablate


@pytest.mark.usefixtures("no_figures")
def test_ablations_share_the_folds_and_models_of_cv(bags, quick, tmp_path, monkeypatch):
    write, tables = ablate.write_ablation, {}

    def recording(*args, **given):
        tables.update(given)
        write(*args, **given)

    monkeypatch.setattr(ablate, "write_ablation", recording)
    options = quick | {"outer_folds": 2, "inner_folds": 2}
    result = slidesurv.ablate(bags.features, bags.outcomes, out=tmp_path / "ablate", **options)
    study = slidesurv.cv(bags.features, bags.outcomes, out=tmp_path / "cv", **options)
    expected = study.metrics["models"]["mhattnsurv"]["c_index"]

    heads = tables["heads"].groupby("heads")["c_index"].mean()
    assert heads.index.tolist() == [1, 4, 8, 16]  # These bags have only 16 features.
    assert heads[8] == pytest.approx(expected)
    assert (
        tables["train_patches"]["patches"].tolist() == np.repeat(2 ** np.arange(3, 9), 2).tolist()
    )
    draws = tables["test_patches"].groupby("patches")["c_index"]
    assert draws.size().to_dict() == {8: 10, 16: 10, "all": 1}
    assert draws.mean()["all"] == pytest.approx(expected)
    assert draws.std()[8] > 0
    assert "first outer fold" in result.report.read_text()
