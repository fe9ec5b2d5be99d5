"""The struct layouts that library.py packs are those that a C++ compiler gives luce.h."""

import re
import struct
import subprocess

import numpy as np
import pytest

from luce.codegen.formats import TEMPLATES
from luce.engine.runtime import library
from luce.engine.runtime.sampling import IN_PROMPT

SAMPLER_START = "seed temperature top_k top_p min_p presence_penalty frequency_penalty repetition_penalty"
SAMPLER = [f"sampler.{name}" for name in f"{SAMPLER_START} first_adjustment adjustment_count first_mask".split()]
# For each struct, its format, and its fields in the order in which the engine passes their values.
PACKED = {
    "luce_token": (library.TOKEN.format.replace("16s", "4I"), "id position sequence node parent tree_mask"),
    "luce_sequence": (
        library.SEQUENCE.format.replace(f"{library.SAMPLER.size}s", library.SAMPLER.format.removeprefix("=")),
        "first_token token_count cached skipped slot first_page log_offset rope_offset image_start image_end "
        + " ".join(SAMPLER),
    ),
    "luce_logit_adjustment": (library.ADJUSTMENT.format, "token_id occurrences bias"),
    "luce_batch": (
        library.BATCH.format,
        "tokens sequences outputs pages adjustments masks "
        "token_count sequence_count output_count page_count adjustment_count mask_count",
    ),
    "luce_step": (library.STEP.format, "draft_blocks batch trees verify"),
    "luce_cache_location": (library.CACHE_LOCATION.format, "host index"),
    "luce_expert_move": (library.EXPERT_MOVE.format, "tensor expert to from data"),
    "luce_options": ("=4i", "pages slots threads device"),  # the engine passes an array of four int32
}
TREE_FIELDS = (
    "block_offset max_depth max_children chain_depth node_budget min_probability noise_weight forced_length stop_ids "
    "lookup_count lookup_ids lookup_probabilities "
    "token_count found_count accepted_count probabilities token_ids parents output_ids"
)
# For each struct that Python holds as a NumPy or ctypes record, its dtype and its fields.
RECORDS = {"luce_tree": (library.TREE, TREE_FIELDS), "luce_link": (np.dtype(library.Link), "rows written")}
FIELDS = {name: fields for name, (_, fields) in (PACKED | RECORDS).items()}

# For each scalar of a field, it prints the struct's name and size, and the scalar's offset, size and kind.
PROBE = """
#include <cstddef>
#include <cstdio>
#include <type_traits>

#include "common/luce.h"

template <class Field>
void print(const char* name, size_t size, size_t offset) {
    using Scalar = std::remove_extent_t<Field>;
    char kind = std::is_floating_point_v<Scalar> ? 'f' : std::is_signed_v<Scalar> ? 'i' : 'u';
    for (size_t at = 0; at < sizeof(Field); at += sizeof(Scalar))
        std::printf("%s %zu %zu %zu %c\\n", name, size, offset + at, sizeof(Scalar), kind);
}

#define FIELD(Struct, field) print<decltype(Struct{}.field)>(#Struct, sizeof(Struct), offsetof(Struct, field));
"""


@pytest.fixture(scope="module")
def compiled(tmp_path_factory):
    """Maps each struct to its size and its scalars, as the compiler lays them out."""
    calls = [f"FIELD({name}, {field})" for name, fields in FIELDS.items() for field in fields.split()]
    limits = f"LUCE_MAX_TREE_TOKENS == {library.MAX_TREE_TOKENS} && LUCE_MAX_STOPS == {library.MAX_STOPS}"
    limits += f" && LUCE_IN_PROMPT == {IN_PROMPT} && LUCE_GIVEN_EMBEDDING == {library.GIVEN_EMBEDDING}"
    source = "\n".join([PROBE, f"static_assert({limits});", "int main() {", *calls, "}"])
    probe = tmp_path_factory.mktemp("abi") / "probe"
    subprocess.run(["g++", "-std=c++17", "-I", TEMPLATES, "-xc++", "-", "-o", probe], input=source.encode(), check=True)
    layouts = {}
    for line in subprocess.run([probe], capture_output=True, text=True, check=True).stdout.splitlines():
        name, size, offset, scalar_size, kind = line.split()
        layouts.setdefault(name, (int(size), []))[1].append((int(offset), int(scalar_size), kind))
    return layouts


def scalars_of_format(text):
    scalars, offset = [], 0
    for count, code in re.findall(r"(\d*)([a-zA-Z])", text):
        size = struct.calcsize(f"={code}")
        for _ in range(int(count or 1)):
            if code != "x":
                scalars.append((offset, size, np.dtype(code).kind))
            offset += size
    return scalars


def scalars_of_dtype(dtype, start=0):
    if dtype.fields:
        return [scalar for field, offset in dtype.fields.values() for scalar in scalars_of_dtype(field, start + offset)]
    scalar = dtype.base
    return [(start + offset, scalar.itemsize, scalar.kind) for offset in range(0, dtype.itemsize, scalar.itemsize)]


@pytest.mark.parametrize("name", PACKED)
def test_a_packed_struct_has_the_headers_size_offsets_and_types(compiled, name):
    text, _ = PACKED[name]
    assert (struct.calcsize(text), scalars_of_format(text)) == compiled[name]


@pytest.mark.parametrize("name", RECORDS)
def test_a_record_has_the_headers_size_offsets_and_types(compiled, name):
    dtype, _ = RECORDS[name]
    assert (dtype.itemsize, scalars_of_dtype(dtype)) == compiled[name]


def test_every_struct_of_the_header_is_checked():
    declared = re.findall(r"^struct (\w+) \{", (TEMPLATES / "common/luce.h").read_text(), flags=re.MULTILINE)
    # luce_sequence includes the sampler, and Python only passes the address of a luce_peer on.
    assert sorted(declared) == sorted([*FIELDS, "luce_sampler", "luce_peer"])
