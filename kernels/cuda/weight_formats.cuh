/* How kernels read each format of weights.
 *
 * A format's UNIT times what it unpacks is the weight, before any row's or block's FP32 scale.
 *
 * The 4-bit formats are packed in chunks of 32 columns, which are four words. Word t holds four
 * pairs of neighbouring columns, pair p being columns 8p + 2t and 8p + 2t + 1: what lane t of a
 * quad gives the tensor cores for two steps of 16. A pair's columns take the same bits of the
 * word's two halves, so one instruction works on both. */
#pragma once

#include "kernels/cuda/fp8.cuh"

constexpr int CHUNK = 32;

__device__ inline uint32_t in_both_halves(uint32_t value) {
    return __byte_perm(value, 0, 0x1010);
}

/* mask ? set : clear, bit by bit. Spelled in C with two constants, it takes two instructions. */
__device__ inline uint32_t select_bits(uint32_t mask, uint32_t set, uint32_t clear) {
    asm("lop3.b32 %0, %0, %1, %2, 0xE2;" : "+r"(set) : "r"(mask), "r"(clear));
    return set;
}

struct bf16_weights {
    static constexpr int BITS = 16;
    static constexpr bool BLOCK_SCALES = false;
    static constexpr float UNIT = 1;
};

struct int4_weights {
    static constexpr int BITS = 4;
    static constexpr bool BLOCK_SCALES = false;
    static constexpr float UNIT = 1;
    static constexpr int MOST_ENTRY_BYTES = 16; /* that a row has for 128 columns */
    using entry = uint32_t;

    /* Pair p is nibble p of each half. */
    static __device__ uint32_t place(uint32_t code, int pair) {
        return code << 4 * pair;
    }

    /* Which of a row's entries is that of the chunk. */
    static __device__ int entry_index(int chunk, int group) {
        return chunk >> group / 64;
    }

    /* A code in the mantissa of 128 makes 128 + code. */
    static __device__ uint4 unpack(uint32_t word, entry group) {
        constexpr uint32_t ONES = 0x3F803F80;
        uint32_t offsets =
            multiply_pair(__byte_perm(group, 0, 0x3232), ONES | 0x80008000, 0xC300C300);
        auto pair = [&](int p) {
            uint32_t centred =
                multiply_pair(select_bits(0x000F000F, word >> 4 * p, 0x43004300), ONES, offsets);
            return multiply_pair(centred, in_both_halves(group));
        };
        return {pair(0), pair(1), pair(2), pair(3)};
    }
};

/* An E2M1 code's bits, put in bits 15, 8, 7 and 6 of a BF16, are its value over 2^126. A single
 * multiplication, by the scale times 2^62, makes up for part of that without overflowing, and UNIT
 * for the rest. The codes are interleaved so that three pairs take one shift and one mask. */
struct fp4_weights {
    static constexpr int BITS = 4;
    static constexpr bool BLOCK_SCALES = false;
    static constexpr float UNIT = 0x1p64f;

    static __device__ uint32_t place(uint32_t code, int pair) {
        return pair < 3 ? ((code & 8) << 12 | (code & 7) << 6) >> 3 * pair
                        : (code & 12) << 11 | (code & 3) << 10;
    }

    static __device__ int entry_index(int chunk, int) {
        return chunk;
    }

    /* With the factors of the chunk's first 16 columns and its last. */
    static __device__ uint4 scaled(uint32_t word, uint32_t early, uint32_t late) {
        constexpr uint32_t BITS_OF_PAIR = 0x81C081C0;
        uint32_t last = word << 1 & 0x80008000 | word >> 5 & 0x01000100 | word >> 4 & 0x00C000C0;
        return {multiply_pair(word & BITS_OF_PAIR, early),
                multiply_pair(word << 3 & BITS_OF_PAIR, early),
                multiply_pair(word << 6 & BITS_OF_PAIR, late), multiply_pair(last, late)};
    }
};

struct mxfp4_weights : fp4_weights {
    static constexpr int MOST_ENTRY_BYTES = 4;
    using entry = uint8_t;

    static __device__ uint4 unpack(uint32_t word, uint32_t exponent) {
        uint32_t factors = (exponent + 62) * 0x00800080;
        return scaled(word, factors, factors);
    }
};

struct nvfp4_weights : fp4_weights {
    static constexpr int MOST_ENTRY_BYTES = 8;
    using entry = uint16_t; /* the chunk's two scales */

    static __device__ uint4 unpack(uint32_t word, uint32_t scales) {
        uint32_t factors = multiply_pair(widen_pair<0>(scales), 0x5E805E80);
        return scaled(word, in_both_halves(factors), __byte_perm(factors, 0, 0x3232));
    }
};

/* FP8 is left as it is filled. A block's entry is its FP32 scale, which multiplies its sums. */
template <bool IN_BLOCKS>
struct fp8_weights {
    static constexpr int BITS = 8;
    static constexpr bool BLOCK_SCALES = IN_BLOCKS;
    static constexpr float UNIT = 1;
    static constexpr int MOST_ENTRY_BYTES = IN_BLOCKS ? 4 : 0;
    using entry = uint32_t;

    static __device__ int entry_index(int chunk, int) {
        return chunk / (LKS_QUANTISATION_GROUP / CHUNK);
    }
};

template <typename Format>
constexpr bool HAS_ENTRIES = Format::BITS == 4 || Format::BLOCK_SCALES;

template <typename WeightFormat, bool FP8>
struct operands {
    using weights = WeightFormat;
    static constexpr bool FP8_INPUT = FP8;
};

/* Calls `use` with the operands' type. The weights are quantised. */
template <typename Use>
void with_operands(lks_dtype weights, bool fp8_input, Use use) {
    if (weights == LKS_INT4) {
        use(operands<int4_weights, false>());
    } else if (weights == LKS_MXFP4) {
        use(operands<mxfp4_weights, false>());
    } else if (weights == LKS_NVFP4) {
        use(operands<nvfp4_weights, false>());
    } else if (weights == LKS_FP8) {
        fp8_input ? use(operands<fp8_weights<false>, true>())
                  : use(operands<fp8_weights<false>, false>());
    } else {
        fp8_input ? use(operands<fp8_weights<true>, true>())
                  : use(operands<fp8_weights<true>, false>());
    }
}
