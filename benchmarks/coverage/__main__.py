"""`python -m benchmarks.coverage [study]`: run a study, print its tables, and write its figures as JSON."""

import argparse
import concurrent.futures
import json
import multiprocessing
import os
import pathlib
import pkgutil
import re
import sys

from benchmarks import coverage
from benchmarks.coverage.runner import Report, load, run_problem


def _parser() -> argparse.ArgumentParser:
    modules = {module.name for module in pkgutil.iter_modules(coverage.__path__)}
    parser = argparse.ArgumentParser(prog="python -m benchmarks.coverage", description=__doc__)
    parser.add_argument("study", nargs="?", default="risk", choices=sorted(modules - {"__main__", "runner"}))
    parser.add_argument("--repeats", type=int, help="samples of each problem; costly ones take a share")
    parser.add_argument("--only", default="", help="a regular expression, sought in each problem's title")
    parser.add_argument("--workers", type=int, default=min(os.cpu_count() or 1, 8))
    parser.add_argument("--json", type=pathlib.Path, help="where to write every figure, after each problem")
    parser.add_argument("--resume", action="store_true", help="keep the problems that the JSON already holds")
    parser.add_argument("--figure", type=pathlib.Path, help="where to save a picture")
    return parser


def main(arguments: list[str] | None = None) -> None:
    parser = _parser()
    args = parser.parse_args(arguments)
    study = load(args.study)
    titles = [study.title(study.identify(problem)) for problem in study.problems]
    chosen = [index for index, title in enumerate(titles) if re.search(args.only, title)]
    if not chosen:
        parser.error("--only matches none of these:\n" + "\n".join(titles))
    if args.resume and not args.json:
        parser.error("--resume needs --json")
    if args.figure and not study.figure:
        parser.error(f"the study {args.study} has no figure")

    reports: list[Report] = json.loads(args.json.read_text(encoding="utf-8")) if args.resume else []
    known = {study.title(report) for report in reports}
    os.environ["OPENBLAS_NUM_THREADS"] = "1"
    with concurrent.futures.ProcessPoolExecutor(args.workers, multiprocessing.get_context("spawn")) as pool:
        # The costliest problems are listed last, and should start first.
        futures = [
            pool.submit(run_problem, args.study, index, args.repeats or study.repeats)
            for index in reversed(chosen)
            if titles[index] not in known
        ]
        for future in concurrent.futures.as_completed(futures):
            done = future.result()
            print(f"{study.title(done)}, {done['seconds']:.0f} s", file=sys.stderr)
            reports = sorted([*reports, done], key=lambda report: titles.index(study.title(report)))
            if args.json:
                lines = ",\n".join(json.dumps(report, ensure_ascii=False) for report in reports)
                args.json.write_text(f"[\n{lines}\n]\n", encoding="utf-8")
    print(study.tables(reports))
    if args.figure:
        study.figure(reports, args.figure)


if __name__ == "__main__":
    main()
