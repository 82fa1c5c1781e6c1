/* What the decoders of the two formats share. */
#pragma once

#include "launcher/image/picture.h"

typedef struct {
    lks_span file;
    lks_size_check check;
    lks_picture picture; /* as stored; the caller frees it whatever happens */
    int orientation;     /* EXIF's 1 to 8; anything else leaves the picture as it is */
    lks_error *error;
} lks_decoding;

/* Checks the size, and makes room for the picture and for `spare` more bytes. */
bool lks_decoding_start(lks_decoding *decoding, int64_t height, int64_t width, size_t spare);

bool lks_decode_png(lks_decoding *decoding);
bool lks_decode_jpeg(lks_decoding *decoding);

/* The orientation that EXIF data or an XMP packet gives, or 0. */
int lks_exif_orientation(lks_span exif);
int lks_xmp_orientation(lks_span xmp);
