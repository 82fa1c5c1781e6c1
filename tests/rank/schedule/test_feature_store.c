/* Random prompts through a store, beside a replica that notes what each of its rows holds. */
#include <stdlib.h>

#include "rank/schedule/feature_store.h"
#include "tests/testing.h"

enum {
    IMAGES = 12,
    ENCODER_TOKENS = 30,
    STEP_TOKENS = 40,
    ROWS = ENCODER_TOKENS + STEP_TOKENS,
    LONGEST_PROMPT = 200,
    TEXT = -1,
};

/* A token is one byte, and no two images share any. */
static lks_image *make_image(int index, int *next_byte) {
    lks_image *image = lks_image_create(1 + index % 5, 1 + index % 6, 1);
    for (size_t i = 0; i < image->bytes; i++) {
        image->pixels[i] = (uint8_t)(*next_byte)++;
    }
    lks_image_name(image);
    return image;
}

typedef struct {
    lks_prompt_images images;
    int32_t tokens[LONGEST_PROMPT]; /* the byte that each should be given, or TEXT */
    int length, computed;
} prompt;

/* It starts anywhere, as after a prefix hit. */
static void renew(prompt *next, lks_image *const *images, test_random *random) {
    lks_prompt_images_free(&next->images);
    next->length = 0;
    for (int count = 1 + random_below(random, 5); count > 0; count--) {
        lks_image *image = images[random_below(random, IMAGES)];
        lks_prompt_images_add(&next->images, image, next->length);
        for (size_t i = 0; i < image->bytes; i++) {
            next->tokens[next->length++] = image->pixels[i];
        }
        for (int words = random_below(random, 3); words > 0; words--) {
            next->tokens[next->length++] = TEXT;
        }
    }
    next->computed = random_below(random, next->length);
}

/* Returns whether the step still takes more. */
static bool add_chunk(lks_feature_store *store, prompt *next, lks_plan *plan, int *refusals) {
    int wanted = (int)lks_min(next->length, next->computed + STEP_TOKENS - (int)plan->tokens.count);
    int end = lks_feature_store_reach(store, &next->images, next->computed, wanted);
    assert_true(end > next->computed || plan->tokens.count > 0);
    *refusals += end < wanted;
    if (end > next->computed) {
        LKS_PUSH(&plan->chunks,
                 (lks_chunk){.position = next->computed, .tokens = end - next->computed});
        LKS_APPEND(&plan->tokens, next->tokens + next->computed, end - next->computed);
        lks_feature_store_serve(store, &next->images, plan);
        next->computed = end;
    }
    return end == next->length;
}

static void run_step(const lks_plan *plan, int32_t *rows) {
    assert_true(plan->stored_rows.count <= ENCODER_TOKENS);
    assert_int_equal(plan->places.count, plan->tokens.count);
    for (size_t i = 0; i < plan->stored_rows.count; i++) {
        assert_in_range(plan->stored_rows.items[i], 0, ROWS - 1);
        rows[plan->stored_rows.items[i]] = plan->pixels.items[i];
    }
    int32_t given[STEP_TOKENS];
    memset(given, TEXT, sizeof given);
    for (size_t i = 0; i < plan->image_rows.count; i++) {
        given[plan->image_rows.items[i].target] = rows[plan->image_rows.items[i].source];
    }
    assert_memory_equal(given, plan->tokens.items, sizeof *given * plan->tokens.count);
}

TEST(every_token_gets_its_own_features) {
    lks_image *images[IMAGES];
    for (int i = 0, next_byte = 0; i < IMAGES; i++) {
        images[i] = make_image(i, &next_byte);
    }
    lks_feature_store *store = lks_feature_store_create(
        &(lks_capacity){.encoder_tokens = ENCODER_TOKENS, .step_tokens = STEP_TOKENS});
    test_random random = {.key = 1};
    prompt next = {0};
    lks_plan plan = {0};
    int32_t rows[ROWS] = {0};
    int refusals = 0;
    renew(&next, images, &random);
    for (int step = 0; step < 3000; step++) {
        lks_plan_clear(&plan);
        lks_feature_store_start(store);
        while (add_chunk(store, &next, &plan, &refusals)) {
            renew(&next, images, &random);
        }
        run_step(&plan, rows);
    }
    assert_true(refusals > 100);
    lks_plan_free(&plan);
    lks_prompt_images_free(&next.images);
    lks_feature_store_destroy(store);
    for (int i = 0; i < IMAGES; i++) {
        lks_image_release(images[i]);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(every_token_gets_its_own_features)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
