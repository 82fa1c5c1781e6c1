#include "launcher/text/tokens/vocabulary.h"

#include <string.h>
#include <xxhash.h>

#include "base/memory.h"
#include "base/numbers.h"

lks_span lks_vocabulary_name(const lks_vocabulary *vocabulary, size_t index) {
    const lks_vocabulary_entry *entry = &vocabulary->entries.items[index];
    return lks_span_between(lks_span_of(&vocabulary->names), entry->offset,
                            entry->offset + entry->length);
}

/* The slot that holds `name`, or the empty one where it belongs. */
static uint32_t *slot_of(const lks_vocabulary *vocabulary, lks_span name) {
    for (size_t probe = XXH3_64bits(name.data, name.length);; probe++) {
        uint32_t *slot = &vocabulary->slots[probe & (vocabulary->slot_count - 1)];
        if (*slot == 0) {
            return slot;
        }
        lks_span held = lks_vocabulary_name(vocabulary, *slot - 1);
        if (held.length == name.length && memcmp(held.data, name.data, name.length) == 0) {
            return slot;
        }
    }
}

static void grow_slots(lks_vocabulary *vocabulary) {
    free(vocabulary->slots);
    vocabulary->slot_count = lks_max(2 * vocabulary->slot_count, 64);
    vocabulary->slots = LKS_NEW(uint32_t, vocabulary->slot_count);
    for (size_t i = 0; i < vocabulary->entries.count; i++) {
        *slot_of(vocabulary, lks_vocabulary_name(vocabulary, i)) = i + 1;
    }
}

void lks_vocabulary_add(lks_vocabulary *vocabulary, lks_span name, int32_t id) {
    if (2 * vocabulary->entries.count >= vocabulary->slot_count) {
        grow_slots(vocabulary);
    }
    lks_vocabulary_entry entry = {
        .offset = vocabulary->names.length, .length = name.length, .id = id};
    lks_buffer_append(&vocabulary->names, name.data, name.length);
    LKS_PUSH(&vocabulary->entries, entry);
    *slot_of(vocabulary, name) = vocabulary->entries.count;
    vocabulary->id_end = lks_max(vocabulary->id_end, id + 1);
}

int32_t lks_vocabulary_find(const lks_vocabulary *vocabulary, lks_span name) {
    uint32_t slot = vocabulary->slots ? *slot_of(vocabulary, name) : 0;
    return slot ? vocabulary->entries.items[slot - 1].id : LKS_NO_TOKEN;
}

void lks_vocabulary_free(lks_vocabulary *vocabulary) {
    lks_buffer_free(&vocabulary->names);
    free(vocabulary->entries.items);
    free(vocabulary->slots);
}
