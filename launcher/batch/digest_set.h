/* A set of 128-bit digests that numbers its members 0, 1, 2... as they come, so that an array
 * beside it can hold a value for each. A member takes 27 to 38 bytes. A zeroed set is empty. */
#pragma once

#include <stdbool.h>

#include "base/array.h"

typedef struct {
    uint64_t low, high;
} lks_digest;

lks_digest lks_digest_of(const void *bytes, size_t length);

/* The digest of `before` and then the bytes. */
lks_digest lks_digest_extend(lks_digest before, const void *bytes, size_t length);

typedef struct {
    LKS_ARRAY(lks_digest) members;
    size_t *slots; /* a member's number plus one, or 0 */
    size_t slot_count;
} lks_digest_set;

/* The member's number, or -1. */
int64_t lks_digest_set_find(const lks_digest_set *set, lks_digest digest);

/* Adds a digest that is not a member yet. */
void lks_digest_set_add(lks_digest_set *set, lks_digest digest);

void lks_digest_set_free(lks_digest_set *set);
