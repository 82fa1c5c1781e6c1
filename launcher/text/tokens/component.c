#include "launcher/text/tokens/component.h"

#include <string.h>

lks_span lks_span_of_json(const json_t *value) {
    return (lks_span){json_is_string(value) ? json_string_value(value) : "",
                      json_string_length(value)};
}

const char *lks_component_text(const json_t *component, const char *key) {
    return lks_span_of_json(json_object_get(component, key)).data;
}

bool lks_component_flag(const json_t *component, const char *key, bool otherwise) {
    const json_t *value = json_object_get(component, key);
    return json_is_boolean(value) ? json_is_true(value) : otherwise;
}

bool lks_component_is(const json_t *component, const char *type) {
    return strcmp(lks_component_text(component, "type"), type) == 0;
}

bool lks_component_refuse(const json_t *component, const char *supported, lks_error *error) {
    return LKS_FAIL(error, "the type \"%s\" is not supported; lockstep has %s",
                    lks_component_text(component, "type"), supported);
}

bool lks_components_read(const json_t *component, const char *members, lks_component_reader *read,
                         void *target, lks_error *error) {
    if (!component || json_is_null(component)) {
        return true;
    }
    if (!lks_component_is(component, "Sequence")) {
        return read(target, component, error);
    }
    const json_t *list = json_object_get(component, members);
    if (!json_is_array(list)) {
        return LKS_FAIL(error, "a Sequence has no list \"%s\"", members);
    }
    for (size_t i = 0; i < json_array_size(list); i++) {
        if (!lks_components_read(json_array_get(list, i), members, read, target, error)) {
            return false;
        }
    }
    return true;
}

lks_prepend_scheme lks_component_prepend_scheme(const json_t *metaspace) {
    const char *scheme = lks_component_text(metaspace, "prepend_scheme");
    if (strcmp(scheme, "never") == 0 || !lks_component_flag(metaspace, "add_prefix_space", true)) {
        return LKS_PREPEND_NEVER;
    }
    return strcmp(scheme, "first") == 0 ? LKS_PREPEND_FIRST : LKS_PREPEND_ALWAYS;
}
