#include "launcher/text/tokens/characters.h"

#include <stdlib.h>
#include <utf8proc.h>

#include "base/array.h"

/* General categories. */
typedef enum {
    LU,
    LL,
    LM,
    LO,
    MN,
    MC,
    ND,
    NO,
    PD,
    PO,
    SM,
    SO
} category;

/* An old character of each category in three bytes, and in four. They come from scripts that no
 * pattern names. */
static const int32_t STAND_INS[][2] = {
    [LU] = {0x2C00, 0x10400}, [LL] = {0x2C30, 0x10428}, [LM] = {0x2D6F, 0x16B40},
    [LO] = {0x2D30, 0x10000}, [MN] = {0x2D7F, 0x101FD}, [MC] = {0x1B04, 0x11000},
    [ND] = {0x1B50, 0x104A0}, [NO] = {0x19DA, 0x10107}, [PD] = {0x1400, 0x10EAD},
    [PO] = {0x2D70, 0x10100}, [SM] = {0x2A00, 0x1D6C1}, [SO] = {0x2800, 0x10137},
};

typedef struct {
    int32_t first, last;
} interval;

typedef struct {
    interval characters;
    category category;
} recent_interval;

/* The characters that Unicode 15 and 16 added or reclassified. */
static const recent_interval RECENT[] = {
    {{0x0897, 0x0897}, MN},   {{0x0CF3, 0x0CF3}, MC},   {{0x0ECE, 0x0ECE}, MN},
    {{0x1B4E, 0x1B4F}, PO},   {{0x1B7F, 0x1B7F}, PO},   {{0x1C89, 0x1C89}, LU},
    {{0x1C8A, 0x1C8A}, LL},   {{0x2427, 0x2429}, SO},   {{0x2FFC, 0x2FFF}, SO},
    {{0x31E4, 0x31E5}, SO},   {{0x31EF, 0x31EF}, SO},   {{0xA7CB, 0xA7CC}, LU},
    {{0xA7CD, 0xA7CD}, LL},   {{0xA7DA, 0xA7DA}, LU},   {{0xA7DB, 0xA7DB}, LL},
    {{0xA7DC, 0xA7DC}, LU},   {{0x105C0, 0x105F3}, LO}, {{0x10D40, 0x10D49}, ND},
    {{0x10D4A, 0x10D4D}, LO}, {{0x10D4E, 0x10D4E}, LM}, {{0x10D4F, 0x10D4F}, LO},
    {{0x10D50, 0x10D65}, LU}, {{0x10D69, 0x10D6D}, MN}, {{0x10D6E, 0x10D6E}, PD},
    {{0x10D6F, 0x10D6F}, LM}, {{0x10D70, 0x10D85}, LL}, {{0x10D8E, 0x10D8F}, SM},
    {{0x10EC2, 0x10EC4}, LO}, {{0x10EFC, 0x10EFF}, MN}, {{0x1123F, 0x11240}, LO},
    {{0x11241, 0x11241}, MN}, {{0x11380, 0x11389}, LO}, {{0x1138B, 0x1138B}, LO},
    {{0x1138E, 0x1138E}, LO}, {{0x11390, 0x113B5}, LO}, {{0x113B7, 0x113B7}, LO},
    {{0x113B8, 0x113BA}, MC}, {{0x113BB, 0x113C0}, MN}, {{0x113C2, 0x113C2}, MC},
    {{0x113C5, 0x113C5}, MC}, {{0x113C7, 0x113CA}, MC}, {{0x113CC, 0x113CD}, MC},
    {{0x113CE, 0x113CE}, MN}, {{0x113CF, 0x113CF}, MC}, {{0x113D0, 0x113D0}, MN},
    {{0x113D1, 0x113D1}, LO}, {{0x113D2, 0x113D2}, MN}, {{0x113D3, 0x113D3}, LO},
    {{0x113D4, 0x113D5}, PO}, {{0x113D7, 0x113D8}, PO}, {{0x113E1, 0x113E2}, MN},
    {{0x116D0, 0x116E3}, ND}, {{0x1171E, 0x1171E}, MC}, {{0x11B00, 0x11B09}, PO},
    {{0x11BC0, 0x11BE0}, LO}, {{0x11BE1, 0x11BE1}, PO}, {{0x11BF0, 0x11BF9}, ND},
    {{0x11F00, 0x11F01}, MN}, {{0x11F02, 0x11F02}, LO}, {{0x11F03, 0x11F03}, MC},
    {{0x11F04, 0x11F10}, LO}, {{0x11F12, 0x11F33}, LO}, {{0x11F34, 0x11F35}, MC},
    {{0x11F36, 0x11F3A}, MN}, {{0x11F3E, 0x11F3F}, MC}, {{0x11F40, 0x11F40}, MN},
    {{0x11F41, 0x11F41}, MC}, {{0x11F42, 0x11F42}, MN}, {{0x11F43, 0x11F4F}, PO},
    {{0x11F50, 0x11F59}, ND}, {{0x11F5A, 0x11F5A}, MN}, {{0x1342F, 0x1342F}, LO},
    {{0x13440, 0x13440}, MN}, {{0x13441, 0x13446}, LO}, {{0x13447, 0x13455}, MN},
    {{0x13460, 0x143FA}, LO}, {{0x16100, 0x1611D}, LO}, {{0x1611E, 0x16129}, MN},
    {{0x1612A, 0x1612C}, MC}, {{0x1612D, 0x1612F}, MN}, {{0x16130, 0x16139}, ND},
    {{0x16D40, 0x16D42}, LM}, {{0x16D43, 0x16D6A}, LO}, {{0x16D6B, 0x16D6C}, LM},
    {{0x16D6D, 0x16D6F}, PO}, {{0x16D70, 0x16D79}, ND}, {{0x18CFF, 0x18CFF}, LO},
    {{0x1B132, 0x1B132}, LO}, {{0x1B155, 0x1B155}, LO}, {{0x1CC00, 0x1CCEF}, SO},
    {{0x1CCF0, 0x1CCF9}, ND}, {{0x1CD00, 0x1CEB3}, SO}, {{0x1D2C0, 0x1D2D3}, NO},
    {{0x1DF25, 0x1DF2A}, LL}, {{0x1E030, 0x1E06D}, LM}, {{0x1E08F, 0x1E08F}, MN},
    {{0x1E4D0, 0x1E4EA}, LO}, {{0x1E4EB, 0x1E4EB}, LM}, {{0x1E4EC, 0x1E4EF}, MN},
    {{0x1E4F0, 0x1E4F9}, ND}, {{0x1E5D0, 0x1E5ED}, LO}, {{0x1E5EE, 0x1E5EF}, MN},
    {{0x1E5F0, 0x1E5F0}, LO}, {{0x1E5F1, 0x1E5FA}, ND}, {{0x1E5FF, 0x1E5FF}, PO},
    {{0x1F6DC, 0x1F6DC}, SO}, {{0x1F774, 0x1F776}, SO}, {{0x1F77B, 0x1F77F}, SO},
    {{0x1F7D9, 0x1F7D9}, SO}, {{0x1F8B2, 0x1F8BB}, SO}, {{0x1F8C0, 0x1F8C1}, SO},
    {{0x1FA75, 0x1FA77}, SO}, {{0x1FA87, 0x1FA89}, SO}, {{0x1FA8F, 0x1FA8F}, SO},
    {{0x1FAAD, 0x1FAAF}, SO}, {{0x1FABB, 0x1FABF}, SO}, {{0x1FAC6, 0x1FAC6}, SO},
    {{0x1FACE, 0x1FACF}, SO}, {{0x1FADA, 0x1FADC}, SO}, {{0x1FADF, 0x1FADF}, SO},
    {{0x1FAE8, 0x1FAE9}, SO}, {{0x1FAF7, 0x1FAF8}, SO}, {{0x1FBCB, 0x1FBEF}, SO},
    {{0x2B739, 0x2B739}, LO}, {{0x2EBF0, 0x2EE5D}, LO}, {{0x31350, 0x323AF}, LO},
};

/* The characters of Unicode 10 to 14 that have a combining class, decompose or compose; and U+11A7,
 * which utf8proc takes for a Hangul final and swallows. */
static const interval INERT[] = {
    {0x07FD, 0x07FD},   {0x0898, 0x089F},   {0x08CA, 0x08D3},   {0x09FE, 0x09FE},
    {0x0C3C, 0x0C3C},   {0x0D3B, 0x0D3C},   {0x0EBA, 0x0EBA},   {0x11A7, 0x11A7},
    {0x1715, 0x1715},   {0x1ABF, 0x1ACE},   {0x1DF6, 0x1DFA},   {0x32FF, 0x32FF},
    {0xA7F2, 0xA7F4},   {0xA82C, 0xA82C},   {0xAB69, 0xAB69},   {0x10781, 0x10785},
    {0x10787, 0x107B0}, {0x107B2, 0x107BA}, {0x10D24, 0x10D27}, {0x10EAB, 0x10EAC},
    {0x10F46, 0x10F50}, {0x10F82, 0x10F85}, {0x11070, 0x11070}, {0x1133B, 0x1133B},
    {0x1145E, 0x1145E}, {0x11839, 0x1183A}, {0x11930, 0x11930}, {0x11938, 0x11938},
    {0x1193D, 0x1193E}, {0x11943, 0x11943}, {0x119E0, 0x119E0}, {0x11A34, 0x11A34},
    {0x11A47, 0x11A47}, {0x11A99, 0x11A99}, {0x11D42, 0x11D42}, {0x11D44, 0x11D45},
    {0x11D97, 0x11D97}, {0x16FF0, 0x16FF1}, {0x1E130, 0x1E136}, {0x1E2AE, 0x1E2AE},
    {0x1E2EC, 0x1E2EF}, {0x1F16C, 0x1F16C}, {0x1FBF0, 0x1FBF9},
};

/* Both tables' rows start with an interval. */
static int compare_to_interval(const void *key, const void *row) {
    int32_t character = *(const int32_t *)key;
    const interval *bounds = row;
    return (character > bounds->last) - (character < bounds->first);
}

static int32_t stand_in(int32_t character) {
    if (character < RECENT[0].characters.first) {
        return character;
    }
    const recent_interval *row =
        bsearch(&character, RECENT, LKS_LENGTH(RECENT), sizeof *RECENT, compare_to_interval);
    return row ? STAND_INS[row->category][character > 0xFFFF] : character;
}

lks_span lks_with_stand_ins(lks_span text, lks_buffer *scratch) {
    lks_buffer_truncate(scratch, 0);
    for (size_t at = 0; at < text.length;) {
        size_t start = at;
        int32_t character = lks_character_next(text, &at);
        int32_t old = stand_in(character);
        if (old != character) {
            if (scratch->length == 0) {
                lks_buffer_append(scratch, text.data, text.length);
            }
            utf8proc_encode_char(old, (uint8_t *)scratch->data + start);
        }
    }
    return scratch->length > 0 ? lks_span_of(scratch) : text;
}

bool lks_character_is_inert(int32_t character) {
    return stand_in(character) != character ||
           bsearch(&character, INERT, LKS_LENGTH(INERT), sizeof *INERT, compare_to_interval);
}

int32_t lks_character_previous(lks_span text, size_t *at) {
    do {
        --*at;
    } while ((text.data[*at] & 0xC0) == 0x80);
    size_t start = *at;
    return lks_character_next(text, &start);
}

void lks_character_append(lks_buffer *text, int32_t character) {
    uint8_t bytes[4];
    lks_buffer_append(text, bytes, utf8proc_encode_char(character, bytes));
}

bool lks_character_is_space(int32_t character) {
    utf8proc_category_t kind = utf8proc_category(character);
    return (character >= '\t' && character <= '\r') || character == 0x85 ||
           (kind >= UTF8PROC_CATEGORY_ZS && kind <= UTF8PROC_CATEGORY_ZP);
}

bool lks_character_is_word(int32_t character) {
    utf8proc_category_t kind = utf8proc_category(stand_in(character));
    bool joiner = character == 0x200C || character == 0x200D;
    return (kind >= UTF8PROC_CATEGORY_LU && kind <= UTF8PROC_CATEGORY_NL) ||
           kind == UTF8PROC_CATEGORY_PC || joiner;
}

size_t lks_valid_prefix(lks_span bytes) {
    const uint8_t *data = (const uint8_t *)bytes.data;
    size_t at = 0;
    while (at < bytes.length) {
        int32_t character;
        utf8proc_ssize_t length =
            data[at] < 0x80 ? 1 : utf8proc_iterate(data + at, bytes.length - at, &character);
        if (length < 0) {
            break;
        }
        at += length;
    }
    return at;
}

/* Printable Latin-1 stands for itself. The other bytes (0x00-0x20, 0x7F-0xA0 and 0xAD) take the
 * characters from U+0100 on, in order. */
int32_t lks_character_of_byte(uint8_t byte) {
    if (byte <= 0x20) {
        return 0x100 + byte;
    }
    if (byte >= 0x7F && byte <= 0xA0) {
        return 0x121 + (byte - 0x7F);
    }
    return byte == 0xAD ? 0x143 : byte;
}

int lks_byte_of_character(int32_t character) {
    if (character < 0x100) {
        return lks_character_of_byte(character) == character ? character : -1;
    }
    if (character <= 0x120) {
        return character - 0x100;
    }
    if (character <= 0x142) {
        return 0x7F + (character - 0x121);
    }
    return character == 0x143 ? 0xAD : -1;
}
