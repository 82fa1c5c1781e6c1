#include "tests/testing.h"

#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "base/arena.h"
#include "base/file.h"
#include "base/log.h"
#include "base/memory.h"
#include "base/numbers.h"

TEST(long_messages_end_on_a_whole_character) {
    lks_buffer euros = {0};
    for (int i = 0; i < 1000; i++) {
        lks_buffer_append_string(&euros, "€");
    }
    lks_error error;
    lks_error_set(&error, "%s", euros.data);
    lks_error_prefix(&error, "line %d", 41);
    assert_memory_equal(error.message, "line 41: €", strlen("line 41: €"));
    assert_string_equal(error.message + strlen(error.message) - strlen("€..."), "€...");
    lks_buffer_free(&euros);
}

TEST(numbers_are_spelled_for_people) {
    assert_string_equal(lks_count(0).text, "0");
    assert_string_equal(lks_count(-123456).text, "-123,456");
    assert_string_equal(lks_count(INT64_MIN).text, "-9,223,372,036,854,775,808");
    assert_string_equal(lks_bytes(1023).text, "1023 B");
    assert_string_equal(lks_bytes(3 << 29).text, "1.50 GiB");
}

TEST(shares_cover_everything_and_nest) {
    for (int total = 0; total < 40; total++) {
        for (int parts = 1; parts <= 8; parts++) {
            int next = 0;
            for (int part = 0; part < parts; part++) {
                lks_range share = lks_share(total, part, parts);
                assert_int_equal(share.first, next);
                assert_int_equal(share.first, lks_share(total, 2 * part, 2 * parts).first);
                next += share.count;
            }
            assert_int_equal(next, total);
        }
    }
}

TEST(a_counting_arena_finds_the_peak) {
    lks_arena arena = {0};
    assert_non_null(lks_arena_take(&arena, 1));
    size_t mark = arena.used;
    lks_arena_take(&arena, 600);
    arena.used = mark;
    lks_arena_take(&arena, 300);
    assert_int_equal(arena.peak, 256 + 768);
}

TEST(a_replaced_file_reads_back_within_its_limit) {
    char path[] = "/tmp/lockstep-test-XXXXXX";
    close(mkstemp(path));
    lks_error error;
    lks_buffer contents = {0};
    assert_true(lks_file_replace(path, "twelve bytes", 12, &error));
    assert_true(lks_file_read(path, 12, &contents, &error));
    assert_string_equal(contents.data, "twelve bytes");
    assert_false(lks_file_read(path, 11, &contents, &error));
    assert_non_null(strstr(error.message, "over the limit"));
    lks_buffer_free(&contents);
    unlink(path);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(long_messages_end_on_a_whole_character),
        cmocka_unit_test(numbers_are_spelled_for_people),
        cmocka_unit_test(shares_cover_everything_and_nest),
        cmocka_unit_test(a_counting_arena_finds_the_peak),
        cmocka_unit_test(a_replaced_file_reads_back_within_its_limit),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
