/* One token of one head of the gated delta rule. */
#pragma once

#include "kernels/cpu/simd/rows.h"

enum {
    STRIP_VECTORS = 4, /* columns of the memory whose sums stay in registers */
};

INLINE void store_some(float *target, floats value, int left) {
    if (__builtin_expect(left >= LANES, 1)) {
        store(target, value);
    } else {
        memcpy(target, &value, sizeof(float) * left);
    }
}

INLINE float dot(const float *a, const float *b, int count) {
    floats sum = {0};
    for (int i = 0; i < count; i += LANES) {
        sum = multiply_add(load_padded(a + i, count - i, 0), load_padded(b + i, count - i, 0), sum);
    }
    return sum_lanes(sum);
}

INLINE void convolve(const lks_simd_recurrence *head) {
    int channels = 2 * head->key_dim + head->value_dim;
    for (int i = 0; i < channels; i += LANES) {
        int left = channels - i;
        floats sum = {0};
        for (size_t tap = 0; tap < (size_t)head->taps; tap++) {
            sum = multiply_add(load_bf16(head->inputs + tap * channels + i, left),
                               load_bf16(head->convolution + tap * channels + i, left), sum);
        }
        store_some(head->convolved + i, (floats)(round_to_bf16(sum * sigmoid(sum)) << 16), left);
    }
}

INLINE void normalise(float *values, int count, float squared_length) {
    float scale = sqrtf(squared_length / (dot(values, values, count) + LKS_DELTA_LENGTH_EPSILON));
    for (int i = 0; i < count; i += LANES) {
        store_some(values + i, load_padded(values + i, count - i, 0) * scale, count - i);
    }
}

/* Updates `vectors` vectors of columns from `first` on, each with `width` columns in it, and puts
 * their outputs in the place of their values. */
INLINE void update_strip(const lks_simd_recurrence *head, int first, int vectors, int width) {
    const float *query = head->convolved;
    const float *key = query + head->key_dim;
    float *value = head->convolved + 2 * head->key_dim + first;
    floats errors[STRIP_VECTORS] = {0};
    floats outputs[STRIP_VECTORS] = {0};
    for (size_t row = 0; row < (size_t)head->key_dim; row++) {
        const float *memory = head->memory + row * head->value_dim + first;
        UNROLLED for (int i = 0; i < vectors; i++) {
            floats old = load_padded(memory + i * LANES, width, 0);
            errors[i] = multiply_add(old, splat(key[row]), errors[i]);
        }
    }
    UNROLLED for (int i = 0; i < vectors; i++) {
        floats wanted = load_padded(value + i * LANES, width, 0);
        errors[i] = (wanted - errors[i] * head->decay) * head->strength;
    }
    floats decay = splat(head->decay);
    for (size_t row = 0; row < (size_t)head->key_dim; row++) {
        float *memory = head->memory + row * head->value_dim + first;
        UNROLLED for (int i = 0; i < vectors; i++) {
            floats old = load_padded(memory + i * LANES, width, 0);
            floats updated = multiply_add(old, decay, errors[i] * key[row]);
            store_some(memory + i * LANES, updated, width);
            outputs[i] = multiply_add(updated, splat(query[row]), outputs[i]);
        }
    }
    UNROLLED for (int i = 0; i < vectors; i++) {
        store_some(value + i * LANES, outputs[i], width);
    }
}

ROUTINE void recur(const lks_simd_recurrence *head) {
    int width = head->value_dim;
    convolve(head);
    normalise(head->convolved, head->key_dim, 1 / (float)head->key_dim);
    normalise(head->convolved + head->key_dim, head->key_dim, 1);
    int first = 0;
    for (; first + STRIP_VECTORS * LANES <= width; first += STRIP_VECTORS * LANES) {
        update_strip(head, first, STRIP_VECTORS, LANES);
    }
    for (; first < width; first += LANES) {
        update_strip(head, first, 1, width - first);
    }

    const float *read = head->convolved + 2 * head->key_dim;
    float inverse = 1 / sqrtf(dot(read, read, width) / (float)width + head->epsilon);
    for (int i = 0; i < width; i += LANES) {
        floats z = load_bf16(head->z + i, width - i);
        floats normal = load_padded(read + i, width - i, 0) * inverse;
        store_bf16(head->output + i, normal * load_bf16(head->norm + i, width - i) * z * sigmoid(z),
                   width - i);
    }
}
