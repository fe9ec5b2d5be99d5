// RDNA3: both lanes of a pair hold the whole depth of an operand, and sum i of side s is result row 2i + s.
#pragma once
#include "gpu/matrix/layouts.h"

using Layout = PairLayout<16>;
constexpr int WORDS = 8;

DEVICE int fed_column() { return Layout::column(lane_index() % 16 / 2, lane_index() % 2); }
DEVICE int fed_byte(int word) { return 4 * word; }

#define WMMA_BYTES __builtin_amdgcn_wmma_i32_16x16x16_iu8_w32
#define WMMA_HALVES __builtin_amdgcn_wmma_f32_16x16x16_f16_w32
#include "gpu/matrix/wmma.h"

DEVICE Rows make_rows(const Pack<uint32_t, 4>& words) { return Layout::whole_row(words); }
