#include "launcher/grammar/keywords.h"

#include <math.h>
#include <string.h>

#include "base/array.h"
#include "base/nearest.h"

int lks_type_of(const json_t *value) {
    if (json_is_number(value)) {
        double number = json_number_value(value);
        return number == floor(number) ? LKS_TYPE_INTEGER : LKS_TYPE_FRACTION;
    }
    return json_is_string(value)   ? LKS_TYPE_STRING
           : json_is_array(value)  ? LKS_TYPE_ARRAY
           : json_is_object(value) ? LKS_TYPE_OBJECT
           : json_is_null(value)   ? LKS_TYPE_NULL
                                   : LKS_TYPE_BOOLEAN;
}

static int type_named(const json_t *name) {
    static const struct {
        const char *name;
        int type;
    } types[] = {
        {"null", LKS_TYPE_NULL},     {"boolean", LKS_TYPE_BOOLEAN}, {"integer", LKS_TYPE_INTEGER},
        {"number", LKS_TYPE_NUMBER}, {"string", LKS_TYPE_STRING},   {"array", LKS_TYPE_ARRAY},
        {"object", LKS_TYPE_OBJECT},
    };
    for (size_t i = 0; json_is_string(name) && i < LKS_LENGTH(types); i++) {
        if (strcmp(types[i].name, json_string_value(name)) == 0) {
            return types[i].type;
        }
    }
    return 0;
}

int lks_types_named(const json_t *type) {
    int types = type_named(type);
    for (size_t i = 0; i < json_array_size(type); i++) {
        int one = type_named(json_array_get(type, i));
        if (!one) {
            return 0;
        }
        types |= one;
    }
    return types;
}

typedef enum {
    ANYTHING,
    TYPES,
    LIST,
    NAMES,
    MAP,
    SCHEMA,
    SCHEMA_OR_LIST,
    TEXT,
    FLAG,
    COUNT,
    NUMBER,
    NUMBER_OR_FLAG,
    POSITIVE,
} value_form;

static const char *const FORM_NAMES[] = {
    [TYPES] = "null, boolean, integer, number, string, array or object, or a list of those",
    [LIST] = "a list",
    [NAMES] = "a list of strings",
    [MAP] = "an object",
    [SCHEMA] = "a schema",
    [SCHEMA_OR_LIST] = "a schema",
    [TEXT] = "a string",
    [FLAG] = "true or false",
    [COUNT] = "a whole number that is not negative",
    [NUMBER] = "a number",
    [NUMBER_OR_FLAG] = "a number",
    [POSITIVE] = "a number above 0",
};

static bool has_form(const json_t *value, value_form form) {
    bool schema = json_is_object(value) || json_is_boolean(value);
    bool names = json_is_array(value);
    for (size_t i = 0; form == NAMES && i < json_array_size(value); i++) {
        names = names && json_is_string(json_array_get(value, i));
    }
    const bool has[] = {
        [ANYTHING] = true,
        [TYPES] = form == TYPES && lks_types_named(value),
        [LIST] = json_is_array(value),
        [NAMES] = names,
        [MAP] = json_is_object(value),
        [SCHEMA] = schema,
        [SCHEMA_OR_LIST] = schema || json_is_array(value),
        [TEXT] = json_is_string(value),
        [FLAG] = json_is_boolean(value),
        [COUNT] = lks_type_of(value) == LKS_TYPE_INTEGER && json_number_value(value) >= 0,
        [NUMBER] = json_is_number(value),
        [NUMBER_OR_FLAG] = json_is_number(value) || json_is_boolean(value),
        [POSITIVE] = json_number_value(value) > 0,
    };
    return has[form];
}

static const struct {
    const char *name;
    value_form form;
    int about;
} ENFORCED[] = {
    {"$ref", TEXT, 0},
    {"allOf", LIST, 0},
    {"anyOf", LIST, 0},
    {"oneOf", LIST, 0},
    {"type", TYPES, 0},
    {"enum", LIST, 0},
    {"const", ANYTHING, 0},
    {"minimum", NUMBER, LKS_TYPE_NUMBER},
    {"maximum", NUMBER, LKS_TYPE_NUMBER},
    {"exclusiveMinimum", NUMBER_OR_FLAG, LKS_TYPE_NUMBER},
    {"exclusiveMaximum", NUMBER_OR_FLAG, LKS_TYPE_NUMBER},
    {"multipleOf", POSITIVE, LKS_TYPE_NUMBER},
    {"minLength", COUNT, LKS_TYPE_STRING},
    {"maxLength", COUNT, LKS_TYPE_STRING},
    {"pattern", TEXT, LKS_TYPE_STRING},
    {"format", TEXT, LKS_TYPE_STRING},
    {"items", SCHEMA_OR_LIST, LKS_TYPE_ARRAY},
    {"prefixItems", LIST, LKS_TYPE_ARRAY},
    {"additionalItems", SCHEMA, LKS_TYPE_ARRAY},
    {"minItems", COUNT, LKS_TYPE_ARRAY},
    {"maxItems", COUNT, LKS_TYPE_ARRAY},
    {"uniqueItems", FLAG, LKS_TYPE_ARRAY},
    {"properties", MAP, LKS_TYPE_OBJECT},
    {"required", NAMES, LKS_TYPE_OBJECT},
    {"additionalProperties", SCHEMA, LKS_TYPE_OBJECT},
    {"patternProperties", MAP, LKS_TYPE_OBJECT},
    {"propertyNames", SCHEMA, LKS_TYPE_OBJECT},
    {"minProperties", COUNT, LKS_TYPE_OBJECT},
    {"maxProperties", COUNT, LKS_TYPE_OBJECT},
};

static const char *const ANNOTATIONS[] = {
    "$schema",          "$id",           "id",         "$comment",         "$defs",
    "definitions",      "$anchor",       "title",      "description",      "default",
    "examples",         "example",       "deprecated", "readOnly",         "writeOnly",
    "discriminator",    "nullable",      "name",       "strict",           "contentEncoding",
    "contentMediaType", "contentSchema", "enumNames",  "propertyOrdering",
};

static const char *const REFUSED[] = {
    "not",           "if",
    "then",          "else",
    "contains",      "minContains",
    "maxContains",   "dependentRequired",
    "dependencies",  "dependentSchemas",
    "$dynamicRef",   "unevaluatedItems",
    "$recursiveRef", "unevaluatedProperties",
};

static bool is_among(const char *name, const char *const *names, size_t count) {
    while (count > 0 && strcmp(names[count - 1], name) != 0) {
        count--;
    }
    return count > 0;
}

static bool refuse_keyword(lks_effort *effort, const char *name) {
    if (is_among(name, REFUSED, LKS_LENGTH(REFUSED))) {
        return LKS_GIVE_UP(effort, "unsupported", "the keyword `%s` cannot be enforced", name);
    }
    lks_nearest nearest = {.typed = name};
    for (size_t i = 0; i < LKS_LENGTH(ENFORCED); i++) {
        lks_nearest_offer(&nearest, ENFORCED[i].name);
    }
    if (nearest.best) {
        return LKS_GIVE_UP(effort, "invalid_value", "`%.80s` is not a keyword; did you mean `%s`?",
                           name, nearest.best);
    }
    return LKS_GIVE_UP(effort, "invalid_value",
                       "`%.80s` is not a keyword; remove it, or start its name with `x-`", name);
}

static void check_keyword(lks_effort *effort, const char *name, const json_t *value,
                          lks_keywords *found) {
    for (size_t i = 0; i < LKS_LENGTH(ENFORCED); i++) {
        if (strcmp(ENFORCED[i].name, name) != 0) {
            continue;
        }
        if (!has_form(value, ENFORCED[i].form)) {
            LKS_GIVE_UP(effort, "invalid_value", "`%s` must be %s", name,
                        FORM_NAMES[ENFORCED[i].form]);
        }
        found->asserts |= strcmp(name, "$ref") != 0 && strcmp(name, "allOf") != 0;
        found->about |= ENFORCED[i].about;
        return;
    }
    if (strncmp(name, "x-", 2) != 0 && !is_among(name, ANNOTATIONS, LKS_LENGTH(ANNOTATIONS))) {
        refuse_keyword(effort, name);
    }
}

lks_keywords lks_keywords_check(lks_effort *effort, const json_t *schema) {
    lks_keywords found = {.asserts = json_is_false(schema)};
    if (!has_form(schema, SCHEMA)) {
        LKS_GIVE_UP(effort, "invalid_value", "a schema must be an object, true or false");
    }
    const char *name;
    json_t *value;
    json_object_foreach((json_t *)schema, name, value) {
        if (lks_spend(effort, 2 + (int64_t)json_array_size(value))) {
            check_keyword(effort, name, value, &found);
        }
    }
    return found;
}
