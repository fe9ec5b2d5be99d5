"""Renders a reply's Markdown as sanitized HTML. The text is untrusted, so the server calls this only in a worker."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from html import escape

import nh3
from markdown_it import MarkdownIt
from markdown_it.renderer import RendererHTML
from markdown_it.rules_core import StateCore
from markdown_it.rules_inline import StateInline
from markdown_it.token import Token
from markdown_it.utils import EnvType, OptionsDict
from pydantic_core import to_json
from pygments import highlight
from pygments.formatters import HtmlFormatter
from pygments.lexer import Lexer
from pygments.lexers import get_lexer_by_name
from pygments.token import STANDARD_TYPES
from pygments.util import ClassNotFound

from luce.serve.http.errors import ApiError
from luce.serve.workers.worker import stage

# Each use of a link reference repeats its URL, so a short text can expand to a long page.
MAX_HTML_MIB = 8
# These are CommonMark's line endings. `str.splitlines` also splits at form feeds and the like.
_LINE_ENDING = re.compile(r"\r\n?|\n")
_BR_TAG = re.compile(r"<br ?/?>", re.IGNORECASE)
_LINK_SCHEMES = ("http", "https", "mailto")


@dataclass(frozen=True)
class Rendered:
    # The HTML of the blocks that no further text can change.
    stable: str
    # The length of those blocks' source, in UTF-16 code units, as JavaScript counts it.
    stable_length: int
    # The HTML of the rest.
    tail: str


class MarkdownRenderer:
    """CommonMark with tables, strikethrough, bare URLs and syntax highlighting. Raw HTML is shown as text."""

    def __init__(self) -> None:
        parser = MarkdownIt("js-default", {"html": False, "breaks": True, "linkify": True, "highlight": _highlighted})
        parser.linkify.set({"fuzzy_link": False, "fuzzy_email": False})  # type: ignore[union-attr]  # `main.py` is no URL
        parser.validateLink = _is_safe_link  # type: ignore[method-assign]  # markdown-it's documented hook
        parser.inline.ruler.before("html_inline", "br_tag", _br_tag)
        parser.core.ruler.push("presentation", _set_presentation_attributes)
        parser.add_render_rule("image", _image_as_link)
        self._parser = parser
        self._sanitizer = nh3.Cleaner(
            tags={"p", "br", "hr", "blockquote", "pre", "code", "span", "em", "strong", "s", "a", "ul", "ol", "li"}
            | {"h1", "h2", "h3", "h4", "h5", "h6", "table", "thead", "tbody", "tr", "th", "td"},
            attributes={"*": set(), "a": {"href"}, "ol": {"start"}, "code": {"data-language"}}
            | {"th": {"align"}, "td": {"align"}},
            allowed_classes={"span": set(STANDARD_TYPES.values()) - {""}},
            url_schemes=set(_LINK_SCHEMES),
            set_tag_attribute_values={"a": {"target": "_blank"}},
        )

    def render(self, text: str, *, is_partial: bool = False) -> Rendered:
        """`is_partial` says that the text is still streaming. The caller need never send its stable part again."""
        env: EnvType = {}
        tokens = self._parser.parse(text, env)
        index, offset = _start_of_tail(text, tokens) if is_partial else (len(tokens), len(text))
        stable, tail = (self._html(part, env) for part in (tokens[:index], tokens[index:]))
        return Rendered(stable, len(text[:offset].encode("utf-16-le")) // 2, tail)

    def _html(self, tokens: Sequence[Token], env: EnvType) -> str:
        return self._sanitizer.clean(self._parser.renderer.render(tokens, self._parser.options, env))


def rendered_json(renderer: MarkdownRenderer, *, data: bytes, is_partial: bool) -> bytes:
    """This is the workers' job. The fork server has imported this module, so a new worker need import nothing."""
    with stage("rendering Markdown", "the page shows such a reply as plain text"):
        body = to_json(renderer.render(data.decode(errors="replace"), is_partial=is_partial))
    if len(body) > MAX_HTML_MIB * 2**20:
        raise ApiError(f"the Markdown expands to over {MAX_HTML_MIB} MiB of HTML", code="limit_exceeded")
    return body


def _start_of_tail(text: str, tokens: Sequence[Token]) -> tuple[int, int]:
    """Returns the token index and the text offset of the last top-level block that starts on a complete line.

    An incomplete line cannot close the block before it: a paragraph "2" may still become the list item "2. Next".
    """
    line_starts = [0, *(ending.end() for ending in _LINE_ENDING.finditer(text))]
    for index, token in reversed(list(enumerate(tokens))):
        if token.level == 0 and token.map and token.map[0] < len(line_starts) - 1:
            return index, line_starts[token.map[0]]
    return 0, 0


def _is_safe_link(url: str) -> bool:
    """A relative link is refused too, because it would point at this server's routes."""
    return url.lower().startswith(tuple(f"{scheme}:" for scheme in _LINK_SCHEMES))


def _br_tag(state: StateInline, silent: bool) -> bool:
    """Models write `<br>` in table cells, where Markdown has no other line break."""
    if match := _BR_TAG.match(state.src, state.pos, state.posMax):
        if not silent:
            state.push("hardbreak", "br", 0)
        state.pos = match.end()
    return bool(match)


def _set_presentation_attributes(state: StateCore) -> None:
    for token in state.tokens:
        if token.type == "fence" and token.info.split():
            token.attrSet("data-language", token.info.split()[0])
        elif style := token.attrGet("style"):  # a table cell's alignment; the page's CSP forbids inline styles
            token.attrSet("align", str(style).removeprefix("text-align:"))


def _image_as_link(
    renderer: RendererHTML, tokens: Sequence[Token], index: int, options: OptionsDict, env: EnvType
) -> str:
    """A browser fetches an image unasked, so a prompt injection could leak the conversation through its URL."""
    url = str(tokens[index].attrGet("src"))
    label = renderer.renderInlineAsText(tokens[index].children, options, env)
    return f'<a href="{escape(url)}">{escape(label or url)}</a>'


def _highlighted(code: str, language: str, _attributes: str) -> str:
    """Returns "" for an unknown language, and markdown-it then escapes the code itself."""
    lexer = _lexer(language.lower())
    return highlight(code, lexer, HtmlFormatter(nowrap=True)) if lexer else ""


@lru_cache(maxsize=64)
def _lexer(language: str) -> Lexer | None:
    try:
        return get_lexer_by_name(language, stripnl=False)
    except ClassNotFound:
        return None
