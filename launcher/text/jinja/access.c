/* The attributes, items and slices of operators.h. */
#include "base/numbers.h"
#include "launcher/text/jinja/builtins.h"
#include "launcher/text/jinja/interpreter.h"
#include "launcher/text/jinja/operators.h"
#include "launcher/text/jinja/print.h"
#include "launcher/text/jinja/text.h"

/* The attribute `name` as Python sees it, if there is one. */
static bool find_attribute(lks_jinja_state *state, lks_jinja_value subject, lks_jinja_value name,
                           lks_jinja_value *attribute) {
    const lks_jinja_builtin *method = lks_jinja_find_method(subject.kind, name);
    if (method && !method->run) {
        *attribute = lks_jinja_undefined(name);
        attribute->reason = "would change its object, which templates may not do";
    } else if (method) {
        *attribute = lks_jinja_bound(state, method, subject);
    } else if (subject.kind == LKS_JINJA_LOOP) {
        *attribute = lks_jinja_loop_attribute(state, subject.loop, name);
    }
    return method || subject.kind == LKS_JINJA_LOOP;
}

static bool find_item(lks_jinja_state *state, lks_jinja_value subject, lks_jinja_value key,
                      lks_jinja_value *item) {
    if (subject.kind == LKS_JINJA_UNDEFINED) {
        lks_jinja_refuse(state, "look into", subject);
    }
    if (subject.kind == LKS_JINJA_DICT || subject.kind == LKS_JINJA_NAMESPACE) {
        const lks_jinja_value *found = lks_jinja_find(state, subject.dict, key);
        if (found) {
            *item = *found;
        }
        return found != NULL;
    }
    bool is_string = subject.kind == LKS_JINJA_STRING;
    if (!lks_jinja_is_whole(key) || !(is_string || lks_jinja_has_items(subject)) ||
        subject.kind == LKS_JINJA_VIEW) {
        return false;
    }
    int64_t length = lks_jinja_length(state, subject);
    int64_t index = key.integer < 0 ? key.integer + length : key.integer;
    if (index < 0 || index >= length) {
        return false;
    }
    if (is_string) {
        size_t offset = lks_jinja_offset(state, subject, index);
        *item = lks_jinja_substring(subject, offset, lks_jinja_after(subject, offset));
    } else {
        *item = lks_jinja_at(subject, index);
    }
    return true;
}

lks_jinja_value lks_jinja_attribute(lks_jinja_state *state, lks_jinja_value subject,
                                    lks_jinja_value name) {
    lks_jinja_value found;
    bool exists =
        find_attribute(state, subject, name, &found) || find_item(state, subject, name, &found);
    return exists ? found : lks_jinja_undefined(name);
}

lks_jinja_value lks_jinja_item(lks_jinja_state *state, lks_jinja_value subject,
                               lks_jinja_value key) {
    lks_jinja_value found;
    bool exists =
        find_item(state, subject, key, &found) || find_attribute(state, subject, key, &found);
    return exists ? found : lks_jinja_undefined(key);
}

/* Going backwards, the bounds run from length - 1 down to -1. */
static int64_t resolve_bound(lks_jinja_state *state, lks_jinja_value bound, int64_t length,
                             bool backwards, int64_t absent) {
    if (bound.kind == LKS_JINJA_NONE) {
        return absent;
    }
    int64_t index = lks_jinja_need_integer(state, bound);
    return lks_min(lks_max(index < 0 ? index + length : index, -backwards), length - backwards);
}

lks_jinja_value lks_jinja_slice(lks_jinja_state *state, lks_jinja_value subject,
                                lks_jinja_value start, lks_jinja_value stop, lks_jinja_value step) {
    bool is_string = subject.kind == LKS_JINJA_STRING;
    if (!is_string && !lks_jinja_has_items(subject)) {
        lks_jinja_refuse(state, "slice", subject);
    }
    int64_t length = lks_jinja_length(state, subject);
    int64_t stride = step.kind == LKS_JINJA_NONE ? 1 : lks_jinja_need_integer(state, step);
    if (stride == 0) {
        lks_jinja_fail(state, "the step of a slice cannot be zero");
    }
    stride = lks_min(lks_max(stride, -length - 1), length + 1); /* so that sums cannot overflow */
    bool backwards = stride < 0;
    int64_t first = resolve_bound(state, start, length, backwards, backwards ? length - 1 : 0);
    int64_t end = resolve_bound(state, stop, length, backwards, backwards ? -1 : length);
    if (stride == 1 && is_string) {
        return lks_jinja_substring(subject, lks_jinja_offset(state, subject, first),
                                   lks_jinja_offset(state, subject, lks_max(first, end)));
    }
    if (stride == 1 && first < end && subject.kind != LKS_JINJA_RANGE) {
        subject.items += first;
        subject.length = end - first;
        return subject;
    }
    lks_jinja_value items = lks_jinja_iterate(state, subject);
    lks_jinja_builder chosen = {0};
    for (int64_t i = first; backwards ? i > end : i < end; i += stride) {
        lks_jinja_push(state, &chosen, lks_jinja_at(items, i));
    }
    lks_jinja_value result = lks_jinja_finish(
        chosen, subject.kind == LKS_JINJA_TUPLE ? LKS_JINJA_TUPLE : LKS_JINJA_LIST);
    return is_string ? lks_jinja_join(state, result, lks_jinja_literal("")) : result;
}
