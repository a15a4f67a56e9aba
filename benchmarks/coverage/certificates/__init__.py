"""The coverage and width of `certify`, on tables that stand for whole populations."""

from benchmarks.coverage.certificates import problems, study, tables
from benchmarks.coverage.runner import Study

STUDY = Study(
    [sized for problem in problems.PROBLEMS for sized in problem.at_each_size()],
    study.samples,
    repeats=200,
    summarize=study.summarize,
    tables=tables.table,
    keys=("name", "n"),
    seed=lambda problem: problem.n,
    x64=False,
)
