"""The markup of the formats that put each parameter between tags."""

from dataclasses import dataclass

from luce.serve.parsing.calls import CLOSE, OPEN


@dataclass(frozen=True)
class Tags:
    """Each tag is exactly as the template writes it. The parser requires the newlines only next to a value."""

    before_name: str
    after_name: str
    before_key: str
    after_key: str
    before_value: str
    after_value: str
    # The text between the last parameter and the closer.
    last: str
    opener: str = OPEN
    closer: str = CLOSE
    # The parts of the tags that are control tokens.
    control_tags: tuple[str, ...] = ()

    def head(self, name: str) -> str:
        return f"{self.opener}{self.before_name}{name}{self.after_name}"

    def parameter(self, key: str) -> str:
        return f"{self.before_key}{key}{self.after_key}{self.before_value}"

    @property
    def value_ends(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys((self.after_value.rstrip(), self.after_value.strip())))

    @property
    def after_a_value(self) -> tuple[str, ...]:
        return tuple(filter(None, (self.before_key, self.last.strip(), self.closer)))
