/* Added tokens, such as "<|im_end|>", are cut out of a text before anything splits it: the
 * leftmost first, and of those that start together the longest. */
#pragma once

#include "launcher/text/tokens/pipeline.h"

typedef struct {
    int32_t id;
    bool single_word;             /* it does not match next to a letter or digit */
    bool strip_left, strip_right; /* it swallows the white space on that side */
} lks_added_token;

/* A trie. A zeroed one is empty and ready. */
typedef struct {
    uint32_t roots[256]; /* by first byte, so most of a text costs one look-up a byte */
    LKS_ARRAY(struct lks_added_node) nodes;
} lks_added_tokens;

/* A token with no text is ignored. */
void lks_added_tokens_insert(lks_added_tokens *added, lks_span text, lks_added_token token);

/* Goes through `piece` in order: appends each added token to `tokens`, and feeds the text between
 * them to `rest`. */
bool lks_added_tokens_cut(const lks_added_tokens *added, lks_text_piece piece, const lks_flow *rest,
                          lks_tokens *tokens, lks_error *error);

void lks_added_tokens_free(lks_added_tokens *added);
