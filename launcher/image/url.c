#include "launcher/image/url.h"

#include <ctype.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/file.h"
#include "base/log.h"
#include "base/memory.h"

static bool starts_with(const char *text, size_t length, const char *start) {
    return length >= strlen(start) && strncasecmp(text, start, strlen(start)) == 0;
}

/* Takes one byte of a URL, in which %XX stands for any. */
static unsigned char take_byte(const char **cursor, const char *end) {
    const unsigned char *c = (const unsigned char *)(*cursor)++;
    if (*c != '%' || end - *cursor < 2 || !isxdigit(c[1]) || !isxdigit(c[2])) {
        return *c;
    }
    *cursor += 2;
    return (unsigned char)strtol((char[]){(char)c[1], (char)c[2], 0}, NULL, 16);
}

/* ---- data: ---- */

/* One more than each digit's value, in the usual alphabet and in that for URLs; else 0. */
static void number_digits(uint8_t values[256]) {
    const char *digits = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/";
    for (int i = 0; digits[i]; i++) {
        values[(unsigned char)digits[i]] = (uint8_t)(i + 1);
    }
    values['-'] = values['+'];
    values['_'] = values['/'];
}

/* Lines may be wrapped, and padding left out. */
static bool decode_base64(const char *text, const char *end, lks_buffer *content,
                          lks_error *error) {
    uint8_t values[256] = {0};
    number_digits(values);
    uint8_t *bytes = lks_reallocate(NULL, end - text + 1, 1);
    size_t count = 0;
    uint32_t bits = 0;
    int pending = 0;
    bool valid = true;
    for (const char *cursor = text; valid && cursor < end;) {
        unsigned char c = take_byte(&cursor, end);
        if (values[c]) {
            bits = bits << 6 | (values[c] - 1);
            pending += 6;
        } else if (c != '=' && !isspace(c)) {
            valid = LKS_FAIL(error, "the data: URL is not base64, from character %s of its data on",
                             lks_count(cursor - text).text);
        }
        if (pending >= 8) {
            pending -= 8;
            bytes[count++] = (uint8_t)(bits >> pending);
        }
    }
    lks_buffer_append(content, bytes, count);
    free(bytes);
    return valid;
}

/* The media type is not read, since files are often called by the wrong one. */
static bool read_data(const char *url, size_t length, lks_buffer *content, lks_error *error) {
    const char *mark = ";base64,";
    const char *comma = memchr(url, ',', length);
    size_t heading = comma ? comma + 1 - url : 0;
    if (heading < strlen(mark) || !starts_with(url + heading - strlen(mark), strlen(mark), mark)) {
        return LKS_FAIL(error, "a data: URL must start as data:image/png;base64, does");
    }
    return decode_base64(url + heading, url + length, content, error);
}

/* ---- file:// ---- */

char *lks_media_folder(const char *path, lks_error *error) {
    char *real = realpath(path, NULL);
    struct stat status;
    if (!real || stat(real, &status) != 0 || !S_ISDIR(status.st_mode)) {
        lks_error_set(error, "--allowed-local-media-path %s: %s", path,
                      strerror(real ? ENOTDIR : errno));
        free(real);
        return NULL;
    }
    return real;
}

static bool find_path(const char *url, size_t length, char path[PATH_MAX], lks_error *error) {
    const char *end = url + length;
    const char *cursor = url + strlen("file:");
    if (starts_with(cursor, end - cursor, "//localhost/")) {
        cursor += strlen("//localhost");
    } else if (starts_with(cursor, end - cursor, "//")) {
        cursor += strlen("//");
    }
    if (cursor == end || *cursor != '/') {
        return LKS_FAIL(error, "a file:// URL needs a whole path, as in file:///data/cat.jpg");
    }
    size_t count = 0;
    while (cursor < end && count < PATH_MAX - 1) {
        path[count++] = (char)take_byte(&cursor, end);
    }
    path[count] = '\0';
    return (cursor == end && strlen(path) == count) ||
           LKS_FAIL(error, "the path of the file:// URL is too long, or holds a zero byte");
}

static bool is_under(const char *path, const char *folder) {
    size_t length = strcmp(folder, "/") == 0 ? 0 : strlen(folder);
    return strncmp(path, folder, length) == 0 && (path[length] == '/' || !path[length]);
}

/* Messages do not quote the path, whose bytes need not be text. */
static bool refuse_outside(lks_error *error) {
    return LKS_FAIL(error, "the file is not under --allowed-local-media-path, once links and .. "
                           "are resolved");
}

static bool refuse_unreadable(int cause, lks_error *error) {
    return LKS_FAIL(error, "the file cannot be read: %s", strerror(cause));
}

/* Says why only if the trouble lies inside the folder, so that nothing is learnt of the rest. */
static bool refuse_missing(char *path, const char *folder, lks_error *error) {
    int cause = errno;
    char real[PATH_MAX];
    for (char *slash; (slash = strrchr(path, '/')) && slash > path;) {
        *slash = '\0';
        if (realpath(path, real)) {
            return is_under(real, folder) ? refuse_unreadable(cause, error) : refuse_outside(error);
        }
    }
    return is_under("/", folder) ? refuse_unreadable(cause, error) : refuse_outside(error);
}

/* The kernel is asked where the handle leads, and the file is opened through the handle, so a link
 * that changes meanwhile changes nothing. */
static bool read_handle(int handle, const char *folder, lks_buffer *content, lks_error *error) {
    char link[32];
    char real[PATH_MAX] = {0};
    snprintf(link, sizeof link, "/proc/self/fd/%d", handle);
    struct stat status;
    if (readlink(link, real, sizeof real - 1) < 0 || fstat(handle, &status) != 0) {
        return refuse_unreadable(errno, error);
    }
    if (!is_under(real, folder)) {
        return refuse_outside(error);
    }
    if (!S_ISREG(status.st_mode)) {
        return LKS_FAIL(error, "the file:// URL does not name a regular file");
    }
    if (status.st_size > LKS_MAX_IMAGE_FILE_BYTES) {
        return LKS_FAIL(error, "the file has %s, but the limit for an image is %s",
                        lks_bytes(status.st_size).text, lks_bytes(LKS_MAX_IMAGE_FILE_BYTES).text);
    }
    return lks_file_read(link, LKS_MAX_IMAGE_FILE_BYTES, content, error) ||
           refuse_unreadable(errno, error);
}

static bool read_file(const char *url, size_t length, const char *folder, lks_buffer *content,
                      lks_error *error) {
    if (!folder) {
        return LKS_FAIL(error, "file:// URLs are off: name the folder that holds the images with "
                               "--allowed-local-media-path");
    }
    char path[PATH_MAX];
    if (!find_path(url, length, path, error)) {
        return false;
    }
    int handle = open(path, O_PATH | O_CLOEXEC); /* which opens no device and waits for no pipe */
    if (handle < 0) {
        return refuse_missing(path, folder, error);
    }
    bool read = read_handle(handle, folder, content, error);
    close(handle);
    return read;
}

bool lks_url_names_file(const char *url, size_t length) {
    return starts_with(url, length, "file:");
}

bool lks_url_read(const char *url, size_t length, const char *folder, lks_buffer *content,
                  lks_error *error) {
    if (starts_with(url, length, "data:")) {
        return read_data(url, length, content, error);
    }
    if (lks_url_names_file(url, length)) {
        return read_file(url, length, folder, content, error);
    }
    return LKS_FAIL(error,
                    "%s: send the image as a data: URL, or save it under "
                    "--allowed-local-media-path and send its file:// URL",
                    starts_with(url, length, "http") ? "lockstep downloads nothing"
                                                     : "this kind of URL is not supported");
}
