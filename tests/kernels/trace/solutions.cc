/* Solutions for the CPU, right and wrong, written against the bare ABI so that they need only a
 * compiler. */
#include <math.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

struct tensor {
    void *data;
    int32_t device_type, device_id, dimensions;
    uint8_t code, bits;
    uint16_t lanes;
    int64_t *sizes, *strides;

    float operator[](size_t index) const {
        uint32_t word =
            bits == 32 ? ((uint32_t *)data)[index] : (uint32_t)((uint16_t *)data)[index] << 16;
        float value;
        memcpy(&value, &word, sizeof value);
        return value;
    }

    void set(size_t index, float value) const {
        uint32_t word;
        memcpy(&word, &value, sizeof word);
        if (bits == 32) {
            ((uint32_t *)data)[index] = word;
        } else {
            ((uint16_t *)data)[index] = (word + 0x7FFF + (word >> 16 & 1)) >> 16;
        }
    }
};

struct argument {
    int64_t tag;
    union {
        const tensor *array;
        int64_t integer;
    };
};

#define SOLUTION(name)                                                                             \
    extern "C" int __tvm_ffi_##name(void *, const argument *in, int count, void *)

static float dot(const tensor &a, size_t a_row, const tensor &b, size_t b_row, size_t length) {
    float sum = 0;
    for (size_t i = 0; i < length; i++) {
        sum += a[a_row * length + i] * b[b_row * length + i];
    }
    return sum;
}

static int norm(const argument *in, int count, float epsilon, float gain) {
    const tensor &x = *in[0].array, &weight = *in[count - 2].array, &output = *in[count - 1].array;
    auto sum = [&](size_t i) { return x[i] + (count == 4 ? (*in[1].array)[i] : 0); };
    size_t hidden = x.sizes[1];
    for (size_t first = 0; first < x.sizes[0] * hidden; first += hidden) {
        float squares = 0;
        for (size_t i = 0; i < hidden; i++) {
            squares += sum(first + i) * sum(first + i);
        }
        for (size_t i = 0; i < hidden; i++) {
            output.set(first + i,
                       gain * sum(first + i) / sqrtf(squares / hidden + epsilon) * weight[i]);
        }
    }
    return 0;
}

SOLUTION(norm) {
    return norm(in, count, 1e-6f, 1);
}

SOLUTION(norm_with_another_epsilon) {
    return norm(in, count, 1e-5f, 1);
}

SOLUTION(norm_a_little_high) {
    return norm(in, count, 1e-6f, 1.012f);
}

SOLUTION(norm_slowly) {
    usleep(1000);
    return norm(in, count, 1e-6f, 1);
}

SOLUTION(nothing) {
    return 0;
}

SOLUTION(failure) {
    return -1;
}

/* Right until the trial is over, which takes fewer calls than this. */
SOLUTION(norm_that_gives_up) {
    static int calls;
    return ++calls > 100 ? -1 : norm(in, count, 1e-6f, 1);
}

SOLUTION(gemm) {
    const tensor &a = *in[0].array, &b = *in[1].array, &c = *in[count - 1].array;
    for (int64_t m = 0; m < a.sizes[0]; m++) {
        for (int64_t n = 0; n < b.sizes[0]; n++) {
            c.set(m * c.strides[0] + n,
                  dot(a, m, b, n, a.sizes[1]) + (count == 4 ? (*in[2].array)[n] : 0));
        }
    }
    return 0;
}

static float silu(float x) {
    return x / (1 + expf(-x));
}

SOLUTION(silu) {
    const tensor &x = *in[0].array, &output = *in[1].array;
    int64_t width = output.sizes[1];
    for (int64_t i = 0; i < output.sizes[0] * width; i++) {
        int64_t gate = i + i / width * width;
        output.set(i, silu(x[gate]) * x[gate + width]);
    }
    return 0;
}

/* Looks up the exact GELU, which the built-in op computes slowly. */
SOLUTION(gelu) {
    static float table[1 << 16];
    for (uint32_t bits = table[0x4000] ? 1 << 16 : 0; bits < 1 << 16; bits++) {
        uint32_t word = bits << 16;
        memcpy(&table[bits], &word, sizeof word);
        table[bits] *= 0.5f * erfcf(-table[bits] * (float)M_SQRT1_2);
    }
    const tensor x = *in[0].array, output = *in[1].array;
    int64_t width = output.sizes[1];
    for (int64_t row = 0; row < output.sizes[0]; row++) {
        for (int64_t i = 0, gate = 2 * row * width; i < width; i++, gate++) {
            output.set(row * width + i, table[((uint16_t *)x.data)[gate]] * x[gate + width]);
        }
    }
    return 0;
}

SOLUTION(moe) {
    const tensor &x = *in[0].array, &ids = *in[1].array, &weights = *in[2].array;
    const tensor &gate_up = *in[3].array, &down = *in[4].array, &output = *in[6].array;
    int64_t hidden = down.sizes[1], width = down.sizes[2], top_k = ids.sizes[1];
    float *sums = (float *)calloc(hidden + width, sizeof(float));
    tensor gated = {.data = sums + hidden, .bits = 32};
    for (int64_t token = 0; token < x.sizes[0]; token++) {
        for (int64_t route = token * top_k; route < (token + 1) * top_k; route++) {
            int64_t expert = ((int32_t *)ids.data)[route] - in[5].integer;
            if (expert < 0 || expert >= down.sizes[0]) {
                continue;
            }
            for (int64_t i = 0, row = 2 * expert * width; i < width; i++, row++) {
                gated.set(i, silu(dot(x, token, gate_up, row, hidden)) *
                                 dot(x, token, gate_up, row + width, hidden));
            }
            for (int64_t i = 0; i < hidden; i++) {
                sums[i] += weights[route] * dot(gated, 0, down, expert * hidden + i, width);
            }
        }
        for (int64_t i = 0; i < hidden; i++) {
            output.set(token * hidden + i, sums[i]);
            sums[i] = 0;
        }
    }
    free(sums);
    return 0;
}
