/* An inbox has a slot for each rank to write in. The data is its own flag, so it arrives
 * in one trip and with no fence. */
#pragma once

#include "collectives/cuda/lanes.cuh"

/* Marks a word of the inbox as not yet written: a pair of BF16 zeros, the high one negative. It is
 * compared as bits, and a sender that has this very pair sends +0, which sums to the same. */
constexpr uint32_t EMPTY = 0x80000000;

__device__ inline bool has_empty_word(uint4 v) {
    return v.x == EMPTY || v.y == EMPTY || v.z == EMPTY || v.w == EMPTY;
}

__device__ inline uint4 without_empty_words(uint4 v) {
    auto word = [](uint32_t bits) { return bits == EMPTY ? 0 : bits; };
    return {word(v.x), word(v.y), word(v.z), word(v.w)};
}

/* Waits until the vectors of COUNT ranks from `first` have replaced the marks in this rank's inbox,
 * and marks their slots empty again. */
template <int COUNT>
__device__ void collect(const lks_peers &peers, uint4 (&terms)[COUNT], int first, uint4 own,
                        lks_bf16 *slots, size_t slot_stride) {
    auto is_other = [&](int i) { return first + i < peers.ranks && first + i != peers.rank; };
#pragma unroll
    for (int i = 0; i < COUNT; i++) {
        terms[i] = is_other(i) ? uint4{EMPTY} : own;
    }
    patience wait;
    int awaited;
    do {
#pragma unroll
        for (int i = 0; i < COUNT; i++) {
            if (has_empty_word(terms[i])) {
                terms[i] = load_relaxed(slots + (first + i) * slot_stride);
            }
        }
        awaited = -1;
#pragma unroll
        for (int i = 0; i < COUNT; i++) {
            awaited = has_empty_word(terms[i]) ? first + i : awaited;
        }
    } while (awaited >= 0 && !wait.runs_out(peers, awaited));
#pragma unroll
    for (int i = 0; i < COUNT; i++) {
        if (is_other(i)) {
            store_relaxed(slots + (first + i) * slot_stride, {EMPTY, EMPTY, EMPTY, EMPTY});
        }
    }
}
