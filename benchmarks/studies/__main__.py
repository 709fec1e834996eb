"""Run the studies, or complete them, and update benchmarks/results and docs/results.md."""

import argparse
from pathlib import Path

from benchmarks.studies.definitions import STUDIES
from benchmarks.studies.export import export
from benchmarks.studies.page import RESULTS, ROOT, write_page
from sb3_double_dueling import ablate
from sb3_double_dueling.common.suggestions import check_names
from sb3_double_dueling.experiments.report.verdict import summary


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.studies", description=__doc__)
    parser.add_argument(
        "names", nargs="*", metavar="NAME", help=f"any of {', '.join(STUDIES)} (default: all)"
    )
    parser.add_argument("--jobs", type=int, default=-1, help="runs at once (default: one a core)")
    parser.add_argument(
        "--dask", metavar="ADDRESS", help="run on a Dask cluster whose workers have this checkout"
    )
    parser.add_argument("--seeds", type=int, help="instead of each study's own number")
    parser.add_argument(
        "--work", type=Path, default=ROOT / "runs" / "studies", help="where the runs are kept"
    )
    args = parser.parse_args()

    failed = False
    try:
        check_names(args.names, STUDIES, "study")
        for name in args.names or STUDIES:
            study = STUDIES[name] if args.seeds is None else STUDIES[name].resized(seeds=args.seeds)
            print(f"\n{name}", flush=True)
            results = ablate(out=args.work / name, jobs=args.jobs, dask=args.dask, **study.arguments)
            print(summary(results), f"Report: {results.path / 'report.html'}", sep="\n")
            if results.failures:
                failed = True
            else:
                export(study, results, RESULTS / name)
                write_page()
    except ValueError as error:
        parser.error(str(error))
    return int(failed)


if __name__ == "__main__":
    raise SystemExit(main())
