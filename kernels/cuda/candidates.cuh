/* A block's view of one row of logits, and selection in it without sorting. */
#pragma once

#include "kernels/cuda/primitives.cuh"

constexpr int SAMPLE_THREADS = 1024;

struct candidate {
    float value = -INFINITY;
    int token = LKS_NO_TOKEN;

    /* Larger values first, and lower ids among equals. */
    __device__ bool precedes(candidate other) const {
        return value > other.value || (value == other.value && token < other.token);
    }

    __device__ void consider(candidate other) {
        if (other.precedes(*this)) {
            *this = other;
        }
    }

    __device__ candidate best_in_block() const {
        unsigned long long key = (unsigned long long)order_of(value) << 32 | (uint32_t)~token;
        key = reduce_block(key, larger(), 0ull);
        return {value_of(key >> 32), (int)~(uint32_t)key};
    }
};

/* The k-th largest of the values that `visit` passes to its argument, over the block, or -INFINITY
 * if there are fewer. It settles a byte of the answer in each round. */
template <typename Visit>
__device__ float kth_largest(Visit visit, int k) {
    __shared__ int counts[256];
    __shared__ int2 found; /* the byte, and how many values lie above it */
    uint32_t prefix = 0;
    for (int shift = 24; shift >= 0; shift -= 8) {
        __syncthreads();
        if (threadIdx.x < 256) {
            counts[threadIdx.x] = 0;
        }
        if (threadIdx.x == 0) {
            found = {-1, 0};
        }
        __syncthreads();
        visit([&](candidate one) {
            uint32_t order = order_of(one.value);
            if ((order ^ prefix) >> shift < 256) {
                atomicAdd(&counts[order >> shift & 255], 1);
            }
        });
        __syncthreads();
        if (threadIdx.x < 256 && counts[threadIdx.x] > 0) {
            int above = 0;
            for (int byte = threadIdx.x + 1; byte < 256; byte++) {
                above += counts[byte];
            }
            if (above < k && k <= above + counts[threadIdx.x]) {
                found = {(int)threadIdx.x, above};
            }
        }
        __syncthreads();
        if (found.x < 0) {
            return -INFINITY;
        }
        prefix |= (uint32_t)found.x << shift;
        k -= found.y;
    }
    return value_of(prefix);
}

struct shortlist {
    static constexpr int CAPACITY = 2048;
    float values[CAPACITY];
    int tokens[CAPACITY];
    int count;
};

/* The tokens of a row that are still in the running: those whose logit, after any penalties and
 * mask, is at least `floor`, which NaN never is. Once they are few they are kept in shared memory,
 * in no order, and passes over them cost next to nothing. */
struct candidates {
    const float *logits;
    int vocabulary;
    const uint16_t *history; /* NULL without penalties */
    lks_sampling sampling;
    shortlist *list;
    const uint32_t *mask = nullptr;
    bool listed = false;
    float floor = -3.402823466e38f;

    template <typename Use>
    __device__ void for_each(Use use) const {
        if (listed) {
            for (int i = threadIdx.x; i < list->count; i += SAMPLE_THREADS) {
                if (list->values[i] >= floor) {
                    use(candidate{list->values[i], list->tokens[i]});
                }
            }
            return;
        }
        constexpr int STRIDE = 4 * SAMPLE_THREADS;
        constexpr int IN_FLIGHT = 4;
        for (int first = 4 * threadIdx.x; first < vocabulary; first += IN_FLIGHT * STRIDE) {
            float4 loaded[IN_FLIGHT];
#pragma unroll
            for (int i = 0; i < IN_FLIGHT; i++) {
                loaded[i] = load_four(first + i * STRIDE);
            }
#pragma unroll
            for (int i = 0; i < 4 * IN_FLIGHT; i++) {
                candidate one = {(&loaded[i / 4].x)[i % 4], first + i / 4 * STRIDE + i % 4};
                if (one.token < vocabulary && one.value >= floor) {
                    use(one);
                }
            }
        }
    }

    __device__ float4 load_four(int token) const {
        if (token >= vocabulary) {
            return {};
        }
        float4 four = *reinterpret_cast<const float4 *>(logits + token);
        uint32_t allowed = mask ? mask[token / 32] >> token % 32 : ~0u;
        ushort4 seen = history ? *reinterpret_cast<const ushort4 *>(history + token) : ushort4{};
        if (seen.x | seen.y | seen.z | seen.w) {
            four = {
                lks_penalise(&sampling, four.x, seen.x), lks_penalise(&sampling, four.y, seen.y),
                lks_penalise(&sampling, four.z, seen.z), lks_penalise(&sampling, four.w, seen.w)};
        }
        return {allowed & 1 ? four.x : -INFINITY, allowed & 2 ? four.y : -INFINITY,
                allowed & 4 ? four.z : -INFINITY, allowed & 8 ? four.w : -INFINITY};
    }

    /* Of a token that is not masked. */
    __device__ candidate at(int token) const {
        return {lks_penalise(&sampling, logits[token], history ? history[token] : 0), token};
    }

    __device__ candidate best_of_thread() const {
        candidate best;
        for_each([&](candidate one) { best.consider(one); });
        return best;
    }

    /* Drops most of what cannot be among the k best. The k-th largest of the threads' bests is a
     * safe floor, and usually a close one. */
    __device__ void narrow_to(int k, candidate thread_best) {
        floor = fmaxf(floor, kth_largest([&](auto use) { use(thread_best); }, k));
        if (threadIdx.x == 0) {
            list->count = 0;
        }
        __syncthreads();
        for_each([&](candidate one) {
            int place = atomicAdd(&list->count, 1);
            if (place < shortlist::CAPACITY) {
                list->values[place] = one.value;
                list->tokens[place] = one.token;
            }
        });
        __syncthreads();
        listed = list->count <= shortlist::CAPACITY;
    }
};
