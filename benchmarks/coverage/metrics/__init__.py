"""Coverage of the intervals of `js.evaluate`, and of `compare` and `select` with a metric."""

from benchmarks.coverage.metrics import problems, study, tables
from benchmarks.coverage.runner import Study

STUDY = Study(
    problems.PROBLEMS,
    study.samples,
    repeats=1500,
    summarize=study.summarize,
    tables=tables.tables,
    keys=("setting", "name"),
)
