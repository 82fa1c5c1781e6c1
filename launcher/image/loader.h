/* Turns a URL into an image for the engine, as the model's processor in transformers would. */
#pragma once

#include "rank/schedule/image.h"
#include "rank/vision/tower.h"

/* Any number of threads may share one. It keeps the latest images, so that one that is repeated is
 * decoded and held in memory once. */
typedef struct lks_image_loader lks_image_loader;

/* Copies the tower. `media_path` is --allowed-local-media-path, or NULL. */
lks_image_loader *lks_image_loader_create(const lks_tower *tower, const char *media_path,
                                          lks_error *error);
void lks_image_loader_destroy(lks_image_loader *loader);

typedef struct {
    const char *url;
    size_t length;
    int room;   /* an image of more tokens than this is refused before it is decoded */
    int tokens; /* set once the image's size is known */
} lks_image_order;

/* The caller releases the image. */
lks_image *lks_image_load(lks_image_loader *loader, lks_image_order *order, lks_error *error);

/* A hash of `before`, the limits on an image's size and, for a file:// URL, the file as it is now.
 */
lks_prefix lks_image_digest(const lks_image_loader *loader, lks_prefix before, const char *url,
                            size_t length);
