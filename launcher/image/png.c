/* As in Pillow, alpha is dropped, gamma and colour profiles are ignored, and 16-bit levels keep
 * their high byte, but for plain grey, which is clipped at 255. */
#include <ctype.h>
#include <png.h>
#include <string.h>

#include "base/memory.h"
#include "launcher/image/formats.h"

/* Compressed text could otherwise unpack to gigabytes. Chunks past these are skipped. */
enum {
    MOST_TEXT_CHUNKS = 64,
    MOST_CHUNK_BYTES = 1 << 20,
};

static void fail(png_structp png, const char *cause) {
    lks_error_set(png_get_error_ptr(png), "the PNG image is damaged: %s", cause);
    png_longjmp(png, 1);
}

static void ignore(png_structp png, const char *warning) {
    (void)png;
    (void)warning;
}

static void read_bytes(png_structp png, png_bytep target, size_t bytes) {
    lks_span *rest = png_get_io_ptr(png);
    if (bytes > rest->length) {
        png_error(png, "the file ends too soon");
    }
    memcpy(target, rest->data, bytes);
    *rest = (lks_span){rest->data + bytes, rest->length - bytes};
}

/* Each row starts with its 16-bit levels. */
static void clip_deep_grey(const lks_picture *picture) {
    for (int y = 0; y < picture->height; y++) {
        uint8_t *row = picture->memory + y * picture->down;
        for (ptrdiff_t x = picture->width - 1; x >= 0; x--) {
            memset(row + 3 * x, row[2 * x] ? 255 : row[2 * x + 1], 3);
        }
    }
}

static bool read_pixels(png_structp png, png_infop info, lks_decoding *decoding) {
    if (setjmp(png_jmpbuf(png))) {
        return false;
    }
    png_read_info(png, info);
    if (!lks_decoding_start(decoding, png_get_image_height(png, info),
                            png_get_image_width(png, info), 0)) {
        return false;
    }
    bool deep_grey =
        png_get_color_type(png, info) == PNG_COLOR_TYPE_GRAY && png_get_bit_depth(png, info) == 16;
    if (!deep_grey) {
        png_set_expand(png);
        png_set_strip_16(png);
        png_set_strip_alpha(png);
        png_set_gray_to_rgb(png);
    }
    int passes = png_set_interlace_handling(png);
    png_read_update_info(png, info);
    const lks_picture *picture = &decoding->picture;
    for (int pass = 0; pass < passes; pass++) {
        for (int y = 0; y < picture->height; y++) {
            png_read_row(png, picture->memory + y * picture->down, NULL);
        }
    }
    if (deep_grey) {
        clip_deep_grey(picture);
    }
    return true;
}

/* Metadata may follow the pixels. Damage there does not spoil them. */
static void read_rest(png_structp png, png_infop info) {
    if (!setjmp(png_jmpbuf(png))) {
        png_read_end(png, info);
    }
}

static const char *find_text(png_structp png, png_infop info, const char *key) {
    png_textp texts = NULL;
    for (int i = png_get_text(png, info, &texts, NULL) - 1; i >= 0; i--) {
        if (strcmp(texts[i].key, key) == 0) {
            return texts[i].text;
        }
    }
    return "";
}

/* ImageMagick writes EXIF as text: three lines of heading, and then hexadecimal digits. */
static int profile_orientation(const char *text) {
    uint8_t *bytes = lks_allocate(strlen(text) / 2 + 1, 1);
    size_t digits = 0;
    for (int lines = 0; *text; text++) {
        int c = tolower((unsigned char)*text);
        if (lines >= 3 && isxdigit(c)) {
            bytes[digits / 2] = bytes[digits / 2] << 4 | (isdigit(c) ? c - '0' : c - 'a' + 10);
            digits++;
        }
        lines += c == '\n';
    }
    int orientation = lks_exif_orientation((lks_span){bytes, digits / 2});
    free(bytes);
    return orientation;
}

static int find_orientation(png_structp png, png_infop info) {
    png_uint_32 length = 0;
    png_bytep exif = NULL;
    int orientation = png_get_eXIf_1(png, info, &length, &exif)
                          ? lks_exif_orientation((lks_span){exif, length})
                          : profile_orientation(find_text(png, info, "Raw profile type exif"));
    const char *xmp = find_text(png, info, "XML:com.adobe.xmp");
    return orientation ? orientation
                       : lks_xmp_orientation((lks_span){(const uint8_t *)xmp, strlen(xmp)});
}

bool lks_decode_png(lks_decoding *decoding) {
    png_structp png = png_create_read_struct(PNG_LIBPNG_VER_STRING, decoding->error, fail, ignore);
    png_infop info = png_create_info_struct(png);
    bool decoded = info || LKS_FAIL(decoding->error, "libpng could not start");
    lks_span rest = decoding->file;
    png_set_read_fn(png, &rest, read_bytes);
    png_set_chunk_cache_max(png, MOST_TEXT_CHUNKS);
    png_set_chunk_malloc_max(png, MOST_CHUNK_BYTES);
    decoded = decoded && read_pixels(png, info, decoding);
    if (decoded) {
        read_rest(png, info);
        decoding->orientation = find_orientation(png, info);
    }
    png_destroy_read_struct(&png, &info, NULL);
    return decoded;
}
