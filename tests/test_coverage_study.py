"""A quick, seeded part of the coverage study, and the runner that all studies share."""

import dataclasses
import json
import re
import types
from pathlib import Path

import jax
import numpy as np
import pytest
from reference import regression
from sklearn import ensemble, tree

import jaxstab as js
from benchmarks.coverage import runner
from benchmarks.coverage.__main__ import main
from benchmarks.coverage.risk import STUDY, trees


@pytest.mark.parametrize(
    "name",
    [
        "breast cancer, ridge classifier",
        pytest.param("ridge α=1, d=5", marks=pytest.mark.slow),
        pytest.param("compare: ridge α=5 and 7, d=20", marks=pytest.mark.slow),
    ],
)
def test_the_default_interval_covers_and_is_not_wide(name):
    problem = next(problem for problem in STUDY.problems if problem.name == name)
    report = STUDY.run(dataclasses.replace(problem, with_peers=problem.n == 30), repeats=250)
    scores = report["methods"]["0.05"]
    for method in ("default", "sampled"):
        assert scores[method]["coverage"] >= 0.92 and scores[method]["width"] < 1.4
    assert scores["efron_stein"]["coverage"] >= 0.97
    assert report["methods"]["0.01"]["default"]["coverage"] >= 0.97
    assert problem.n != 30 or all(
        scores[peer]["coverage"] > 0.7 for peer in ("hold-out", "resampled t", "nested CV")
    )
    assert name in STUDY.tables([report])


@pytest.mark.slow
def test_the_example_for_contributors_is_a_whole_study():
    page = (Path(__file__).parents[1] / "CONTRIBUTING.md").read_text(encoding="utf-8")
    module = {}
    exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], module)
    study = module["STUDY"]
    report = study.run(study.problems[0], 3)
    assert report["methods"]["default"]["repeats"] == 3 and report["name"] in study.tables([report])


def test_a_study_is_seeded_by_name_and_counts_a_failure_as_a_miss():
    def samples(problem, rng, repeats):
        for i, z in enumerate(rng.normal(size=repeats)):
            yield {"z": runner.Outcome(0.0, z, z - 1, z + 1, ok=i > 9), "draw": z}

    report = runner.Study([], samples).run(types.SimpleNamespace(name="mean", effort=0.5), 200)
    z, score = np.random.default_rng(runner.checksum("mean")).normal(size=100), report["methods"]["z"]
    assert score["failed"] == 10 and score["coverage"] == np.sum(abs(z[10:]) <= 1) / 100
    assert runner.coverage_where_ok(score) == pytest.approx(np.mean(abs(z[10:]) <= 1))
    assert score["width"] == pytest.approx(1 / np.quantile(abs(z), 0.95))
    assert report["numbers"]["draw"]["mean"] == z.mean()


@pytest.mark.slow
def test_the_command_writes_its_reports_and_resumes(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("OPENBLAS_NUM_THREADS", "1")
    path = tmp_path / "reports.json"
    command = ["new_rows", "--workers", "1", "--json", str(path)]
    main([*command, "--only", "heavy", "--repeats", "2"])
    main([*command, "--only", "heavy|ridge, 100", "--repeats", "3", "--resume"])
    found = [(report["name"], report["repeats"]) for report in json.loads(path.read_text(encoding="utf-8"))]
    assert found == [("ridge, 100×5", 3), ("ridge, heavy and uneven noise", 2)]
    assert "| ridge, 100×5 |" in capsys.readouterr().out


@pytest.mark.slow
def test_the_studys_trees_are_scikit_learns(x64):
    X, y = regression(40, 4)
    weights = np.random.default_rng(0).integers(3, size=40).astype(float)
    # Two columns may split a small node's own rows alike, and new rows not.
    ours, at = jax.jit(trees.grow, static_argnums=3)(X, y, weights, 3), X[weights > 0]
    theirs = tree.DecisionTreeRegressor(max_depth=3).fit(X, y, weights)
    np.testing.assert_allclose(jax.vmap(ours.predict)(at), theirs.predict(at))
    boosted = ensemble.GradientBoostingRegressor(n_estimators=30, learning_rate=0.2, max_depth=1).fit(X, y)
    np.testing.assert_allclose(js.fit(trees.Boosting(), X, y).predict(X), boosted.predict(X))
