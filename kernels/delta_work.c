#include "kernels/delta_work.h"

#include "base/numbers.h"

enum {
    /* A tile costs the same however few tokens it has, and takes three kernels rather than one. */
    MOST_SHORT_TOKENS = 4,
};

lks_delta_work lks_plan_delta(const lks_delta_span *spans, int count, bool token_by_token,
                              lks_delta_span *ordered, const lks_delta_span *on_device) {
    lks_delta_work work = {0};
    int longest_short = token_by_token ? INT32_MAX : MOST_SHORT_TOKENS;
    for (int written = 0; written < count; work.wave_count++) {
        lks_delta_wave *wave = &work.waves[work.wave_count];
        wave->spans = on_device + written;
        for (int i = 0; i < count; i++) {
            if (spans[i].wave == work.wave_count && spans[i].tokens <= longest_short) {
                ordered[written++] = spans[i];
                wave->short_count++;
            }
        }
        for (int i = 0; i < count; i++) {
            if (spans[i].wave == work.wave_count && spans[i].tokens > longest_short) {
                ordered[written] = spans[i];
                ordered[written++].first_tile = wave->tiles;
                wave->tiles += (int)lks_divide_up(spans[i].tokens, LKS_DELTA_TILE);
                wave->long_count++;
            }
        }
    }
    return work;
}

lks_delta_scratch lks_delta_scratch_take(const lks_delta_shape *shape, int tokens,
                                         lks_arena *memory) {
    size_t heads = (size_t)tokens * shape->value_heads;
    lks_delta_scratch scratch;
    scratch.convolved = LKS_TAKE(memory, lks_bf16, (size_t)tokens * lks_delta_channels(shape));
    scratch.solved = LKS_TAKE(memory, lks_bf16, heads * 2 * LKS_DELTA_TILE);
    scratch.decays = LKS_TAKE(memory, float, heads);
    return scratch;
}
