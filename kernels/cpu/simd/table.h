/* Compiles every loop for the instruction set of the file that includes this, which also has to
 * define NAME. */
#pragma once

#include "kernels/cpu/simd/attend.h"
#include "kernels/cpu/simd/multiply.h"
#include "kernels/cpu/simd/recur.h"
#include "kernels/cpu/simd/rows.h"
#include "kernels/cpu/simd/unpack.h"

static const lks_simd table = {
    .name = NAME,
    .lanes = LANES,
    .tile_tokens = TILE_TOKENS,
    .multiply = multiply,
    .unpack = unpack,
    .attend = attend,
    .recur = recur,
    .narrow = narrow,
    .add_norm = add_norm,
    .gate = gate,
    .blend = blend,
    .cap = cap,
    .largest = largest,
    .count_above = count_above,
    .mass_above = mass_above,
};
