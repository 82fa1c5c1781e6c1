#include "rank/schedule/plan.h"

#include <stdlib.h>
#include <string.h>

/* A message is each part in turn, as a count and then the items, and last the largest in the round.
 */
#define FOR_EACH_PART(apply)                                                                       \
    apply(plan->swaps_out);                                                                        \
    apply(plan->swaps_in);                                                                         \
    apply(plan->page_updates);                                                                     \
    apply(plan->cleared_histories);                                                                \
    apply(plan->history_updates);                                                                  \
    apply(plan->chunks);                                                                           \
    apply(plan->adapters);                                                                         \
    apply(plan->tokens);                                                                           \
    apply(plan->places);                                                                           \
    apply(plan->images);                                                                           \
    apply(plan->pixels);                                                                           \
    apply(plan->stored_rows);                                                                      \
    apply(plan->image_rows);                                                                       \
    apply(plan->spans);                                                                            \
    for (int pool = 0; pool < LKS_POOLS; pool++) {                                                 \
        apply(plan->page_copies[pool]);                                                            \
    }                                                                                              \
    apply(plan->sources);                                                                          \
    apply(plan->rows);                                                                             \
    apply(plan->edits)

void lks_plan_clear(lks_plan *plan) {
#define CLEAR(part) (part).count = 0
    FOR_EACH_PART(CLEAR);
    plan->largest_in_round = 0;
}

void lks_plan_free(lks_plan *plan) {
#define FREE(part) free((part).items)
    FOR_EACH_PART(FREE);
    *plan = (lks_plan){0};
}

static void pack_part(lks_buffer *message, const void *items, size_t count, size_t item_bytes) {
    lks_buffer_append(message, &count, sizeof count);
    if (count > 0) {
        lks_buffer_append(message, items, count * item_bytes);
    }
}

void lks_plan_pack(const lks_plan *plan, lks_buffer *message) {
    lks_buffer_truncate(message, 0);
#define PACK(part) pack_part(message, (part).items, (part).count, LKS_ITEM_BYTES(&(part)))
    FOR_EACH_PART(PACK);
    lks_buffer_append(message, &plan->largest_in_round, sizeof plan->largest_in_round);
}

/* Returns the items of the part at `cursor`, and moves past them. */
static const void *next_part(const char **cursor, size_t *count, size_t item_bytes) {
    memcpy(count, *cursor, sizeof *count);
    const char *items = *cursor + sizeof *count;
    *cursor = items + *count * item_bytes;
    return items;
}

void lks_plan_unpack(lks_plan *plan, const void *message) {
    lks_plan_clear(plan);
    const char *cursor = message;
    const void *items;
    size_t count;
#define UNPACK(part)                                                                               \
    items = next_part(&cursor, &count, LKS_ITEM_BYTES(&(part)));                                   \
    LKS_APPEND(&(part), items, count)
    FOR_EACH_PART(UNPACK);
    memcpy(&plan->largest_in_round, cursor, sizeof plan->largest_in_round);
}

bool lks_plan_has_masks(const lks_plan *plan) {
    size_t row = 0;
    while (row < plan->rows.count && !plan->rows.items[row].masked) {
        row++;
    }
    return row < plan->rows.count;
}

#define FOR_EACH_MASK_PART(apply)                                                                  \
    apply(masks->places);                                                                          \
    apply(masks->bits);                                                                            \
    apply(masks->of_rows)

void lks_plan_masks_clear(lks_plan_masks *masks) {
    FOR_EACH_MASK_PART(CLEAR);
}

void lks_plan_masks_free(lks_plan_masks *masks) {
    FOR_EACH_MASK_PART(FREE);
}

void lks_plan_masks_pack(const lks_plan_masks *masks, lks_buffer *message) {
    lks_buffer_truncate(message, 0);
    FOR_EACH_MASK_PART(PACK);
}

void lks_plan_masks_unpack(lks_plan_masks *masks, const void *message) {
    lks_plan_masks_clear(masks);
    const char *cursor = message;
    const void *items;
    size_t count;
    FOR_EACH_MASK_PART(UNPACK);
}
