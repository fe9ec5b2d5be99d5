"""`luce service`: manages `luce serve` as a systemd user service."""

import argparse

from luce.cli.arguments import add_actions, add_dry_run, add_overrides, split_overrides, take_action
from luce.cli.served_models import resolve_models
from luce.errors import LuceError
from luce.progress import notice
from luce.serve.systemd import manager
from luce.serve.systemd.unit import unit_text

ACTIONS = {
    "status": "say whether it runs, and exit with 0 if so (the default)",
    "install": "write the unit, which runs `luce serve` with the given settings",
    "uninstall": "stop it and remove the unit",
    "enable": "start it at every login",
    "disable": "no longer start it at login",
    "start": "start it now",
    "stop": "stop it, once its requests have had time to finish",
    "restart": "restart it, which applies new settings",
    "logs": "print its log",
}
_LOADING = "The model takes a while to load; `luce service logs --follow` shows when it is ready."
_DONE = {
    "enable": "It starts at every login. To start it at boot and keep it after logout, run `loginctl enable-linger`.",
    "disable": "It no longer starts at login.",
    "start": f"Started. {_LOADING}",
    "stop": "Stopped.",
    "restart": f"Restarted. {_LOADING}",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_overrides(parser, metavar="ACTION | key=value")
    add_actions(parser, ACTIONS)
    add_dry_run(parser, "with install: print the unit, and write nothing")
    parser.add_argument("-f", "--follow", action="store_true", help="with logs: keep printing new lines")
    parser.add_argument("-n", "--lines", type=int, default=100, help="with logs: how many of the last lines")


def run(args: argparse.Namespace) -> int:
    overrides, words = split_overrides(args.overrides)
    action, rest = take_action(words, ACTIONS)
    if action == "install":
        _install([*overrides, *rest], dry_run=args.dry_run)
    elif extra := [*rest, *overrides, *(["--dry-run"] if args.dry_run else [])]:
        raise LuceError(f"`luce service {action}` takes no {extra[0]!r}; only `luce service install` has settings")
    elif action == "status":
        return manager.show_status()
    elif action == "logs":
        manager.show_logs(lines=args.lines, follow=args.follow)
    elif action == "uninstall":
        manager.uninstall()
        print(f"Removed {manager.unit_path()}.")
    else:
        manager.control(action)
        print(_DONE[action])
    return 0


def _install(overrides: list[str], *, dry_run: bool) -> None:
    configs = [model.config for model in resolve_models(overrides, online=False)]
    config = configs[0]
    text = unit_text(config, overrides)
    if dry_run:
        print(text, end="")
        return
    verb = "restart" if manager.unit_path().exists() else "start"
    manager.install(text, private=bool(config.serve.api_key))
    if config.serve.api_key:
        notice("Only you can read the unit, but the key is on the server's command line, which `ps` shows to others.")
    print(f"Wrote {manager.unit_path()}, which serves {', '.join(each.model.name for each in configs)}.")
    print(f"Run it with `luce service {verb}`, and at every login with `luce service enable`.")
