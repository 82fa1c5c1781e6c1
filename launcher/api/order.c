#include "launcher/api/order.h"

#include <limits.h>
#include <math.h>

#include "base/memory.h"
#include "kernels/ops.h"
#include "rank/schedule/prefix_cache.h"

enum {
    /* About this many prompt tokens are computed in the time that generating one takes. */
    PROMPT_TOKENS_PER_STEP = 1024,
    /* Starting a request early is worth computing a prefix again, if that is this much shorter. */
    STEPS_PER_LOST_TOKEN = 8,
};

static int length_class(const lks_request *request) {
    int64_t steps = 1;
    for (size_t i = 0; i < request->prompts.count; i++) {
        const lks_prompt *prompt = &request->prompts.items[i];
        int64_t prompt_steps = (int64_t)prompt->tokens.count / PROMPT_TOKENS_PER_STEP;
        steps = lks_max(steps, prompt_steps + prompt->max_tokens);
    }
    return ilogb((double)steps);
}

lks_order_key lks_order_key_of(const lks_request *request) {
    if (request->prompts.count == 0) {
        return (lks_order_key){.length_class = INT_MAX};
    }
    const lks_tokens *tokens = &request->prompts.items[0].tokens;
    lks_order_key key = {.page_count = tokens->count / LKS_PAGE_TOKENS,
                         .length_class = length_class(request)};
    key.pages = LKS_NEW(uint64_t, key.page_count);
    lks_prefix prefix = lks_empty_prefix(request->adapter);
    for (size_t page = 0; page < key.page_count; page++) {
        prefix = lks_name_page(&request->prompts.items[0].images, prefix, (int)page,
                               tokens->items + page * LKS_PAGE_TOKENS);
        key.pages[page] = prefix.low;
    }
    return key;
}

/* A request, in a list of those still to be placed that is sorted by prompt. Its neighbours there
 * share more with it than any other does. */
typedef struct entry {
    const lks_order_key *key;
    struct entry *before, *after;
    bool placed;
} entry;

/* Hashes that differ on one page differ on all later ones, so the place can be bisected. */
static size_t shared_pages(const entry *a, const entry *b) {
    size_t low = 0;
    size_t high = a && b ? (size_t)lks_min(a->key->page_count, b->key->page_count) : 0;
    while (low < high) {
        size_t middle = (low + high) / 2;
        if (a->key->pages[middle] == b->key->pages[middle]) {
            low = middle + 1;
        } else {
            high = middle;
        }
    }
    return low;
}

#define COMPARE(a, b) (((a) > (b)) - ((a) < (b)))

static int by_urgency(const void *left, const void *right) {
    const lks_order_key *a = ((const entry *)left)->key, *b = ((const entry *)right)->key;
    return a->length_class != b->length_class ? COMPARE(b->length_class, a->length_class)
                                              : COMPARE(a, b);
}

static int by_prompt(const void *left, const void *right) {
    const entry *a = *(entry *const *)left, *b = *(entry *const *)right;
    size_t shared = shared_pages(a, b);
    if (shared < a->key->page_count && shared < b->key->page_count) {
        return COMPARE(a->key->pages[shared], b->key->pages[shared]);
    }
    int by_pages = COMPARE(a->key->page_count, b->key->page_count);
    return by_pages ? by_pages : by_urgency(a, b);
}

static void link_by_prompt(entry *entries, size_t count) {
    entry **sorted = LKS_NEW(entry *, count);
    for (size_t i = 0; i < count; i++) {
        sorted[i] = &entries[i];
    }
    qsort(sorted, count, sizeof(entry *), by_prompt);
    for (size_t i = 1; i < count; i++) {
        sorted[i - 1]->after = sorted[i];
        sorted[i]->before = sorted[i - 1];
    }
    free(sorted);
}

/* The entry keeps its own links, which then lead to the closest that are left. */
static void place(entry *chosen) {
    chosen->placed = true;
    if (chosen->before) {
        chosen->before->after = chosen->after;
    }
    if (chosen->after) {
        chosen->after->before = chosen->before;
    }
}

/* The most urgent request follows `last`, unless another shares more with it. So a system prompt
 * that all have in common changes nothing, and a document is finished before the next begins. */
static entry *choose_next(const entry *last, entry *most_urgent) {
    bool before = shared_pages(last, last->before) > shared_pages(last, last->after);
    entry *closest = before ? last->before : last->after;
    size_t lost = (shared_pages(last, closest) - shared_pages(last, most_urgent)) * LKS_PAGE_TOKENS;
    if (lost == 0) {
        return most_urgent;
    }
    int length_class = most_urgent->key->length_class;
    bool cannot_wait = length_class > closest->key->length_class &&
                       ldexp(1, length_class) >= (double)lost * STEPS_PER_LOST_TOKEN;
    return cannot_wait ? most_urgent : closest;
}

void lks_order_choose(const lks_order_key *keys, size_t count, size_t *order) {
    entry *entries = LKS_NEW(entry, count);
    for (size_t i = 0; i < count; i++) {
        entries[i].key = &keys[i];
    }
    qsort(entries, count, sizeof *entries, by_urgency);
    link_by_prompt(entries, count);
    entry *most_urgent = entries;
    entry *last = NULL;
    for (size_t i = 0; i < count; i++) {
        while (most_urgent->placed) {
            most_urgent++;
        }
        last = last ? choose_next(last, most_urgent) : most_urgent;
        place(last);
        order[i] = (size_t)(last->key - keys);
    }
    free(entries);
}
