#include "weights/module_map.h"

#include <fnmatch.h>
#include <pcre2.h>
#include <string.h>

#include "base/memory.h"

#define EXPRESSION_PREFIX "re:"

struct lks_module_pattern {
    pcre2_code *expression;
    char *glob; /* in its place; for a name with a dot at each end */
    int value;
};

static bool compile(const char *text, pcre2_code **expression, lks_error *error) {
    int code;
    PCRE2_SIZE offset;
    *expression = pcre2_compile((PCRE2_SPTR)text, PCRE2_ZERO_TERMINATED, PCRE2_ANCHORED, &code,
                                &offset, NULL);
    if (*expression) {
        return true;
    }
    PCRE2_UCHAR cause[128];
    pcre2_get_error_message(code, cause, sizeof cause);
    return LKS_FAIL(error, "\"%s\" is not a regular expression: %s", text, (const char *)cause);
}

bool lks_module_map_add(lks_module_map *map, const char *pattern, int value, lks_error *error) {
    lks_module_pattern added = {.value = value};
    if (strncmp(pattern, EXPRESSION_PREFIX, strlen(EXPRESSION_PREFIX)) == 0) {
        if (!compile(pattern + strlen(EXPRESSION_PREFIX), &added.expression, error)) {
            return false;
        }
    } else if (strpbrk(pattern, "*?[")) {
        added.glob = lks_format("*%s%s.*", pattern[0] == '*' ? "" : ".", pattern);
    } else {
        map->names = map->names ? map->names : json_object();
        json_object_set_new(map->names, pattern, json_integer(value));
        return true;
    }
    LKS_PUSH(&map->patterns, added);
    return true;
}

/* `dotted` has a dot at each end. */
static int find_name(const json_t *names, const char *dotted) {
    int value = -1;
    size_t longest = 0;
    for (const char *start = dotted; start; start = strchr(start + 1, '.')) {
        for (const char *end = start; (end = strchr(end + 1, '.'));) {
            size_t length = (size_t)(end - start - 1);
            const json_t *found = json_object_getn(names, start + 1, length);
            if (found && length > longest) {
                longest = length;
                value = (int)json_integer_value(found);
            }
        }
    }
    return value;
}

static bool matches(const pcre2_code *expression, const char *module) {
    pcre2_match_data *data = pcre2_match_data_create(1, NULL);
    int result = pcre2_match(expression, (PCRE2_SPTR)module, strlen(module), 0, 0, data, NULL);
    pcre2_match_data_free(data);
    return result >= 0;
}

int lks_module_map_find(const lks_module_map *map, const char *module) {
    char *dotted = lks_format(".%s.", module);
    int value = find_name(map->names, dotted);
    for (size_t i = 0; value < 0 && i < map->patterns.count; i++) {
        const lks_module_pattern *pattern = &map->patterns.items[i];
        if (pattern->glob ? fnmatch(pattern->glob, dotted, 0) == 0
                          : matches(pattern->expression, module)) {
            value = pattern->value;
        }
    }
    free(dotted);
    return value;
}

void lks_module_map_free(lks_module_map *map) {
    for (size_t i = 0; i < map->patterns.count; i++) {
        pcre2_code_free(map->patterns.items[i].expression);
        free(map->patterns.items[i].glob);
    }
    free(map->patterns.items);
    json_decref(map->names);
    *map = (lks_module_map){0};
}
