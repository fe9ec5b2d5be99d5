"""Renders the source files that every back end needs."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import jinja2

from luce.codegen.constants import pascal_case
from luce.codegen.formats import TEMPLATES, TERNARY_TYPES, codebook_of, header_of
from luce.codegen.manifest import ABI_VERSION, Manifest
from luce.codegen.plan import Plan
from luce.codegen.program import HOST, LOGITS
from luce.conf.peer import Peer
from luce.conf.split import Part


@dataclass(frozen=True)
class Project:
    """Source text by relative path. Each .cpp file is compiled as C++, and each .cu file as CUDA or HIP."""

    files: Mapping[str, str]
    manifest: Manifest
    # Compiler flags that the source needs, such as a CPU's vector extensions.
    flags: tuple[str, ...] = ()
    # For a model that is split by layers, each part's own project. `files` then has them all, in numbered folders.
    parts: tuple[tuple[Part, "Project"], ...] = ()
    # With `experts.device`, the project of the build that computes experts there.
    peer: "tuple[Peer, Project] | None" = None


@cache
def _environment(folder: Path) -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(folder),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters["pascal_case"] = pascal_case
    return environment


def render(template: str, folder: Path = TEMPLATES, /, **values: object) -> str:
    return _environment(folder).get_template(template).render(values)


def verbatim(*patterns: str, folder: Path = TEMPLATES) -> dict[str, str]:
    """Reads the matching files of a template folder, which are plain C++ and need no rendering."""
    paths = sorted(path for pattern in patterns for path in folder.glob(pattern))
    return {path.relative_to(folder).as_posix(): path.read_text(encoding="utf-8") for path in paths}


def common_files(plan: Plan, manifest: Manifest) -> dict[str, str]:
    """Renders the C interface, the quant formats in use, the portable ops and the tables of calls."""
    types = sorted({placement.tensor.type for placement in plan.placements})
    headers = [header_of(kind) for kind in types]
    files = verbatim("common/*.h", "common/*.cpp", "kv/*.h", "portable/*.h", "quants/format.h", *headers)
    files["program.cpp"] = render("common/program.cpp.j2", plan=plan, manifest=manifest)
    files["model.h"] = render(
        "common/model.h.j2",
        abi=ABI_VERSION,
        plan=plan,
        manifest=manifest,
        types=types,
        expert_types=sorted({tensor.type for tensor in plan.offloaded}),
        headers=headers,
        host_region=plan.weight_regions[HOST].index if HOST in plan.weight_regions else -1,
        logits_export=list(plan.exports).index(LOGITS) if LOGITS in plan.exports else -1,
    )
    for kind in filter(codebook_of, types):
        codebook = render("quants/codebook_table.h.j2", name=kind.name, words=codebook_of(kind))
        files[f"quants/codebooks/{kind.name.lower()}.h"] = codebook
        files |= verbatim("quants/ternary.h" if kind in TERNARY_TYPES else "quants/codebook.h")
    return files
