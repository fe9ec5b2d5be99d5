"""`luce run`: answers one prompt, or chats in the terminal."""

import argparse
import sys

from luce.cli.arguments import add_overrides, split_overrides
from luce.engine.startup.images import open_encoder
from luce.engine.startup.loading import open_prefix_cache
from luce.errors import LuceError
from luce.pipeline import load_runner, open_scheduler, prepare
from luce.serve.clients.terminal import Chat
from luce.serve.images.files import process_image_files, read_image_files
from luce.serve.model import Model
from luce.serve.workers.templates import BoundedTemplate
from luce.tune.profiles.resolve import resolve_config


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_overrides(parser, metavar="PROMPT | key=value")
    parser.add_argument("--prompt", help="a prompt that would be mistaken for a setting, such as size=2")
    parser.add_argument(
        "--image", action="append", default=[], metavar="FILE", help="an image for the prompt; it may be repeated"
    )


def run(args: argparse.Namespace) -> None:
    overrides, words = split_overrides(args.overrides)
    config = resolve_config(overrides, speculate=True)
    config.serve.max_running = 1  # there is one request, so one state slot is enough
    config.prefix_cache.disk_gb = 0
    config.prefix_cache.log_misses = False
    prompt = _prompt(args.prompt, words)
    files = read_image_files(args.image, config.serve)
    prepared, weights = prepare(config, images=bool(files))
    config = prepared.config
    template, processor = BoundedTemplate(weights.header, config), prepared.image_processor
    model = Model(weights.header, config, template=template, image_processor=processor, no_images=prepared.no_images)
    images = process_image_files(files, model)
    runner, plan = load_runner(prepared.build, config, weights)
    with runner:
        prefixes = open_prefix_cache(runner, prepared) if prompt is None else None
        scheduler = open_scheduler(runner, config, prefixes, open_encoder(runner, prepared, plan))
        chat = Chat(model, scheduler, plan.request_context, images)
        if prompt is None:
            chat.converse()
        else:
            chat.answer(prompt)


def _prompt(option: str | None, words: list[str]) -> str | None:
    """Returns the prompt from the option, the arguments or standard input, or None for an interactive chat."""
    if option is not None and words:
        raise LuceError(f"{words[0]!r} is not a setting, and --prompt already gives the prompt; leave one out")
    if option is None and not words and sys.stdin.isatty():
        return None
    if option is None:
        option = " ".join(words) if words else _piped_text().rstrip("\r\n")
    if not option.strip():
        raise LuceError('the prompt is empty; give one, as in luce run "Why is the sky blue?"')
    return option


def _piped_text() -> str:
    """A piped file is usually UTF-8 in any locale, while the output of `echo` is in the locale's encoding."""
    data = sys.stdin.buffer.read()
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError:
        return data.decode(sys.stdin.encoding, "replace")
