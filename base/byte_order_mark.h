/* The mark that some editors put before UTF-8 text, and that every reader of text skips. */
#pragma once

#include <string.h>

#define LKS_BYTE_ORDER_MARK "\xEF\xBB\xBF"

/* How many of the `length` bytes of `text` are a mark at its start: 0 or 3. */
static inline size_t lks_byte_order_mark_bytes(const char *text, size_t length) {
    size_t mark = strlen(LKS_BYTE_ORDER_MARK);
    return length >= mark && memcmp(text, LKS_BYTE_ORDER_MARK, mark) == 0 ? mark : 0;
}
