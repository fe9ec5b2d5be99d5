"""Translates JSON Schema's `pattern` and `format` into the regexes of llguidance's Lark dialect."""

import re

ANY_TEXT = "(?s:.*)"
# An atom is an escape, a character class, the opening of a lookaround or of another group, or one character.
_ATOM = re.compile(r"\\[pP]\{[^}]*\}|\\.|\[\^?(?:\\.|[^\]\\])*\]|\(\?<?[=!]|\(\?:|.", re.DOTALL)
_LOOKAROUNDS = ("(?=", "(?!", "(?<=", "(?<!")
# These classes are ASCII in JSON Schema, and would be Unicode in Lark. A slash or a newline would end a Lark regex.
_IN_LARK = {r"\d": "[0-9]", r"\D": "[^0-9]", r"\w": "[0-9A-Za-z_]", r"\W": "[^0-9A-Za-z_]", "/": r"\/", "\n": r"\n"}

_HEX = "[0-9a-fA-F]"
_DATE = r"\d{4}-(?:(?:0[1-9]|1[0-2])-(?:0[1-9]|1\d|2[0-8])|(?:0[13-9]|1[0-2])-(?:29|30)|(?:0[13578]|1[02])-31)"
_LEAP_DAY = r"(?:\d\d(?:0[48]|[2468][048]|[13579][26])|(?:[02468][048]|[13579][26])00)-02-29"
_TIME = r"(?:[01]\d|2[0-3]):[0-5]\d:[0-5]\d(?:\.\d+)?(?:Z|[+-](?:[01]\d|2[0-3]):[0-5]\d)"
_CLOCK = r"T(?:\d+H(?:\d+M)?(?:\d+S)?|\d+M(?:\d+S)?|\d+S)"
_LABEL = "[A-Za-z0-9](?:[A-Za-z0-9-]{0,61}[A-Za-z0-9])?"
_OCTET = r"(?:25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_IPV4 = rf"{_OCTET}(?:\.{_OCTET}){{3}}"
_GROUP = f"{_HEX}{{1,4}}"
_IPV6 = "|".join(
    [f"{_GROUP}(?::{_GROUP}){{7}}", f"{_GROUP}(?::{_GROUP}){{6}}::", f"::(?:{_GROUP}(?::{_GROUP}){{0,6}})?"]
    + [f"(?:{_GROUP}:){{{before}}}:(?:{_GROUP}(?::{_GROUP}){{0,{6 - before}}})?" for before in range(1, 7)]
)
_UUID = f"{_HEX}{{8}}-{_HEX}{{4}}-VERSION{_HEX}{{3}}-VARIANT{_HEX}{{3}}-{_HEX}{{12}}"
_FORMATS = {
    "date": f"{_DATE}|{_LEAP_DAY}",
    "time": _TIME,
    "date-time": f"(?:{_DATE}|{_LEAP_DAY})T{_TIME}",
    "duration": rf"P(?:\d+W|(?:\d+Y(?:\d+M)?(?:\d+D)?|\d+M(?:\d+D)?|\d+D)(?:{_CLOCK})?|{_CLOCK})",
    "hostname": rf"{_LABEL}(?:\.{_LABEL})*",
    "email": rf"[\w%+'-]+(?:\.[\w%+'-]+)*@{_LABEL}(?:\.{_LABEL})+",
    "ipv4": _IPV4,
    "ipv6": _IPV6,
    "uri": r"[A-Za-z][A-Za-z0-9+.-]*:(?:[\w.~:/?#@!$&'()*+,;=\[\]-]|%[0-9a-fA-F]{2})+",
    "uuid": _UUID.replace("VERSION", _HEX).replace("VARIANT", _HEX),
}
# llguidance enforces these formats in JSON by itself.
JSON_FORMATS = frozenset(_FORMATS)
# These are pydantic's and schemars's own formats.
_FORMATS |= {f"uuid{n}": _UUID.replace("VERSION", str(n)).replace("VARIANT", "[89abAB]") for n in range(1, 9)}
_FORMATS |= dict.fromkeys(("ip", "ipvanyaddress"), f"{_IPV4}|{_IPV6}")
FORMAT_PATTERNS = {name: f"^(?:{regex})$" for name, regex in _FORMATS.items()}


def lark_regex(pattern: str) -> str:
    """Returns a Lark regex for the whole strings in which the pattern has a match."""
    return quoted_regex(_anchored(_ATOM.findall(pattern)))


def fullmatch_regex(pattern: str) -> str:
    """Returns a Lark regex for the strings that the pattern matches whole, with or without anchors."""
    return quoted_regex(_anchored(_ATOM.findall(pattern), "", ""))


def quoted_regex(regex: str) -> str:
    """Quotes a regex that has no anchors for Lark."""
    return "/" + re.sub(r"\\.|[/\n]", lambda found: _IN_LARK.get(found[0], found[0]), regex, flags=re.DOTALL) + "/"


def split_lookaheads(pattern: str) -> list[str]:
    """Returns patterns that together equal this one. A positive lookahead after `^` becomes a pattern of its own."""
    atoms, patterns = _ATOM.findall(pattern), []
    while atoms[:2] == ["^", "(?="] and len(_branches(atoms)) == 1:
        end = _group_end(atoms, 1)
        patterns.append("|".join("^" + "".join(branch) for branch in _branches(atoms[2:end])))
        atoms = ["^", *atoms[end + 1 :]]
    return [*patterns, "".join(atoms)]


def without_lookarounds(pattern: str) -> str:
    """Returns a pattern that matches at least what this one matches."""
    atoms, kept, index = _ATOM.findall(pattern), [], 0
    while index < len(atoms):
        if atoms[index] in _LOOKAROUNDS:
            index = _group_end(atoms, index)
        elif atoms[index] not in (r"\b", r"\B"):
            kept.append(atoms[index])
        index += 1
    return "".join(kept)


def _anchored(atoms: list[str], before: str = ANY_TEXT, after: str = ANY_TEXT) -> str:
    """Lark takes no anchors inside a regex, so each unanchored end of a branch becomes any text."""
    regexes = []
    for branch in _branches(atoms):
        start, end = int(branch[:1] == ["^"]), len(branch) - (branch[-1:] == ["$"])
        head, body, tail = "" if start else before, branch[start:end], "" if end < len(branch) else after
        if body[:1] in (["("], ["(?:"]) and body[1:2] != ["?"] and _group_end(body, 0) == len(body) - 1:
            regexes.append(_anchored(body[1:-1], head, tail))
        else:
            regexes.append(f"{head}(?:{''.join(body)}){tail}")
    return f"(?:{'|'.join(regexes)})"


def _branches(atoms: list[str]) -> list[list[str]]:
    branches: list[list[str]] = [[]]
    depth = 0
    for atom in atoms:
        depth += atom.startswith("(") - (atom == ")")
        if atom == "|" and not depth:
            branches.append([])
        else:
            branches[-1].append(atom)
    return branches


def _group_end(atoms: list[str], start: int) -> int:
    """Returns the index of the parenthesis that closes the group at `start`, or else the length."""
    depth = 0
    for index in range(start, len(atoms)):
        if not (depth := depth + atoms[index].startswith("(") - (atoms[index] == ")")):
            return index
    return len(atoms)
