/* Turns pieces of quantised matrices into the BF16 blocks that `multiply` takes. Each lane works on
 * one row, so a group's scales are vectors too. */
#pragma once

#include "kernels/cpu/simd/multiply.h"

/* A weight is (its code's value - zero) * scale. */
typedef struct {
    floats scale, zero;
} group_terms;

/* For the LANES rows whose entries start at `index`. */
INLINE group_terms load_group(lks_dtype dtype, const uint8_t *entries, size_t index) {
    if (dtype == LKS_INT4) {
        words pairs = load_words(entries + sizeof(lks_int4_group) * index);
        return (group_terms){.scale = (floats)(pairs << 16), .zero = (floats)(pairs & 0xFFFF0000)};
    }
    words bytes = load_bytes(entries + index, LANES);
    return (group_terms){.scale =
                             dtype == LKS_MXFP4 ? (floats)(bytes << 23) : from_fp8(bytes << 24)};
}

/* The BF16 weights, in the high halves, of code number `place` of each word. */
INLINE words decode(lks_dtype dtype, words codes, int place, group_terms group) {
    if (dtype == LKS_FP8) {
        return (words)from_fp8(codes << (24 - 8 * place));
    }
    if (dtype == LKS_INT4) {
        floats code = __builtin_convertvector((masks)(codes >> 4 * place & 15), floats);
        return round_to_bf16((code - group.zero) * group.scale) << 16;
    }
    return (words)(from_fp4(codes << (28 - 4 * place)) * group.scale);
}

/* The format is a constant wherever this is inlined. Whole words of codes are decoded, so a panel
 * may spill into the next one's place, before that is written. */
INLINE void unpack_as(lks_dtype dtype, const lks_simd_piece *piece, lks_bf16 *block) {
    const int per_word = 32 / lks_dtype_bits(dtype);
    int span = dtype == LKS_FP8 ? piece->columns : piece->group;
    for (int row = 0; row < LKS_SIMD_BLOCK_ROWS; row += PANEL_ROWS) {
        lks_bf16 *target = block + row * piece->columns;
        const uint32_t *codes = piece->codes + row;
        for (int first = 0, entry = row; first < piece->columns;
             first += span, entry += LKS_SIMD_BLOCK_ROWS) {
            group_terms low = {0}, high = {0};
            if (dtype != LKS_FP8) {
                low = load_group(dtype, piece->entries, entry);
                high = load_group(dtype, piece->entries, entry + LANES);
            }
            int end = (int)lks_min(first + span, piece->columns);
            for (int column = first; column < end; column += per_word) {
                words low_codes = load_words(codes), high_codes = load_words(codes + LANES);
                __builtin_prefetch(codes + PREFETCH_ELEMENTS);
                codes += LKS_SIMD_BLOCK_ROWS;
                UNROLLED for (int place = 0; place < per_word; place++) {
                    words pairs = decode(dtype, low_codes, place, low) >> 16 |
                                  decode(dtype, high_codes, place, high);
                    memcpy(target, &pairs, sizeof pairs);
                    target += PANEL_ROWS;
                }
            }
        }
    }
}

ROUTINE void unpack(const lks_simd_piece *piece, lks_bf16 *block) {
    if (piece->dtype == LKS_INT4) {
        unpack_as(LKS_INT4, piece, block);
    } else if (piece->dtype == LKS_MXFP4) {
        unpack_as(LKS_MXFP4, piece, block);
    } else if (piece->dtype == LKS_NVFP4) {
        unpack_as(LKS_NVFP4, piece, block);
    } else {
        unpack_as(LKS_FP8, piece, block);
    }
}
