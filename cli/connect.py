"""`luce connect`: prints the configuration that points a client at the server."""

import argparse

from luce.cli.arguments import add_overrides
from luce.conf.compose import parse_overrides
from luce.conf.schema import Config
from luce.errors import LuceError, unknown
from luce.models.sources.resolve import known_header
from luce.models.text.chat import ChatTemplate
from luce.progress import notice
from luce.serve.chat.capabilities import TemplateCapabilities, probe_capabilities
from luce.serve.clients.connect import CLIENT_CONFIGS, warnings_for
from luce.serve.clients.discovery import Endpoint, endpoint_of, running
from luce.tune.profiles.resolve import resolve_config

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
    """Finds the newest server, or the one on `serve.port`. Any other setting describes a server that is not running."""
    given = parse_overrides(overrides)
    port = given.pop("serve.port", None)
    servers = [] if given else [server for server in running() if port in (None, str(server.port))]
    if len(servers) > 1:
        notice(f"Servers run on ports {', '.join(str(server.port) for server in servers)}; choose with serve.port.")
    return servers[0] if servers else None


def _planned(overrides: list[str]) -> Endpoint:
    config = resolve_config(overrides, online=False, speculate=True)
    if not config.serve.port:
        raise LuceError("serve.port=0 has no number until the server runs; start it, then run `luce connect` alone")
    context = config.kv.context or config.kv.auto_context
    notice("This comes from the settings, not from a running server, whose context may be smaller if memory is short.")
    trained = config.model.shapes.context or context
    return endpoint_of(config, config.serve.host, config.serve.port, min(context, trained), _capabilities(config))


def _capabilities(config: Config) -> TemplateCapabilities | None:
    """Returns None if the chat template is not on this machine yet."""
    header = known_header(config.model)
    if header and (config.model.chat_template or "tokenizer.ggml.tokens" in header.metadata):
        return probe_capabilities(ChatTemplate(header, config.model.chat_template))
    return None
