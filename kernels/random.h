/* Counter-based random numbers: a value depends on its key and index alone, so it is the same on
 * every device, rank count and batch. */
#pragma once

#include "kernels/formats.h"

/* A bijection of 64 bits in which every input bit affects every output bit (Stafford's mix 13). */
LKS_INLINE uint64_t lks_random_mix(uint64_t x) {
    x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9u;
    x = (x ^ (x >> 27)) * 0x94D049BB133111EBu;
    return x ^ (x >> 31);
}

/* Value `index` of the stream `key`. It also serves as the key of a further stream. */
LKS_INLINE uint64_t lks_random(uint64_t key, uint64_t index) {
    return lks_random_mix(key + (index + 1) * 0x9E3779B97F4A7C15u);
}

/* The key of the noise for the token that a choice with `seed` draws at `position`. */
LKS_INLINE uint64_t lks_noise_key(uint64_t seed, int position) {
    return lks_random(lks_random_mix(seed), (uint64_t)position);
}

/* Uniform in (0, 1), with full precision near 0. */
LKS_INLINE float lks_noise_uniform(uint64_t key, int token) {
    float uniform = ((float)(uint32_t)(lks_random(key, (uint64_t)token) >> 32) + 0.5f) * 0x1p-32f;
    return uniform < 1 ? uniform : 0x1.fffffep-1f;
}

/* Standard Gumbel noise. It falls as `uniform` rises, and is at most -log(uniform), hence under
 * LKS_GUMBEL_MAX. Its large values come from the precise end of `uniform`, so rare tokens of a
 * large vocabulary are drawn at their true rate. */
LKS_INLINE float lks_gumbel(float uniform) {
    return -logf(-log1pf(-uniform));
}

#define LKS_GUMBEL_MAX 23.0f

/* Dummy weights: element `index` of a whole tensor, uniform in mean +- spread. */
typedef struct {
    uint64_t key;
    float mean, spread;
} lks_dummy;

LKS_INLINE lks_bf16 lks_dummy_value(lks_dummy dummy, uint64_t index) {
    float centred = (float)(int32_t)(lks_random(dummy.key, index) >> 32) * 0x1p-31f;
    return lks_to_bf16(fmaf(centred, dummy.spread, dummy.mean));
}
