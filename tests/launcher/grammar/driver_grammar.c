/* driver_grammar TOKENIZER_JSON END_TOKEN MATCHER_BYTES
 *
 * Each line in is {"schema" or "regex", "texts": [...], "walks": N}. Each line out is {"error"}, or
 * whether the masks let each text through, N texts of random allowed tokens (null for one that did
 * not end), and the seconds that compiling and each mask of the texts took. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "base/file.h"
#include "launcher/api/answer_grammar.h"
#include "launcher/grammar/matcher.h"
#include "launcher/text/detokenizer.h"

enum {
    LONGEST_WALK = 600
};

typedef struct {
    lks_tokenizer *tokenizer;
    int32_t end;
    lks_constraint constraint;
    unsigned seed;
    json_t *seconds;
} rig;

static bool passes(rig *test, const json_t *text) {
    lks_tokens tokens = {0};
    lks_tokenizer_encode(test->tokenizer, json_string_value(text), json_string_length(text), false,
                         &tokens, &(lks_error){{0}});
    LKS_PUSH(&tokens, test->end);
    lks_cursor *cursor = test->constraint.open(test->constraint.self);
    bool allowed = true;
    for (lks_tokens done = {.items = tokens.items}; allowed && done.count < tokens.count;
         done.count++) {
        double start = lks_now();
        lks_mask mask = test->constraint.next(cursor, &done);
        json_array_append_new(test->seconds, json_real(lks_now() - start));
        allowed = lks_mask_allows(mask.bits, tokens.items[done.count]);
    }
    test->constraint.close(cursor);
    free(tokens.items);
    return allowed;
}

/* Tokens that close something are favoured, or few walks would end. */
static int32_t draw(rig *test, lks_mask mask) {
    int32_t drawn = LKS_NO_TOKEN;
    int total = 0;
    for (int32_t token = 0; token < lks_tokenizer_size(test->tokenizer); token++) {
        size_t length = 0;
        if (lks_mask_allows(mask.bits, token)) {
            char first = *lks_token_bytes(test->tokenizer, token, &length);
            int weight = token == test->end || strchr("\"]}\\", first) ? 20 : 1;
            total += weight;
            drawn = rand_r(&test->seed) % total < weight ? token : drawn;
        }
    }
    return drawn;
}

/* False for a dead end, or for text that is not UTF-8. */
static json_t *walk(rig *test) {
    lks_tokens tokens = {0};
    lks_buffer text = {0};
    lks_buffer_append_string(&text, "");
    lks_cursor *cursor = test->constraint.open(test->constraint.self);
    json_t *result = json_null();
    while (tokens.count < LONGEST_WALK) {
        int32_t token = draw(test, test->constraint.next(cursor, &tokens));
        if (token == test->end || token == LKS_NO_TOKEN) {
            result = token == test->end ? json_stringn(text.data, text.length) : NULL;
            break;
        }
        size_t length = 0;
        const char *bytes = lks_token_bytes(test->tokenizer, token, &length);
        lks_buffer_append(&text, bytes, length);
        LKS_PUSH(&tokens, token);
    }
    test->constraint.close(cursor);
    lks_buffer_free(&text);
    free(tokens.items);
    return result ? result : json_false();
}

static json_t *answer(rig *test, lks_language *language, const json_t *line) {
    json_t *regex = json_object_get(line, "regex");
    lks_demand demand = {.kind = regex ? LKS_CONTENT_REGEX : LKS_CONTENT_SCHEMA,
                         .content = regex ? regex : json_object_get(line, "schema")};
    lks_effort effort = {0};
    double start = lks_now();
    language->grammar = lks_answer_grammar(&effort, &(lks_chat_format){0}, &demand);
    double compiling = lks_now() - start;
    language->serial++;
    json_t *accepted = json_array();
    json_t *walks = json_array();
    test->seconds = json_array();
    const json_t *texts = json_object_get(line, "texts");
    for (size_t i = 0; i < json_array_size(texts) && !effort.code; i++) {
        json_array_append_new(accepted, json_boolean(passes(test, json_array_get(texts, i))));
    }
    for (int i = 0; i < json_integer_value(json_object_get(line, "walks")) && !effort.code; i++) {
        json_array_append_new(walks, walk(test));
    }
    lks_grammar_free(&language->grammar);
    return json_pack("{s:s*, s:o, s:o, s:f, s:o}", "error",
                     effort.code ? effort.error.message : NULL, "accepted", accepted, "walks",
                     walks, "compile_seconds", compiling, "mask_seconds", test->seconds);
}

int main(int count, char **arguments) {
    lks_buffer file = {0};
    lks_error error = {"expected TOKENIZER_JSON END_TOKEN MATCHER_BYTES"};
    rig test = {0};
    if (count != 4 || !lks_file_read(arguments[1], 1 << 30, &file, &error) ||
        !(test.tokenizer = lks_tokenizer_load(file.data, file.length, &error))) {
        fprintf(stderr, "%s\n", error.message);
        return 1;
    }
    test.end = lks_tokenizer_find(test.tokenizer, arguments[2], strlen(arguments[2]));
    lks_lexicon *lexicon = lks_lexicon_create(test.tokenizer, lks_tokenizer_size(test.tokenizer),
                                              &(lks_tokens){&test.end, 1, 1}, NULL, 0);
    lks_language language = {.matcher = lks_matcher_create(lexicon, atol(arguments[3]))};
    test.constraint = lks_language_constraint(&language);
    for (json_t *line; (line = json_loadf(stdin, JSON_DISABLE_EOF_CHECK | JSON_ALLOW_NUL, NULL));) {
        json_t *result = answer(&test, &language, line);
        json_dumpf(result, stdout, JSON_ENSURE_ASCII);
        putchar('\n');
        json_decref(result);
        json_decref(line);
    }
    lks_matcher_destroy(language.matcher);
    lks_lexicon_destroy(lexicon);
    lks_tokenizer_free(test.tokenizer);
    lks_buffer_free(&file);
    return 0;
}
