#include "launcher/text/tokens/merges.h"

#include "base/memory.h"
#include "base/numbers.h"

enum {
    WINDOW_SYMBOLS = 256, /* longer than nearly every token, and its queue stays in the L1 cache */
    NO_RANK = 0,
};

struct lks_merge_rule {
    int32_t left, right, merged;
    uint32_t rank; /* from 1; NO_RANK in an empty slot */
};

/* A token in the making, in a list that is linked by index. A node's index is that of its first
 * symbol. */
struct lks_merge_node {
    int32_t token, previous, next;
    int32_t merged; /* what it would make with the next node, by the rule of `rank` */
    uint32_t rank;
};

lks_merges lks_merges_create(size_t capacity) {
    int bits = 1;
    while (((size_t)1 << bits) <= 2 * capacity) {
        bits++;
    }
    return (lks_merges){.slots = LKS_NEW(struct lks_merge_rule, (size_t)1 << bits),
                        .slot_bits = bits};
}

/* The pair's rule, or the empty slot where it belongs. */
static struct lks_merge_rule *rule_of(const lks_merges *merges, int32_t left, int32_t right) {
    uint64_t hash = ((uint64_t)left << 32 | (uint32_t)right) * 0x9E3779B97F4A7C15;
    size_t mask = ((size_t)1 << merges->slot_bits) - 1;
    for (size_t probe = hash >> (64 - merges->slot_bits);; probe++) {
        struct lks_merge_rule *rule = &merges->slots[probe & mask];
        if (rule->rank == NO_RANK || (rule->left == left && rule->right == right)) {
            return rule;
        }
    }
}

void lks_merges_add(lks_merges *merges, int32_t left, int32_t right, int32_t merged) {
    *rule_of(merges, left, right) = (struct lks_merge_rule){
        .left = left, .right = right, .merged = merged, .rank = ++merges->count};
}

void lks_merges_free(lks_merges *merges) {
    free(merges->slots);
}

/* The queue is a binary heap of rank << 32 | node, so its least entry is the next merge. */
static void enqueue(lks_merge_scratch *scratch, uint64_t entry) {
    uint64_t *heap = scratch->queue.items;
    size_t at = scratch->queue.count++;
    for (; at > 0 && heap[(at - 1) / 2] > entry; at = (at - 1) / 2) {
        heap[at] = heap[(at - 1) / 2];
    }
    heap[at] = entry;
}

static uint64_t dequeue(lks_merge_scratch *scratch) {
    uint64_t *heap = scratch->queue.items;
    size_t count = --scratch->queue.count;
    uint64_t least = heap[0];
    size_t at = 0;
    for (size_t child = 1; child < count; child = 2 * at + 1) {
        child += heap[child + 1] < heap[child];
        if (heap[child] >= heap[count]) {
            break;
        }
        heap[at] = heap[child];
        at = child;
    }
    heap[at] = heap[count];
    return least;
}

/* Queues the merge of node `index` with the next. Its earlier entries go stale: their rank is no
 * longer the node's. */
static void consider(const lks_merges *merges, lks_merge_scratch *scratch, int32_t index) {
    struct lks_merge_node *node = &scratch->nodes.items[index];
    node->rank = NO_RANK;
    if ((size_t)node->next == scratch->nodes.count) {
        return;
    }
    const struct lks_merge_rule *rule =
        rule_of(merges, node->token, scratch->nodes.items[node->next].token);
    if (rule->rank != NO_RANK) {
        node->rank = rule->rank;
        node->merged = rule->merged;
        enqueue(scratch, (uint64_t)rule->rank << 32 | (uint32_t)index);
    }
}

/* Leaves the tokens of `symbols` in the list that starts at node 0. */
static void merge_window(const lks_merges *merges, const int32_t *symbols, int32_t count,
                         lks_merge_scratch *scratch) {
    struct lks_merge_node *nodes = LKS_RESERVE(&scratch->nodes, count);
    scratch->nodes.count = count;
    LKS_RESERVE(&scratch->queue, 2 * (size_t)count); /* a merge takes one entry and adds two */
    for (int32_t i = count - 1; i >= 0; i--) {
        nodes[i] = (struct lks_merge_node){.token = symbols[i], .previous = i - 1, .next = i + 1};
        consider(merges, scratch, i);
    }
    while (scratch->queue.count > 0) {
        uint64_t entry = dequeue(scratch);
        int32_t index = (int32_t)(uint32_t)entry;
        struct lks_merge_node *node = &nodes[index];
        if (node->rank != entry >> 32) {
            continue;
        }
        nodes[node->next].rank = NO_RANK;
        node->token = node->merged;
        node->next = nodes[node->next].next;
        if (node->next < count) {
            nodes[node->next].previous = index;
        }
        consider(merges, scratch, index);
        if (node->previous >= 0) {
            consider(merges, scratch, node->previous);
        }
    }
}

/* A long word is merged a window at a time, with the same result. That rests on one fact: tokens
 * are the merging of their symbols exactly when each two neighbours are the merging of theirs,
 * since the first merge to cross a boundary would cross it in that pair alone too. So a window
 * starts a few tokens back. If it finds the first of them again, every pair of neighbours has been
 * seen in some window; if not, it starts twice as far back. It reaches forward at least as far as
 * it reaches back, which pays for merging those symbols again. */
void lks_merges_apply(const lks_merges *merges, const int32_t *symbols, size_t count,
                      lks_merge_scratch *scratch, lks_tokens *tokens) {
    size_t earlier_tokens = tokens->count;
    size_t overlap = 2;
    scratch->ends.count = 0; /* for each of this word's tokens, the symbol that it ends before */
    for (size_t done = 0; done < count;) {
        size_t kept = scratch->ends.count > overlap ? scratch->ends.count - overlap : 0;
        size_t start = kept > 0 ? scratch->ends.items[kept - 1] : 0;
        size_t end = lks_min(done + lks_max(WINDOW_SYMBOLS, done - start), count);
        merge_window(merges, symbols + start, (int32_t)(end - start), scratch);
        const struct lks_merge_node *nodes = scratch->nodes.items;
        if (kept > 0 && start + nodes[0].next != scratch->ends.items[kept]) {
            overlap *= 2;
            continue;
        }
        tokens->count = earlier_tokens + kept;
        scratch->ends.count = kept;
        for (size_t i = 0; i < end - start; i = nodes[i].next) {
            LKS_PUSH(tokens, nodes[i].token);
            LKS_PUSH(&scratch->ends, start + nodes[i].next);
        }
        done = end;
        overlap = 2;
    }
}

void lks_merge_scratch_free(lks_merge_scratch *scratch) {
    free(scratch->nodes.items);
    free(scratch->queue.items);
    free(scratch->ends.items);
}
