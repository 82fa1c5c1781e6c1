#include "launcher/grammar/code_set.h"

#include <stdlib.h>
#include <string.h>
#include <utf8proc.h>

enum {
    LAST_PUBLIC_CODE_POINT = 0x3FFFF, /* above it are only tags, selectors and private use */
    CATEGORIES = UTF8PROC_CATEGORY_CO + 1,
};

/* In the order of utf8proc_category_t. */
static const char CATEGORY_NAMES[] = "CnLuLlLtLmLoMnMcMeNdNlNoPcPdPsPePiPfPoSmScSkSoZsZlZpCcCfCsCo";

static int compare_ranges(const void *left, const void *right) {
    return ((const lks_code_range *)left)->first - ((const lks_code_range *)right)->first;
}

void lks_code_set_tidy(lks_code_set *set) {
    if (set->count == 0) {
        return;
    }
    qsort(set->items, set->count, sizeof *set->items, compare_ranges);
    lks_code_range *kept = set->items;
    for (const lks_code_range *range = kept + 1; range < set->items + set->count; range++) {
        if (range->first > kept->last + 1) {
            *++kept = *range;
        } else if (range->last > kept->last) {
            kept->last = range->last;
        }
    }
    set->count = kept + 1 - set->items;
}

void lks_code_set_invert(lks_code_set *set) {
    lks_code_set_tidy(set);
    lks_code_set gaps = {0};
    int32_t first = 0;
    for (size_t i = 0; i <= set->count; i++) {
        int32_t end = i < set->count ? set->items[i].first : LKS_LAST_CODE_POINT + 1;
        if (first < end) {
            LKS_PUSH(&gaps, (lks_code_range){first, end - 1});
        }
        first = i < set->count ? set->items[i].last + 1 : end;
    }
    free(set->items);
    *set = gaps;
}

/* A bit for each category whose name starts so. */
static uint32_t categories_named(const char *name, size_t length) {
    uint32_t categories = 0;
    for (int i = 0; i < CATEGORIES && length >= 1 && length <= 2; i++) {
        categories |= (uint32_t)(memcmp(&CATEGORY_NAMES[2 * i], name, length) == 0) << i;
    }
    return categories;
}

static void add_categories(lks_code_set *set, uint32_t categories) {
    for (int32_t code = 0; code <= LAST_PUBLIC_CODE_POINT; code++) {
        if (!(categories >> utf8proc_category(code) & 1)) {
            continue;
        }
        if (set->count > 0 && set->items[set->count - 1].last == code - 1) {
            set->items[set->count - 1].last = code;
        } else {
            LKS_PUSH(set, (lks_code_range){code, code});
        }
    }
}

bool lks_code_set_add_category(lks_code_set *set, const char *name, size_t length) {
    uint32_t categories = categories_named(name, length);
    add_categories(set, categories);
    return categories != 0;
}

void lks_code_set_add_shorthand(lks_code_set *set, char letter, bool wide) {
    static const lks_code_range word[] = {{'0', '9'}, {'A', 'Z'}, {'_', '_'}, {'a', 'z'}};
    static const lks_code_range space[] = {
        {'\t', '\r'},     {' ', ' '},       {0x1C, 0x1F},     {0x85, 0x85},
        {0xA0, 0xA0},     {0x1680, 0x1680}, {0x2000, 0x200A}, {0x2028, 0x2029},
        {0x202F, 0x202F}, {0x205F, 0x205F}, {0x3000, 0x3000}, {0xFEFF, 0xFEFF},
    };
    if (letter == 's') {
        LKS_APPEND(set, space, wide ? LKS_LENGTH(space) : 2);
        return;
    }
    LKS_APPEND(set, word, letter == 'w' ? LKS_LENGTH(word) : 1);
    if (wide) { /* a later Unicode may have given the unassigned any category */
        uint32_t categories = letter == 'w' ? categories_named("L", 1) | categories_named("N", 1)
                                            : categories_named("Nd", 2);
        add_categories(set, categories | categories_named("Cn", 2));
    }
}
