#include <string.h>

#include "base/array.h"
#include "base/log.h"
#include "base/memory.h"
#include "launcher/image/formats.h"

bool lks_decoding_start(lks_decoding *decoding, int64_t height, int64_t width, size_t spare) {
    if (height * width > LKS_MAX_PICTURE_PIXELS) {
        return LKS_FAIL(decoding->error,
                        "the image is %s by %s pixels, but the limit is %s pixels: scale it down",
                        lks_count(width).text, lks_count(height).text,
                        lks_count(LKS_MAX_PICTURE_PIXELS).text);
    }
    if (!decoding->check.admits(decoding->check.self, (int)height, (int)width, decoding->error)) {
        return false;
    }
    uint8_t *memory = lks_allocate(3 * height * width + spare, 1);
    decoding->picture = (lks_picture){.memory = memory,
                                      .origin = memory,
                                      .down = 3 * width,
                                      .across = 3,
                                      .height = (int)height,
                                      .width = (int)width};
    return true;
}

static lks_picture turn_upright(lks_picture picture, int orientation) {
    if (orientation >= 5 && orientation <= 8) {
        lks_picture stored = picture;
        picture.down = stored.across;
        picture.across = stored.down;
        picture.height = stored.width;
        picture.width = stored.height;
    }
    if (orientation == 2 || orientation == 3 || orientation == 6 || orientation == 7) {
        picture.origin += (picture.width - 1) * picture.across;
        picture.across = -picture.across;
    }
    if (orientation == 3 || orientation == 4 || orientation == 7 || orientation == 8) {
        picture.origin += (picture.height - 1) * picture.down;
        picture.down = -picture.down;
    }
    return picture;
}

static bool has_mark(lks_span file, size_t offset, const char *mark) {
    return file.length >= offset + strlen(mark) &&
           memcmp(file.data + offset, mark, strlen(mark)) == 0;
}

static bool refuse_format(lks_span file, lks_error *error) {
    static const struct {
        size_t offset;
        const char *mark, *name;
    } others[] = {
        {0, "GIF8", "GIF"}, {8, "WEBP", "WebP"},     {0, "BM", "BMP"},
        {0, "II*", "TIFF"}, {4, "ftypavif", "AVIF"}, {4, "ftyphei", "HEIC"},
    };
    for (size_t i = 0; i < LKS_LENGTH(others); i++) {
        if (has_mark(file, others[i].offset, others[i].mark)) {
            return LKS_FAIL(error, "the image is %s: convert it to PNG or JPEG", others[i].name);
        }
    }
    return LKS_FAIL(error, "the image is %s", file.length ? "neither PNG nor JPEG" : "empty");
}

bool lks_picture_decode(lks_span file, lks_size_check check, lks_picture *picture,
                        lks_error *error) {
    lks_decoding decoding = {.file = file, .check = check, .error = error};
    bool decoded = has_mark(file, 0, "\x89PNG")        ? lks_decode_png(&decoding)
                   : has_mark(file, 0, "\xFF\xD8\xFF") ? lks_decode_jpeg(&decoding)
                                                       : refuse_format(file, error);
    if (!decoded) {
        free(decoding.picture.memory);
        return false;
    }
    *picture = turn_upright(decoding.picture, decoding.orientation);
    return true;
}
