/* text -> cut out raw added tokens -> normalize -> cut out normalized added tokens -> split into
 * words -> BPE. The stages are in tokens/. */
#include "launcher/text/tokenizer.h"

#include <string.h>

#include "base/byte_order_mark.h"
#include "base/log.h"
#include "base/memory.h"
#include "base/numbers.h"
#include "launcher/text/tokens/added_tokens.h"
#include "launcher/text/tokens/bpe.h"
#include "launcher/text/tokens/component.h"
#include "launcher/text/tokens/decoder.h"
#include "launcher/text/tokens/post_processor.h"

struct lks_tokenizer {
    lks_vocabulary added_names;
    lks_added_tokens raw_added, normalized_added;
    lks_text_pipeline normalizer, pre_tokenizer;
    lks_bpe bpe;
    lks_post_processor post_processor;
    lks_token_decoder decoder;
};

static bool collect(void *buffer, lks_text_piece piece, __attribute__((unused)) lks_error *error) {
    lks_buffer_append(buffer, piece.text.data, piece.text.length);
    return true;
}

static bool normalize(const lks_tokenizer *tokenizer, lks_span text, lks_buffer *normalized,
                      lks_error *error) {
    lks_flow flow = lks_flow_start(&tokenizer->normalizer, collect, normalized);
    bool ok = lks_flow_feed(&flow, (lks_text_piece){.text = text}, error);
    lks_flow_free(&flow);
    return ok;
}

/* As in the reference, the "id" in the file has no say: a token that the model lacks is given the
 * next free one. */
static int32_t register_added_name(lks_tokenizer *tokenizer, lks_span name) {
    int32_t id = lks_vocabulary_find(&tokenizer->added_names, name);
    if (id != LKS_NO_TOKEN) {
        return id;
    }
    id = lks_vocabulary_find(&tokenizer->bpe.vocabulary, name);
    if (id == LKS_NO_TOKEN) {
        id = lks_max(tokenizer->bpe.vocabulary.entries.count, tokenizer->added_names.id_end);
    }
    lks_vocabulary_add(&tokenizer->added_names, name, id);
    return id;
}

static bool read_added_token(lks_tokenizer *tokenizer, const json_t *entry, lks_error *error) {
    lks_span text = lks_span_of_json(json_object_get(entry, "content"));
    if (text.length == 0) {
        return true;
    }
    lks_added_token token = {
        .id = register_added_name(tokenizer, text),
        .single_word = lks_component_flag(entry, "single_word", false),
        .strip_left = lks_component_flag(entry, "lstrip", false),
        .strip_right = lks_component_flag(entry, "rstrip", false),
    };
    bool special = lks_component_flag(entry, "special", false);
    if (!lks_component_flag(entry, "normalized", !special)) {
        lks_added_tokens_insert(&tokenizer->raw_added, text, token);
        return lks_token_decoder_learn(&tokenizer->decoder, token.id, text, special, error);
    }
    lks_buffer normalized = {0};
    bool ok = normalize(tokenizer, text, &normalized, error);
    text = lks_span_of(&normalized);
    lks_added_tokens_insert(&tokenizer->normalized_added, text, token);
    ok = ok && lks_token_decoder_learn(&tokenizer->decoder, token.id, text, special, error);
    lks_buffer_free(&normalized);
    return ok;
}

static bool read_tokens(lks_tokenizer *tokenizer, const json_t *added, lks_error *error) {
    const lks_vocabulary *vocabulary = &tokenizer->bpe.vocabulary;
    bool ok = true;
    for (size_t i = 0; ok && i < vocabulary->entries.count; i++) {
        ok = lks_token_decoder_learn(&tokenizer->decoder, vocabulary->entries.items[i].id,
                                     lks_vocabulary_name(vocabulary, i), false, error);
    }
    for (size_t i = 0; ok && i < json_array_size(added); i++) {
        ok = read_added_token(tokenizer, json_array_get(added, i), error);
    }
    return ok;
}

static bool read_components(lks_tokenizer *tokenizer, const json_t *root, lks_error *error) {
    if (!json_is_object(json_object_get(root, "model"))) {
        return LKS_FAIL(error, "it has no \"model\", so it is not a tokenizer");
    }
    if (!lks_bpe_read(&tokenizer->bpe, json_object_get(root, "model"), error)) {
        return LKS_FAIL_WITHIN(error, "model");
    }
    if (!lks_text_pipeline_read_normalizer(&tokenizer->normalizer,
                                           json_object_get(root, "normalizer"), error)) {
        return LKS_FAIL_WITHIN(error, "normalizer");
    }
    if (!lks_text_pipeline_read_pre_tokenizer(&tokenizer->pre_tokenizer,
                                              json_object_get(root, "pre_tokenizer"), error)) {
        return LKS_FAIL_WITHIN(error, "pre_tokenizer");
    }
    if (!lks_post_processor_read(&tokenizer->post_processor,
                                 json_object_get(root, "post_processor"), error)) {
        return LKS_FAIL_WITHIN(error, "post_processor");
    }
    if (!lks_token_decoder_read(&tokenizer->decoder, json_object_get(root, "decoder"), error)) {
        return LKS_FAIL_WITHIN(error, "decoder");
    }
    return read_tokens(tokenizer, json_object_get(root, "added_tokens"), error) &&
           (lks_post_processor_check(&tokenizer->post_processor, lks_tokenizer_size(tokenizer),
                                     error) ||
            LKS_FAIL_WITHIN(error, "post_processor"));
}

lks_tokenizer *lks_tokenizer_load(const char *json, size_t length, lks_error *error) {
    size_t mark = lks_byte_order_mark_bytes(json, length);
    json_error_t problem;
    json_t *root = json_loadb(json + mark, length - mark, JSON_ALLOW_NUL, &problem);
    if (!root) {
        lks_error_set(error, "tokenizer.json:%d: %s", problem.line, problem.text);
        return NULL;
    }
    lks_tokenizer *tokenizer = LKS_NEW(lks_tokenizer, 1);
    if (!read_components(tokenizer, root, error)) {
        lks_error_prefix(error, "tokenizer.json");
        lks_tokenizer_free(tokenizer);
        tokenizer = NULL;
    }
    json_decref(root);
    return tokenizer;
}

void lks_tokenizer_free(lks_tokenizer *tokenizer) {
    if (!tokenizer) {
        return;
    }
    lks_vocabulary_free(&tokenizer->added_names);
    lks_added_tokens_free(&tokenizer->raw_added);
    lks_added_tokens_free(&tokenizer->normalized_added);
    lks_text_pipeline_free(&tokenizer->normalizer);
    lks_text_pipeline_free(&tokenizer->pre_tokenizer);
    lks_bpe_free(&tokenizer->bpe);
    lks_post_processor_free(&tokenizer->post_processor);
    lks_token_decoder_free(&tokenizer->decoder);
    free(tokenizer);
}

/* All that changes during one call of lks_tokenizer_encode. */
typedef struct {
    const lks_tokenizer *tokenizer;
    lks_flow normalizing, splitting;
    lks_bpe_scratch scratch;
    lks_tokens *tokens;
} encoding;

static bool encode_word(void *context, lks_text_piece word, lks_error *error) {
    encoding *call = context;
    if (word.text.length > INT32_MAX) {
        return LKS_FAIL(error, "the text has a word of %s, and the limit is 2 GiB",
                        lks_bytes((int64_t)word.text.length).text);
    }
    lks_bpe_encode(&call->tokenizer->bpe, word.text, &call->scratch, call->tokens);
    return true;
}

static bool encode_normalized(void *context, lks_text_piece piece, lks_error *error) {
    encoding *call = context;
    return lks_added_tokens_cut(&call->tokenizer->normalized_added, piece, &call->splitting,
                                call->tokens, error);
}

static bool encode_text(const lks_tokenizer *tokenizer, lks_span text, lks_tokens *tokens,
                        lks_error *error) {
    encoding call = {.tokenizer = tokenizer, .tokens = tokens};
    call.normalizing = lks_flow_start(&tokenizer->normalizer, encode_normalized, &call);
    call.splitting = lks_flow_start(&tokenizer->pre_tokenizer, encode_word, &call);
    lks_text_piece whole = {.text = text, .opening = true};
    bool ok = lks_added_tokens_cut(&tokenizer->raw_added, whole, &call.normalizing, tokens, error);
    lks_flow_free(&call.normalizing);
    lks_flow_free(&call.splitting);
    lks_bpe_scratch_free(&call.scratch);
    return ok;
}

bool lks_tokenizer_encode(const lks_tokenizer *tokenizer, const char *text, size_t length,
                          bool add_special_tokens, lks_tokens *tokens, lks_error *error) {
    lks_span whole = {length > 0 ? text : "", length};
    size_t valid = lks_valid_prefix(whole);
    if (valid < length) {
        return LKS_FAIL(error, "the text is not valid UTF-8 at byte %zu", valid + 1);
    }
    lks_post_processor around =
        add_special_tokens ? tokenizer->post_processor : (lks_post_processor){0};
    size_t count = tokens->count;
    LKS_APPEND(tokens, around.before.items, around.before.count);
    if (!encode_text(tokenizer, whole, tokens, error)) {
        tokens->count = count;
        return false;
    }
    LKS_APPEND(tokens, around.after.items, around.after.count);
    return true;
}

int32_t lks_tokenizer_find(const lks_tokenizer *tokenizer, const char *name, size_t length) {
    lks_span wanted = {name, length};
    int32_t id = lks_vocabulary_find(&tokenizer->added_names, wanted);
    return id != LKS_NO_TOKEN ? id : lks_vocabulary_find(&tokenizer->bpe.vocabulary, wanted);
}

int32_t lks_tokenizer_size(const lks_tokenizer *tokenizer) {
    return (int32_t)tokenizer->decoder.tokens.count;
}

const lks_token_decoder *lks_tokenizer_decoder(const lks_tokenizer *tokenizer) {
    return &tokenizer->decoder;
}
