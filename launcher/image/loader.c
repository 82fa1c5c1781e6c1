#include "launcher/image/loader.h"

#include <pthread.h>
#include <xxhash.h>

#include "base/log.h"
#include "base/memory.h"
#include "launcher/image/picture.h"
#include "launcher/image/url.h"

enum {
    MOST_KEPT = 256,
    MOST_KEPT_BYTES = 128 << 20,
};

typedef struct {
    lks_prefix file; /* a hash of its bytes */
    lks_image *image;
} kept_image;

struct lks_image_loader {
    lks_tower tower;
    char *folder;

    pthread_mutex_t lock;       /* for all that follows */
    kept_image kept[MOST_KEPT]; /* the last to be used comes first */
    int kept_count;
    size_t kept_bytes;
};

lks_image_loader *lks_image_loader_create(const lks_tower *tower, const char *media_path,
                                          lks_error *error) {
    char *folder = media_path ? lks_media_folder(media_path, error) : NULL;
    if (media_path && !folder) {
        return NULL;
    }
    lks_image_loader *loader = LKS_NEW(lks_image_loader, 1);
    loader->tower = *tower;
    loader->folder = folder;
    pthread_mutex_init(&loader->lock, NULL);
    return loader;
}

void lks_image_loader_destroy(lks_image_loader *loader) {
    if (!loader) {
        return;
    }
    for (int i = 0; i < loader->kept_count; i++) {
        lks_image_release(loader->kept[i].image);
    }
    pthread_mutex_destroy(&loader->lock);
    free(loader->folder);
    free(loader);
}

/* ---- The latest images ---- */

/* Moves the first `count` back by one to make room. */
static void put_first(lks_image_loader *loader, kept_image entry, int count) {
    memmove(loader->kept + 1, loader->kept, count * sizeof entry);
    loader->kept[0] = entry;
}

static lks_image *recall(lks_image_loader *loader, lks_prefix file) {
    lks_image *image = NULL;
    pthread_mutex_lock(&loader->lock);
    for (int i = 0; !image && i < loader->kept_count; i++) {
        if (memcmp(&loader->kept[i].file, &file, sizeof file) == 0) {
            image = lks_image_hold(loader->kept[i].image);
            put_first(loader, loader->kept[i], i);
        }
    }
    pthread_mutex_unlock(&loader->lock);
    return image;
}

static void keep(lks_image_loader *loader, lks_prefix file, lks_image *image) {
    pthread_mutex_lock(&loader->lock);
    loader->kept_bytes += image->bytes;
    while (loader->kept_count == MOST_KEPT ||
           (loader->kept_count > 0 && loader->kept_bytes > MOST_KEPT_BYTES)) {
        lks_image *oldest = loader->kept[--loader->kept_count].image;
        loader->kept_bytes -= oldest->bytes;
        lks_image_release(oldest);
    }
    put_first(loader, (kept_image){file, lks_image_hold(image)}, loader->kept_count++);
    pthread_mutex_unlock(&loader->lock);
}

/* ---- Making one ---- */

static bool has_room(lks_image_order *order, int tokens, lks_error *error) {
    order->tokens = tokens;
    return tokens <= order->room ||
           LKS_FAIL(error,
                    "the image takes %s tokens, but --max-model-len leaves room for %s: scale it "
                    "down, or lower max_pixels in --mm-processor-kwargs",
                    lks_count(tokens).text, lks_count(order->room).text);
}

typedef struct {
    const lks_tower *tower;
    lks_image_order *order;
} size_judge;

static bool admits(void *self, int height, int width, lks_error *error) {
    const size_judge *judge = self;
    if (lks_max(height, width) > LKS_MAX_ASPECT * lks_min(height, width)) {
        return LKS_FAIL(error,
                        "the image is %s by %s pixels, but one side may be at most %d times the "
                        "other: crop or pad it",
                        lks_count(width).text, lks_count(height).text, LKS_MAX_ASPECT);
    }
    lks_token_grid grid = lks_tower_grid(judge->tower, height, width);
    return has_room(judge->order, grid.rows * grid.columns, error);
}

/* From pixels whose rows are `stride` bytes apart, to a plane for each channel. */
static uint8_t *cut_patch(const uint8_t *corner, size_t stride, size_t side, uint8_t *target) {
    for (int channel = 0; channel < LKS_CHANNELS; channel++) {
        for (size_t y = 0; y < side; y++) {
            for (size_t x = 0; x < side; x++) {
                *target++ = corner[y * stride + x * LKS_CHANNELS + channel];
            }
        }
    }
    return target;
}

static lks_image *cut_into_tokens(const lks_tower *tower, const lks_picture *picture) {
    lks_token_grid grid = lks_tower_grid(tower, picture->height, picture->width);
    int token_side = lks_tower_token_side(tower);
    uint8_t *resized =
        lks_picture_resize(picture, grid.rows * token_side, grid.columns * token_side);
    lks_image *image = lks_image_create(grid.rows, grid.columns, lks_tower_token_bytes(tower));
    size_t side = tower->patch_side;
    size_t stride = (size_t)grid.columns * token_side * LKS_CHANNELS;
    uint8_t *target = image->pixels;
    for (int patch = 0; target < image->pixels + image->bytes; patch++) {
        lks_patch_place place = lks_tower_place(tower, grid, patch);
        target = cut_patch(resized + side * (place.row * stride + place.column * LKS_CHANNELS),
                           stride, side, target);
    }
    free(resized);
    lks_image_name(image);
    return image;
}

static lks_image *decode(const lks_tower *tower, const lks_buffer *file, lks_image_order *order,
                         lks_error *error) {
    lks_picture picture;
    lks_size_check check = {admits, &(size_judge){tower, order}};
    if (!lks_picture_decode((lks_span){(uint8_t *)file->data, file->length}, check, &picture,
                            error)) {
        return NULL;
    }
    lks_image *image = cut_into_tokens(tower, &picture);
    free(picture.memory);
    return image;
}

static lks_prefix digest_of(const lks_buffer *file) {
    XXH128_hash_t hash = XXH3_128bits(file->data, file->length);
    return (lks_prefix){.low = hash.low64, .high = hash.high64};
}

static lks_image *recall_or_decode(lks_image_loader *loader, const lks_buffer *file,
                                   lks_image_order *order, lks_error *error) {
    lks_prefix digest = digest_of(file);
    lks_image *image = recall(loader, digest);
    if (image && !has_room(order, lks_image_tokens(image), error)) {
        lks_image_release(image);
        return NULL;
    }
    if (!image && (image = decode(&loader->tower, file, order, error))) {
        keep(loader, digest, image);
    }
    return image;
}

lks_image *lks_image_load(lks_image_loader *loader, lks_image_order *order, lks_error *error) {
    lks_buffer file = {0};
    lks_image *image = lks_url_read(order->url, order->length, loader->folder, &file, error)
                           ? recall_or_decode(loader, &file, order, error)
                           : NULL;
    lks_buffer_free(&file);
    return image;
}

lks_prefix lks_image_digest(const lks_image_loader *loader, lks_prefix before, const char *url,
                            size_t length) {
    lks_buffer facts = {0};
    if (lks_url_names_file(url, length)) {
        lks_url_read(url, length, loader->folder, &facts, &(lks_error){{0}});
    }
    const int limits[] = {loader->tower.least_pixels, loader->tower.most_pixels};
    lks_buffer_append(&facts, limits, sizeof limits);
    lks_buffer_append(&facts, &before, sizeof before);
    lks_prefix digest = digest_of(&facts);
    lks_buffer_free(&facts);
    return digest;
}
