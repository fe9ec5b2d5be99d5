// Tables of small integers, such as the experts of hash routing. They are loaded as floats, which hold them exactly.
#pragma once
#include "quants/format.h"

struct I32 : Floating {
    static constexpr int BYTES = 4;

    static LUCE_INLINE float value(const uint8_t* source) { return float(*reinterpret_cast<const int32_t*>(source)); }
};
