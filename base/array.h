/* Growable arrays. A zeroed array is empty and ready; free(array.items) releases it.
 * The macros take a pointer to the array and may evaluate it more than once. */
#pragma once

#include <stddef.h>
#include <stdint.h>

#define LKS_ARRAY(type)                                                                            \
    struct {                                                                                       \
        type *items; /* NOLINT(bugprone-macro-parentheses): a type takes none */                   \
        size_t count, capacity;                                                                    \
    }

typedef LKS_ARRAY(int32_t) lks_tokens;

/* Returns `items` with room for `wanted` elements, at least doubling when it must grow. */
__attribute__((returns_nonnull)) void *lks_array_grow(void *items, size_t *capacity, size_t wanted,
                                                      size_t element_bytes);

/* Copies `added` elements to the end. */
void *lks_array_append(void *items, size_t *count, size_t *capacity, const void *source,
                       size_t added, size_t element_bytes);

#define LKS_ITEM_BYTES(array) sizeof(__typeof__(*(array)->items))

#define LKS_RESERVE(array, wanted)                                                                 \
    ((array)->items =                                                                              \
         lks_array_grow((array)->items, &(array)->capacity, (wanted), LKS_ITEM_BYTES(array)))

/* Variadic only so that the value may be a compound literal. It must not read `array`. */
#define LKS_PUSH(array, ...)                                                                       \
    (LKS_RESERVE(array, (array)->count + 1), (array)->items[(array)->count++] = (__VA_ARGS__))

#define LKS_APPEND(array, source, added)                                                           \
    ((array)->items = lks_array_append((array)->items, &(array)->count, &(array)->capacity,        \
                                       (source), (added), LKS_ITEM_BYTES(array)))

/* The number of elements in a C array. */
#define LKS_LENGTH(fixed) (sizeof(fixed) / sizeof((fixed)[0]))
