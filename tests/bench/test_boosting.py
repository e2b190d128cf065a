import json

import numpy as np
import pytest

from bench import __main__ as command
from bench.markdown import render
from bench.tables import Measurement, Table, Target
from tests.data.files import text_of


def test_a_lead_is_our_score_less_the_peers():
    rows = {"a": {"fastdist": Measurement.of([0.9]), "peer": Measurement.of([0.91])}}
    assert "-0.0100 (target ≥ -0.0050: MISSED)" in render(
        Table("", "", rows, [Target(-0.005)], "lead", "score")
    )


@pytest.mark.slow
def test_both_sides_are_scored_on_a_folder_of_tables(tmp_path):
    pytest.importorskip("sklearn")
    random = np.random.default_rng(0)
    for split in ("train", "test"):
        day, x = random.integers(28, size=800), random.normal(size=800)
        table = {"day": [f"2024-02-{d + 1:02}" for d in day], "x": x, "town": random.choice(["a", "b"], 800)}
        (tmp_path / f"sales_{split}.csv").write_text(text_of({**table, "y": day + x}))
        (tmp_path / f"signs_{split}.csv").write_text(text_of({"x": x, "y": np.where(x > 0, "up", "down")}))
    words = ["--tables", tmp_path, "--targets", "sales=y", "signs=y", "--dates", "sales=day", "--quick"]
    assert command.main(["boosting", *map(str, words), "--json", str(tmp_path / "run.json")]) == 0
    scores, times = json.loads((tmp_path / "run.json").read_text())["tables"]
    assert (list(scores["rows"]), list(times["rows"])) == (["sales, R²", "signs, AUC"], ["sales", "signs"])
    assert all(side["median"] > 0.9 for row in scores["rows"].values() for side in row.values())
