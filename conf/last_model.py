"""Stores which model was last built for this machine. Commands use that model when none is named."""

from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ValidationError

from luce.progress import notice_once
from luce.storage import home, replacing


class _Record(BaseModel):
    version: Literal[1] = 1
    model: str


def last_model() -> str | None:
    try:
        return _Record.model_validate_json(_path().read_bytes()).model
    except (OSError, ValidationError):
        return None


def remember_model(choice: str) -> None:
    try:
        with replacing(_path()) as temporary:
            temporary.write_text(_Record(model=choice).model_dump_json(), encoding="utf-8")
    except OSError as error:
        notice_once(f"Later commands will not default to this model: {error}")


def _path() -> Path:
    return home() / "last_model.json"
