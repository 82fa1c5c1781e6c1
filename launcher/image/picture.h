/* PNG and JPEG files, decoded to what Pillow gives after exif_transpose and convert("RGB"). */
#pragma once

#include <stddef.h>
#include <stdint.h>

#include "base/error.h"

enum {
    LKS_MAX_PICTURE_PIXELS = 1 << 27
};

typedef struct {
    const uint8_t *data;
    size_t length;
} lks_span;

/* Pixel (y, x) is the three levels at origin + y * down + x * across. The steps may be negative,
 * which is how a picture is turned. free(memory) releases it. */
typedef struct {
    uint8_t *memory;
    const uint8_t *origin;
    ptrdiff_t down, across;
    int height, width;
} lks_picture;

/* Asked once the size is known and before any pixel is decoded. The sides may yet be exchanged. */
typedef struct {
    bool (*admits)(void *self, int height, int width, lks_error *error);
    void *self;
} lks_size_check;

/* Tells the format from the content. On failure there is nothing to free. */
bool lks_picture_decode(lks_span file, lks_size_check check, lks_picture *picture,
                        lks_error *error);

/* Antialiased bicubic resampling, in the integer arithmetic of torchvision. The caller frees the
 * result, which is [height, width, 3]. */
uint8_t *lks_picture_resize(const lks_picture *picture, int height, int width);
