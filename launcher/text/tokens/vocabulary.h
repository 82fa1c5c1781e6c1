/* Tokens' names and ids, both ways. A zeroed vocabulary is empty and ready. */
#pragma once

#include "base/array.h"
#include "launcher/text/tokenizer.h"
#include "launcher/text/tokens/characters.h"

enum {
    LKS_TOKEN_ID_LIMIT = 1 << 22
};

typedef struct {
    size_t offset;
    uint32_t length;
    int32_t id;
} lks_vocabulary_entry;

typedef struct {
    lks_buffer names;
    LKS_ARRAY(lks_vocabulary_entry) entries; /* in the order of adding */
    uint32_t *slots;                         /* a hash table of indexes into `entries`, plus one */
    size_t slot_count;
    int32_t id_end; /* one more than the highest id */
} lks_vocabulary;

/* `name` must be new. */
void lks_vocabulary_add(lks_vocabulary *vocabulary, lks_span name, int32_t id);

/* The id, or LKS_NO_TOKEN. */
int32_t lks_vocabulary_find(const lks_vocabulary *vocabulary, lks_span name);

/* The name of entries.items[index]. */
lks_span lks_vocabulary_name(const lks_vocabulary *vocabulary, size_t index);

void lks_vocabulary_free(lks_vocabulary *vocabulary);
