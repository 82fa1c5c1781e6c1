#include "rank/vision/image_staging.h"

#include <omp.h>

#include "base/memory.h"

/* An image of the plan. */
typedef struct {
    lks_token_grid grid;
    lks_range tokens; /* among those of the plan's images */
    int rank;
} dealt_image;

/* The batch's lists, on the host. */
typedef struct {
    lks_row_move *moves;
    uint8_t *pixels;
    lks_patch_place *places;
    int32_t *starts;
} image_lists;

static image_lists take_lists(lks_arena *block, const lks_tower *tower,
                              const lks_image_batch *batch) {
    image_lists lists;
    lists.moves = LKS_TAKE(block, lks_row_move, batch->all_tokens);
    lists.pixels = lks_arena_take(block, batch->own.count * lks_tower_token_bytes(tower));
    lists.places =
        LKS_TAKE(block, lks_patch_place, (size_t)batch->padded * lks_tower_token_patches(tower));
    lists.starts = LKS_TAKE(block, int32_t, batch->images + 1);
    return lists;
}

size_t lks_image_staging_bytes(const lks_tower *tower, const lks_capacity *capacity) {
    int most = capacity->encoder_tokens;
    if (most == 0) {
        return 0;
    }
    lks_arena block = {0};
    take_lists(
        &block, tower,
        &(lks_image_batch){.all_tokens = most, .own = {0, most}, .padded = most, .images = most});
    return block.peak;
}

/* Gives a batch that has its sizes its lists, in which all is padding. */
static image_lists stage_lists(lks_stager *stager, const lks_tower *tower, lks_image_batch *batch) {
    image_lists lists = take_lists(&stager->host, tower, batch);
    memset(lists.places, 0, sizeof *lists.places * batch->padded * lks_tower_token_patches(tower));
    lists.starts[0] = 0;
    batch->moves = lks_staged_at(stager, lists.moves);
    batch->pixels = lks_staged_at(stager, lists.pixels);
    batch->places = lks_staged_at(stager, lists.places);
    batch->starts = lks_staged_at(stager, lists.starts);
    return lists;
}

static int by_size(const void *left, const void *right) {
    lks_range a = ((const dealt_image *)left)->tokens, b = ((const dealt_image *)right)->tokens;
    return a.count != b.count ? b.count - a.count : a.first - b.first;
}

/* Returns the images, largest first. Each has gone to the rank that had fewest tokens so far. */
static dealt_image *deal(const lks_plan *plan, int ranks) {
    int *loads = LKS_NEW(int, ranks);
    dealt_image *images = LKS_NEW(dealt_image, plan->images.count);
    for (int i = 0, first = 0; i < (int)plan->images.count; first += images[i++].tokens.count) {
        lks_token_grid grid = plan->images.items[i];
        images[i] = (dealt_image){.grid = grid, .tokens = {first, grid.rows * grid.columns}};
    }
    qsort(images, plan->images.count, sizeof *images, by_size);
    for (dealt_image *image = images; image < images + plan->images.count; image++) {
        for (int rank = 1; rank < ranks; rank++) {
            image->rank = loads[rank] < loads[image->rank] ? rank : image->rank;
        }
        loads[image->rank] += image->tokens.count;
    }
    free(loads);
    return images;
}

/* An idle device waits for this, and one core moves only a few gigabytes a second. */
static void copy_pixels(uint8_t *target, const uint8_t *source, size_t bytes) {
    const size_t piece = 256 << 10;
#pragma omp parallel for num_threads(lks_min(omp_get_max_threads(), 8)) if (bytes > 2 * piece)
    for (size_t done = 0; done < bytes; done += piece) {
        memcpy(target + done, source + done, lks_min(piece, bytes - done));
    }
}

/* The image is this rank's number `index`. */
static void list_own(const image_lists *lists, const lks_tower *tower, const lks_plan *plan,
                     const dealt_image *image, int index) {
    int token_patches = lks_tower_token_patches(tower);
    size_t token_bytes = lks_tower_token_bytes(tower);
    int first = lists->starts[index], patches = image->tokens.count * token_patches;
    copy_pixels(lists->pixels + first / token_patches * token_bytes,
                plan->pixels.items + image->tokens.first * token_bytes,
                image->tokens.count * token_bytes);
    for (int patch = 0; patch < patches; patch++) {
        lists->places[first + patch] = lks_tower_place(tower, image->grid, patch);
    }
    lists->starts[index + 1] = first + patches;
}

static lks_image_batch size_batch(const lks_plan *plan, const dealt_image *images, int rank,
                                  int ladder_top) {
    lks_image_batch batch = {.all_tokens = (int)plan->stored_rows.count};
    for (const dealt_image *image = images; image < images + plan->images.count; image++) {
        if (image->rank < rank) {
            batch.own.first += image->tokens.count;
        } else if (image->rank == rank) {
            batch.own.count += image->tokens.count;
            batch.longest = (int)lks_max(batch.longest, image->tokens.count);
            batch.images++;
        }
    }
    batch.padded = ladder_top ? lks_image_rung(batch.own.count, ladder_top) : batch.own.count;
    return batch;
}

lks_image_batch lks_stage_images(lks_stager *stager, const lks_weights *model, const lks_plan *plan,
                                 int ladder_top) {
    if (plan->images.count == 0) {
        return (lks_image_batch){0};
    }
    const lks_tower *tower = &model->architecture->tower;
    int ranks = model->tower.summed ? 1 : model->shard.ranks;
    int own_rank = model->tower.summed ? 0 : model->shard.rank;
    dealt_image *images = deal(plan, ranks);
    lks_image_batch batch = size_batch(plan, images, own_rank, ladder_top);
    image_lists lists = stage_lists(stager, tower, &batch);
    for (int rank = 0, row = 0, listed = 0; rank < ranks; rank++) {
        for (const dealt_image *image = images; image < images + plan->images.count; image++) {
            for (int i = 0; image->rank == rank && i < image->tokens.count; i++, row++) {
                lists.moves[row] =
                    (lks_row_move){row, plan->stored_rows.items[image->tokens.first + i]};
            }
            if (image->rank == rank && rank == own_rank) {
                list_own(&lists, tower, plan, image, listed++);
            }
        }
    }
    free(images);
    return batch;
}

lks_image_batch lks_stage_blank_images(lks_stager *stager, const lks_tower *tower, int tokens) {
    lks_image_batch batch = {.all_tokens = tokens, .padded = tokens};
    image_lists lists = stage_lists(stager, tower, &batch);
    for (int row = 0; row < tokens; row++) {
        lists.moves[row] = (lks_row_move){row, row};
    }
    return batch;
}
