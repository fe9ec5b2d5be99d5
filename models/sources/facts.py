"""Reads from a model's header what composing its config needs: its name, its shapes and its own sampler."""

from contextlib import suppress
from pathlib import Path

from luce.conf.ollama_names import is_ollama_name
from luce.conf.recognition import FileFacts
from luce.conf.schema.model import ModelConfig, ShapesConfig
from luce.errors import LuceError
from luce.models.families import network_of
from luce.models.gguf.header import Header
from luce.models.gguf.quant_mix import role_of
from luce.models.gguf.sampling import sampler_of
from luce.models.modeling.reader import ModelReader
from luce.models.sources.hub import HubModel
from luce.models.sources.locations import location_of
from luce.models.sources.resolve import known_header, look_up


def facts_of(model: ModelConfig, *, online: bool = True) -> FileFacts | None:
    """Returns None if the header is unknown or unsupported. The command that needs the header reports the cause."""
    with suppress(LuceError):
        if header := (look_up(model) if online else None) or known_header(model):
            network = network_of(header)
            step_bytes = _step_bytes(header) - sum(table.nbytes for table in network.disk_tables)
            return FileFacts(_names(header, model), _shapes(header), sampler_of(header), bool(network.mtp), step_bytes)
    return None


def _names(header: Header, model: ModelConfig) -> tuple[str, ...]:
    """A converter may take `general.name` from a meaningless folder, so a repository's name or Ollama's counts too.

    A checkpoint has no name of its own, so its folder's name stands in.
    """
    name = header.metadata.get("general.name")
    names = [name] if isinstance(name, str) else []
    location = location_of(model) if model.source else None
    if isinstance(location, HubModel):
        names.append(location.repo.partition("/")[2])
    elif isinstance(location, Path) and location.is_dir():
        names.append(location.name)
    elif model.source and is_ollama_name(model.source):
        names.append(model.name)
    return tuple(names)


def _shapes(header: Header) -> ShapesConfig:
    vocab, hidden_size = header.tensors["token_embd.weight"].shape
    return ShapesConfig(
        family=header.architecture, layers=ModelReader(header).layers, hidden_size=hidden_size, vocab=vocab
    )


def _step_bytes(header: Header) -> int:
    """A token reads all the dense weights, but only the experts that it is routed to."""
    expert_bytes = sum(tensor.nbytes for tensor in header.tensors.values() if role_of(tensor).endswith("_exps"))
    if not expert_bytes:
        return header.nbytes
    used, experts = map(ModelReader(header).count, ("expert_used_count", "expert_count"))
    return header.nbytes - expert_bytes + expert_bytes * used // experts
