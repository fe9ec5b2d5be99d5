"""Reads the lines of a text file that a user typed or saved."""

from pathlib import Path

from luce.errors import LuceError


def placed_lines(path: Path) -> list[tuple[str, str]]:
    """Each line that is not blank, after its place as `path:number`."""
    lines = []
    for number, line in enumerate(path.read_bytes().splitlines(), 1):
        place = f"{path}:{number}"
        try:
            text = line.decode("utf-8-sig").strip()  # files that were joined have a byte order mark at each seam
        except UnicodeDecodeError as error:
            raise LuceError(f"{place}: this is not UTF-8 text; save the file as UTF-8") from error
        if "\0" in text:
            raise LuceError(f"{place}: this has zero bytes, so it is not UTF-8 text; save the file as UTF-8")
        if text:
            lines.append((place, text))
    return lines
