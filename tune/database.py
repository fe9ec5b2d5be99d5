"""Opens the database that holds studies. No message shows the password in its URL."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import optuna
import sqlalchemy
from sqlalchemy.exc import ArgumentError, IntegrityError, ProgrammingError, SQLAlchemyError

from luce.errors import LuceError

ATTEMPTS = 5
CONNECT_SECONDS = 10
_FORMS = "give a URL like sqlite:///study.db or postgresql://USER:PASSWORD@HOST/DATABASE"


class Database:
    """`tune.storage`, or else a file of SQLite's."""

    def __init__(self, storage: str | None, file: Path) -> None:
        self._file = None if storage else file
        self._url = parse_storage(storage) if storage else sqlalchemy.URL.create("sqlite", database=str(file))

    def open(self, name: str, sampler: optuna.samplers.BaseSampler) -> optuna.Study:
        """Workers that start together on an empty database all create its tables, and all but one must try again."""
        url = self._url.render_as_string(hide_password=False)
        with self.explaining(ImportError, ValueError, RuntimeError):
            for _ in range(ATTEMPTS - 1):
                try:
                    return optuna.create_study(storage=url, sampler=sampler, study_name=name, load_if_exists=True)
                except (IntegrityError, ProgrammingError, optuna.exceptions.StorageInternalError):
                    time.sleep(0.5)
            return optuna.create_study(storage=url, sampler=sampler, study_name=name, load_if_exists=True)

    @contextmanager
    def explaining(self, *others: type[Exception]) -> Iterator[None]:
        """Turns the database's faults into one line."""
        faults: tuple[type[Exception], ...] = (SQLAlchemyError, optuna.exceptions.OptunaError, *others)
        try:
            yield
        except faults as error:
            origin = error.__cause__ if isinstance(error.__cause__, SQLAlchemyError | ImportError) else error
            cause = self._without_password(str(origin)).partition("\n")[0]
            if self._file:
                raise LuceError(f"cannot use the study {self._file} ({cause}); delete it to start afresh") from None
            remedy = "check the URL and the server; finished trials are kept"
            if isinstance(origin, ImportError):
                remedy = "install its driver, which for PostgreSQL is the extra luce[postgres]"
            raise LuceError(f"cannot use tune.storage ({cause}); {remedy}") from None

    def _without_password(self, text: str) -> str:
        for password in filter(None, [self._url.password, *self._url.normalized_query.get("password", ())]):
            text = text.replace(password, "***")
        return text


def parse_storage(storage: str) -> sqlalchemy.URL:
    # A URL that is misread may have its password in any part, so these messages quote none.
    try:
        url = sqlalchemy.make_url(storage)
    except (ArgumentError, ValueError):
        raise LuceError(f"tune.storage is not a URL; {_FORMS}") from None
    if url.host and ("@" in url.host or (url.password and "@" in storage.partition("@")[2])):
        raise LuceError("tune.storage has more than one @; write the others as %40")
    if url.drivername in ("postgres", "postgresql"):
        url = url.set(drivername="postgresql+psycopg")
    if url.get_backend_name() == "postgresql" and "connect_timeout" not in url.query:
        url = url.update_query_dict({"connect_timeout": str(CONNECT_SECONDS)})
    return url
