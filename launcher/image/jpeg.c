/* libjpeg-turbo's default transform and upsampling, which are Pillow's too. */
#include <setjmp.h>
#include <stdio.h>
#include <string.h>

#include <jpeglib.h>

#include <jerror.h> /* its list depends on what jpeglib.h defines */

#include "launcher/image/formats.h"

enum {
    /* Each scan may take a pass over the whole image, for a few bytes. Encoders write about ten. */
    MOST_SCANS = 100,
    METADATA_MARKER = JPEG_APP0 + 1,
};

typedef struct {
    struct jpeg_decompress_struct jpeg; /* first, so that a callback can find the rest */
    struct jpeg_error_mgr errors;
    struct jpeg_progress_mgr progress;
    jmp_buf escape;
    lks_decoding *decoding;
} jpeg_reader;

static void fail(j_common_ptr jpeg) {
    jpeg_reader *reader = (jpeg_reader *)jpeg;
    char cause[JMSG_LENGTH_MAX];
    jpeg->err->format_message(jpeg, cause);
    lks_error_set(reader->decoding->error, "the JPEG image cannot be decoded: %s", cause);
    longjmp(reader->escape, 1);
}

/* After these warnings the library would make up the pixels that it lacks. */
static void warn(j_common_ptr jpeg, int level) {
    int code = jpeg->err->msg_code;
    if (level < 0 && (code == JWRN_JPEG_EOF || code == JWRN_HIT_MARKER ||
                      code == JWRN_HUFF_BAD_CODE || code == JWRN_MUST_RESYNC)) {
        fail(jpeg);
    }
}

static void count_scans(j_common_ptr jpeg) {
    jpeg_reader *reader = (jpeg_reader *)jpeg;
    if (reader->jpeg.input_scan_number > MOST_SCANS) {
        lks_error_set(reader->decoding->error,
                      "the JPEG image has more than %d scans: save it again", MOST_SCANS);
        longjmp(reader->escape, 1);
    }
}

/* The first metadata that starts with `name` and its zero byte. */
static lks_span find_metadata(const struct jpeg_decompress_struct *jpeg, const char *name) {
    size_t length = strlen(name) + 1;
    for (jpeg_saved_marker_ptr marker = jpeg->marker_list; marker; marker = marker->next) {
        if (marker->data_length >= length && memcmp(marker->data, name, length) == 0) {
            return (lks_span){marker->data, marker->data_length};
        }
    }
    return (lks_span){0};
}

static int find_orientation(const struct jpeg_decompress_struct *jpeg) {
    int orientation = lks_exif_orientation(find_metadata(jpeg, "Exif"));
    return orientation ? orientation
                       : lks_xmp_orientation(find_metadata(jpeg, "http://ns.adobe.com/xap/1.0/"));
}

/* In place. Inks are stored inverted, as Adobe's programs write them. */
static void inks_to_rgb(uint8_t *row, ptrdiff_t width) {
    for (ptrdiff_t x = 0; x < width; x++) {
        int white = row[4 * x + 3];
        for (int c = 0; c < 3; c++) {
            row[3 * x + c] = (uint8_t)(white - ((255 - row[4 * x + c]) * white + 127) / 255);
        }
    }
}

static bool read_pixels(jpeg_reader *reader) {
    if (setjmp(reader->escape)) {
        return false;
    }
    struct jpeg_decompress_struct *jpeg = &reader->jpeg;
    lks_decoding *decoding = reader->decoding;
    jpeg_create_decompress(jpeg);
    jpeg->progress = &reader->progress;
    jpeg_mem_src(jpeg, decoding->file.data, decoding->file.length);
    jpeg_save_markers(jpeg, METADATA_MARKER, 0xFFFF);
    jpeg_read_header(jpeg, TRUE);
    decoding->orientation = find_orientation(jpeg);
    /* A row of inks runs over into the next row's place. */
    if (!lks_decoding_start(decoding, jpeg->image_height, jpeg->image_width, jpeg->image_width)) {
        return false;
    }
    bool inks = jpeg->num_components == 4;
    jpeg->out_color_space = inks ? JCS_CMYK : JCS_RGB;
    jpeg_start_decompress(jpeg);
    const lks_picture *picture = &decoding->picture;
    for (int y = 0; y < picture->height; y++) {
        JSAMPROW row = picture->memory + y * picture->down;
        jpeg_read_scanlines(jpeg, &row, 1);
        if (inks) {
            inks_to_rgb(row, picture->width);
        }
    }
    return true;
}

bool lks_decode_jpeg(lks_decoding *decoding) {
    jpeg_reader reader = {.decoding = decoding, .progress = {.progress_monitor = count_scans}};
    reader.jpeg.err = jpeg_std_error(&reader.errors);
    reader.errors.error_exit = fail;
    reader.errors.emit_message = warn;
    bool decoded = read_pixels(&reader);
    jpeg_destroy_decompress(&reader.jpeg);
    return decoded;
}
