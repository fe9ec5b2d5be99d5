"""Imports a transformers checkpoint (config.json, safetensors, tokenizer.json) as a GGUF file."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from safetensors import SafetensorError

from luce.conf.schema.model import ShapesConfig
from luce.errors import LuceError
from luce.models.checkpoint.config import Json, computed_tensors, has_mxfp4_experts, read_config, shapes_of
from luce.models.checkpoint.generation import generation_metadata
from luce.models.checkpoint.tensors import CheckpointTensors, stored_tensors, weight_files
from luce.models.checkpoint.vocabulary import vocabulary_metadata
from luce.models.families import network_of
from luce.models.gguf.header import Header
from luce.models.gguf.quant_mix import UNIFORM, role_of, with_mxfp4_experts, with_quant_mix
from luce.models.gguf.writing import write_gguf
from luce.models.modeling.family import Checkpoint
from luce.models.sources.shapes import float_header
from luce.progress import bar


def require_importable(quant: str, group: str = "model") -> None:
    names = [kind.name for kind in UNIFORM]
    if quant not in names:
        raise LuceError(
            f"a checkpoint cannot be imported as {quant!r}; set {group}.quant to one of {', '.join(names)}, "
            "or give a GGUF file"
        )


def require_supported_config(folder: Path) -> None:
    """Refuses a checkpoint from its config.json alone."""
    with reading(folder):
        network_of(float_header(shapes_of(*read_config(folder))))


def checkpoint_header(folder: Path, quant: str) -> Header:
    """Returns the header that importing the checkpoint would write. It reads no weights."""
    require_importable(quant)
    require_supported_config(folder)
    with reading(folder):
        config, checkpoint = read_config(folder)
        shapes = _stored_shapes(folder, config, checkpoint)
        return _with_text_keys(_typed_header(shapes, config, quant), folder, shapes.vocab)


def _stored_shapes(folder: Path, config: Json, checkpoint: Checkpoint) -> ShapesConfig:
    """transformers drops an MTP block when it saves a fine-tune, and keeps its key. The weights may not be here yet."""
    shapes = shapes_of(config, checkpoint)
    if shapes.mtp and all(path.exists() for path in weight_files(folder)):
        shapes.mtp = any(name.startswith(f"layers.{shapes.layers}.") for name in stored_tensors(folder))
    return shapes


def _typed_header(shapes: ShapesConfig, config: Json, quant: str) -> Header:
    header = with_quant_mix(float_header(shapes), quant)
    return with_mxfp4_experts(header) if has_mxfp4_experts(config) else header


def _with_text_keys(header: Header, folder: Path, vocab: int) -> Header:
    metadata = {**header.metadata, **vocabulary_metadata(folder, vocab), **generation_metadata(folder)}
    return replace(header, metadata=metadata)


def import_checkpoint(folder: Path, quant: str, path: Path) -> None:
    require_importable(quant)
    with reading(folder):
        config, checkpoint = read_config(folder)
        shapes = _stored_shapes(folder, config, checkpoint)
        header = _typed_header(shapes, config, quant)
        network_of(header)  # This refuses the settings that the family does not apply.
        tensors = CheckpointTensors(
            folder,
            lambda role, values: checkpoint.convert_tensor(role, values, shapes),
            computed_tensors(config, checkpoint),
            checkpoint,
            lambda tensor: checkpoint.find_part(role_of(tensor), tensor, shapes),
        )
        tensors.check(header)
        header = _with_text_keys(header, folder, shapes.vocab)
        with bar(f"Importing as {quant}", header.nbytes, unit="B") as advance:
            write_gguf(header, path, tensors.pieces, advance)


@contextmanager
def reading(folder: Path) -> Iterator[None]:
    """Turns whatever a damaged or unusual checkpoint raises into a one-line error."""
    try:
        yield
    except (OSError, SafetensorError, ValueError, LookupError, TypeError, AttributeError, ArithmeticError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else " ".join(str(error).split())
        raise LuceError(f"cannot read the checkpoint {str(folder)!r} ({cause}); download all of it again") from error
