#include "base/arena.h"

#include <stdlib.h>

#include "base/log.h"
#include "base/numbers.h"

void *lks_arena_take(lks_arena *arena, size_t bytes) {
    size_t offset = arena->used;
    arena->used += lks_round_up((int64_t)bytes, LKS_ARENA_ALIGNMENT);
    if (arena->used > arena->peak) {
        arena->peak = arena->used;
    }
    if (!arena->base) {
        /* Not NULL, so that counted code takes the same branches as real code. */
        return (void *)(LKS_ARENA_ALIGNMENT + offset); /* NOLINT(performance-no-int-to-ptr) */
    }
    if (arena->used > arena->capacity) {
        lks_log("internal error: %zu bytes taken from an arena of %zu", arena->used,
                arena->capacity);
        abort();
    }
    return arena->base + offset;
}
