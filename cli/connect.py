"""`luce connect`: prints the configuration that points a client at the server."""

import argparse

from luce.cli.arguments import add_overrides
from luce.cli.served_models import resolve_models
from luce.conf.compose import parse_overrides
from luce.conf.schema import Config
from luce.errors import LuceError, unknown
from luce.models.sources.projectors import has_known_projector
from luce.models.sources.resolve import known_header
from luce.progress import notice
from luce.serve.chat.capabilities import TemplateCapabilities, probe_capabilities
from luce.serve.clients.connect import CLIENT_CONFIGS, warnings_for
from luce.serve.clients.discovery import Endpoint, endpoint_of, newest
from luce.serve.workers.templates import BoundedTemplate

ACTIONS = tuple(CLIENT_CONFIGS)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("client", help=", ".join(CLIENT_CONFIGS))
    add_overrides(parser)


def run(args: argparse.Namespace) -> None:
    if args.client not in CLIENT_CONFIGS:
        raise unknown("client", args.client, CLIENT_CONFIGS)
    server = _running(args.overrides) or _planned(args.overrides)
    for warning in warnings_for(args.client, server):
        notice(warning)
    print(CLIENT_CONFIGS[args.client](server))


def _running(overrides: list[str]) -> Endpoint | None:
    """`serve.port` and `model` choose a running server. Any other setting describes one that is not running."""
    given = parse_overrides(overrides)
    port, model = given.pop("serve.port", None), given.pop("model", None)
    return None if given else newest(port, model)


def _planned(overrides: list[str]) -> Endpoint:
    configs = [model.config for model in resolve_models(overrides, online=False)]
    if not configs[0].serve.port:
        raise LuceError("serve.port=0 has no number until the server runs; start it, then run `luce connect` alone")
    notice("This comes from the settings, not from a running server, whose context may be smaller if memory is short.")
    default, *others = map(_planned_endpoint, configs)
    return default.model_copy(update={"others": tuple(others)})


def _planned_endpoint(config: Config) -> Endpoint:
    context = config.kv.context or config.kv.auto_context
    trained = config.model.shapes.context or context
    host, port, images = config.serve.host, config.serve.port, has_known_projector(config.model)
    return endpoint_of(config, host, port, min(context, trained), _capabilities(config), images=images)


def _capabilities(config: Config) -> TemplateCapabilities | None:
    """Returns None if the chat template is not on this machine yet."""
    header = known_header(config.model)
    if header and (config.model.chat_template or "tokenizer.ggml.tokens" in header.metadata):
        return probe_capabilities(BoundedTemplate(header, config))
    return None
