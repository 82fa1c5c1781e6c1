#include "base/array.h"

#include <string.h>

#include "base/memory.h"

void *lks_array_grow(void *items, size_t *capacity, size_t wanted, size_t element_bytes) {
    if (items && wanted <= *capacity) {
        return items;
    }
    size_t doubled = *capacity < 4 ? 8 : 2 * *capacity;
    *capacity = wanted > doubled ? wanted : doubled;
    return lks_reallocate(items, *capacity, element_bytes);
}

void *lks_array_append(void *items, size_t *count, size_t *capacity, const void *source,
                       size_t added, size_t element_bytes) {
    if (added == 0) {
        return items;
    }
    char *grown = lks_array_grow(items, capacity, *count + added, element_bytes);
    memcpy(grown + *count * element_bytes, source, added * element_bytes);
    *count += added;
    return grown;
}
