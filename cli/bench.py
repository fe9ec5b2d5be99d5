"""`luce bench speed`"""

import argparse

from luce.bench.report import speed_report
from luce.bench.speed import measure_speed
from luce.cli.shared import add_json, add_overrides, print_json
from luce.errors import unknown
from luce.tune.profiles import resolve_config

BENCHMARKS = ("speed",)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("benchmark", help="speed: prefill, and steps of 1 to 64 rows against the memory limit")
    add_overrides(parser)
    add_json(parser)


def run(args: argparse.Namespace) -> None:
    if args.benchmark not in BENCHMARKS:
        raise unknown("benchmark", args.benchmark, BENCHMARKS)
    result = measure_speed(resolve_config(args.overrides))
    if args.json:
        print_json(result.model_dump(mode="json"))
    else:
        print(speed_report(result))
