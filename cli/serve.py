"""`luce serve`: builds a model and serves it over HTTP."""

import argparse

from luce.bench.host import host_for
from luce.cli.arguments import add_overrides
from luce.conf.compose import parse_overrides
from luce.pipeline import prepare
from luce.progress import lossy_stderr
from luce.serve.http.server import listen, serve
from luce.serve.model import Model
from luce.serve.monitoring.props import fixed_props
from luce.serve.pool.pool import ModelPool
from luce.serve.pool.startup import served_model
from luce.tune.profiles.resolve import resolve_config


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_overrides(parser)


@lossy_stderr()
def run(args: argparse.Namespace) -> None:
    config = resolve_config(args.overrides, speculate=True)
    with listen(config.serve) as listener:
        prepared, weights = prepare(config)
        host = host_for(config.hardware).model_dump(mode="json")
        props = fixed_props(prepared, host, parse_overrides(args.overrides))
        serve(listener, ModelPool([served_model(Model(weights.header, prepared.config), prepared, props)]))
