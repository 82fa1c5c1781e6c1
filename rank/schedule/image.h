/* An image as the engine takes it, and its place in a prompt. */
#pragma once

#include <stdatomic.h>
#include <stddef.h>

#include "kernels/vision.h"
#include "rank/schedule/prefix_cache.h"

/* It is shared, not copied, and does not change once it has its name. */
typedef struct {
    atomic_int holders;
    lks_prefix name;   /* a hash of its size and its pixels */
    int rows, columns; /* of tokens */
    size_t bytes;
    uint8_t pixels[]; /* by token, then by patch of the token: [3, side, side] */
} lks_image;

/* The caller holds it, fills its pixels and then names it. */
lks_image *lks_image_create(int rows, int columns, size_t token_bytes);
void lks_image_name(lks_image *image);

/* On any thread. The last release frees it; releasing NULL does nothing. */
lks_image *lks_image_hold(lks_image *image);
void lks_image_release(lks_image *image);

static inline int lks_image_tokens(const lks_image *image) {
    return image->rows * image->columns;
}

typedef struct {
    lks_image *image;
    int first; /* the first of its tokens in the prompt */
    int time;  /* the rotary position of that token, which earlier images have held back */
} lks_prompt_image;

/* A prompt's images, in order. Zeroed, it is empty. */
typedef struct {
    lks_prompt_image *items;
    size_t count, capacity;
} lks_prompt_images;

/* Holds `image` as the prompt's next. */
void lks_prompt_images_add(lks_prompt_images *images, lks_image *image, int first);
lks_prompt_images lks_prompt_images_copy(const lks_prompt_images *images);
void lks_prompt_images_free(lks_prompt_images *images);

size_t lks_prompt_images_bytes(const lks_prompt_images *images);

/* The index of the first image that ends after `position`, or their count. */
size_t lks_prompt_images_seek(const lks_prompt_images *images, int position);

/* Where the token at `position` is, as rotary angles count. An image's tokens lie on its grid, and
 * text goes on from the grid's far corner. */
lks_rotary_place lks_prompt_images_place(const lks_prompt_images *images, int position);

/* The name of a page: `before`, followed by the images that start in it and then by its tokens. */
lks_prefix lks_name_page(const lks_prompt_images *images, lks_prefix before, int page,
                         const int32_t *tokens);
