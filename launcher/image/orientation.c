/* Finds one number in an image's metadata. Metadata that is damaged says nothing. */
#include <ctype.h>
#include <string.h>

#include "launcher/image/formats.h"

enum {
    ENTRY_BYTES = 12, /* a tag, a type, a count and a value */
    ORIENTATION_TAG = 0x0112,
    BYTE_TYPE = 1,
    SHORT_TYPE = 3,
    LONG_TYPE = 4,
};

/* Zero past the end. */
static uint32_t read_number(lks_span tiff, uint64_t offset, int bytes) {
    uint32_t number = 0;
    for (int i = 0; i < bytes && offset + bytes <= tiff.length; i++) {
        bool big_endian = tiff.data[0] == 'M';
        number = number << 8 | tiff.data[offset + (big_endian ? i : bytes - 1 - i)];
    }
    return number;
}

int lks_exif_orientation(lks_span exif) {
    static const char PREFIX[6] = "Exif";
    while (exif.length >= sizeof PREFIX && memcmp(exif.data, PREFIX, sizeof PREFIX) == 0) {
        exif = (lks_span){exif.data + sizeof PREFIX, exif.length - sizeof PREFIX};
    }
    if (read_number(exif, 2, 2) != 42) {
        return 0;
    }
    uint64_t directory = read_number(exif, 4, 4);
    uint32_t entries = read_number(exif, directory, 2);
    for (uint64_t i = 0, entry = directory + 2; i < entries; i++, entry += ENTRY_BYTES) {
        if (read_number(exif, entry, 2) == ORIENTATION_TAG) {
            uint32_t type = read_number(exif, entry + 2, 2);
            int bytes = type == SHORT_TYPE ? 2 : type == LONG_TYPE ? 4 : type == BYTE_TYPE;
            uint32_t value = read_number(exif, entry + 8, bytes);
            return value >= 1 && value <= 8 ? (int)value : 1;
        }
    }
    return 0;
}

int lks_xmp_orientation(lks_span xmp) {
    static const char *const OPENINGS[] = {"tiff:Orientation=\"", "tiff:Orientation>"};
    for (int i = 0; i < 2 && xmp.length > 0; i++) {
        size_t length = strlen(OPENINGS[i]);
        const uint8_t *found = memmem(xmp.data, xmp.length - 1, OPENINGS[i], length);
        if (found && isdigit(found[length])) {
            return found[length] - '0';
        }
    }
    return 0;
}
