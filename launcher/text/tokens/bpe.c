#include "launcher/text/tokens/bpe.h"

#include <stdlib.h>
#include <string.h>

#include "launcher/text/tokens/component.h"

static bool check_options(const json_t *model, lks_error *error) {
    bool untyped = !json_object_get(model, "type") && json_object_get(model, "merges");
    if (!untyped && !lks_component_is(model, "BPE")) {
        return lks_component_refuse(model, "BPE", error);
    }
    static const char *const AFFIXES[] = {"continuing_subword_prefix", "end_of_word_suffix"};
    for (size_t i = 0; i < LKS_LENGTH(AFFIXES); i++) {
        if (*lks_component_text(model, AFFIXES[i])) {
            return LKS_FAIL(error, "\"%s\" is not supported", AFFIXES[i]);
        }
    }
    if (json_number_value(json_object_get(model, "dropout")) != 0) {
        return LKS_FAIL(error, "\"dropout\" is not supported; set it to null");
    }
    return true;
}

static bool read_vocabulary(lks_bpe *bpe, json_t *vocabulary, lks_error *error) {
    if (json_object_size(vocabulary) == 0) {
        return LKS_FAIL(error, "\"vocab\" is missing or empty");
    }
    const char *name;
    json_t *value;
    json_object_foreach(vocabulary, name, value) {
        json_int_t id = json_integer_value(value);
        if (!json_is_integer(value) || id < 0 || id >= LKS_TOKEN_ID_LIMIT) {
            return LKS_FAIL(error, "the id of \"%s\" is not a whole number from 0 to %d", name,
                            LKS_TOKEN_ID_LIMIT - 1);
        }
        lks_vocabulary_add(&bpe->vocabulary, (lks_span){name, strlen(name)}, (int32_t)id);
    }
    return true;
}

/* A merge is spelled ["a", "b"] or "a b". */
static bool read_pair(const json_t *merge, lks_span *left, lks_span *right) {
    if (json_array_size(merge) == 2) {
        *left = lks_span_of_json(json_array_get(merge, 0));
        *right = lks_span_of_json(json_array_get(merge, 1));
        return true;
    }
    lks_span both = lks_span_of_json(merge);
    const char *space = memchr(both.data, ' ', both.length);
    if (!space) {
        return false;
    }
    *left = lks_span_between(both, 0, space - both.data);
    *right = lks_span_between(both, left->length + 1, both.length);
    return true;
}

static bool require(const lks_bpe *bpe, lks_span name, int32_t *id, lks_error *error) {
    *id = lks_vocabulary_find(&bpe->vocabulary, name);
    return *id != LKS_NO_TOKEN ||
           LKS_FAIL(error, "\"%.*s\" is not in the vocabulary", (int)name.length, name.data);
}

static bool read_merge(lks_bpe *bpe, const json_t *merge, lks_buffer *joined, lks_error *error) {
    if (strncmp(lks_span_of_json(merge).data, "#version", strlen("#version")) == 0) {
        return true; /* the first line of merges.txt */
    }
    lks_span left;
    lks_span right;
    if (!read_pair(merge, &left, &right)) {
        return LKS_FAIL(error, "it is not a pair of tokens");
    }
    lks_buffer_truncate(joined, 0);
    lks_buffer_append(joined, left.data, left.length);
    lks_buffer_append(joined, right.data, right.length);
    int32_t ids[3];
    if (!require(bpe, left, &ids[0], error) || !require(bpe, right, &ids[1], error) ||
        !require(bpe, lks_span_of(joined), &ids[2], error)) {
        return false;
    }
    lks_merges_add(&bpe->merges, ids[0], ids[1], ids[2]);
    return true;
}

static bool read_merges(lks_bpe *bpe, const json_t *merges, lks_error *error) {
    if (!json_is_array(merges)) {
        return LKS_FAIL(error, "the list \"merges\" is missing");
    }
    bpe->merges = lks_merges_create(json_array_size(merges));
    lks_buffer joined = {0};
    bool ok = true;
    for (size_t i = 0; ok && i < json_array_size(merges); i++) {
        ok = read_merge(bpe, json_array_get(merges, i), &joined, error) ||
             LKS_FAIL_WITHIN(error, "merge %zu", i + 1);
    }
    lks_buffer_free(&joined);
    return ok;
}

static void fill_tables(lks_bpe *bpe, bool byte_fallback) {
    lks_buffer name = {0};
    for (int32_t character = 0; character < LKS_BPE_TABLED_CHARACTERS; character++) {
        lks_buffer_truncate(&name, 0);
        lks_character_append(&name, character);
        bpe->characters[character] = lks_vocabulary_find(&bpe->vocabulary, lks_span_of(&name));
    }
    for (int byte = 0; byte < 256; byte++) {
        lks_buffer_truncate(&name, 0);
        lks_buffer_format(&name, "<0x%02X>", byte);
        bpe->fallback_bytes[byte] = byte_fallback
                                        ? lks_vocabulary_find(&bpe->vocabulary, lks_span_of(&name))
                                        : LKS_NO_TOKEN;
    }
    lks_buffer_free(&name);
}

bool lks_bpe_read(lks_bpe *bpe, const json_t *model, lks_error *error) {
    if (!check_options(model, error) ||
        !read_vocabulary(bpe, json_object_get(model, "vocab"), error) ||
        !read_merges(bpe, json_object_get(model, "merges"), error)) {
        return false;
    }
    fill_tables(bpe, lks_component_flag(model, "byte_fallback", false));
    const json_t *unknown = json_object_get(model, "unk_token");
    bpe->unknown = json_is_string(unknown)
                       ? lks_vocabulary_find(&bpe->vocabulary, lks_span_of_json(unknown))
                       : LKS_NO_TOKEN;
    bpe->fuse_unknown = lks_component_flag(model, "fuse_unk", false);
    bpe->ignore_merges = lks_component_flag(model, "ignore_merges", false);
    return true;
}

void lks_bpe_free(lks_bpe *bpe) {
    lks_vocabulary_free(&bpe->vocabulary);
    lks_merges_free(&bpe->merges);
}

/* Appends a symbol for each byte of `character`, or none if one of them has no token. */
static bool fall_back(const lks_bpe *bpe, lks_span character, lks_tokens *symbols) {
    for (size_t i = 0; i < character.length; i++) {
        int32_t symbol = bpe->fallback_bytes[(uint8_t)character.data[i]];
        if (symbol == LKS_NO_TOKEN) {
            symbols->count -= i;
            return false;
        }
        LKS_PUSH(symbols, symbol);
    }
    return true;
}

static void spell(const lks_bpe *bpe, lks_span word, lks_tokens *symbols) {
    bool owes_unknown = false; /* as in the reference, fallback bytes may overtake it */
    for (size_t at = 0; at < word.length;) {
        size_t start = at;
        int32_t character = lks_character_next(word, &at);
        lks_span bytes = lks_span_between(word, start, at);
        int32_t symbol = character < LKS_BPE_TABLED_CHARACTERS
                             ? bpe->characters[character]
                             : lks_vocabulary_find(&bpe->vocabulary, bytes);
        bool known = symbol != LKS_NO_TOKEN;
        if (!known && fall_back(bpe, bytes, symbols)) {
            continue;
        }
        if (owes_unknown && (known || !bpe->fuse_unknown)) {
            LKS_PUSH(symbols, bpe->unknown);
        }
        if (known) {
            LKS_PUSH(symbols, symbol);
        }
        owes_unknown = !known && bpe->unknown != LKS_NO_TOKEN;
    }
    if (owes_unknown) {
        LKS_PUSH(symbols, bpe->unknown);
    }
}

void lks_bpe_encode(const lks_bpe *bpe, lks_span word, lks_bpe_scratch *scratch,
                    lks_tokens *tokens) {
    int32_t whole = bpe->ignore_merges ? lks_vocabulary_find(&bpe->vocabulary, word) : LKS_NO_TOKEN;
    if (whole != LKS_NO_TOKEN) {
        LKS_PUSH(tokens, whole);
        return;
    }
    scratch->symbols.count = 0;
    spell(bpe, word, &scratch->symbols);
    lks_merges_apply(&bpe->merges, scratch->symbols.items, scratch->symbols.count,
                     &scratch->merging, tokens);
}

void lks_bpe_scratch_free(lks_bpe_scratch *scratch) {
    free(scratch->symbols.items);
    lks_merge_scratch_free(&scratch->merging);
}
