"""`luce tune`"""

import argparse

from luce.cli.shared import add_json, add_overrides, print_json
from luce.tune.tuner import Tuned, tune
from luce.tune.values import describe


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_overrides(parser)
    add_json(parser)


def run(args: argparse.Namespace) -> None:
    tuned = tune(args.overrides)
    if args.json:
        found = {"name": tuned.name, "path": tuned.path, "speedup": tuned.speedup, "study": tuned.study}
        print_json(tuned.profile.model_dump(mode="json") | found | {"verdicts": tuned.verdicts})
    else:
        print(_summary(tuned))


def _summary(tuned: Tuned) -> str:
    measurements = tuned.profile.measurements
    lines = [f"Defaults  {measurements.defaults}"]
    if measurements.beat_defaults:
        lines += [
            f"Tuned     {measurements.tuned}",
            f"{tuned.speedup:.2f} times as fast with {describe(tuned.changes)}",
        ]
    else:
        lines.append("No candidate beat the defaults beyond the noise, so the profile holds the defaults.")
    lines.append("Candidates: " + ", ".join(f"{count} {verdict}" for verdict, count in tuned.verdicts.items()))
    lines.append(f"Saved {tuned.path}; use it with `luce serve profile={tuned.name}`.")
    return "\n".join(lines)
