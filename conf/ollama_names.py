"""Finds the GGUF file that Ollama has downloaded under a name. Ollama's store is only read.

The store is laid out as an OCI registry: a manifest at HOST/NAMESPACE/MODEL/TAG lists blobs by their digests.
"""

import os
import re
from pathlib import Path

from pydantic import BaseModel, Field, ValidationError

from luce.errors import LuceError

# The stores of Ollama's Linux service, of distributions' packages and of the snap.
SYSTEM_STORES = (
    "/usr/share/ollama/.ollama/models",
    "/var/lib/ollama/.ollama/models",
    "/var/lib/ollama/models",
    "/var/lib/ollama",
    "/var/snap/ollama/common/models",
)
# Ollama prefers the first of these folders, in which its newer releases write.
_MANIFEST_FOLDERS = ("manifests-v2", "manifests")
_OWN_HOSTS = ("registry.ollama.ai", "ollama.com")
_WEIGHTS, _ADAPTER = "application/vnd.ollama.image.model", "application/vnd.ollama.image.adapter"
_PROJECTOR = "application/vnd.ollama.image.projector"
_DIGEST = r"^sha256[:-][0-9a-fA-F]{64}$"
_NAME = re.compile(r"((?P<host>[^/]+)/(?=.*/))?((?P<namespace>[^/]+)/)?(?P<model>[^/:]+)(:(?P<tag>[^/:]+))?")


class _Layer(BaseModel):
    media_type: str = Field(alias="mediaType")
    digest: str = Field(pattern=_DIGEST)


class _Manifest(BaseModel):
    layers: list[_Layer] | None = None
    # A manifest list has a variant for each of Ollama's runners, which is inline or else a blob with this digest.
    manifests: list["_Manifest"] | None = None
    digest: str | None = Field(None, pattern=_DIGEST)
    runner: str = ""


def ollama_stores() -> list[Path]:
    if folder := os.environ.get("OLLAMA_MODELS", "").strip("\"' "):
        return [Path(folder).expanduser()]
    return [Path.home() / ".ollama" / "models", *map(Path, SYSTEM_STORES)]


def ollama_names() -> list[str]:
    """Returns the names that `ollama list` shows."""
    return sorted(_manifests())


def is_ollama_name(text: str) -> bool:
    return _manifest_of(text) is not None


def ollama_file(text: str) -> Path | None:
    """Returns None if Ollama has no model of that name, and raises if it has one that luce cannot use."""
    if (path := _manifest_of(text)) is None:
        return None
    store = path.parents[4]
    try:
        layers = _layers(store, _Manifest.model_validate_json(path.read_bytes()))
        weights = next((_blob(store, layer.digest) for layer in layers if layer.media_type == _WEIGHTS), None)
        if weights:
            weights.stat()
    except (FileNotFoundError, ValidationError) as error:
        raise LuceError(f"Ollama's copy of {text!r} is incomplete; run `ollama pull` for it again") from error
    except OSError as error:
        raise LuceError(f"cannot read Ollama's {text!r}: {error.filename}: {error.strerror}") from error
    if weights is None:
        raise LuceError(f"Ollama's {text!r} has no GGUF file, as a cloud or MLX model has none; choose another tag")
    if any(layer.media_type == _ADAPTER for layer in layers):
        raise LuceError(f"Ollama's {text!r} has a LoRA adapter, and luce loads none; merge it into the weights")
    return weights


def ollama_projector(text: str) -> Path | None:
    """Returns the projector's file of a model that `ollama_file` has found, if it has one."""
    if (path := _manifest_of(text)) is None:
        return None
    store = path.parents[4]
    layers = _layers(store, _Manifest.model_validate_json(path.read_bytes()))
    return next((_blob(store, layer.digest) for layer in layers if layer.media_type == _PROJECTOR), None)


def missing_ollama_model(name: str) -> str:
    """Says why a name in Ollama's style was not found."""
    for store in ollama_stores():
        try:
            store.stat()
        except PermissionError:
            return f"luce may not read Ollama's models in {store}; join the group that owns that folder"
        except OSError:
            continue
    model = name.partition(":")[0].lower()
    if tags := [each for each in ollama_names() if each.lower().startswith(f"{model}:")]:
        return f"Ollama has only {', '.join(tags)}"
    return "if it is Ollama's name, run `ollama pull` for it, or set OLLAMA_MODELS to Ollama's folder"


def _manifest_of(text: str) -> Path | None:
    """Ollama's names ignore case."""
    if not (match := _NAME.fullmatch(text.strip().lower())):
        return None
    host, namespace, tag = match["host"] or _OWN_HOSTS[0], match["namespace"] or "library", match["tag"] or "latest"
    wanted = _short_name(host, namespace, match["model"], tag)
    return next((path for name, path in _manifests().items() if name.lower() == wanted), None)


def _manifests() -> dict[str, Path]:
    found: dict[str, Path] = {}
    for folder in (store / name for store in ollama_stores() for name in _MANIFEST_FOLDERS):
        # Unlike pathlib, os.path never raises for a folder that this user may not read.
        for path in folder.glob("*/*/*/[!.]*") if os.path.isdir(folder) else ():  # noqa: PTH112
            if os.path.isfile(path):  # noqa: PTH113
                found.setdefault(_short_name(*path.parts[-4:]), path)
    return found


def _short_name(host: str, namespace: str, model: str, tag: str) -> str:
    if host not in _OWN_HOSTS:
        return f"{host.replace('%3A', ':').replace('huggingface.co', 'hf.co')}/{namespace}/{model}:{tag}"
    return f"{model}:{tag}" if namespace == "library" else f"{namespace}/{model}:{tag}"


def _layers(store: Path, manifest: _Manifest) -> list[_Layer]:
    """The variant for llama.cpp comes first, because Ollama's own runner names some tensors differently."""
    for variant in sorted(manifest.manifests or [], key=lambda variant: variant.runner != "llamacpp"):
        if variant.digest and not variant.layers and (path := _blob(store, variant.digest)).exists():
            variant = _Manifest.model_validate_json(path.read_bytes())
        layers = variant.layers or []
        if any(layer.media_type == _WEIGHTS and _blob(store, layer.digest).exists() for layer in layers):
            return layers
    return manifest.layers or []


def _blob(store: Path, digest: str) -> Path:
    return store / "blobs" / digest.replace(":", "-")
