// RDNA4: each lane of a pair holds half the depth of an operand, and sum i of side s is result row 8s + i.
#pragma once
#include "gpu/matrix/layouts.h"

using Layout = PairLayout<16>;
constexpr int WORDS = 4;

DEVICE int fed_column() { return Layout::column(lane_index() % 8, lane_index() % 16 / 8); }
DEVICE int fed_byte(int word) { return Layout::byte_of_word(word); }

#define WMMA_BYTES __builtin_amdgcn_wmma_i32_16x16x16_iu8_w32_gfx12
#define WMMA_HALVES __builtin_amdgcn_wmma_f32_16x16x16_f16_w32_gfx12
#include "gpu/matrix/wmma.h"

DEVICE Rows make_rows(const Pack<uint32_t, 4>& words) { return words; }
