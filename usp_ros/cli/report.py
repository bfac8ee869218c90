"""Make one self-contained HTML page from results."""

import argparse

from usp_ros.cli import options as shared


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("results", type=shared.path, nargs="+", metavar="RESULT.json", help="From evaluate or score.")
    parser.add_argument("-o", "--out", type=shared.path, default="report.html", help="Default: report.html.")


def run(options: argparse.Namespace) -> None:
    from usp_ros.bench.report import render
    from usp_ros.bench.results import read_result
    from usp_ros.files import staged

    page = render([read_result(path) for path in options.results])
    with staged(options.out, replace=options.out.suffix in (".html", ".htm")) as draft:
        draft.write_text(page, encoding="utf-8")
    print(f"wrote {options.out}")
