"""Coverage of the true risk by `assess`, `compare` and `select`, beside other people's error bars."""

from benchmarks.coverage.risk import figure, problems, study, tables
from benchmarks.coverage.runner import Study

STUDY = Study(
    problems.PROBLEMS,
    study.samples,
    repeats=1500,
    summarize=study.summarize,
    tables=tables.tables,
    figure=figure.save,
)
