#include "rank/schedule/feature_store.h"

#include <sys/queue.h>

#include "base/memory.h"

typedef struct entry {
    TAILQ_ENTRY(entry) neighbours;
    lks_prefix name;
    int64_t last_plan; /* that used it */
    int tokens;
    int32_t rows[];
} entry;

struct lks_feature_store {
    int rows, encoder_tokens;
    TAILQ_HEAD(entry_list, entry) entries; /* the last to be used comes first */
    lks_tokens free_rows;

    /* Of the plan being made. */
    int64_t plan;
    int used_rows, encoded_tokens;
};

lks_feature_store *lks_feature_store_create(const lks_capacity *capacity) {
    if (capacity->encoder_tokens == 0) {
        return NULL;
    }
    lks_feature_store *store = LKS_NEW(lks_feature_store, 1);
    store->rows = lks_feature_rows(capacity);
    store->encoder_tokens = capacity->encoder_tokens;
    TAILQ_INIT(&store->entries);
    for (int row = store->rows - 1; row >= 0; row--) {
        LKS_PUSH(&store->free_rows, row);
    }
    return store;
}

void lks_feature_store_destroy(lks_feature_store *store) {
    if (!store) {
        return;
    }
    for (entry *held = TAILQ_FIRST(&store->entries), *next; held; held = next) {
        next = TAILQ_NEXT(held, neighbours);
        free(held);
    }
    free(store->free_rows.items);
    free(store);
}

void lks_feature_store_start(lks_feature_store *store) {
    if (store) {
        store->plan++;
        store->used_rows = store->encoded_tokens = 0;
    }
}

/* A store holds some hundreds, and only chunks with images ask. */
static entry *find(const lks_feature_store *store, const lks_image *image) {
    entry *held = TAILQ_FIRST(&store->entries);
    while (held && memcmp(&held->name, &image->name, sizeof image->name) != 0) {
        held = TAILQ_NEXT(held, neighbours);
    }
    return held;
}

/* An image that the chunk repeats is counted each time, which can only end the chunk early. */
int lks_feature_store_reach(const lks_feature_store *store, const lks_prompt_images *images,
                            int first, int end) {
    int used = 0, encoded = 0;
    for (size_t i = lks_prompt_images_seek(images, first);
         i < images->count && images->items[i].first < end; i++) {
        const lks_image *image = images->items[i].image;
        const entry *held = find(store, image);
        used += held && held->last_plan == store->plan ? 0 : lks_image_tokens(image);
        encoded += held ? 0 : lks_image_tokens(image);
        if (store->used_rows + used > store->rows ||
            store->encoded_tokens + encoded > store->encoder_tokens) {
            return (int)lks_max(first, images->items[i].first);
        }
    }
    return end;
}

static void use(lks_feature_store *store, entry *held) {
    store->used_rows += held->last_plan == store->plan ? 0 : held->tokens;
    held->last_plan = store->plan;
    TAILQ_REMOVE(&store->entries, held, neighbours);
    TAILQ_INSERT_HEAD(&store->entries, held, neighbours);
}

static entry *encode(lks_feature_store *store, const lks_image *image, lks_plan *plan) {
    int tokens = lks_image_tokens(image);
    for (entry *oldest = TAILQ_LAST(&store->entries, entry_list), *next;
         (int)store->free_rows.count < tokens; oldest = next) {
        next = TAILQ_PREV(oldest, entry_list, neighbours);
        LKS_APPEND(&store->free_rows, oldest->rows, oldest->tokens);
        TAILQ_REMOVE(&store->entries, oldest, neighbours);
        free(oldest);
    }
    entry *added = lks_allocate(1, sizeof *added + tokens * sizeof(int32_t));
    added->name = image->name;
    added->tokens = tokens;
    store->free_rows.count -= tokens;
    memcpy(added->rows, store->free_rows.items + store->free_rows.count, tokens * sizeof(int32_t));
    TAILQ_INSERT_HEAD(&store->entries, added, neighbours);
    use(store, added);
    store->encoded_tokens += tokens;
    LKS_PUSH(&plan->images, (lks_token_grid){image->rows, image->columns});
    LKS_APPEND(&plan->pixels, image->pixels, image->bytes);
    LKS_APPEND(&plan->stored_rows, added->rows, tokens);
    return added;
}

int lks_feature_store_serve(lks_feature_store *store, const lks_prompt_images *images,
                            lks_plan *plan) {
    if (!store) {
        return 0;
    }
    const lks_chunk *chunk = &plan->chunks.items[plan->chunks.count - 1];
    int end = chunk->position + chunk->tokens;
    for (int position = chunk->position; position < end; position++) {
        LKS_PUSH(&plan->places, lks_prompt_images_place(images, position));
    }
    /* Those that are held are marked first, so that none gives way to one before it. */
    size_t first = lks_prompt_images_seek(images, chunk->position), last = first;
    for (; last < images->count && images->items[last].first < end; last++) {
        entry *held = find(store, images->items[last].image);
        if (held) {
            use(store, held);
        }
    }
    size_t earlier = plan->images.count;
    for (size_t i = first; i < last; i++) {
        const lks_prompt_image *placed = &images->items[i];
        const entry *held = find(store, placed->image);
        held = held ? held : encode(store, placed->image, plan);
        for (int position = (int)lks_max(chunk->position, placed->first);
             position < lks_min(end, placed->first + held->tokens); position++) {
            LKS_PUSH(&plan->image_rows, (lks_row_move){held->rows[position - placed->first],
                                                       (int)plan->tokens.count - end + position});
        }
    }
    return (int)(plan->images.count - earlier);
}
