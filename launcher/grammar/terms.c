#include "launcher/grammar/terms.h"

#include <ctype.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/numbers.h"
#include "launcher/grammar/json_strings.h"
#include "launcher/grammar/regex.h"

enum {
    DEEPEST_INCLUSION = 64,
    DEEPEST_DISCRIMINATOR = 2,
};

void lks_document_blame(lks_document *document, const json_t *schema) {
    if (document->effort->code && !document->culprit) {
        document->culprit = schema;
    }
}

/* Reads one step of a JSON pointer in a URI's fragment, and returns what follows it. */
static const char *read_step(const char *at, lks_buffer *step) {
    lks_buffer_truncate(step, 0);
    lks_buffer_append_string(step, "");
    for (; *at && *at != '/'; at++) {
        char byte = *at;
        if (byte == '%' && isxdigit((uint8_t)at[1]) && isxdigit((uint8_t)at[2])) {
            byte = (char)strtol((char[]){at[1], at[2], '\0'}, NULL, 16);
            at += 2;
        } else if (byte == '~' && (at[1] == '0' || at[1] == '1')) {
            byte = *++at == '0' ? '~' : '/';
        }
        lks_buffer_append(step, &byte, 1);
    }
    return at;
}

static const json_t *resolve(lks_document *document, const char *reference) {
    if (strcmp(reference, "#") != 0 && strncmp(reference, "#/", 2) != 0) {
        LKS_GIVE_UP(document->effort, "unsupported",
                    "`$ref` is \"%.200s\", but only pointers into the same schema, such as "
                    "\"#/$defs/Name\", are followed",
                    reference);
        return NULL;
    }
    const json_t *target = document->root;
    lks_buffer step = {0};
    lks_spend(document->effort, (int64_t)strlen(reference) / 8);
    for (const char *at = reference + 1; *at;) {
        at = read_step(at + 1, &step);
        bool index = json_is_array(target) && step.length > 0 &&
                     strspn(step.data, "0123456789") == step.length;
        target = index ? json_array_get(target, strtoul(step.data, NULL, 10))
                       : json_object_getn(target, step.data, step.length);
    }
    lks_buffer_free(&step);
    if (!target) {
        LKS_GIVE_UP(document->effort, "invalid_value",
                    "`$ref` is \"%.200s\", which the schema does not have", reference);
    }
    return target;
}

static void include(lks_document *document, lks_terms *terms, const json_t *schema, int depth) {
    lks_effort *effort = document->effort;
    if (!schema || !lks_spend(effort, 1 + (int64_t)terms->count)) {
        return;
    }
    for (size_t i = 0; i < terms->count; i++) {
        if (terms->items[i].schema == schema) {
            return;
        }
    }
    lks_keywords keywords = lks_keywords_check(effort, schema);
    if (depth == DEEPEST_INCLUSION) {
        LKS_GIVE_UP(effort, "invalid_value",
                    "`$ref` and `allOf` lead in a circle, or over 64 deep");
    }
    if (schema != document->root && json_object_get(schema, "$id") &&
        (json_object_get(schema, "$defs") || json_object_get(schema, "definitions"))) {
        LKS_GIVE_UP(effort, "unsupported",
                    "an inner schema has its own `$id` and definitions; move those to the top");
    }
    const char *reference = json_string_value(json_object_get(schema, "$ref"));
    if (reference && !effort->code) {
        include(document, terms, resolve(document, reference), depth + 1);
    }
    const json_t *parts = json_object_get(schema, "allOf");
    for (size_t i = 0; i < json_array_size(parts); i++) {
        include(document, terms, json_array_get(parts, i), depth + 1);
    }
    if (keywords.asserts && !effort->code) {
        LKS_PUSH(terms, (lks_term){.schema = schema, .about = keywords.about});
    }
    lks_document_blame(document, schema);
}

void lks_terms_add(lks_document *document, lks_terms *terms, const json_t *schema) {
    include(document, terms, schema, 0);
}

lks_terms lks_terms_with(lks_document *document, const lks_terms *terms, const json_t *schema) {
    lks_terms more = {0};
    LKS_APPEND(&more, terms->items, terms->count);
    lks_terms_add(document, &more, schema);
    return more;
}

int lks_terms_types(const lks_terms *terms) {
    int types = LKS_TYPE_ANY;
    for (size_t i = 0; i < terms->count; i++) {
        const json_t *type = json_object_get(terms->items[i].schema, "type");
        types &= json_is_false(terms->items[i].schema) ? 0
                 : type                                ? lks_types_named(type)
                                                       : LKS_TYPE_ANY;
    }
    return types;
}

int lks_terms_least(const lks_terms *terms, const char *keyword) {
    double least = 0;
    for (size_t i = 0; i < terms->count; i++) {
        least = fmax(least, json_number_value(json_object_get(terms->items[i].schema, keyword)));
    }
    return (int)fmin(least, LKS_UNBOUNDED);
}

int lks_terms_most(const lks_terms *terms, const char *keyword) {
    double most = LKS_UNBOUNDED;
    for (size_t i = 0; i < terms->count; i++) {
        const json_t *bound = json_object_get(terms->items[i].schema, keyword);
        most = bound ? fmin(most, json_number_value(bound)) : most;
    }
    return (int)most;
}

/* ---- Literals ---- */

bool lks_same_value(lks_effort *effort, const json_t *a, const json_t *b) {
    if (!b || !lks_spend(effort, 1) || lks_type_of(a) != lks_type_of(b) ||
        json_array_size(a) != json_array_size(b) || json_object_size(a) != json_object_size(b)) {
        return false;
    }
    if (json_is_real(a) || json_is_real(b)) {
        return json_number_value(a) == json_number_value(b);
    }
    bool same = json_is_array(a) || json_is_object(a) || json_equal(a, b);
    for (size_t i = 0; same && i < json_array_size(a); i++) {
        same = lks_same_value(effort, json_array_get(a, i), json_array_get(b, i));
    }
    const char *name;
    json_t *member;
    json_object_foreach((json_t *)a, name, member) {
        same = same && lks_same_value(effort, member, json_object_get(b, name));
    }
    return same;
}

/* Returns those of `kept`, which it releases, that are in `list`. NULL stands for everything. */
static json_t *keep_common(lks_effort *effort, json_t *kept, json_t *list) {
    if (!kept || !list) {
        return kept ? kept : json_incref(list);
    }
    json_t *common = json_array();
    for (size_t i = 0; i < json_array_size(kept) && !effort->code; i++) {
        for (size_t other = 0; other < json_array_size(list); other++) {
            if (lks_same_value(effort, json_array_get(kept, i), json_array_get(list, other))) {
                json_array_append(common, json_array_get(kept, i));
                break;
            }
        }
    }
    json_decref(kept);
    return common;
}

json_t *lks_terms_literals(lks_document *document, const lks_terms *terms) {
    json_t *kept = NULL;
    for (size_t i = 0; i < terms->count; i++) {
        json_t *constant = json_object_get(terms->items[i].schema, "const");
        json_t *alone = constant ? json_pack("[O]", constant) : NULL;
        kept = keep_common(document->effort, kept, alone);
        kept = keep_common(document->effort, kept, json_object_get(terms->items[i].schema, "enum"));
        json_decref(alone);
    }
    return kept;
}

/* ---- Strings ---- */

bool lks_terms_patterns(lks_document *document, const lks_terms *terms, lks_automaton *values) {
    lks_effort *effort = document->effort;
    lks_automaton allowed = lks_automaton_of_anything();
    bool any = false;
    for (size_t i = 0; i < terms->count; i++) {
        const json_t *schema = terms->items[i].schema;
        const json_t *pattern = json_object_get(schema, "pattern");
        const char *format = json_string_value(json_object_get(schema, "format"));
        const char *regex = format ? lks_string_format(format) : NULL;
        if (format && !regex) {
            LKS_GIVE_UP(effort, "unsupported",
                        "the `format` \"%.80s\" cannot be enforced; give a `pattern`", format);
        }
        if (regex) {
            allowed = lks_automaton_intersect(
                effort, allowed, lks_regex_compile(effort, regex, strlen(regex), LKS_MATCH_WHOLE));
        }
        if (pattern) {
            allowed = lks_automaton_intersect(effort, allowed,
                                              lks_regex_compile(effort, json_string_value(pattern),
                                                                json_string_length(pattern),
                                                                LKS_MATCH_WITHIN));
        }
        any = any || pattern || format;
        lks_document_blame(document, schema);
    }
    if (any) {
        *values = allowed;
    } else {
        lks_automaton_free(&allowed);
    }
    return any;
}

/* ---- Members and elements ---- */

static bool name_matches(lks_effort *effort, const char *pattern, lks_match match, const char *name,
                         size_t length) {
    lks_automaton names = lks_regex_compile(effort, pattern, strlen(pattern), match);
    bool matches = lks_automaton_accepts(&names, name, length);
    lks_automaton_free(&names);
    return matches;
}

lks_terms lks_terms_of_member(lks_document *document, const lks_terms *terms, const char *name,
                              size_t length) {
    lks_terms member = {0};
    for (size_t i = 0; i < terms->count && lks_spend(document->effort, 1); i++) {
        const json_t *schema = terms->items[i].schema;
        const json_t *own = json_object_getn(json_object_get(schema, "properties"), name, length);
        bool described = own;
        lks_terms_add(document, &member, own);
        const char *pattern;
        json_t *value;
        json_object_foreach(json_object_get(schema, "patternProperties"), pattern, value) {
            if (name_matches(document->effort, pattern, LKS_MATCH_MAYBE_WITHIN, name, length)) {
                lks_terms_add(document, &member, value);
                described |=
                    name_matches(document->effort, pattern, LKS_MATCH_WITHIN, name, length);
            }
        }
        if (!described) {
            lks_terms_add(document, &member, json_object_get(schema, "additionalProperties"));
        }
    }
    return member;
}

/* Before the draft of 2020, a list under `items` was the prefix. */
static const json_t *prefix_of(const json_t *schema) {
    const json_t *items = json_object_get(schema, "items");
    return json_is_array(items) ? items : json_object_get(schema, "prefixItems");
}

lks_terms lks_terms_of_element(lks_document *document, const lks_terms *terms, size_t index) {
    lks_terms element = {0};
    for (size_t i = 0; i < terms->count && lks_spend(document->effort, 1); i++) {
        const json_t *schema = terms->items[i].schema;
        const json_t *own = json_array_get(prefix_of(schema), index);
        const json_t *rest = json_object_get(schema, "items");
        rest = json_is_array(rest) ? json_object_get(schema, "additionalItems") : rest;
        lks_terms_add(document, &element, own ? own : rest);
    }
    return element;
}

size_t lks_terms_prefix_length(const lks_terms *terms) {
    size_t length = 0;
    for (size_t i = 0; i < terms->count; i++) {
        length =
            lks_max((int64_t)length, (int64_t)json_array_size(prefix_of(terms->items[i].schema)));
    }
    return length;
}

/* ---- Exclusion ---- */

static bool exclude(lks_document *document, const lks_terms *a, const lks_terms *b, int depth);

/* Whether objects are told apart by a member that `a` requires. */
static bool discriminates(lks_document *document, const lks_terms *a, const lks_terms *b,
                          int depth) {
    bool found = false;
    for (size_t i = 0; i < a->count; i++) {
        const json_t *required = json_object_get(a->items[i].schema, "required");
        for (size_t n = 0; n < json_array_size(required) && !found && !document->effort->code;
             n++) {
            const char *name = json_string_value(json_array_get(required, n));
            size_t length = json_string_length(json_array_get(required, n));
            lks_terms in_a = lks_terms_of_member(document, a, name, length);
            lks_terms in_b = lks_terms_of_member(document, b, name, length);
            found = exclude(document, &in_a, &in_b, depth + 1);
            free(in_a.items);
            free(in_b.items);
        }
    }
    return found;
}

static bool exclude(lks_document *document, const lks_terms *a, const lks_terms *b, int depth) {
    lks_spend(document->effort, 4);
    int types = lks_terms_types(a) & lks_terms_types(b);
    json_t *in_b = lks_terms_literals(document, b);
    json_t *common = keep_common(document->effort, lks_terms_literals(document, a), in_b);
    int literal_types = common ? 0 : LKS_TYPE_ANY;
    for (size_t i = 0; i < json_array_size(common); i++) {
        literal_types |= lks_type_of(json_array_get(common, i));
    }
    json_decref(common);
    json_decref(in_b);
    types &= literal_types;
    return types == 0 ||
           (types == LKS_TYPE_OBJECT && depth < DEEPEST_DISCRIMINATOR &&
            (discriminates(document, a, b, depth) || discriminates(document, b, a, depth)));
}

bool lks_terms_exclude(lks_document *document, const lks_terms *a, const lks_terms *b) {
    return exclude(document, a, b, 0);
}
