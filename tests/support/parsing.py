"""Parses a reply in any chunks, and summarises its parts."""

from itertools import pairwise

from luce.serve.output.events import Closed, Delta, Kind
from luce.serve.output.transcript import Transcript
from luce.serve.parsing.parser import OutputParser, OutputSyntax
from luce.serve.parsing.reasoning import THINK_TAGS
from luce.serve.parsing.xml_calls import XML_CALLS
from support.dialects import TOOLS, loose


def parse(
    chunks,
    call_format=XML_CALLS,
    *,
    schemas=TOOLS,
    in_reasoning=False,
    stops=(),
    one_call=False,
    reasoning_format=THINK_TAGS,
    at_token_limit=False,
):
    """Returns text as a string, reasoning in a list, and a call as (name, arguments), plus "truncated" if it is."""
    transcript = Transcript(stops, one_call=one_call)
    parser = OutputParser(OutputSyntax(True, in_reasoning, call_format, schemas, reasoning_format), transcript)
    for chunk in chunks:
        parser.feed(chunk)
    parser.end(at_token_limit=at_token_limit)
    streamed = ""
    for event in transcript.take_events():
        streamed += event.text if isinstance(event, Delta) else ""
        if isinstance(event, Closed):
            assert event.part.text == streamed
            streamed = ""
    summaries = {
        Kind.TEXT: lambda part: part.text,
        Kind.REASONING: lambda part: [part.text],
        Kind.CALL: lambda part: (
            (part.name, part.text, "truncated") if part.is_truncated else (part.name, loose(part.text))
        ),
    }
    return [summaries[part.kind](part) for part in transcript.parts]


def parse_every_way(text, *args, **options):
    whole = parse([text], *args, **options)
    assert parse(text, *args, **options) == whole
    assert all(parse([text[:cut], text[cut:]], *args, **options) == whole for cut in range(len(text)))
    return whole


def chunked(text, offsets):
    edges = [0, *sorted(offset % (len(text) + 1) for offset in offsets), len(text)]
    return [text[start:end] for start, end in pairwise(edges)]
