/* Properties that hold whatever the reference says. */
#include <stdlib.h>
#include <string.h>

#include "launcher/text/detokenizer.h"
#include "launcher/text/tokens/characters.h"
#include "tests/testing.h"

/* Byte-level, with id = byte, and a few merges. */
static lks_tokenizer *load_example(void) {
    lks_buffer json = {0};
    lks_buffer_append_string(&json, "{\"model\": {\"type\": \"BPE\", \"vocab\": {");
    for (int byte = 0; byte < 256; byte++) {
        lks_buffer_format(&json, "\"\\u%04X\": %d, ", lks_character_of_byte(byte), byte);
    }
    lks_buffer_append_string(
        &json, "\"aa\": 256, \"aaaa\": 257, \"Ġa\": 258},"
               "\"merges\": [\"a a\", \"aa aa\", \"Ġ a\"]},"
               "\"added_tokens\": [{\"id\": 259, \"content\": \"<s>\", \"special\": true}],"
               "\"pre_tokenizer\": {\"type\": \"ByteLevel\", \"add_prefix_space\": false},"
               "\"post_processor\": {\"type\": \"TemplateProcessing\","
               "  \"single\": [{\"SpecialToken\": {\"id\": \"<s>\"}}, {\"Sequence\": {}}],"
               "  \"special_tokens\": {\"<s>\": {\"ids\": [259]}}},"
               "\"decoder\": {\"type\": \"ByteLevel\"}}");
    lks_error error;
    lks_tokenizer *tokenizer = lks_tokenizer_load(json.data, json.length, &error);
    assert_non_null(tokenizer);
    lks_buffer_free(&json);
    return tokenizer;
}

static bool round_trips(const lks_tokenizer *tokenizer, test_random *random) {
    static const int32_t BOUNDS[] = {0x80, 0x800, 0xD800};
    lks_buffer text = {0};
    for (int parts = 1 + random_below(random, 40); parts > 0; parts--) {
        lks_character_append(&text, random_below(random, BOUNDS[random_below(random, 3)]));
        lks_character_append(&text, 0x10000 + random_below(random, 0x100000));
        lks_buffer_append(&text, " aaaaaaa", random_below(random, 9));
    }
    lks_tokens tokens = {0};
    lks_buffer decoded = {0};
    lks_error error;
    bool ok = lks_tokenizer_encode(tokenizer, text.data, text.length, true, &tokens, &error);
    lks_detokenize(tokenizer, tokens.items, tokens.count, true, &decoded);
    ok = ok && decoded.length == text.length &&
         memcmp(lks_span_of(&decoded).data, lks_span_of(&text).data, text.length) == 0;
    free(tokens.items);
    lks_buffer_free(&text);
    lks_buffer_free(&decoded);
    return ok;
}

TEST(any_text_round_trips_on_many_threads_at_once) {
    lks_tokenizer *tokenizer = load_example();
    int failures = 0;
#pragma omp parallel for num_threads(4) reduction(+ : failures)
    for (int seed = 0; seed < 400; seed++) {
        failures += !round_trips(tokenizer, &(test_random){.key = seed});
    }
    assert_int_equal(failures, 0);
    lks_tokenizer_free(tokenizer);
}

TEST(any_ids_give_whole_characters) {
    lks_tokenizer *tokenizer = load_example();
    test_random random = {.key = 1};
    lks_detokenizer detokenizer = lks_detokenizer_start(tokenizer, false, NULL, 0);
    lks_buffer piece = {0};
    for (int i = 0; i < 20000; i++) {
        lks_buffer_truncate(&piece, 0);
        lks_detokenizer_push(&detokenizer, random_below(&random, 280) - 10, &piece);
        assert_int_equal(lks_valid_prefix(lks_span_of(&piece)), piece.length);
        assert_in_range(detokenizer.held.length, 0, 3);
    }
    lks_buffer_free(&piece);
    lks_detokenizer_free(&detokenizer);
    lks_tokenizer_free(tokenizer);
}

TEST(encoding_appends_and_bad_text_changes_nothing) {
    lks_tokenizer *tokenizer = load_example();
    assert_int_equal(lks_tokenizer_size(tokenizer), 260);
    lks_tokens tokens = {0};
    lks_error error;
    assert_true(lks_tokenizer_encode(tokenizer, NULL, 0, true, &tokens, &error));
    assert_true(lks_tokenizer_encode(tokenizer, "aaaaa a<s>", 10, false, &tokens, &error));
    static const char *const BAD[] = {"a\xFF", "a\xE2\x82", "a\xC0\x80", "a\xED\xA0\x80"};
    for (size_t i = 0; i < LKS_LENGTH(BAD); i++) {
        assert_false(
            lks_tokenizer_encode(tokenizer, BAD[i], strlen(BAD[i]), true, &tokens, &error));
        assert_string_equal(error.message, "the text is not valid UTF-8 at byte 2");
    }
    const int32_t expected[] = {259, 257, 'a', 258, 259};
    assert_int_equal(tokens.count, LKS_LENGTH(expected));
    assert_memory_equal(tokens.items, expected, sizeof expected);
    free(tokens.items);
    lks_tokenizer_free(tokenizer);
}

TEST(other_files_are_refused) {
    static const char *const FILES[] = {"", "{\"model\": ", "[]", "{}", "{\"model\": {}}"};
    for (size_t i = 0; i < LKS_LENGTH(FILES); i++) {
        lks_error error;
        assert_null(lks_tokenizer_load(FILES[i], strlen(FILES[i]), &error));
        assert_non_null(strstr(error.message, "tokenizer.json"));
    }
}

TEST(a_post_processor_adds_only_ids_of_the_vocabulary) {
    for (int beyond = 0; beyond < 3; beyond++) {
        lks_buffer json = {0};
        lks_buffer_format(&json,
                          "{\"model\": {\"type\": \"BPE\", \"vocab\": {\"a\": 0}, \"merges\": []},"
                          " \"post_processor\": {\"type\": \"BertProcessing\","
                          "  \"cls\": [\"a\", %d], \"sep\": [\"a\", %d]}}",
                          beyond == 1, beyond == 2);
        lks_error error = {0};
        lks_tokenizer *tokenizer = lks_tokenizer_load(json.data, json.length, &error);
        assert_true(beyond ? !tokenizer && strstr(error.message, "adds token id 1") : !!tokenizer);
        lks_tokenizer_free(tokenizer);
        lks_buffer_free(&json);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(any_text_round_trips_on_many_threads_at_once),
        cmocka_unit_test(any_ids_give_whole_characters),
        cmocka_unit_test(encoding_appends_and_bad_text_changes_nothing),
        cmocka_unit_test(other_files_are_refused),
        cmocka_unit_test(a_post_processor_adds_only_ids_of_the_vocabulary),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
