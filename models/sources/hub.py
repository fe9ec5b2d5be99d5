"""Finds a model's files in the Hugging Face cache, downloads them into it, or removes them from it."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from http import HTTPStatus
from pathlib import Path

from huggingface_hub import constants, errors, hf_hub_download, list_repo_files, scan_cache_dir, snapshot_download

from luce.errors import LuceError
from luce.models.checkpoint import reading, require_importable
from luce.models.checkpoint.generation import GENERATION_CONFIG
from luce.models.checkpoint.tensors import INDEX, weight_files
from luce.models.checkpoint.vocabulary import TEMPLATE
from luce.models.gguf.file import shard_names
from luce.models.sources.transfer import RemoteFile, download_blob, partial_downloads, require_room

DEFAULT_QUANT = "Q4_K_M"
CONFIG = "config.json"
WEIGHTS = re.compile(r"model(\.safetensors)?(-\d+-of-(?P<count>\d+))?\.safetensors")
# A repository may also hold projectors, importance matrices and drafters, whose names have the same quant in them.
COMPANIONS = re.compile(r"mmproj|imatrix\w*\.gguf$|(^|/)(mtp|eagle3)-")
DRAFTERS = re.compile(r"(^|/)(dflash|dspark)-")
# The quant at the end of a file's name, as in m-UD-Q4_K_XL.gguf or m.Q8_0-00001-of-00002.gguf.
QUANT_IN_NAME = re.compile(r"(?i)(^|[-./_])(?P<quant>(UD-)?([IT]?Q\d\w*|B?F\d\d|MXFP4\w*))(-\d{5}-of-\d{5})?\.gguf$")
# The cause and the remedy to report for each HTTP status.
REFUSALS: dict[int, tuple[str, str]] = {
    HTTPStatus.UNAUTHORIZED: ("the hub refused the token", "check HF_TOKEN or run `hf auth login`"),
    HTTPStatus.PAYMENT_REQUIRED: ("the account's allowance for downloads is spent", "raise it on the hub"),
    HTTPStatus.TOO_MANY_REQUESTS: ("the hub has had too many requests", "wait some minutes"),
}


class HubError(LuceError):
    """The hub cannot be reached, refuses a request, or lacks what was asked for."""


class NoSuchQuant(HubError):
    """The repository has GGUF files, but none of the requested quant."""


@dataclass(frozen=True)
class Role:
    """A model or a drafter: its config group, and the files that its checkpoint has beside config.json and weights."""

    group: str
    required: tuple[str, ...] = ()
    optional: tuple[str, ...] = ()


MODEL = Role("model", ("tokenizer.json", "tokenizer_config.json"), (TEMPLATE, GENERATION_CONFIG))


@dataclass(frozen=True)
class HubModel:
    """A model in a hub repository: the GGUF `file`, else the GGUF named after `quant`, else the checkpoint."""

    repo: str
    file: str | None = None
    quant: str | None = None
    revision: str | None = None
    role: Role = MODEL
    # Whether `file` was made from a pattern and `quant`, and so may not be what the publisher called that quant.
    file_is_guess: bool = False

    def cached(self) -> Path | None:
        """Returns the GGUF file or the checkpoint's folder, if it is completely cached. It never uses the network."""
        if not (folder := self._snapshot()):
            return None
        present = _files_in(folder)
        needed = self.needed(present)
        return _model_path(folder / needed[0]) if needed and set(needed) <= set(present) else None

    def remove(self, *, dry_run: bool = False) -> int:
        """Returns the bytes freed. The repository's other files stay, and so do blobs that another revision uses."""
        return self._remove_partial(dry_run=dry_run) + self._remove_complete(dry_run=dry_run)

    def _remove_partial(self, *, dry_run: bool) -> int:
        partial = partial_downloads(self.repo)
        present = _files_in(folder) if (folder := self._snapshot()) else []
        needed = self.needed([*present, *partial.values()])
        paths = [path for path, name in partial.items() if name in needed or (not needed and WEIGHTS.fullmatch(name))]
        size = sum(path.stat().st_size for path in paths)
        for path in [] if dry_run else paths:
            path.unlink()
        return size

    def _remove_complete(self, *, dry_run: bool) -> int:
        if not (folder := self._snapshot()):
            return 0
        present = _files_in(folder)
        paths = {folder.resolve() / name for name in self.needed(present) if name in present}
        cache = scan_cache_dir(folder.parents[2])
        files = [file for repo in cache.repos for revision in repo.revisions for file in revision.files]
        own = [file for file in files if file.file_path in paths]
        if len(own) < len(paths):
            raise LuceError(f"the cache of {self.repo!r} is damaged; delete {folder.parents[1]} by hand")
        deletion = cache.delete_files(*own)
        if not dry_run:
            deletion.execute()
        return deletion.expected_freed_size

    def download(self) -> Path:
        return self.download_files(self.published_names())

    def published_names(self) -> list[str]:
        """Asks the hub which of the repository's files make up the model."""
        with self.translating_errors():
            if self.file and (not self.file_is_guess or self._exists(self.file)):
                return shard_names(self.file)
            offered = self._list_files()
        if not (needed := self.needed(offered)):
            raise self._no_match_error(offered)
        if self.quant and needed[0] == CONFIG:
            require_importable(self.quant.upper(), self.role.group)
        return needed

    def offered_files(self) -> list[str]:
        """Asks the hub for the names of all the repository's files."""
        with self.translating_errors():
            return self._list_files()

    def cached_files(self) -> list[Path]:
        """Lists those of the repository's files that are in the cache. It never uses the network."""
        return [folder / name for name in _files_in(folder)] if (folder := self._snapshot()) else []

    def remote_weights(self, names: list[str]) -> list[RemoteFile]:
        """Looks up the weights among these files, which raises for one that the repository lacks, such as a shard."""
        with self.translating_errors():
            return [RemoteFile.find(self.repo, name, self.revision) for name in names if is_weights(name)]

    def download_files(self, names: list[str]) -> Path:
        """Returns the first of the files, or their folder if that is a checkpoint's config.json."""
        require_room(self.remote_weights(names))
        with self.translating_errors():
            first = self._download_file(names[0], self.revision)
            # A branch may move during a long download, and its files would then end up in different snapshots.
            commit = first.parents[names[0].count("/")].name
            for name in names[1:]:
                self._download_file(name, commit)
        return _model_path(first)

    def _download_file(self, name: str, revision: str | None) -> Path:
        if is_weights(name):
            download_blob(RemoteFile.find(self.repo, name, revision))
        return Path(hf_hub_download(self.repo, name, revision=revision))

    def _exists(self, name: str) -> bool:
        try:
            RemoteFile.find(self.repo, name, self.revision)
        except errors.RemoteEntryNotFoundError:
            return False
        return True

    def needed(self, offered: list[str]) -> list[str]:
        """Returns those of the repository's files that make up the model, or an empty list if none do."""
        if self.file and (self.file in offered or not self.file_is_guess):
            return shard_names(self.file)
        quant = re.escape(self.quant or DEFAULT_QUANT)
        # A config's Q4_K_M must not become a UD-Q4_K_M that happens to be in the cache.
        before = "(?<!UD-)" if self.file else ""
        has_quant = re.compile(rf"(^|[-./_]){before}{quant}(-\d{{5}}-of-\d{{5}})?\.gguf$", re.IGNORECASE)
        if matches := [name for name in self._models(offered) if has_quant.search(name)]:
            return shard_names(min(matches, key=len))  # the shortest name is Q4_K_M, not UD-Q4_K_M
        weights = [match for name in offered if (match := WEIGHTS.fullmatch(name))]
        if self.file or not weights or len(weights) < int(weights[0]["count"] or 1):
            return []
        # The weights are downloaded last, so their presence in the cache shows that the download finished.
        index = [INDEX] if weights[0]["count"] else []
        optional = [name for name in self.role.optional if name in offered]
        return [CONFIG, *self.role.required, *index, *optional, *(match[0] for match in weights)]

    def _list_files(self) -> list[str]:
        try:
            return list_repo_files(self.repo, revision=self.revision)
        except errors.HfHubHTTPError as error:
            # Some mirrors serve files by name but have no listing API.
            if error.response.status_code == HTTPStatus.NOT_FOUND and (names := self._probe_checkpoint()):
                return names
            raise

    def _probe_checkpoint(self) -> list[str]:
        """Finds a checkpoint's files by their conventional names. Returns an empty list if there is no config.json."""
        try:
            folder = Path(hf_hub_download(self.repo, CONFIG, revision=self.revision)).parent
        except errors.HfHubHTTPError:
            return []
        for name in (INDEX, *self.role.optional):
            with suppress(errors.RemoteEntryNotFoundError):
                hf_hub_download(self.repo, name, revision=folder.name)
        with reading(folder):
            return sorted({*_files_in(folder), *(path.name for path in weight_files(folder))})

    def _models(self, offered: list[str]) -> list[str]:
        files = [name for name in offered if name.endswith(".gguf") and not COMPANIONS.search(name)]
        drafters = [name for name in files if DRAFTERS.search(name)]
        return [name for name in files if name not in drafters] if self.role is MODEL else drafters or files

    def _snapshot(self) -> Path | None:
        try:
            # Asking for no file finds the snapshot's folder, however little of the repository it holds.
            found = snapshot_download(self.repo, revision=self.revision, local_files_only=True, allow_patterns=[])
        except (OSError, errors.HFValidationError):
            return None
        return Path(found)

    def _no_match_error(self, offered: list[str]) -> HubError:
        if files := sorted({shard_names(name)[0] for name in self._models(offered)}):
            quant = self.quant or DEFAULT_QUANT
            quants = sorted({match["quant"].upper() for name in files if (match := QUANT_IN_NAME.search(name))})
            key, choices = ("quant", quants) if quants else ("hub.file", files)
            remedy = f"set {self.role.group}.{key} to one of {', '.join(choices)}"
            return NoSuchQuant(f"{self.repo!r} has no {quant} file; {remedy}")
        return HubError(f"{self.repo!r} has neither GGUF files nor a safetensors checkpoint; choose another model")

    @contextmanager
    def translating_errors(self) -> Iterator[None]:
        group = self.role.group
        _complete_socks_schemes()
        try:
            yield
        except errors.GatedRepoError as error:
            raise HubError(f"{self.repo!r} is gated; accept its terms on the hub, then run `hf auth login`") from error
        except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
            remedy = "check the name, or run `hf auth login` if it is private"
            raise HubError(f"{self.repo!r} is neither a local path nor a model on the hub; {remedy}") from error
        except errors.RevisionNotFoundError as error:
            raise HubError(f"{self.repo!r} has no revision {self.revision!r}; check {group}.hub.revision") from error
        except errors.RemoteEntryNotFoundError as error:
            missing = error.response.url.path.rpartition("/")[2]
            remedy = f"check {group}.quant or {group}.hub.file"
            raise HubError(f"{self.repo!r} has no file {missing!r}; {remedy}") from error
        except LuceError:
            raise
        except Exception as error:  # the hub's client passes on the exceptions of whichever transport it uses
            cause, remedy = _diagnosis(error)
            message = f"cannot download {self.repo!r} ({cause}); {remedy}, or give a local file with {group}=PATH"
            raise HubError(message) from error


def is_weights(name: str) -> bool:
    return name.endswith((".gguf", ".safetensors"))


def cached_models() -> list[HubModel]:
    """Lists the complete GGUF models and checkpoints in the cache, whichever program downloaded them."""
    try:
        repos = [repo for repo in scan_cache_dir(constants.HF_HUB_CACHE).repos if repo.repo_type == "model"]
    except errors.CacheNotFound:
        return []
    found = []
    for repo in sorted(repos, key=lambda repo: repo.repo_id):
        for revision in sorted(repo.revisions, key=lambda revision: revision.commit_hash):
            name = None if "main" in revision.refs else revision.commit_hash
            files = [file for file in _files_in(revision.snapshot_path) if not COMPANIONS.search(file)]
            first_shards = sorted({shard_names(file)[0] for file in files if file.endswith(".gguf")})
            found += [HubModel(repo.repo_id, file, revision=name) for file in first_shards]
            if any(map(WEIGHTS.fullmatch, files)):
                found.append(HubModel(repo.repo_id, revision=name, role=Role("model")))  # a drafter has no tokenizer
    return [model for model in found if model.cached()]


def _complete_socks_schemes() -> None:
    """GNOME writes a SOCKS proxy as socks://, which the hub's client accepts only with a version."""
    for name, value in list(os.environ.items()):
        if name.lower() in ("all_proxy", "http_proxy", "https_proxy") and value.startswith("socks://"):
            os.environ[name] = value.replace("socks://", "socks5://", 1)


def _diagnosis(error: Exception) -> tuple[str, str]:
    """Returns the cause and the remedy. The client raises some errors directly, and wraps others in a cache miss."""
    for fault in (error, error.__cause__):
        if isinstance(fault, errors.OfflineModeIsEnabled):
            return "HF_HUB_OFFLINE is set", "unset it"
        if isinstance(fault, errors.HfHubHTTPError) and fault.response.status_code in REFUSALS:
            return REFUSALS[fault.response.status_code]
    return " ".join(str(error.__cause__ or error).split())[:160], "check the connection and the disk"


def _files_in(folder: Path) -> list[str]:
    return [path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()]


def _model_path(first: Path) -> Path:
    return first.parent if first.name == CONFIG else first
