#include "base/log.h"

#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>

void lks_log(const char *format, ...) {
    char message[4096];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    for (char *c = message; *c; c++) {
        if (((unsigned char)*c < ' ' && *c != '\n') || *c == 0x7F) {
            *c = '?';
        }
    }
    fprintf(stderr, "lockstep: %s\n", message);
}

lks_spelled lks_count(int64_t count) {
    char digits[24];
    int length = snprintf(digits, sizeof digits, "%" PRId64, count);
    lks_spelled spelled = {{0}};
    char *end = spelled.text;
    for (int i = 0; i < length; i++) {
        *end++ = digits[i];
        int left = length - 1 - i;
        if (left > 0 && left % 3 == 0 && digits[i] != '-') {
            *end++ = ',';
        }
    }
    return spelled;
}

lks_spelled lks_bytes(int64_t bytes) {
    static const char *const units[] = {"B", "KiB", "MiB", "GiB", "TiB"};
    double value = (double)bytes;
    int unit = 0;
    while (value >= 1024 && unit < 4) {
        value /= 1024;
        unit++;
    }
    lks_spelled spelled;
    snprintf(spelled.text, sizeof spelled.text, "%.*f %s", unit ? 2 : 0, value, units[unit]);
    return spelled;
}
