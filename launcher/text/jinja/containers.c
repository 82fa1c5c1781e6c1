/* The lists and dicts of value.h. */
#include <string.h>
#include <xxhash.h>

#include "launcher/text/jinja/text.h"
#include "launcher/text/jinja/value.h"

enum {
    SMALL_DICT_PAIRS = 8, /* up to here, a scan is as fast as a hash */
};

/* Values that share a buffer see only their own part of it. So the one that ends where the used
 * part ends can be extended in place without changing any other, and likewise at the front. */
struct lks_jinja_room {
    char *first, *end;    /* the used part */
    size_t before, after; /* free bytes */
};

static void *enlarge(lks_jinja_state *state, const lks_jinja_value *items, size_t count,
                     size_t capacity) {
    lks_jinja_value *larger = LKS_JINJA_NEW(state, lks_jinja_value, capacity);
    return items ? memcpy(larger, items, count * sizeof *items) : larger;
}

void lks_jinja_push(lks_jinja_state *state, lks_jinja_builder *builder, lks_jinja_value item) {
    if (builder->count == builder->capacity) {
        builder->capacity = builder->capacity ? 2 * builder->capacity : 2;
        builder->items = enlarge(state, builder->items, builder->count, builder->capacity);
    }
    builder->items[builder->count++] = item;
}

lks_jinja_value lks_jinja_finish(lks_jinja_builder builder, lks_jinja_kind kind) {
    return (lks_jinja_value){.kind = kind, .items = builder.items, .length = builder.count};
}

lks_jinja_value lks_jinja_generator(lks_jinja_state *state, lks_jinja_value items) {
    lks_jinja_value *remaining = LKS_JINJA_NEW(state, lks_jinja_value, 1);
    *remaining = items;
    return (lks_jinja_value){.kind = LKS_JINJA_GENERATOR, .remaining = remaining};
}

lks_jinja_value lks_jinja_iterate(lks_jinja_state *state, lks_jinja_value value) {
    lks_jinja_builder list = {0};
    if (lks_jinja_has_items(value)) {
        return value;
    }
    if (value.kind == LKS_JINJA_DICT) {
        return lks_jinja_view(state, value.dict, LKS_JINJA_KEYS);
    }
    if (value.kind == LKS_JINJA_GENERATOR) {
        lks_jinja_value items = *value.remaining;
        value.remaining->length = 0;
        return items;
    }
    if (value.kind == LKS_JINJA_STRING) {
        for (size_t at = 0; at < value.length; at = lks_jinja_after(value, at)) {
            lks_jinja_push(state, &list,
                           lks_jinja_substring(value, at, lks_jinja_after(value, at)));
        }
    } else if (value.kind != LKS_JINJA_UNDEFINED) {
        lks_jinja_refuse(state, "loop over", value);
    }
    return lks_jinja_finish(list, LKS_JINJA_LIST);
}

/* Copies `bytes` bytes to a new buffer that has `spare` free bytes at each end. */
static struct lks_jinja_room *new_room(lks_jinja_state *state, const char *source, size_t bytes,
                                       size_t spare) {
    struct lks_jinja_room *room = LKS_JINJA_NEW(state, struct lks_jinja_room, 1);
    char *first = LKS_JINJA_NEW(state, char, bytes + 2 * spare) + spare;
    memcpy(first, source, bytes);
    *room = (struct lks_jinja_room){
        .first = first, .end = first + bytes, .before = spare, .after = spare};
    return room;
}

lks_jinja_value lks_jinja_concatenate(lks_jinja_state *state, lks_jinja_value left,
                                      lks_jinja_value right) {
    if (left.length == 0 || right.length == 0) {
        return left.length ? left : right;
    }
    lks_jinja_value sum = {.kind = left.kind,
                           .length = left.length + right.length,
                           .characters = left.characters + right.characters};
    if (sum.kind == LKS_JINJA_STRING) {
        lks_jinja_check_text(state, sum.length);
    }
    size_t unit = sum.kind == LKS_JINJA_STRING ? 1 : sizeof(lks_jinja_value);
    size_t left_bytes = left.length * unit, right_bytes = right.length * unit;
    size_t spare = sum.length / 2 * unit;
    if (left.length >= right.length) {
        sum.room = left.room;
        if (!sum.room || sum.room->end != left.bytes + left_bytes ||
            sum.room->after < right_bytes) {
            sum.room = new_room(state, left.bytes, left_bytes, spare);
        }
        lks_jinja_spend_bytes(state, right_bytes);
        sum.bytes = sum.room->end - left_bytes;
        sum.room->end = mempcpy(sum.room->end, right.bytes, right_bytes);
        sum.room->after -= right_bytes;
    } else {
        sum.room = right.room;
        if (!sum.room || sum.room->first != right.bytes || sum.room->before < left_bytes) {
            sum.room = new_room(state, right.bytes, right_bytes, spare);
        }
        lks_jinja_spend_bytes(state, left_bytes);
        sum.room->first -= left_bytes;
        sum.room->before -= left_bytes;
        sum.bytes = memcpy(sum.room->first, left.bytes, left_bytes);
    }
    return sum;
}

lks_jinja_value lks_jinja_new_dict(lks_jinja_state *state) {
    return (lks_jinja_value){.kind = LKS_JINJA_DICT,
                             .dict = LKS_JINJA_NEW(state, lks_jinja_dict, 1)};
}

static uint64_t hash(lks_jinja_state *state, lks_jinja_value key) {
    if (key.kind == LKS_JINJA_STRING) {
        lks_jinja_spend_bytes(state, key.length);
        return XXH3_64bits(key.bytes, key.length);
    }
    /* Equal numbers must agree, whatever their type. Adding zero turns -0.0 into 0.0. */
    double number = lks_jinja_is_number(key) ? lks_jinja_need_number(state, key) + 0.0 : 0.0;
    return XXH3_64bits(&number, sizeof number);
}

/* The slot that holds `key`, or the empty one where it belongs. */
static uint32_t *find_slot(lks_jinja_state *state, const lks_jinja_dict *dict,
                           lks_jinja_value key) {
    for (uint64_t probe = hash(state, key);; probe++) {
        uint32_t *slot = &dict->slots[probe & (2 * dict->capacity - 1)];
        if (!*slot || lks_jinja_equal(state, dict->pairs[2 * (*slot - 1)], key)) {
            return slot;
        }
    }
}

lks_jinja_value *lks_jinja_find(lks_jinja_state *state, const lks_jinja_dict *dict,
                                lks_jinja_value key) {
    if (dict->slots) {
        uint32_t slot = *find_slot(state, dict, key);
        return slot ? &dict->pairs[2 * slot - 1] : NULL;
    }
    if (key.kind == LKS_JINJA_STRING) {
        lks_jinja_spend_bytes(state, key.length);
    }
    for (size_t i = 0; i < dict->count; i++) {
        lks_jinja_value other = dict->pairs[2 * i];
        if (key.kind == LKS_JINJA_STRING ? lks_jinja_same_text(other, key)
                                         : lks_jinja_equal(state, other, key)) {
            return &dict->pairs[2 * i + 1];
        }
    }
    return NULL;
}

static void grow_dict(lks_jinja_state *state, lks_jinja_dict *dict) {
    dict->capacity = dict->capacity ? 2 * dict->capacity : 2;
    dict->pairs = enlarge(state, dict->pairs, 2 * dict->count, 2 * dict->capacity);
    if (dict->capacity > SMALL_DICT_PAIRS) {
        dict->slots = LKS_JINJA_NEW(state, uint32_t, 2 * dict->capacity);
        for (size_t i = 0; i < dict->count; i++) {
            *find_slot(state, dict, dict->pairs[2 * i]) = i + 1;
        }
    }
}

void lks_jinja_put(lks_jinja_state *state, lks_jinja_dict *dict, lks_jinja_value key,
                   lks_jinja_value value) {
    lks_jinja_value *known = lks_jinja_find(state, dict, key);
    if (known) {
        *known = value;
        return;
    }
    if (!dict->pairs || dict->count == dict->capacity) {
        grow_dict(state, dict);
    }
    dict->pairs[2 * dict->count] = key;
    dict->pairs[2 * dict->count + 1] = value;
    dict->count++;
    if (dict->slots) {
        *find_slot(state, dict, key) = dict->count;
    }
}

lks_jinja_value lks_jinja_view(lks_jinja_state *state, const lks_jinja_dict *dict,
                               lks_jinja_dict_part part) {
    lks_jinja_value *items = LKS_JINJA_NEW(state, lks_jinja_value, dict->count);
    for (size_t i = 0; i < dict->count; i++) {
        const lks_jinja_value *pair = &dict->pairs[2 * i];
        items[i] = part == LKS_JINJA_PAIRS
                       ? (lks_jinja_value){.kind = LKS_JINJA_TUPLE, .items = pair, .length = 2}
                       : pair[part];
    }
    return (lks_jinja_value){.kind = LKS_JINJA_VIEW, .items = items, .length = dict->count};
}
