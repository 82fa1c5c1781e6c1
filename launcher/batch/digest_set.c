#include "launcher/batch/digest_set.h"

#include <endian.h>
#include <xxhash.h>

#include "base/memory.h"

lks_digest lks_digest_of(const void *bytes, size_t length) {
    XXH128_hash_t hash = XXH3_128bits(bytes, length);
    return (lks_digest){.low = hash.low64, .high = hash.high64};
}

lks_digest lks_digest_extend(lks_digest before, const void *bytes, size_t length) {
    lks_digest after = lks_digest_of(bytes, length);
    uint64_t both[] = {htole64(before.low), htole64(before.high), htole64(after.low),
                       htole64(after.high)};
    return lks_digest_of(both, sizeof both);
}

/* The slot that holds `digest`, or the empty one that would. */
static size_t *slot_of(const lks_digest_set *set, lks_digest digest) {
    for (size_t at = digest.low;; at++) {
        size_t *slot = &set->slots[at & (set->slot_count - 1)];
        const lks_digest *member = *slot ? &set->members.items[*slot - 1] : NULL;
        if (!member || (member->low == digest.low && member->high == digest.high)) {
            return slot;
        }
    }
}

int64_t lks_digest_set_find(const lks_digest_set *set, lks_digest digest) {
    return set->slot_count ? (int64_t)*slot_of(set, digest) - 1 : -1;
}

void lks_digest_set_add(lks_digest_set *set, lks_digest digest) {
    LKS_PUSH(&set->members, digest);
    size_t first = set->members.count - 1;
    if (set->members.count > set->slot_count / 4 * 3) {
        free(set->slots);
        set->slot_count = set->slot_count ? 2 * set->slot_count : 64;
        set->slots = LKS_NEW(size_t, set->slot_count);
        first = 0;
    }
    for (size_t i = first; i < set->members.count; i++) {
        *slot_of(set, set->members.items[i]) = i + 1;
    }
}

void lks_digest_set_free(lks_digest_set *set) {
    free(set->members.items);
    free(set->slots);
    *set = (lks_digest_set){0};
}
