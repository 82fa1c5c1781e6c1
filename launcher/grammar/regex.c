/* Thompson's construction, and then subsets. */
#include "launcher/grammar/regex.h"

#include <stdlib.h>

#include "launcher/grammar/regex_syntax.h"

enum {
    MATCHED, /* the place where the text may end */
    TAIL,    /* any text may follow */
    SUBSET_STEPS_PER_STEP = 8,
};

/* SET, START and END lead to `next`, and CHOICE to `other` too. */
typedef struct {
    lks_regex_kind kind;
    const lks_code_set *set;
    int next, other;
    int64_t visit;
} place;

typedef struct {
    lks_effort *effort;
    const lks_regex_tree *tree;
    LKS_ARRAY(place) places;
    int64_t visit;
    lks_tokens pending, subset, cuts;
} builder;

static int add_place(builder *b, place added) {
    LKS_PUSH(&b->places, added);
    return (int)b->places.count - 1;
}

static int add_fork(builder *b, int one, int other) {
    return add_place(b, (place){.kind = LKS_REGEX_CHOICE, .next = one, .other = other});
}

static int emit(builder *b, int index, int next);

static int emit_repeat(builder *b, const lks_regex_node *node, int next) {
    int start = next;
    if (node->most == LKS_UNBOUNDED) {
        start = add_fork(b, next, next);
        int body = emit(b, node->last_child, start);
        b->places.items[start].other = body;
    }
    for (int i = node->least; i < node->most && node->most != LKS_UNBOUNDED && !b->effort->code;
         i++) {
        start = add_fork(b, emit(b, node->last_child, start), next);
    }
    for (int i = 0; i < node->least && !b->effort->code; i++) {
        start = emit(b, node->last_child, start);
    }
    return start;
}

/* Returns the place from which the node's text leads to `next`. */
static int emit(builder *b, int index, int next) {
    const lks_regex_node *nodes = b->tree->nodes.items;
    const lks_regex_node *node = &nodes[index];
    int start = next;
    if (!lks_spend(b->effort, 2)) {
        return start;
    }
    switch (node->kind) {
    case LKS_REGEX_SEQUENCE:
        for (int child = node->last_child; child != LKS_NOWHERE; child = nodes[child].previous) {
            start = emit(b, child, start);
        }
        return start;
    case LKS_REGEX_CHOICE:
        for (int child = node->last_child; child != LKS_NOWHERE; child = nodes[child].previous) {
            int branch = emit(b, child, next);
            start = child == node->last_child ? branch : add_fork(b, branch, start);
        }
        return start;
    case LKS_REGEX_REPEAT:
        return emit_repeat(b, node, next);
    case LKS_REGEX_AHEAD:
    case LKS_REGEX_NOT_AHEAD:
        return LKS_GIVE_UP(b->effort, "unsupported",
                           "the regular expression has a lookahead that is not right after its "
                           "first ^, which cannot be enforced");
    default:
        return add_place(b, (place){.kind = node->kind, .set = &node->set, .next = next});
    }
}

static int compare_integers(const void *left, const void *right) {
    return *(const int32_t *)left - *(const int32_t *)right;
}

static void sort(lks_tokens *list) {
    if (list->count > 1) {
        qsort(list->items, list->count, sizeof *list->items, compare_integers);
    }
}

/* Sets `subset` to where the pending places lead without a character. */
static void close_over(builder *b, bool at_start, bool at_end) {
    b->visit++;
    b->subset.count = 0;
    int64_t visited = 0;
    for (; b->pending.count > 0; visited++) {
        int index = b->pending.items[--b->pending.count];
        place *at = &b->places.items[index];
        if (at->visit == b->visit) {
            continue;
        }
        at->visit = b->visit;
        if (at->kind == LKS_REGEX_CHOICE) {
            LKS_PUSH(&b->pending, at->other);
        }
        if (at->kind == LKS_REGEX_SET || (at->kind == LKS_REGEX_END && !at_end)) {
            LKS_PUSH(&b->subset, index);
        } else if (at->kind != LKS_REGEX_START || at_start) {
            LKS_PUSH(&b->pending, at->next);
        }
    }
    lks_spend(b->effort, visited / 2);
    sort(&b->subset);
    if (b->places.items[TAIL].visit == b->visit && b->places.items[MATCHED].visit == b->visit) {
        b->subset.count = TAIL + 1; /* nothing else matters any more */
    }
}

static int compare_with_range(const void *key, const void *item) {
    int32_t code = *(const int32_t *)key;
    const lks_code_range *range = item;
    return (code > range->last) - (code < range->first);
}

static bool takes(const place *at, int32_t code) {
    return at->kind == LKS_REGEX_SET && at->set->count > 0 &&
           bsearch(&code, at->set->items, at->set->count, sizeof(lks_code_range),
                   compare_with_range);
}

/* Lists the code points at which some place of the subset changes its mind. */
static void find_cuts(builder *b, const int32_t *subset, size_t count) {
    b->cuts.count = 0;
    for (size_t i = 0; i < count; i++) {
        const place *at = &b->places.items[subset[i]];
        if (at->kind != LKS_REGEX_SET || !lks_spend(b->effort, (int64_t)at->set->count)) {
            continue;
        }
        for (size_t range = 0; range < at->set->count; range++) {
            LKS_PUSH(&b->cuts, at->set->items[range].first);
            LKS_PUSH(&b->cuts, at->set->items[range].last + 1);
        }
    }
    sort(&b->cuts);
}

static void describe_subset(builder *b, lks_explorer *explorer, const int32_t *subset) {
    size_t count = explorer->key.length / sizeof *subset;
    LKS_APPEND(&b->pending, subset, count);
    close_over(b, false, true);
    lks_explorer_accept(explorer, b->places.items[MATCHED].visit == b->visit);
    find_cuts(b, subset, count);
    for (size_t cut = 1; cut < b->cuts.count; cut++) {
        int32_t first = b->cuts.items[cut - 1];
        if (first == b->cuts.items[cut] ||
            !lks_spend(b->effort, (int64_t)count / SUBSET_STEPS_PER_STEP)) {
            continue;
        }
        for (size_t i = 0; i < count; i++) {
            if (takes(&b->places.items[subset[i]], first)) {
                LKS_PUSH(&b->pending, b->places.items[subset[i]].next);
            }
        }
        close_over(b, false, false);
        if (b->subset.count > 0) {
            lks_explorer_move(explorer, first, b->cuts.items[cut] - 1, b->subset.items,
                              b->subset.count * sizeof *subset);
        }
    }
}

/* The texts that match a node, with any text before or after it if so asked. */
static lks_automaton determinise(lks_effort *effort, const lks_regex_tree *tree, int node,
                                 bool any_before, bool any_after) {
    const lks_code_set nothing = {0};
    const lks_code_set anything = {&(lks_code_range){0, LKS_LAST_CODE_POINT}, 1, 1};
    builder b = {.effort = effort, .tree = tree};
    add_place(&b, (place){.kind = LKS_REGEX_SET, .set = &nothing});
    add_place(&b, (place){.kind = LKS_REGEX_SET, .set = &anything, .next = TAIL + 1});
    int tail = add_fork(&b, MATCHED, TAIL);
    int start = emit(&b, node, any_after ? tail : MATCHED);
    if (any_before) {
        int skip = add_place(&b, (place){.kind = LKS_REGEX_SET, .set = &anything});
        start = add_fork(&b, start, skip);
        b.places.items[skip].next = start;
    }
    LKS_PUSH(&b.pending, start);
    close_over(&b, true, false);
    lks_explorer explorer = lks_explore(effort, b.subset.items, b.subset.count * sizeof(int32_t));
    for (const int32_t *subset; (subset = lks_explorer_next(&explorer));) {
        describe_subset(&b, &explorer, subset);
    }
    free(b.places.items);
    free(b.pending.items);
    free(b.subset.items);
    free(b.cuts.items);
    return lks_explorer_finish(&explorer);
}

static bool looks_ahead(const lks_regex_node *node) {
    return node->kind == LKS_REGEX_AHEAD || node->kind == LKS_REGEX_NOT_AHEAD;
}

/* Lists the terms of an expression without alternatives at the top, the last first. */
static lks_tokens list_terms(const lks_regex_tree *tree) {
    const lks_regex_node *nodes = tree->nodes.items;
    const lks_regex_node *sequence = &nodes[nodes[tree->root].last_child];
    lks_tokens terms = {0};
    for (int term = sequence->last_child; term != LKS_NOWHERE && sequence->previous == LKS_NOWHERE;
         term = nodes[term].previous) {
        LKS_PUSH(&terms, term);
    }
    return terms;
}

/* A lookahead at the start of the text is a second expression that the whole text must suit. */
lks_automaton lks_regex_compile(lks_effort *effort, const char *source, size_t length,
                                lks_match match) {
    lks_regex_tree tree = lks_regex_parse(effort, source, length, match == LKS_MATCH_MAYBE_WITHIN);
    lks_tokens terms = list_terms(&tree);
    lks_automaton allowed = lks_automaton_of_anything();
    bool anchored = match == LKS_MATCH_WHOLE;
    while (terms.count > 0 && !effort->code) {
        lks_regex_node *term = &tree.nodes.items[terms.items[--terms.count]];
        if (term->kind == LKS_REGEX_START) {
            anchored = true;
            continue;
        }
        if (!anchored || !looks_ahead(term)) {
            break;
        }
        lks_automaton ahead = determinise(effort, &tree, term->last_child, false, true);
        allowed = term->kind == LKS_REGEX_AHEAD ? lks_automaton_intersect(effort, allowed, ahead)
                                                : lks_automaton_subtract(effort, allowed, ahead);
        term->kind = LKS_REGEX_START;
    }
    lks_automaton whole =
        determinise(effort, &tree, tree.root, !anchored, match != LKS_MATCH_WHOLE);
    free(terms.items);
    lks_regex_tree_free(&tree);
    return lks_automaton_intersect(effort, whole, allowed);
}
