/* Numbers runs of bytes, from 0, in the order that they are first seen. A zeroed interner is ready.
 */
#pragma once

#include "base/array.h"

typedef struct {
    size_t start, bytes;
    uint64_t hash;
} lks_interned;

typedef struct {
    LKS_ARRAY(uint64_t) store;
    LKS_ARRAY(lks_interned) keys;
    int32_t *table; /* a key's number plus 1, or 0 */
    size_t table_size;
} lks_interner;

/* The key's number, which is the count before the call if the key is new. It must not be one that
 * lks_interner_key gave. */
int32_t lks_intern(lks_interner *interner, const void *key, size_t bytes);

/* Aligned to 8 bytes, and valid until something is added. `bytes` may be NULL. */
const void *lks_interner_key(const lks_interner *interner, int32_t number, size_t *bytes);

size_t lks_interner_bytes(const lks_interner *interner);

/* Leaves it zeroed. */
void lks_interner_free(lks_interner *interner);
