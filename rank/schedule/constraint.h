/* What the engine knows of a grammar: something that says, from a sequence's output, which tokens
 * may come next. All calls come from the thread that drives the engine. */
#pragma once

#include "base/array.h"

typedef struct {
    const uint32_t *bits; /* as in kernels/sampling.h; valid until the next call on any cursor */
    int words;
    uint64_t name; /* a hash of the bits */
} lks_mask;

typedef struct lks_cursor lks_cursor;

/* Without `self` it is no constraint. That is not used once the generation has finished. */
typedef struct {
    const void *self;
    lks_cursor *(*open)(const void *self);
    lks_mask (*next)(lks_cursor *cursor, const lks_tokens *output); /* which only ever grows */
    void (*close)(lks_cursor *cursor);
} lks_constraint;
