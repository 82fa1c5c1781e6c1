/* The order of a round, on prompts that are written with a letter for each page. */
#include <stdlib.h>
#include <string.h>

#include "kernels/ops.h"
#include "launcher/api/order.h"
#include "tests/testing.h"

enum {
    MOST_PAGES = 6,
    MOST_REQUESTS = 200,
};

typedef struct {
    char pages[MOST_PAGES + 1];
    int max_tokens; /* 0 for a refused request */
} sketch;

static lks_order_key key_of(const sketch *asked) {
    int32_t tokens[MOST_PAGES * LKS_PAGE_TOKENS];
    lks_prompt prompt = {
        .tokens = {.items = tokens, .count = strlen(asked->pages) * LKS_PAGE_TOKENS},
        .max_tokens = asked->max_tokens};
    for (size_t i = 0; i < prompt.tokens.count; i++) {
        tokens[i] = (unsigned char)asked->pages[i / LKS_PAGE_TOKENS];
    }
    return lks_order_key_of(
        &(lks_request){.prompts = {.items = &prompt, .count = asked->max_tokens > 0}});
}

static void choose(const sketch *requests, size_t count, size_t *order) {
    lks_order_key keys[MOST_REQUESTS] = {0};
    for (size_t i = 0; i < count; i++) {
        keys[i] = key_of(&requests[i]);
    }
    lks_order_choose(keys, count, order);
    for (size_t i = 0; i < count; i++) {
        free(keys[i].pages);
    }
}

/* `expected` has a digit for each request. */
static void expect(const sketch *requests, const char *expected) {
    size_t order[10];
    char found[LKS_LENGTH(order) + 1] = {0};
    choose(requests, strlen(expected), order);
    for (size_t i = 0; expected[i]; i++) {
        found[i] = (char)('0' + order[i]);
    }
    assert_string_equal(found, expected);
}

TEST(like_requests_keep_their_order) {
    expect((sketch[]){{"c", 8}, {"a", 9}, {"", 8}, {"b", 15}}, "0123");
    expect((sketch[]){{"sc", 8}, {"sa", 8}, {"s", 8}, {"sb", 8}}, "0123");
}

TEST(refusals_and_long_requests_come_first) {
    expect((sketch[]){{"sa", 8}, {"sb", 64}, {"", 0}, {"sc", 16}}, "2130");
}

TEST(a_long_request_brings_its_prefix_forward) {
    expect((sketch[]){{"a", 8}, {"bx", 8}, {"c", 16}, {"by", 64}}, "3120");
}

TEST(a_very_long_request_does_not_wait_for_a_short_prefix) {
    expect((sketch[]){{"sa", 128}, {"sb", 8}, {"t", 128}}, "021");
    expect((sketch[]){{"ssa", 128}, {"ssb", 8}, {"t", 128}}, "012");
}

static size_t shared(const sketch *a, const sketch *b) {
    size_t pages = 0;
    while (a->pages[pages] && a->pages[pages] == b->pages[pages]) {
        pages++;
    }
    return pages;
}

TEST(a_prefix_that_is_left_never_comes_back) {
    test_random random = {.key = 1};
    for (int trial = 0; trial < 50; trial++) {
        sketch requests[MOST_REQUESTS] = {0};
        size_t count = 1 + (size_t)random_below(&random, MOST_REQUESTS);
        for (size_t i = 0; i < count; i++) {
            requests[i].max_tokens = 1 + random_below(&random, 100);
            for (int page = random_below(&random, MOST_PAGES + 1); page-- > 0;) {
                requests[i].pages[page] = (char)('a' + random_below(&random, 3));
            }
        }
        size_t order[MOST_REQUESTS];
        choose(requests, count, order);
        for (size_t i = 1; i < count; i++) {
            const sketch *now = &requests[order[i]];
            for (size_t earlier = 0; earlier < i; earlier++) {
                assert_int_not_equal(order[earlier], order[i]);
                assert_true(shared(&requests[order[earlier]], now) <=
                            shared(&requests[order[i - 1]], now));
            }
        }
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(like_requests_keep_their_order),
        cmocka_unit_test(refusals_and_long_requests_come_first),
        cmocka_unit_test(a_long_request_brings_its_prefix_forward),
        cmocka_unit_test(a_very_long_request_does_not_wait_for_a_short_prefix),
        cmocka_unit_test(a_prefix_that_is_left_never_comes_back),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
