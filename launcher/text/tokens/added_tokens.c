#include "launcher/text/tokens/added_tokens.h"

#include <stdlib.h>

#include "base/numbers.h"

/* Links are indexes into `nodes`, plus one; 0 is none. */
struct lks_added_node {
    uint32_t child, sibling;
    char byte;
    bool ends_token;
    lks_added_token token;
};

static struct lks_added_node *node_at(const lks_added_tokens *added, uint32_t link) {
    return &added->nodes.items[link - 1];
}

void lks_added_tokens_insert(lks_added_tokens *added, lks_span text, lks_added_token token) {
    if (text.length == 0) {
        return;
    }
    LKS_RESERVE(&added->nodes, added->nodes.count + text.length); /* so `link` stays valid */
    uint32_t *link = &added->roots[(uint8_t)text.data[0]];
    for (size_t i = 0; i < text.length; i++) {
        while (*link && node_at(added, *link)->byte != text.data[i]) {
            link = &node_at(added, *link)->sibling;
        }
        if (!*link) {
            *link = ++added->nodes.count;
            *node_at(added, *link) = (struct lks_added_node){.byte = text.data[i]};
        }
        struct lks_added_node *node = node_at(added, *link);
        if (i + 1 == text.length) {
            node->ends_token = true;
            node->token = token;
        }
        link = &node->child;
    }
}

/* The longest token that starts at `start`, and its end; or NULL. */
static const lks_added_token *longest_at(const lks_added_tokens *added, lks_span text, size_t start,
                                         size_t *end) {
    const lks_added_token *longest = NULL;
    uint32_t link = added->roots[(uint8_t)text.data[start]];
    for (size_t at = start; link && at < text.length;) {
        const struct lks_added_node *node = node_at(added, link);
        if (node->byte != text.data[at]) {
            link = node->sibling;
            continue;
        }
        at++;
        link = node->child;
        if (node->ends_token) {
            longest = &node->token;
            *end = at;
        }
    }
    return longest;
}

static bool touches_word(lks_span text, size_t start, size_t end) {
    return (start > 0 && lks_character_is_word(lks_character_previous(text, &start))) ||
           (end < text.length && lks_character_is_word(lks_character_next(text, &end)));
}

static size_t before_spaces(lks_span text, size_t at, size_t limit) {
    for (size_t next = at; at > limit; at = next) {
        if (!lks_character_is_space(lks_character_previous(text, &next))) {
            break;
        }
    }
    return at;
}

static size_t after_spaces(lks_span text, size_t at) {
    for (size_t next = at; at < text.length; at = next) {
        if (!lks_character_is_space(lks_character_next(text, &next))) {
            break;
        }
    }
    return at;
}

bool lks_added_tokens_cut(const lks_added_tokens *added, lks_text_piece piece, const lks_flow *rest,
                          lks_tokens *tokens, lks_error *error) {
    lks_span text = piece.text;
    size_t done = 0;
    for (size_t start = 0, end = 0; start < text.length; start = end) {
        end = start + 1;
        const lks_added_token *token = longest_at(added, text, start, &end);
        if (!token || (token->single_word && touches_word(text, start, end))) {
            continue;
        }
        size_t cut = token->strip_left ? before_spaces(text, start, done) : start;
        if (cut > done && !lks_flow_feed(rest, lks_text_piece_between(piece, done, cut), error)) {
            return false;
        }
        LKS_PUSH(tokens, token->id);
        done = token->strip_right ? after_spaces(text, lks_max(end, done)) : end;
    }
    return lks_flow_feed(rest, lks_text_piece_between(piece, done, text.length), error);
}

void lks_added_tokens_free(lks_added_tokens *added) {
    free(added->nodes.items);
}
