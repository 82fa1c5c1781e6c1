/* Loads the input as tokenizer.json, and with that encodes and decodes what follows a zero byte,
 * and some text of its own. Ids must be in the vocabulary, and decoded text valid UTF-8. */
#include "launcher/text/detokenizer.h"
#include "tests/fuzz/fuzzing.h"

static const char TEXT[] = " Héllo  ab abab<s> 1234 e\u0301\U0001F642\r\n\tit's </s>";

static void decode(const lks_tokenizer *tokenizer, const lks_tokens *tokens) {
    lks_buffer text = {0};
    lks_detokenize(tokenizer, tokens->items, tokens->count, false, &text);
    lks_detokenizer rest = lks_detokenizer_start(tokenizer, true, tokens->items, tokens->count);
    for (int32_t token = -1; token < 300; token++) {
        lks_detokenizer_push(&rest, token, &text);
        lks_token_text(tokenizer, token, &text);
    }
    lks_detokenizer_finish(&rest, &text);
    lks_detokenizer_free(&rest);
    require_utf8(text.data, text.length);
    lks_buffer_free(&text);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    const char *json = (const char *)data;
    size_t length = strnlen(json, size);
    lks_error error = {0};
    lks_tokenizer *tokenizer = lks_tokenizer_load(json, length, &error);
    require(tokenizer || error.message[0]);
    if (!tokenizer) {
        return 0;
    }
    lks_tokens tokens = {0};
    lks_tokenizer_encode(tokenizer, TEXT, strlen(TEXT), true, &tokens, &error);
    lks_tokenizer_encode(tokenizer, json + length, size - length, false, &tokens, &error);
    for (size_t i = 0; i < tokens.count; i++) {
        require(tokens.items[i] >= 0 && tokens.items[i] < lks_tokenizer_size(tokenizer));
    }
    decode(tokenizer, &tokens);
    free(tokens.items);
    lks_tokenizer_free(tokenizer);
    return 0;
}
