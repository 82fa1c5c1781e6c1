#include "rank/schedule/image.h"

#include <xxhash.h>

#include "base/array.h"
#include "base/memory.h"
#include "kernels/attention_work.h"

static lks_prefix hash(const void *bytes, size_t length, uint64_t seed) {
    XXH128_hash_t digest = XXH3_128bits_withSeed(bytes, length, seed);
    return (lks_prefix){.low = digest.low64, .high = digest.high64};
}

lks_image *lks_image_create(int rows, int columns, size_t token_bytes) {
    size_t bytes = token_bytes * rows * columns;
    lks_image *image = lks_reallocate(NULL, 1, sizeof *image + bytes);
    atomic_init(&image->holders, 1);
    image->rows = rows;
    image->columns = columns;
    image->bytes = bytes;
    return image;
}

void lks_image_name(lks_image *image) {
    image->name = hash(image->pixels, image->bytes, (uint64_t)image->rows);
}

lks_image *lks_image_hold(lks_image *image) {
    atomic_fetch_add(&image->holders, 1);
    return image;
}

void lks_image_release(lks_image *image) {
    if (image && atomic_fetch_sub(&image->holders, 1) == 1) {
        free(image);
    }
}

static int end_of(const lks_prompt_image *placed) {
    return placed->first + lks_image_tokens(placed->image);
}

/* The rotary position of text that follows the first `earlier` images. */
static int text_time(const lks_prompt_images *images, size_t earlier, int position) {
    if (earlier == 0) {
        return position;
    }
    const lks_prompt_image *last = &images->items[earlier - 1];
    int span = (int)lks_max(last->image->rows, last->image->columns);
    return last->time + span + position - end_of(last);
}

void lks_prompt_images_add(lks_prompt_images *images, lks_image *image, int first) {
    lks_prompt_image placed = {lks_image_hold(image), first,
                               text_time(images, images->count, first)};
    LKS_PUSH(images, placed);
}

lks_prompt_images lks_prompt_images_copy(const lks_prompt_images *images) {
    lks_prompt_images copy = {0};
    for (size_t i = 0; i < images->count; i++) {
        lks_prompt_images_add(&copy, images->items[i].image, images->items[i].first);
    }
    return copy;
}

void lks_prompt_images_free(lks_prompt_images *images) {
    for (size_t i = 0; i < images->count; i++) {
        lks_image_release(images->items[i].image);
    }
    free(images->items);
    *images = (lks_prompt_images){0};
}

size_t lks_prompt_images_bytes(const lks_prompt_images *images) {
    size_t bytes = 0;
    for (size_t i = 0; i < images->count; i++) {
        bytes += images->items[i].image->bytes;
    }
    return bytes;
}

size_t lks_prompt_images_seek(const lks_prompt_images *images, int position) {
    size_t low = 0;
    size_t high = images->count;
    while (low < high) {
        size_t middle = (low + high) / 2;
        if (end_of(&images->items[middle]) > position) {
            high = middle;
        } else {
            low = middle + 1;
        }
    }
    return low;
}

lks_rotary_place lks_prompt_images_place(const lks_prompt_images *images, int position) {
    size_t index = lks_prompt_images_seek(images, position);
    if (index == images->count || position < images->items[index].first) {
        int time = text_time(images, index, position);
        return (lks_rotary_place){{time, time, time}};
    }
    const lks_prompt_image *placed = &images->items[index];
    int token = position - placed->first;
    int columns = placed->image->columns;
    return (lks_rotary_place){
        {placed->time, placed->time + token / columns, placed->time + token % columns}};
}

lks_prefix lks_name_page(const lks_prompt_images *images, lks_prefix before, int page,
                         const int32_t *tokens) {
    int start = page * LKS_PAGE_TOKENS;
    for (size_t i = lks_prompt_images_seek(images, start);
         i < images->count && images->items[i].first < start + LKS_PAGE_TOKENS; i++) {
        const lks_prompt_image *placed = &images->items[i];
        if (placed->first >= start) {
            lks_prefix pair[] = {before, placed->image->name};
            before = hash(pair, sizeof pair, (uint64_t)placed->first);
        }
    }
    return lks_prefix_extend(before, tokens);
}
