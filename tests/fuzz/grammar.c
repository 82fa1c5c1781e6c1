/* Compiles the input as a schema if it is JSON, and else as a regular expression. A walk through
 * the masks must then meet no dead end, and under a schema must end in JSON. */
#include "launcher/api/answer_grammar.h"
#include "launcher/grammar/matcher.h"
#include "launcher/text/detokenizer.h"
#include "tests/fuzz/fuzzing.h"

enum {
    LONGEST_WALK = 64,
    MATCHER_BYTES = 1 << 16,
};

static const lks_lexicon *miniature(void) {
    static lks_lexicon *lexicon; /* libFuzzer gives a target no other place for it */
    if (!lexicon) {
        lks_buffer file = {0};
        lks_error error;
        require(lks_file_read("tests/miniatures/llama/tokenizer.json", 1 << 20, &file, &error));
        lks_tokenizer *tokenizer = lks_tokenizer_load(file.data, file.length, &error);
        int32_t end = lks_tokenizer_find(tokenizer, "<|end|>", strlen("<|end|>"));
        lexicon = lks_lexicon_create(tokenizer, lks_tokenizer_size(tokenizer),
                                     &(lks_tokens){&end, 1, 1}, NULL, 0);
        lks_buffer_free(&file);
    }
    return lexicon;
}

static int32_t next_allowed(lks_mask mask, unsigned *seed) {
    int tokens = 32 * mask.words;
    int32_t token = rand_r(seed) % tokens;
    for (int tried = 0; !lks_mask_allows(mask.bits, token); tried++) {
        require(tried < tokens);
        token = (token + 1) % tokens;
    }
    return token;
}

static void require_json(const lks_buffer *text) {
    json_error_t error;
    size_t flags = JSON_DECODE_ANY | JSON_ALLOW_NUL | JSON_DECODE_INT_AS_REAL;
    json_t *value = json_loadb(text->data, text->length, flags, &error);
    require(value || json_error_code(&error) == json_error_null_byte_in_key);
    json_decref(value);
}

static void walk(const lks_language *language, bool json, unsigned seed) {
    const lks_lexicon *lexicon = miniature();
    lks_constraint constraint = lks_language_constraint(language);
    lks_cursor *cursor = constraint.open(constraint.self);
    lks_tokens tokens = {0};
    lks_buffer text = {0};
    while (tokens.count < LONGEST_WALK) {
        int32_t token = next_allowed(constraint.next(cursor, &tokens), &seed);
        if (token == lexicon->ends.items[0]) {
            require_utf8(text.data, text.length);
            if (json) {
                require_json(&text);
            }
            break;
        }
        size_t length = 0;
        const char *bytes = lks_token_bytes(lexicon->tokenizer, token, &length);
        lks_buffer_append(&text, bytes, length);
        LKS_PUSH(&tokens, token);
    }
    constraint.close(cursor);
    lks_buffer_free(&text);
    free(tokens.items);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    json_t *schema = json_loadb((const char *)data, size, JSON_ALLOW_NUL, NULL);
    lks_demand demand = {.kind = schema ? LKS_CONTENT_SCHEMA : LKS_CONTENT_REGEX,
                         .content = schema ? schema : json_stringn((const char *)data, size)};
    if (!demand.content) {
        return -1;
    }
    /* Most of the limit is spent already, to keep the runs short. */
    lks_effort effort = {.steps = LKS_MOST_COMPILE_STEPS - 100000};
    lks_language language = {
        .matcher = lks_matcher_create(miniature(), MATCHER_BYTES),
        .grammar = lks_answer_grammar(&effort, &(lks_chat_format){0}, &demand),
    };
    if (!effort.code) {
        walk(&language, schema != NULL, size);
    }
    lks_grammar_free(&language.grammar);
    lks_matcher_destroy(language.matcher);
    json_decref(demand.content);
    return 0;
}
