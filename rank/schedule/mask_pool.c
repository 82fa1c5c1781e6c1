#include "rank/schedule/mask_pool.h"

#include <search.h>

#include "base/memory.h"

typedef struct {
    uint64_t name;
    int64_t last_step; /* that used it; 0 while it is empty */
} place;

struct lks_mask_pool {
    void *by_name; /* a tree of the places that are not empty */
    int64_t step;
    int count, hand;
    place places[];
};

lks_mask_pool *lks_mask_pool_create(int places) {
    lks_mask_pool *pool = lks_allocate(1, sizeof *pool + places * sizeof(place));
    pool->count = places;
    return pool;
}

static void leave_alone(void *key) {
    (void)key;
}

void lks_mask_pool_destroy(lks_mask_pool *pool) {
    if (pool) {
        tdestroy(pool->by_name, leave_alone);
    }
    free(pool);
}

static int compare_names(const void *left, const void *right) {
    uint64_t a = ((const place *)left)->name;
    uint64_t b = ((const place *)right)->name;
    return (a > b) - (a < b);
}

/* Places are taken in turn, so those that a step fills mostly lie together and take one copy. */
static place *take_place(lks_mask_pool *pool, uint64_t name) {
    place *taken = NULL;
    do {
        taken = &pool->places[pool->hand];
        pool->hand = (pool->hand + 1) % pool->count;
    } while (taken->last_step == pool->step);
    if (taken->last_step > 0) {
        tdelete(taken, &pool->by_name, compare_names);
    }
    taken->name = name;
    tsearch(taken, &pool->by_name, compare_names);
    return taken;
}

static int32_t place_mask(lks_mask_pool *pool, lks_mask mask, lks_plan_masks *masks) {
    place **known = tfind(&(place){.name = mask.name}, &pool->by_name, compare_names);
    place *found = known ? *known : take_place(pool, mask.name);
    int32_t index = (int32_t)(found - pool->places);
    found->last_step = pool->step;
    if (!known) {
        LKS_PUSH(&masks->places, index);
        LKS_APPEND(&masks->bits, mask.bits, mask.words);
    }
    return index;
}

void lks_mask_pool_fill(lks_mask_pool *pool, const lks_step *step, lks_plan_masks *masks) {
    lks_plan_masks_clear(masks);
    pool->step++;
    for (size_t row = 0; row < step->askers.count; row++) {
        lks_sequence *sequence = step->askers.items[row];
        const lks_constraint *constraint = &sequence->request->generation.constraint;
        int32_t index = 0; /* any will do for a sample that is dropped */
        if (step->plan.rows.items[row].masked && !sequence->finished) {
            if (!sequence->cursor) {
                sequence->cursor = constraint->open(constraint->self);
            }
            index = place_mask(pool, constraint->next(sequence->cursor, &sequence->output), masks);
        }
        LKS_PUSH(&masks->of_rows, index);
    }
}
