"""`luce models`: lists, downloads and removes models, and loads and unloads those of a running server."""

import argparse
from dataclasses import asdict
from functools import partial

from luce.cli.arguments import add_actions, add_dry_run, add_json, add_overrides, split_overrides, take_action
from luce.cli.catalog import IS_DRAFTER, Entry, downloads_of, entries_for, other_entries
from luce.cli.output import disk_size, print_json, table
from luce.conf import files
from luce.conf.compose import FIRST_MODEL, parse_overrides
from luce.conf.detect.device import GIB
from luce.conf.schema import Config
from luce.errors import LuceError
from luce.pipeline import fetch_with_usable_drafter
from luce.progress import bar, notice
from luce.serve.chat.conversation import Json
from luce.serve.clients import control
from luce.serve.clients.discovery import newest, running
from luce.tune.profiles.resolve import Composer, resolve_config

ACTIONS = {
    "list": "every configured or downloaded model, its size, and whether it fits (the default)",
    "download": "fetch the named models and their drafters",
    "remove": "delete the named models and their drafters from the Hugging Face cache",
    "status": "the models of the running server, and whether each is loaded",
    "load": "have the running server load the named models, or its default",
    "unload": "have the running server free the memory of the named models, or of all",
}
NAMES = "model"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_overrides(parser, metavar="ACTION | MODEL | key=value")
    add_actions(parser, ACTIONS)
    add_dry_run(parser)
    add_json(parser)


def run(args: argparse.Namespace) -> None:
    overrides, words = split_overrides(args.overrides)
    action, names = take_action(words, ACTIONS)
    given = parse_overrides(overrides)
    names += [given["model"]] if "model" in given else []
    if args.dry_run and action != "remove":
        raise LuceError("--dry-run goes with `luce models remove`; leave it out")
    if action == "list":
        _list(names, overrides, as_json=args.json)
        return
    if action in ("status", "load", "unload"):
        _control(action, names, given, as_json=args.json)
        return
    if not names:
        raise LuceError(f"name a model, as in `luce models {action} {FIRST_MODEL}`")
    configs = [_config(name, overrides, online=action == "download") for name in dict.fromkeys(names)]
    if action == "download":
        _download(configs, as_json=args.json)
    else:
        _remove(configs, dry_run=args.dry_run, as_json=args.json)


def _control(action: str, names: list[str], given: dict[str, str], *, as_json: bool) -> None:
    if key := next((key for key in given if key not in ("model", "serve.port")), None):
        raise LuceError(f"`luce models {action}` asks a running server, so it takes no {key}; only serve.port applies")
    port = given.get("serve.port")
    if not (server := (names and newest(port, names[0])) or newest(port)):
        raise LuceError(f"no server is running{f' on port {port}' if port else ''}; start one with `luce serve`")
    if change := {"load": control.load_model, "unload": control.unload_model}.get(action):
        for name in names:
            change(server, name)
        if not names:
            change(server, None)
    models = control.list_models(server)
    if as_json:
        print_json({"url": server.url, "models": models})
    else:
        print(table([("model", "device", "context", "memory", "state"), *map(_status_row, models)]))


def _status_row(model: Json) -> list[str]:
    state, memory = ": ".join(model["status"].values()), f"{model['memory_bytes'] / GIB:.2f} GiB"
    return [model["id"], model["device"], f"{model['context_length']:,}", memory, state]


def _config(name: str, overrides: list[str], *, online: bool = False) -> Config:
    """Applies a profile only if one is named, because choosing the best one would open the weights."""
    overrides = [*overrides, f"model={name}"]
    if "profile" in parse_overrides(overrides):
        return resolve_config(overrides, online=online, speculate=True)
    return Composer(online, speculate=True).load(overrides)


def _list(names: list[str], overrides: list[str], *, as_json: bool) -> None:
    # Reading every configured model's header would download hundreds of megabytes, so only named ones are looked up.
    online = bool(names)
    load = partial(_config, overrides=overrides, online=online)
    listed, entries = names or files.names("model"), []
    with entries_for(listed, load, online=online) as planned:
        # An error in the command line ends the command here, while one in a config affects only that model's row.
        hardware = [_config(name, overrides) for name in names or [FIRST_MODEL]][-1].hardware
        with bar("Planning", len(listed)) as advance:
            for entry in planned:
                entries.append(entry)
                advance(1)
    entries += [] if names else other_entries(entries, load)
    if as_json:
        print_json({"hardware": hardware.name, "memory_gib": hardware.memory_gib, "models": list(map(asdict, entries))})
        return
    print(f"On {hardware.name}" + (f", with {hardware.memory_gib:.1f} GiB:" if hardware.memory_gib else ":"))
    print(table([("model", "quant", "draft", "downloaded", "weights", "memory", "fits"), *map(_row, entries)]))
    if any(entry.estimated for entry in entries):
        print("A size with ~ is an estimate. `luce models list NAME` reads the published file's header.")


def _row(entry: Entry) -> list[str]:
    sizes = [f"{size / GIB:5.2f} GiB" if size else "-" for size in (entry.weights, entry.memory)]
    sizes = [f"~{size.strip()}" if entry.estimated and size != "-" else size for size in sizes]
    if entry.problem == IS_DRAFTER:
        fits = "(a drafter)"
    elif entry.fits is None:
        fits = f"unknown: {entry.problem}"
    elif entry.memory is None:
        fits = f"unsupported: {entry.problem}"
    elif entry.largest_context:
        fits = f"{'yes,' if entry.fits else 'only'} up to {entry.largest_context:,} tokens"
    else:
        fits = "no"
    return [entry.name, entry.quant or "-", entry.draft or "-", "yes" if entry.path else "no", *sizes, fits]


def _download(configs: list[Config], *, as_json: bool) -> None:
    paths = {config.model.name: fetch_with_usable_drafter(config)[1].path for config in configs}
    if as_json:
        print_json({"paths": paths})
    else:
        print(table((name, str(path)) for name, path in paths.items()))


def _remove(configs: list[Config], *, dry_run: bool, as_json: bool) -> None:
    names = [config.model.name for config in configs]
    served = (model for server in running() for model in server.all_models)
    if not dry_run and (server := next((each for each in served if each.model in names), None)):
        raise LuceError(f"the server on port {server.port} is using {server.model}; stop it first")
    places = dict.fromkeys(place for config in configs for place in downloads_of(config))
    checkpoints = [path for place in places if (path := place.cached()) and path.is_dir()]
    freed = [(place.repo, size) for place in places if (size := place.remove(dry_run=dry_run))]
    if as_json:
        print_json({"dry_run": dry_run, "removed": [{"repo": repo, "bytes": size} for repo, size in freed]})
    elif freed:
        for repo, size in freed:
            print(f"{'Would remove' if dry_run else 'Removed'} {disk_size(size)} of {repo}.")
    else:
        print(f"No download of {' or '.join(names)} takes any space.")
    if checkpoints:
        notice("A copy that luce imported from a checkpoint stays until `luce clean models`.")
