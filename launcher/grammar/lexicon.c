#include "launcher/grammar/lexicon.h"

#include <string.h>
#include <utf8proc.h>

#include "base/memory.h"
#include "launcher/text/detokenizer.h"

typedef struct {
    const uint8_t *bytes;
    size_t length;
    int32_t token;
} spelling;

typedef LKS_ARRAY(spelling) spellings;

static int compare_spellings(const void *left, const void *right) {
    const spelling *a = left;
    const spelling *b = right;
    int order = memcmp(a->bytes, b->bytes, a->length < b->length ? a->length : b->length);
    return order ? order : (a->length > b->length) - (a->length < b->length);
}

static lks_trie build_trie(const spellings *sorted) {
    lks_trie trie = {0};
    lks_tokens path = {0}; /* the nodes of the last token */
    for (size_t i = 0; i <= sorted->count; i++) {
        spelling next = i < sorted->count ? sorted->items[i] : (spelling){0};
        size_t shared = 0;
        while (shared < path.count && shared + 1 < next.length &&
               trie.items[path.items[shared]].byte == next.bytes[shared]) {
            shared++;
        }
        while (path.count > shared) {
            trie.items[path.items[--path.count]].end = (int32_t)trie.count;
        }
        for (size_t depth = shared; depth < next.length; depth++) {
            LKS_PUSH(&path, (int32_t)trie.count);
            LKS_PUSH(&trie,
                     (lks_trie_node){.token = depth + 1 == next.length ? next.token : LKS_NO_TOKEN,
                                     .depth = (int32_t)depth,
                                     .byte = next.bytes[depth]});
        }
    }
    free(path.items);
    return trie;
}

/* The characters of a plain token, or 0. */
static int plain_length(spelling text) {
    int characters = 0;
    for (size_t at = 0; at < text.length; characters++) {
        int32_t code = 0;
        utf8proc_ssize_t bytes =
            utf8proc_iterate(text.bytes + at, (utf8proc_ssize_t)(text.length - at), &code);
        if (bytes < 0 || !lks_is_plain(code) || characters == LKS_LONGEST_PLAIN) {
            return 0;
        }
        at += bytes;
    }
    return characters;
}

static bool holds(const lks_tokens *tokens, int32_t token) {
    for (size_t i = 0; i < tokens->count; i++) {
        if (tokens->items[i] == token) {
            return true;
        }
    }
    return false;
}

static spellings list_text_tokens(const lks_lexicon *lexicon, int vocabulary) {
    spellings list = {0};
    for (int32_t token = 0; token < vocabulary; token++) {
        spelling text = {.token = token};
        text.bytes = (const uint8_t *)lks_token_bytes(lexicon->tokenizer, token, &text.length);
        if (text.length > 0 && !lks_token_is_special(lexicon->tokenizer, token) &&
            !holds(&lexicon->ends, token) && !holds(&lexicon->marks, token)) {
            LKS_PUSH(&list, text);
        }
    }
    if (list.count > 0) {
        qsort(list.items, list.count, sizeof *list.items, compare_spellings);
    }
    return list;
}

lks_lexicon *lks_lexicon_create(const lks_tokenizer *tokenizer, int vocabulary,
                                const lks_tokens *ends, const int32_t *marks, int mark_count) {
    lks_lexicon *lexicon = LKS_NEW(lks_lexicon, 1);
    size_t words = lks_mask_words(vocabulary);
    lexicon->tokenizer = tokenizer;
    lexicon->words = (int)words;
    lexicon->plain = LKS_NEW(uint32_t, (LKS_LONGEST_PLAIN + 1) * words);
    LKS_APPEND(&lexicon->ends, ends->items, ends->count);
    for (int i = 0; i < mark_count; i++) {
        LKS_PUSH(&lexicon->marks, marks[i] < vocabulary ? marks[i] : LKS_NO_TOKEN);
    }
    spellings all = list_text_tokens(lexicon, vocabulary);
    spellings unusual = {0};
    for (size_t i = 0; i < all.count; i++) {
        int characters = plain_length(all.items[i]);
        if (characters > 0) {
            lks_mask_allow(lexicon->plain + characters * words, all.items[i].token);
        } else {
            LKS_PUSH(&unusual, all.items[i]);
        }
        lexicon->longest = lks_max((int64_t)lexicon->longest, (int64_t)all.items[i].length);
    }
    for (size_t word = words; word < (LKS_LONGEST_PLAIN + 1) * words; word++) {
        lexicon->plain[word] |= lexicon->plain[word - words];
    }
    lexicon->all = build_trie(&all);
    lexicon->unusual = build_trie(&unusual);
    free(all.items);
    free(unusual.items);
    return lexicon;
}

void lks_lexicon_destroy(lks_lexicon *lexicon) {
    if (!lexicon) {
        return;
    }
    free(lexicon->ends.items);
    free(lexicon->marks.items);
    free(lexicon->all.items);
    free(lexicon->unusual.items);
    free(lexicon->plain);
    free(lexicon);
}
