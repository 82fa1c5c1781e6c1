/* A model's tokens, arranged for finding all those that a grammar allows. A mask has a bit for each
 * token, as in kernels/sampling.h. It never changes, so threads may share it. */
#pragma once

#include "launcher/text/tokenizer.h"

enum {
    LKS_LONGEST_PLAIN = 32,
};

/* A trie in preorder. Tokens with the same bytes are siblings. */
typedef struct {
    int32_t token; /* or LKS_NO_TOKEN */
    int32_t end;   /* the first node that is not below this one */
    int32_t depth; /* the bytes before this one */
    uint8_t byte;
} lks_trie_node;

typedef LKS_ARRAY(lks_trie_node) lks_trie;

/* Most tokens are plain: up to LKS_LONGEST_PLAIN whole characters that a JSON string may hold as
 * they are. Inside a string or free text they need only be told apart by their length. */
typedef struct {
    const lks_tokenizer *tokenizer;
    int words; /* of a mask */
    lks_tokens ends, marks;
    size_t longest; /* in bytes */
    lks_trie all, unusual;
    uint32_t *plain; /* [LKS_LONGEST_PLAIN + 1, words]: those of up to so many characters */
} lks_lexicon;

/* Special tokens, `ends` and `marks` are not text. Mark i, which may be LKS_NO_TOKEN, is the symbol
 * LKS_FIRST_MARK + i. Only the tokenizer must outlive the lexicon. */
lks_lexicon *lks_lexicon_create(const lks_tokenizer *tokenizer, int vocabulary,
                                const lks_tokens *ends, const int32_t *marks, int mark_count);

/* Accepts NULL. */
void lks_lexicon_destroy(lks_lexicon *lexicon);

static inline bool lks_is_plain(int32_t code) {
    return code >= ' ' && code != '"' && code != '\\';
}
