/* A file's text, however it was saved: plain or gzip; UTF-8, UTF-16 or UTF-32; with LF, CRLF or CR.
 * All of it is told by content, and it comes out as UTF-8 with LF. Byte-order marks and characters
 * that are not valid are passed on, the latter as bytes that are not valid UTF-8. */
#pragma once

#include "base/buffer.h"

typedef struct lks_decoder lks_decoder;

/* "-" is standard input. Nothing is read yet. `path` must outlive the decoder. */
lks_decoder *lks_decoder_open(const char *path, lks_error *error);
void lks_decoder_close(lks_decoder *decoder);

/* What messages call the file at `path`. */
const char *lks_decoder_name(const char *path);

/* Appends the next piece of text, which is empty only at the end. From a pipe it waits for no more
 * than it needs to make some. */
bool lks_decoder_read(lks_decoder *decoder, lks_buffer *text, lks_error *error);

/* From any thread: makes reading fail soon, be it waiting now or called later. */
void lks_decoder_interrupt(lks_decoder *decoder);
