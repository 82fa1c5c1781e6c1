/* A bump allocator over memory that it never touches, so the memory may be a device's.
 *
 * A zeroed arena only counts: run the code that takes from it once, read `peak`, allocate that
 * much, and run the same code again over the real arena. To release everything taken since some
 * point, save `used` there and assign it back. */
#pragma once

#include <stddef.h>

enum {
    LKS_ARENA_ALIGNMENT = 256
};

typedef struct {
    char *base; /* NULL while counting */
    size_t capacity, used, peak;
} lks_arena;

/* While counting, the result is an address that must not be read or written. Overrunning a real
 * arena is a bug, and aborts. */
void *lks_arena_take(lks_arena *arena, size_t bytes);

#define LKS_TAKE(arena, type, count)                                                               \
    ((type *)lks_arena_take((arena), sizeof(type) * (size_t)(count)))
