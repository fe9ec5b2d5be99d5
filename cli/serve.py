"""`luce serve`: builds the models and serves them over HTTP."""

import argparse
import gc

from luce.bench.host import host_for
from luce.cli.arguments import add_overrides
from luce.cli.served_models import ResolvedModel, blaming, resolve_models
from luce.conf.compose import parse_overrides
from luce.pipeline import prepare
from luce.progress import lossy_stderr
from luce.serve.http.server import listen, serve
from luce.serve.model import Model
from luce.serve.monitoring.props import fixed_props
from luce.serve.pool.startup import ModelToServe, open_pool, plan_alone


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_overrides(parser)


@lossy_stderr()
def run(args: argparse.Namespace) -> None:
    models = resolve_models(args.overrides)
    with listen(models[0].config.serve) as listener:
        serve(listener, open_pool([_prepare(model) for model in models]))
    # The interpreter's last garbage collections would take most of a second of the 10 s that `docker stop` allows.
    gc.freeze()


def _prepare(model: ResolvedModel) -> ModelToServe:
    """Every model is fetched and built at start-up, so that no request ever waits for a download or a compiler."""
    with blaming(model.entry):
        prepared, weights = prepare(model.config, device=model.device, images=True)
        host = host_for(model.config.hardware).model_dump(mode="json")
        props = fixed_props(prepared, host, parse_overrides(model.overrides))
        processor = prepared.image_processor
        served = Model(weights.header, prepared.config, image_processor=processor, no_images=prepared.no_images)
        return ModelToServe(served, prepared, props, plan_alone(prepared))
