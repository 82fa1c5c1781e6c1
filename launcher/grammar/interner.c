#include "launcher/grammar/interner.h"

#include <string.h>
#include <xxhash.h>

#include "base/memory.h"

static void grow_table(lks_interner *interner) {
    free(interner->table);
    interner->table_size = interner->table_size ? 4 * interner->table_size : 64;
    interner->table = LKS_NEW(int32_t, interner->table_size);
    for (size_t number = 0; number < interner->keys.count; number++) {
        size_t place = interner->keys.items[number].hash;
        while (interner->table[place &= interner->table_size - 1]) {
            place++;
        }
        interner->table[place] = (int32_t)number + 1;
    }
}

int32_t lks_intern(lks_interner *interner, const void *key, size_t bytes) {
    if (2 * interner->keys.count >= interner->table_size) {
        grow_table(interner);
    }
    key = bytes ? key : "";
    uint64_t hash = XXH3_64bits(key, bytes);
    size_t place = hash;
    for (; interner->table[place &= interner->table_size - 1]; place++) {
        const lks_interned *known = &interner->keys.items[interner->table[place] - 1];
        if (known->hash == hash && known->bytes == bytes &&
            memcmp(interner->store.items + known->start, key, bytes) == 0) {
            return interner->table[place] - 1;
        }
    }
    size_t start = interner->store.count;
    interner->store.count += bytes / sizeof(uint64_t) + 1;
    LKS_RESERVE(&interner->store, interner->store.count);
    memcpy(interner->store.items + start, key, bytes);
    LKS_PUSH(&interner->keys, (lks_interned){.start = start, .bytes = bytes, .hash = hash});
    interner->table[place] = (int32_t)interner->keys.count;
    return interner->table[place] - 1;
}

const void *lks_interner_key(const lks_interner *interner, int32_t number, size_t *bytes) {
    if (bytes) {
        *bytes = interner->keys.items[number].bytes;
    }
    return interner->store.items + interner->keys.items[number].start;
}

size_t lks_interner_bytes(const lks_interner *interner) {
    return interner->store.count * sizeof(uint64_t) + interner->keys.count * sizeof(lks_interned) +
           interner->table_size * sizeof(int32_t);
}

void lks_interner_free(lks_interner *interner) {
    free(interner->store.items);
    free(interner->keys.items);
    free(interner->table);
    *interner = (lks_interner){0};
}
