// An element of an fp16 buffer. Assigning a float rounds and saturates it, so one kernel can write either type.
#pragma once
#include "gpu/target.h"

struct Float16 {
    uint16_t bits;

    DEVICE void operator=(float value) { bits = to_fp16(clamp_to_fp16(value)); }
};
