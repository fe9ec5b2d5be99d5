"""The manual's commands, settings, paths and links are those of the code as it stands."""

import re
import shlex
from functools import cache
from importlib import import_module
from pathlib import Path

import pytest

from luce.cli.arguments import split_overrides
from luce.cli.main import COMMANDS, main
from luce.cli.served_models import resolve_models
from luce.conf.compose import parse_overrides
from luce.conf.layers import kinds_of, settings

CHECKOUT = Path(__file__).parent.parent
PAGES = [CHECKOUT / "README.md", *sorted((CHECKOUT / "docs").glob("*.md"))]
FENCED = re.compile(r"^```(\w*)\n(.*?)^```", re.MULTILINE | re.DOTALL)
# A value that names something of the reader's own: a file, a profile, an Ollama model or a placeholder.
OWN_VALUE = re.compile(r"\./|\.gguf$|\.yaml$|^NAME$|^coding$|^rtx4080$|^qwen2\.5-coder:")
# The guide's own example, and a field of `luce build --json`.
NO_SETTINGS = {"draft.repeat.period", "memory.split"}
FILE_NAME = re.compile(r"\.(py|md|json|jsonl|yaml|gguf|safetensors|h|cpp|cu|so|log)$")

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def prose(page):
    return FENCED.sub("", page.read_text(encoding="utf-8"))


def code_spans(page):
    return re.findall(r"`([^`\n]+)`", prose(page))


def commands(page):
    """Yields the words after `luce` of each command in a shell block, and of each one in the text that has settings."""
    blocks = (block for language, block in FENCED.findall(page.read_text(encoding="utf-8")) if language == "sh")
    lines = [line for block in blocks for line in block.replace("\\\n", " ").splitlines()]
    for line in [*lines, *(span for span in code_spans(page) if "=" in span)]:
        for command in re.findall(r"(?:^|&& |compute-sanitizer )luce ((?:(?! && | < ).)*)", line):
            yield shlex.split(command, comments=True)


def for_absent_cards(override):
    """A hardware config stands for each GPU that a command expects in the machine."""
    return re.sub(r"cuda:\d", "rtx3090", override).replace(" device=", " hardware=")


@cache
def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.slow
@each_page
def test_every_command_parses_and_its_settings_compose(page, monkeypatch, capsys):
    def compose(args):
        given = parse_overrides(split_overrides(args.overrides)[0])
        overrides = [f"{key}={text}" for key, text in given.items() if not OWN_VALUE.search(text)]
        resolve_models(list(map(for_absent_cards, overrides)), online=False)

    for name in COMMANDS:
        monkeypatch.setattr(import_module(f"luce.cli.{name}"), "run", compose)
    for words in commands(page):
        assert main(words) == 0, (words, capsys.readouterr().err)


@each_page
def test_every_setting_exists(page):
    sections = {key.partition(".")[0] for key in settings() if "." in key}
    named = {
        found[0] for span in code_spans(page) for found in re.finditer(r"(?<![\w./-])\w+(\.\w+)+(?![\w/(*-])", span)
    }
    keys = {key for key in named - NO_SETTINGS if key.partition(".")[0] in sections and not FILE_NAME.search(key)}
    assert [key for key in keys if not kinds_of(key) and not any(k.startswith(f"{key}.") for k in settings())] == []


@each_page
def test_every_link_leads_somewhere(page):
    def is_broken(link):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        return not target.exists() or (anchor and anchor not in anchors(target))

    links = re.findall(r"\]\((?!https?:)([^)\s]+)\)", prose(page))
    assert [link for link in links if is_broken(link)] == []


@each_page
def test_every_source_file_exists(page):
    """A path counts if it starts at one of the checkout's folders."""
    text = page.read_text(encoding="utf-8")
    paths = re.findall(r"(?<![\w./-])(?:[\w-]+/)+[\w-]+\.(?:py|h|cpp|cu|j2)\b", text)
    ours = [path for path in paths if (CHECKOUT / path.partition("/")[0]).is_dir()]
    assert [path for path in ours if not (CHECKOUT / path).exists()] == []
