/* The inner loops of attention. A page is widened to floats once, and then serves every query. */
#pragma once

#include "kernels/cpu/simd/vector.h"

enum {
    LINE_BYTES = 64,
    LINE_ELEMENTS = 32, /* of BF16 */
};

/* The positions in [first, first + count) that a query sees, counted from `first`. */
INLINE lks_range seen_by(const lks_simd_query *query, int first, int count) {
    int start = (int)lks_max(query->first - first, 0);
    return (lks_range){start, (int)lks_min(query->end - first, count) - start};
}

INLINE const void *page_at(const lks_simd_attention *attention, const uint8_t *page_zero,
                           int position) {
    return page_zero + attention->page_table[position / LKS_PAGE_TOKENS] * attention->page_bytes;
}

INLINE void widen_bf16(const lks_simd_attention *attention, const lks_bf16 *source,
                       const lks_bf16 *next) {
    int head_dim = attention->head_dim;
    float *target = attention->page;
    if (head_dim == attention->width) {
        for (int i = 0; i < LKS_PAGE_TOKENS * head_dim; i += LINE_ELEMENTS) {
            __builtin_prefetch(next + i, 0, 2);
            UNROLLED for (int j = 0; j < LINE_ELEMENTS; j += LANES) {
                store(target + i + j, load_bf16(source + i + j, LANES));
            }
        }
        return;
    }
    for (int token = 0; token < LKS_PAGE_TOKENS; token++) {
        for (int i = 0; i < head_dim; i += LANES, target += LANES) {
            store(target, load_bf16(source + token * head_dim + i, head_dim - i));
        }
    }
}

INLINE void widen_fp8(const lks_simd_attention *attention, const lks_fp8 *source, float scale) {
    int head_dim = attention->head_dim;
    float *target = attention->page;
    for (int token = 0; token < LKS_PAGE_TOKENS; token++, source += head_dim) {
        for (int i = 0; i < head_dim; i += LANES, target += LANES) {
            store(target, from_fp8(load_bytes(source + i, head_dim - i) << 24) * scale);
        }
    }
}

INLINE void widen_nvfp4(const lks_simd_attention *attention, const uint8_t *source, float scale) {
    int count = LKS_PAGE_TOKENS * attention->head_dim;
    masks lane = lane_numbers();
    for (int first = 0; first < count; first += 16) {
        float factor = lks_from_fp8(source[count / 2 + first / 16]) * scale;
        uint32_t codes[2];
        memcpy(codes, source + first / 2, sizeof codes);
        UNROLLED for (int i = 0; i < 16; i += LANES) {
            words second = (words)(lane + i >= 8);
            words word = (codes[0] & ~second) | (codes[1] & second);
            words leading = word << (words)(28 - 4 * ((lane + i) & 7));
            store(attention->page + first + i, from_fp4(leading) * factor);
        }
    }
}

/* Pages lie scattered, so the processor cannot guess the `next` one. */
INLINE void widen_page(const lks_simd_attention *attention, const void *source, const void *next,
                       float scale) {
    lks_dtype dtype = attention->cache->dtype;
    if (dtype == LKS_BF16) {
        widen_bf16(attention, source, next);
        return;
    }
    for (int i = 0; i < lks_kv_block_bytes(dtype, attention->head_dim); i += LINE_BYTES) {
        __builtin_prefetch((const char *)next + i, 0, 2);
    }
    if (dtype == LKS_FP8) {
        widen_fp8(attention, source, scale);
    } else {
        widen_nvfp4(attention, source, scale);
    }
}

INLINE void score_page(const float *query, const float *keys, size_t width, float *scores) {
    for (int first = 0; first < LKS_PAGE_TOKENS; first += SUMS_AT_ONCE) {
        floats sums[SUMS_AT_ONCE];
        UNROLLED for (int key = 0; key < SUMS_AT_ONCE; key++) {
            sums[key] = load(query) * load(keys + (first + key) * width);
        }
        for (size_t i = LANES; i < width; i += LANES) {
            UNROLLED for (int key = 0; key < SUMS_AT_ONCE; key++) {
                floats part = load(keys + (first + key) * width + i);
                sums[key] = multiply_add(load(query + i), part, sums[key]);
            }
        }
        store_sums(scores + first, sums);
    }
}

/* Turns the `seen` scores of a span into weights, and brings the earlier sums to the new peak. */
INLINE void weigh_span(lks_simd_query *query, lks_range seen, float scale, int width) {
    float *weights = query->weights;
    int first = seen.first / LANES * LANES;
    int end = (int)lks_round_up(seen.first + seen.count, LANES);
    masks lane = lane_numbers();
    floats peaks = splat(query->peak);
    for (int i = first; i < end; i += LANES) {
        masks visible = (lane + i >= seen.first) & (lane + i < seen.first + seen.count);
        floats scores = choose(visible, load(weights + i) * scale, splat(-INFINITY));
        store(weights + i, scores);
        peaks = larger(peaks, scores);
    }
    float peak = largest_lane(peaks);
    floats totals = {0};
    for (int i = first; i < end; i += LANES) {
        floats weight = exponential(load(weights + i) - peak);
        store(weights + i, weight);
        totals += weight;
    }
    floats decay = exponential(splat(query->peak - peak));
    for (int i = 0; i < width; i += LANES) {
        store(query->sum + i, load(query->sum + i) * decay);
    }
    query->total = query->total * decay[0] + sum_lanes(totals);
    query->peak = peak;
}

/* Adds weighted values to `sum` from element `i` on, a constant number of `vectors` at a time while
 * that many are left. Returns where it stopped. */
INLINE int add_values(float *sum, const float *weights, const float *values, lks_range seen,
                      int width, int i, int vectors) {
    for (; i + vectors * LANES <= width; i += vectors * LANES) {
        floats sums[SUMS_AT_ONCE];
        UNROLLED for (int v = 0; v < vectors; v++) {
            sums[v] = load(sum + i + v * LANES);
        }
        for (int token = seen.first; token < seen.first + seen.count; token++) {
            const float *value = values + (size_t)token * width + i;
            UNROLLED for (int v = 0; v < vectors; v++) {
                sums[v] = multiply_add(splat(weights[token]), load(value + v * LANES), sums[v]);
            }
        }
        UNROLLED for (int v = 0; v < vectors; v++) {
            store(sum + i + v * LANES, sums[v]);
        }
    }
    return i;
}

/* The next two cover the pages of a span that start in [first, end). */

INLINE void score_span(const lks_simd_attention *attention, int first, int end) {
    for (int page = first; page < end; page += LKS_PAGE_TOKENS) {
        int next = page + LKS_PAGE_TOKENS;
        widen_page(attention, page_at(attention, attention->keys, page),
                   next < end ? page_at(attention, attention->keys, next)
                              : page_at(attention, attention->values, first),
                   attention->cache->key_scale);
        for (int q = 0; q < attention->count; q++) {
            const lks_simd_query *query = &attention->queries[q];
            if (seen_by(query, page, LKS_PAGE_TOKENS).count > 0) {
                score_page(query->query, attention->page, attention->width,
                           query->weights + page % LKS_SIMD_SPAN_TOKENS);
            }
        }
    }
}

INLINE void sum_span(const lks_simd_attention *attention, int first, int end) {
    int width = attention->width;
    for (int page = first; page < end; page += LKS_PAGE_TOKENS) {
        int next = (int)lks_min(page + LKS_PAGE_TOKENS, end - 1);
        widen_page(attention, page_at(attention, attention->values, page),
                   page_at(attention, attention->values, next), attention->cache->value_scale);
        for (int q = 0; q < attention->count; q++) {
            const lks_simd_query *query = &attention->queries[q];
            const float *weights = query->weights + page % LKS_SIMD_SPAN_TOKENS;
            lks_range seen = seen_by(query, page, LKS_PAGE_TOKENS);
            if (seen.count > 0) {
                int i = add_values(query->sum, weights, attention->page, seen, width, 0, 8);
                i = add_values(query->sum, weights, attention->page, seen, width, i, 4);
                add_values(query->sum, weights, attention->page, seen, width, i, 1);
            }
        }
    }
}

ROUTINE void attend(const lks_simd_attention *attention) {
    int first = attention->queries[0].first / LKS_PAGE_TOKENS * LKS_PAGE_TOKENS;
    int last_end = attention->queries[attention->count - 1].end;
    while (first < last_end) {
        int span = first / LKS_SIMD_SPAN_TOKENS * LKS_SIMD_SPAN_TOKENS;
        int end = (int)lks_min(span + LKS_SIMD_SPAN_TOKENS, last_end);
        score_span(attention, first, end);
        for (int q = 0; q < attention->count; q++) {
            lks_range seen = seen_by(&attention->queries[q], span, LKS_SIMD_SPAN_TOKENS);
            if (seen.count > 0) {
                weigh_span(&attention->queries[q], seen, attention->scale, attention->width);
            }
        }
        sum_span(attention, first, end);
        first = end;
    }
}
