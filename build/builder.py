"""Compiles a generated project into a shared library. Builds are cached under a hash of all their inputs."""

import shutil
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from filelock import FileLock

from luce.build.cache import cache_path
from luce.build.driver import LIBRARY, LOG, ToolFailed, compile_library, source_files, write_file
from luce.build.resources import read_report, with_planned
from luce.build.runnable import is_for_this_machine
from luce.build.toolchain import Toolchain, find_toolchain
from luce.codegen.manifest import Manifest
from luce.codegen.planning import merged_manifest
from luce.codegen.project import Project
from luce.conf.last_model import last_model, remember_model
from luce.conf.peer import Peer
from luce.conf.schema import Config
from luce.conf.schema.hardware import HardwareConfig
from luce.conf.split import Part
from luce.errors import LuceError
from luce.progress import notice_once
from luce.storage import checksum, replacing

MANIFEST = "manifest.json"
CHECKSUM = "checksum"


@dataclass(frozen=True)
class Build:
    """`directory` holds the generated source, the library, the log and the manifest."""

    directory: Path
    library: Path
    manifest: Manifest
    # The CUDA or HIP release that compiled it.
    toolkit: str | None = None
    # For a model that is split by layers, each part's own build. The other fields then describe the last part.
    parts: tuple[tuple[Part, "Build"], ...] = ()
    # With `experts.device`, the build that computes experts there.
    peer: "tuple[Peer, Build] | None" = None


def build(project: Project, config: Config) -> Build:
    """Returns the cached build, or compiles it. Concurrent callers that want the same build wait on a file lock."""
    if project.parts:
        return build_parts(project, build)
    if project.peer:
        peer, own = project.peer
        return replace(build(replace(project, peer=None), config), peer=(peer, build(own, peer.config)))
    _require_within_limits(project.manifest, config.hardware)
    toolchain = find_toolchain(config.hardware, config.toolchain)
    files = source_files(project, toolchain)
    directory = cache_path("libraries", sorted(files.items()), project.manifest.model_dump_json(), toolchain)
    if not _is_intact(directory):
        directory.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(directory.with_suffix(".lock")):
            if not _is_intact(directory):
                if directory.exists():
                    notice_once(f"The build in {directory} is damaged.")
                notice_once(f"Compiling {config.model.name or 'the model'} for {config.hardware.name}.")
                _compile(project, files, toolchain, directory)
    manifest = Manifest.model_validate_json((directory / MANIFEST).read_bytes())
    _require_within_limits(manifest, config.hardware)
    chosen = config.choices.get("model")
    if chosen and chosen != last_model() and not config.model.synthetic and is_for_this_machine(manifest):
        remember_model(chosen)
    return Build(directory, directory / LIBRARY, manifest, toolchain.toolkit)


def build_parts(project: Project, build_one: Callable[[Project, Config], Build]) -> Build:
    """Builds each part of a split model for its own device."""
    parts = tuple((part, build_one(own, part.config)) for part, own in project.parts)
    manifest = merged_manifest([built.manifest for _, built in parts], project.manifest.split_layers)
    return replace(parts[-1][1], manifest=manifest, parts=parts)


def _is_intact(directory: Path) -> bool:
    try:
        return (directory / CHECKSUM).read_bytes() == _checksum_of(directory)
    except OSError:
        return False


def _checksum_of(directory: Path) -> bytes:
    """Covers the two files that are loaded. The source and the log are there only for people to read."""
    return b"".join(checksum((directory / name).read_bytes()) for name in (MANIFEST, LIBRARY)).hex().encode()


def _compile(project: Project, files: Mapping[str, str], toolchain: Toolchain, directory: Path) -> None:
    # CMake and nvcc misread paths with `;`, `$`, `#` or brackets, which LUCE_HOME may have, so they run elsewhere.
    with tempfile.TemporaryDirectory(prefix="luce-build-", ignore_cleanup_errors=True) as temporary:
        source = Path(temporary, "source")
        for name, text in files.items():
            write_file(source / name, text.encode())
        try:
            output = compile_library(project, toolchain, source, Path(temporary, "work"))
        except ToolFailed as error:
            failed = cache_path("failed", directory.name)
            _publish(source, failed)
            raise LuceError(f"compiling with {toolchain.compiler} failed: {error}; see {failed / LOG}") from None
        resources = with_planned(read_report(output), project.manifest.resources)
        manifest = project.manifest.model_copy(update={"resources": resources, "extra_sass": toolchain.extra_sass})
        write_file(source / MANIFEST, manifest.model_dump_json(indent=1).encode())
        write_file(source / CHECKSUM, _checksum_of(source))
        _publish(source, directory)


def _publish(source: Path, directory: Path) -> None:
    """Copies the folder into the cache atomically."""
    shutil.rmtree(directory, ignore_errors=True)
    with replacing(directory) as temporary:
        # `shutil.copytree` would turn a full disk into one error that lists every file.
        for path in filter(Path.is_file, source.rglob("*")):
            write_file(temporary / path.relative_to(source), path.read_bytes())


def _require_within_limits(manifest: Manifest, hardware: HardwareConfig) -> None:
    for name, used in manifest.resources.items():
        if used.shared_bytes > hardware.shared_kib * 1024:
            raise LuceError(
                f"kernel {name} needs {used.shared_bytes} bytes of shared memory, but {hardware.name} allows "
                f"a thread block {hardware.shared_kib} KiB; choose smaller tiles or fewer stages in kernels.gpu"
            )
