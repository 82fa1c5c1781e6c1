#include "launcher/batch/decoder.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <stdatomic.h>
#include <string.h>
#include <unistd.h>
#include <utf8proc.h>
#include <zlib.h>

#include "base/array.h"
#include "base/memory.h"

enum {
    BLOCK_BYTES = 1 << 16,
    SIGNATURE_BYTES = 4,
    POLL_MILLISECONDS = 50,
};

struct lks_decoder {
    const char *name;
    int descriptor;
    atomic_bool interrupted;

    unsigned char block[BLOCK_BYTES]; /* as stored */
    z_stream stream;                  /* its input is the unread part of `block`, gzip or not */
    bool started, drained, gzip, inside_member;

    lks_buffer bytes; /* inflated, and not yet decoded */
    int unit_bytes;   /* of the encoding, or 0 before it is known */
    bool big_endian, after_return, ended;
};

const char *lks_decoder_name(const char *path) {
    return strcmp(path, "-") == 0 ? "standard input" : path;
}

lks_decoder *lks_decoder_open(const char *path, lks_error *error) {
    int descriptor = strcmp(path, "-") == 0 ? dup(STDIN_FILENO) : open(path, O_RDONLY | O_CLOEXEC);
    if (descriptor < 0) {
        lks_error_set(error, "cannot open %s: %s", lks_decoder_name(path), strerror(errno));
        return NULL;
    }
    lks_decoder *decoder = LKS_NEW(lks_decoder, 1);
    decoder->name = lks_decoder_name(path);
    decoder->descriptor = descriptor;
    return decoder;
}

void lks_decoder_close(lks_decoder *decoder) {
    if (!decoder) {
        return;
    }
    if (decoder->gzip) {
        inflateEnd(&decoder->stream);
    }
    close(decoder->descriptor);
    lks_buffer_free(&decoder->bytes);
    free(decoder);
}

void lks_decoder_interrupt(lks_decoder *decoder) {
    decoder->interrupted = true;
}

/* Refills the block with at least `least` bytes, unless the file ends first. */
static bool read_block(lks_decoder *decoder, size_t least, lks_error *error) {
    size_t length = 0;
    while (length < least && !decoder->drained) {
        if (decoder->interrupted) {
            return LKS_FAIL(error, "reading %s was interrupted", decoder->name);
        }
        struct pollfd wanted = {.fd = decoder->descriptor, .events = POLLIN};
        if (poll(&wanted, 1, POLL_MILLISECONDS) <= 0) {
            continue;
        }
        ssize_t got = read(decoder->descriptor, decoder->block + length, BLOCK_BYTES - length);
        if (got < 0 && errno != EINTR && errno != EAGAIN) {
            return LKS_FAIL(error, "cannot read %s: %s", decoder->name, strerror(errno));
        }
        length += got < 0 ? 0 : (size_t)got;
        decoder->drained = got == 0;
    }
    decoder->stream.next_in = decoder->block;
    decoder->stream.avail_in = (unsigned)length;
    return true;
}

static bool detect_container(lks_decoder *decoder, lks_error *error) {
    static const struct {
        const char *signature, *what;
    } others[] = {
        {"\x28\xB5\x2F\xFD", "compressed with zstd"},
        {"\xFD\x37zX", "compressed with xz"},
        {"BZh", "compressed with bzip2"},
        {"PK\x03\x04", "a zip archive or a spreadsheet"},
        {"PAR1", "a Parquet file"},
        {"\x89HDF", "an HDF5 file"},
    };
    decoder->started = true;
    if (!read_block(decoder, SIGNATURE_BYTES, error)) {
        return false;
    }
    for (size_t i = 0; i < LKS_LENGTH(others); i++) {
        if (memcmp(decoder->block, others[i].signature, strlen(others[i].signature)) == 0) {
            return LKS_FAIL(error, "%s is %s; requests are JSON lines, plain or gzip",
                            decoder->name, others[i].what);
        }
    }
    decoder->gzip = memcmp(decoder->block, "\x1F\x8B", 2) == 0;
    return !decoder->gzip || inflateInit2(&decoder->stream, MAX_WBITS + 16) == Z_OK ||
           LKS_FAIL(error, "cannot start zlib to read %s", decoder->name);
}

static bool inflate_some(lks_decoder *decoder, lks_error *error) {
    z_stream *stream = &decoder->stream;
    /* Tapes and archivers pad a member with zeros. */
    while (!decoder->inside_member && stream->avail_in > 0 && *stream->next_in == 0) {
        stream->next_in++;
        stream->avail_in--;
    }
    if (stream->avail_in == 0) {
        return true;
    }
    unsigned char inflated[BLOCK_BYTES];
    stream->next_out = inflated;
    stream->avail_out = sizeof inflated;
    int status = inflate(stream, Z_NO_FLUSH);
    stream->next_out = NULL;
    if (status != Z_OK && status != Z_STREAM_END) {
        return LKS_FAIL(error, "%s is a damaged gzip file (%s); copy or compress it again",
                        decoder->name, stream->msg ? stream->msg : zError(status));
    }
    lks_buffer_append(&decoder->bytes, inflated, sizeof inflated - stream->avail_out);
    decoder->inside_member = status == Z_OK;
    if (status == Z_STREAM_END) {
        inflateReset(stream);
    }
    return true;
}

/* Takes one step towards more `bytes`, or sets `ended`. */
static bool fetch_bytes(lks_decoder *decoder, lks_error *error) {
    z_stream *stream = &decoder->stream;
    if (stream->avail_in == 0 && !read_block(decoder, 1, error)) {
        return false;
    }
    if (stream->avail_in == 0) {
        decoder->ended = true;
        return !decoder->inside_member ||
               LKS_FAIL(error, "%s is a gzip file that ends early; copy or compress it again",
                        decoder->name);
    }
    if (decoder->gzip) {
        return inflate_some(decoder, error);
    }
    lks_buffer_append(&decoder->bytes, stream->next_in, stream->avail_in);
    stream->avail_in = 0;
    return true;
}

static uint32_t unit_at(const char *bytes, int unit_bytes, bool big_endian) {
    uint32_t unit = 0;
    for (int i = 0; i < unit_bytes; i++) {
        unit = unit << 8 | (unsigned char)bytes[big_endian ? i : unit_bytes - 1 - i];
    }
    return unit;
}

/* JSON starts with a byte-order mark or an ASCII character, and either shows the encoding. */
static void detect_encoding(lks_decoder *decoder) {
    for (int unit_bytes = 4; unit_bytes > 1; unit_bytes /= 2) {
        for (int big = 0; big < 2 && decoder->bytes.length >= (size_t)unit_bytes; big++) {
            uint32_t first = unit_at(decoder->bytes.data, unit_bytes, big);
            if (first == 0xFEFF || (first > 0 && first < 0x80)) {
                decoder->unit_bytes = unit_bytes;
                decoder->big_endian = big;
                return;
            }
        }
    }
    decoder->unit_bytes = 1;
}

/* Converts whole characters of UTF-16 or UTF-32, and returns how many bytes they took. */
static size_t decode_wide(const lks_decoder *decoder, lks_buffer *text) {
    const lks_buffer *bytes = &decoder->bytes;
    size_t step = (size_t)decoder->unit_bytes;
    size_t at = 0;
    for (; at + step <= bytes->length; at += step) {
        uint32_t code = unit_at(bytes->data + at, decoder->unit_bytes, decoder->big_endian);
        bool leads = step == 2 && code >> 10 == 0xD800 >> 10;
        if (leads && at + 2 * step > bytes->length) {
            break;
        }
        uint32_t next = leads ? unit_at(bytes->data + at + step, 2, decoder->big_endian) : 0;
        if (next >> 10 == 0xDC00 >> 10) {
            code = 0x10000 + ((code & 0x3FF) << 10) + (next & 0x3FF);
            at += step;
        }
        utf8proc_uint8_t encoded[4] = {0xFF};
        size_t length = code > 0x10FFFF ? 1 : (size_t)utf8proc_encode_char((int32_t)code, encoded);
        lks_buffer_append(text, encoded, length);
    }
    return at;
}

/* Rewrites the line ends from `first` on. */
static void unify_line_ends(lks_decoder *decoder, lks_buffer *text, size_t first) {
    if (text->length == first ||
        (!decoder->after_return && !memchr(text->data + first, '\r', text->length - first))) {
        return;
    }
    size_t kept = first;
    for (size_t i = first; i < text->length; i++) {
        char c = text->data[i];
        if (c != '\n' || !decoder->after_return) {
            text->data[kept++] = c == '\r' ? '\n' : c;
        }
        decoder->after_return = c == '\r';
    }
    lks_buffer_truncate(text, kept);
}

static void decode(lks_decoder *decoder, lks_buffer *text) {
    lks_buffer *bytes = &decoder->bytes;
    size_t first = text->length;
    size_t used = bytes->length;
    if (decoder->unit_bytes == 1) {
        lks_buffer_append(text, bytes->data, used);
    } else {
        used = decode_wide(decoder, text);
    }
    memmove(bytes->data, bytes->data + used, bytes->length - used);
    lks_buffer_truncate(bytes, bytes->length - used);
    unify_line_ends(decoder, text, first);
}

bool lks_decoder_read(lks_decoder *decoder, lks_buffer *text, lks_error *error) {
    if (!decoder->started && !detect_container(decoder, error)) {
        return false;
    }
    for (size_t length = text->length; text->length == length && !decoder->ended;) {
        if (!fetch_bytes(decoder, error)) {
            return false;
        }
        if (!decoder->unit_bytes && (decoder->ended || decoder->bytes.length >= SIGNATURE_BYTES)) {
            detect_encoding(decoder);
        }
        if (decoder->unit_bytes && decoder->bytes.length > 0) {
            decode(decoder, text);
        }
    }
    return true;
}
