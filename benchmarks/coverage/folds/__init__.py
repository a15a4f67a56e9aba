"""Intervals from ten folds, on real tables, beside the corrected resampled t and nested cross-validation."""

from benchmarks.coverage.folds.problems import PROBLEMS
from benchmarks.coverage.folds.study import samples, summarize, tables
from benchmarks.coverage.runner import Study

STUDY = Study(PROBLEMS, samples, summarize=summarize, tables=tables)
