/* Gets the bytes that an image's URL stands for. Nothing is ever fetched from a network. */
#pragma once

#include "base/buffer.h"

enum {
    LKS_MAX_IMAGE_FILE_BYTES = 256 << 20
};

/* The real path of --allowed-local-media-path, which the caller frees, or NULL. */
char *lks_media_folder(const char *path, lks_error *error);

bool lks_url_names_file(const char *url, size_t length);

/* Appends the content of a data: URL, or of a file:// URL that leads to a regular file under
 * `folder`. That is from lks_media_folder, or NULL to allow no files. `url` may hold any bytes. */
bool lks_url_read(const char *url, size_t length, const char *folder, lks_buffer *content,
                  lks_error *error);
