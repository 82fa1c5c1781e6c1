#include "tests/testing.h"

#include "base/memory.h"
#include "base/numbers.h"
#include "kernels/attention_work.h"

enum {
    ROUNDS = 3000,
    MAX_CHUNKS = 64,
};

/* Chunk i is in slot i. */
typedef struct {
    lks_attention_shape shape;
    lks_chunk chunks[MAX_CHUNKS];
    int first_rows[MAX_CHUNKS];
    int count, tokens;
} step;

static step random_step(test_random *random) {
    int kv_heads = 1 + random_below(random, 8);
    step made = {
        .shape = {.heads = kv_heads * (1 + random_below(random, 1 << random_below(random, 9))),
                  .kv_heads = kv_heads,
                  .head_dim = 64,
                  .parallelism = random_below(random, 1 << random_below(random, 11))},
        .count = random_below(random, 1 + (1 << random_below(random, 7))),
    };
    int longest = 1 << random_below(random, 21);
    for (int i = 0; i < made.count; i++) {
        made.chunks[i] = (lks_chunk){
            .slot = i,
            .position = random_below(random, longest),
            .tokens = random_below(random, 4) ? 1 : 2 + random_below(random, 300),
        };
        made.first_rows[i] = made.tokens;
        made.tokens += made.chunks[i].tokens;
    }
    return made;
}

TEST(decode_items_cover_each_token_within_the_limits) {
    test_random random = {.key = 1};
    int split_items = 0;
    for (int round = 0; round < ROUNDS; round++) {
        step work = random_step(&random);
        int sequences = 0;
        for (int i = 0; i < work.count; i++) {
            sequences += work.chunks[i].tokens == 1;
        }
        int limit = lks_decode_items_limit(&work.shape, sequences);
        lks_attention_item *items = LKS_NEW(lks_attention_item, 2 * limit);
        int count = lks_plan_decode(&work.shape, work.chunks, work.count, items);
        assert_true(count <= limit);

        int visits[MAX_CHUNKS] = {0};
        for (int i = 0; i < count; i += items[i].splits) {
            int slot = items[i].slot;
            int splits = items[i].splits;
            visits[slot]++;
            assert_in_range(splits, 1, work.chunks[slot].position / LKS_PAGE_TOKENS + 1);
            assert_true(i + splits <= count);
            assert_true(splits == 1 || i + splits <= lks_split_items_limit(&work.shape));
            for (int split = 0; split < splits; split++) {
                lks_attention_item expected = {
                    slot, work.first_rows[slot], work.chunks[slot].position, 1, split, splits};
                assert_memory_equal(&items[i + split], &expected, sizeof expected);
            }
            split_items += splits > 1;
        }
        for (int i = 0; i < work.count; i++) {
            assert_int_equal(visits[i], work.chunks[i].tokens == 1);
        }
        free(items);
    }
    assert_true(split_items > ROUNDS);
}

TEST(prefill_tiles_cover_each_token_costliest_first) {
    test_random random = {.key = 2};
    for (int round = 0; round < ROUNDS; round++) {
        step work = random_step(&random);
        lks_attention_item *items = LKS_NEW(lks_attention_item, work.tokens);
        int *visits = LKS_NEW(int, work.tokens);
        int count = lks_plan_prefill(&work.shape, work.chunks, work.count, items);
        int group = work.shape.heads / work.shape.kv_heads;
        for (int i = 0; i < count; i++) {
            lks_chunk chunk = work.chunks[items[i].slot];
            int offset = items[i].row - work.first_rows[chunk.slot];
            assert_in_range(items[i].tokens, 1, lks_max(LKS_PREFILL_TILE_ROWS / group, 1));
            assert_in_range(offset, 0, chunk.tokens - items[i].tokens);
            assert_int_equal(items[i].position, chunk.position + offset);
            assert_true(i == 0 || items[i].position <= items[i - 1].position);
            for (int token = 0; token < items[i].tokens; token++) {
                visits[items[i].row + token]++;
            }
        }
        for (int i = 0, row = 0; i < work.count; i++) {
            for (int token = 0; token < work.chunks[i].tokens; token++) {
                assert_int_equal(visits[row++], work.chunks[i].tokens > 1);
            }
        }
        free(visits);
        free(items);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(decode_items_cover_each_token_within_the_limits),
        cmocka_unit_test(prefill_tiles_cover_each_token_costliest_first),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
