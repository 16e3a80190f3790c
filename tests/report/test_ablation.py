import numpy as np
import pandas as pd
import pytest

from slidesurv.report.ablation import write_ablation
from slidesurv.settings import Settings


def test_tables_hold_the_means_in_numeric_order(tmp_path):
    rng = np.random.default_rng(0)

    def scores(columns, *levels):
        table = pd.MultiIndex.from_product(levels, names=columns).to_frame(index=False)
        return table.assign(c_index=rng.normal(0.62, 0.02, len(table)))

    heads = scores(["heads", "repeat", "fold"], [16, 1, 8], [1, 2], range(1, 6))
    heads.loc[heads.heads == 1, "c_index"] -= 0.2
    heads.loc[0, "c_index"] = np.nan
    train = scores(["patches", "inner_fold"], [128, 8, 32], range(1, 5))
    test = scores(["patches", "draw"], ["all", 1000, 32], range(1, 11)).iloc[9:]
    opening = write_ablation(
        tmp_path, Settings(), heads=heads, train_patches=train, test_patches=test
    )

    def table(name):
        return pd.read_csv(tmp_path / "tables" / f"{name}.csv")

    assert list(table("heads")["C-index"]) == pytest.approx(
        list(heads.groupby("heads").c_index.mean())
    )
    assert "With 1 it differs clearly from 8 heads" in opening[0]
    means = train.groupby("patches").c_index.mean()
    assert list(table("train-patches")["Validation c-index"]) == pytest.approx(list(means))
    assert list(table("test-patches")["Patches"]) == ["32", "1000", "all"]
    spread = test.c_index[test.patches == 32].std()
    assert table("test-patches")["Standard deviation"][0] == pytest.approx(spread)
    assert "validation scores within the first outer fold" in (tmp_path / "report.html").read_text(
        "utf-8"
    )
    assert len(list((tmp_path / "figures").glob("*.pdf"))) == 3
