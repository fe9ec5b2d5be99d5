"""Runs `luce tune` in this process."""

import json

from luce.cli.main import main

QUICK = ["hardware=cpu", "hardware.units=1", "tune.context=8", "tune.few_rows=4", "tune.repeats=3"]


def searching(folder, model, space):
    """The words of a quick search through `space`."""
    (folder / "space.yaml").write_text(json.dumps(space))
    return ["tune", f"model={model}", f"tune.space={folder / 'space.yaml'}", "tune.race_rounds=2", *QUICK]


def tuned(capsys, words):
    """The command's JSON and its log."""
    status = main([*words, "--json"])
    out, err = capsys.readouterr()
    assert status == 0, err
    return json.loads(out), err
