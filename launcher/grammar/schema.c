#include "launcher/grammar/schema.h"

#include <stdlib.h>
#include <string.h>

#include "launcher/grammar/decimals.h"
#include "launcher/grammar/json_strings.h"
#include "launcher/grammar/regex.h"
#include "launcher/grammar/schema_compiler.h"

/* Enough for the indentation that models write, and too little to loop in. */
static const char WHITE_SPACE[] = " |\\n( {0,32}|\\t{1,8})";

enum {
    SETTLED_ANY_OF = 1,
    SETTLED_ONE_OF = 2,
    SETTLED_LITERALS = 4,
};

int lks_schema_rule(lks_schema_compiler *compiler, lks_terms terms) {
    size_t list = lks_intern(&compiler->lists, terms.items, terms.count * sizeof(lks_term));
    if (list == compiler->rules.count) {
        lks_spend(compiler->grammar->effort, 8 + (int64_t)terms.count);
        LKS_PUSH(&compiler->rules, lks_grammar_node(compiler->grammar));
    }
    free(terms.items);
    return compiler->rules.items[list];
}

int lks_then_space(lks_schema_compiler *compiler, int next) {
    lks_grammar *grammar = compiler->grammar;
    return compiler->space == LKS_NOWHERE
               ? next
               : lks_either(grammar, lks_then_call(grammar, compiler->space, next), next);
}

/* ---- Branches ---- */

static void require_exclusion(lks_document *document, const lks_terms *terms,
                              const json_t *branches) {
    LKS_ARRAY(lks_terms) cases = {0};
    for (size_t i = 0; i < json_array_size(branches) && !document->effort->code; i++) {
        LKS_PUSH(&cases, lks_terms_with(document, terms, json_array_get(branches, i)));
        for (size_t other = 0; other < i && !document->effort->code; other++) {
            if (!lks_terms_exclude(document, &cases.items[other], &cases.items[i])) {
                LKS_GIVE_UP(document->effort, "unsupported",
                            "`oneOf` cannot be enforced, since a value might match both branch %zu "
                            "and branch %zu; use `anyOf`, or give each a required constant",
                            other, i);
            }
        }
    }
    for (size_t i = 0; i < cases.count; i++) {
        free(cases.items[i].items);
    }
    free(cases.items);
}

/* Links the rule to one for each branch of the first `anyOf` or `oneOf` that is still open. */
static bool link_branches(lks_schema_compiler *compiler, int rule, lks_terms *terms) {
    lks_document *document = &compiler->document;
    for (size_t i = 0; i < 2 * terms->count; i++) {
        lks_term *term = &terms->items[i / 2];
        int keyword = i % 2 ? SETTLED_ONE_OF : SETTLED_ANY_OF;
        const json_t *branches = json_object_get(term->schema, i % 2 ? "oneOf" : "anyOf");
        if (!branches || term->settled & keyword) {
            continue;
        }
        term->settled |= keyword;
        if (keyword == SETTLED_ONE_OF) {
            require_exclusion(document, terms, branches);
        }
        for (size_t n = 0; n < json_array_size(branches) && !document->effort->code; n++) {
            lks_terms branch = lks_terms_with(document, terms, json_array_get(branches, n));
            lks_grammar_link(compiler->grammar, rule, lks_schema_rule(compiler, branch));
        }
        lks_document_blame(document, term->schema);
        return true;
    }
    return false;
}

/* ---- Numbers and strings ---- */

typedef LKS_ARRAY(lks_condition) condition_list;

/* Before draft 6, the exclusive keyword was a flag on the other. */
static void add_bounds(condition_list *conditions, const json_t *inclusive, const json_t *exclusive,
                       lks_relation loose, lks_relation strict) {
    if (inclusive) {
        LKS_PUSH(conditions, (lks_condition){json_is_true(exclusive) ? strict : loose, inclusive});
    }
    if (json_is_number(exclusive)) {
        LKS_PUSH(conditions, (lks_condition){strict, exclusive});
    }
}

static condition_list list_conditions(const lks_terms *terms) {
    condition_list conditions = {0};
    for (size_t i = 0; i < terms->count; i++) {
        const json_t *schema = terms->items[i].schema;
        add_bounds(&conditions, json_object_get(schema, "minimum"),
                   json_object_get(schema, "exclusiveMinimum"), LKS_AT_LEAST, LKS_ABOVE);
        add_bounds(&conditions, json_object_get(schema, "maximum"),
                   json_object_get(schema, "exclusiveMaximum"), LKS_AT_MOST, LKS_BELOW);
        const json_t *factor = json_object_get(schema, "multipleOf");
        if (factor) {
            LKS_PUSH(&conditions, (lks_condition){LKS_MULTIPLE_OF, factor});
        }
    }
    return conditions;
}

static int number_rule(lks_grammar *grammar, const lks_terms *terms, bool integers) {
    condition_list conditions = list_conditions(terms);
    lks_automaton numbers =
        lks_decimals(grammar->effort, integers, conditions.items, conditions.count);
    free(conditions.items);
    return lks_then_automaton(grammar, numbers, LKS_RULE_END);
}

static int string_rule(lks_schema_compiler *compiler, const lks_terms *terms) {
    lks_grammar *grammar = compiler->grammar;
    int least = lks_terms_least(terms, "minLength");
    int most = lks_terms_most(terms, "maxLength");
    lks_automaton values;
    if (!lks_terms_patterns(&compiler->document, terms, &values)) {
        return lks_then_any_string(grammar, least, most, LKS_RULE_END);
    }
    return lks_then_string(grammar, lks_automaton_limit(grammar->effort, values, least, most),
                           LKS_RULE_END);
}

/* ---- Literals, of which only those that satisfy the other keywords are kept ---- */

static void add_number(lks_effort *effort, const lks_terms *terms, const json_t *number,
                       lks_words *words) {
    lks_buffer text = {0};
    lks_decimal_write(&text, number);
    condition_list conditions = list_conditions(terms);
    bool valid = lks_spend(effort, (int64_t)(text.length * text.length / 8));
    for (size_t i = 0; valid && i < conditions.count; i++) {
        valid = lks_decimal_meets(effort, &text, conditions.items[i]);
    }
    if (valid) {
        lks_words_add(words, text.data, text.length);
    }
    free(conditions.items);
    lks_buffer_free(&text);
}

static void add_string(const lks_terms *terms, const lks_automaton *values, const json_t *string,
                       lks_words *words) {
    const char *text = json_string_value(string);
    size_t length = json_string_length(string);
    int characters = 0;
    for (size_t i = 0; i < length; i++) {
        characters += (text[i] & 0xC0) != 0x80;
    }
    if (characters >= lks_terms_least(terms, "minLength") &&
        characters <= lks_terms_most(terms, "maxLength") &&
        (!values || lks_automaton_accepts(values, text, length))) {
        lks_words_add_quoted(words, text, length);
    }
}

/* A schema that only this array or object satisfies. */
static json_t *schema_of(const json_t *value) {
    json_t *parts = json_is_array(value) ? json_array() : json_object();
    for (size_t i = 0; i < json_array_size(value); i++) {
        json_array_append_new(parts, json_pack("{s:O}", "const", json_array_get(value, i)));
    }
    if (json_is_array(value)) {
        return json_pack("{s:s, s:o, s:b, s:I}", "type", "array", "prefixItems", parts, "items",
                         false, "minItems", (json_int_t)json_array_size(value));
    }
    json_t *names = json_array();
    const char *name;
    json_t *member;
    json_object_foreach((json_t *)value, name, member) {
        json_object_set_new(parts, name, json_pack("{s:O}", "const", member));
        json_array_append_new(names, json_string(name));
    }
    return json_pack("{s:s, s:o, s:o, s:b}", "type", "object", "properties", parts, "required",
                     names, "additionalProperties", false);
}

static int compound_rule(lks_schema_compiler *compiler, const lks_terms *terms,
                         const json_t *value) {
    json_t *schema = schema_of(value);
    json_array_append_new(compiler->made, schema);
    lks_terms exact = lks_terms_with(&compiler->document, terms, schema);
    if (exact.count > 0) {
        exact.items[0].settled |= SETTLED_LITERALS;
    }
    return lks_schema_rule(compiler, exact);
}

static void link_literals(lks_schema_compiler *compiler, int rule, const lks_terms *terms,
                          const json_t *literals) {
    lks_grammar *grammar = compiler->grammar;
    int types = lks_terms_types(terms);
    lks_automaton strings = {0};
    bool patterned =
        types & LKS_TYPE_STRING && lks_terms_patterns(&compiler->document, terms, &strings);
    lks_words words = {0};
    for (size_t i = 0; i < json_array_size(literals); i++) {
        const json_t *value = json_array_get(literals, i);
        int type = types & lks_type_of(value);
        if (!lks_spend(grammar->effort, (int64_t)(terms->count + json_string_length(value)))) {
            break;
        }
        if (type & LKS_TYPE_NUMBER) {
            add_number(grammar->effort, terms, value, &words);
        } else if (type & LKS_TYPE_STRING) {
            add_string(terms, patterned ? &strings : NULL, value, &words);
        } else if (type & (LKS_TYPE_ARRAY | LKS_TYPE_OBJECT)) {
            lks_grammar_link(grammar, rule, compound_rule(compiler, terms, value));
        } else if (type) {
            const char *word = json_is_null(value)   ? "null"
                               : json_is_true(value) ? "true"
                                                     : "false";
            lks_words_add(&words, word, strlen(word));
        }
    }
    lks_automaton_free(&strings);
    lks_automaton spellings = lks_automaton_of_words(grammar->effort, &words);
    lks_grammar_link(grammar, rule, lks_then_automaton(grammar, spellings, LKS_RULE_END));
}

/* ---- Rules ---- */

/* A schema with `properties` and no `type` allows any string too, but that is not what it means. */
static int intended_types(const lks_terms *terms) {
    int types = lks_terms_types(terms);
    int about = 0;
    for (size_t i = 0; i < terms->count; i++) {
        about |= terms->items[i].about;
    }
    return types == LKS_TYPE_ANY && about ? about : types;
}

static void link_types(lks_schema_compiler *compiler, int rule, const lks_terms *terms) {
    lks_grammar *grammar = compiler->grammar;
    int types = intended_types(terms);
    if (types & LKS_TYPE_NULL) {
        lks_grammar_link(grammar, rule, lks_then_text(grammar, "null", LKS_RULE_END));
    }
    if (types & LKS_TYPE_BOOLEAN) {
        lks_grammar_link(grammar, rule, lks_then_text(grammar, "true", LKS_RULE_END));
        lks_grammar_link(grammar, rule, lks_then_text(grammar, "false", LKS_RULE_END));
    }
    if (types & LKS_TYPE_NUMBER) {
        lks_grammar_link(grammar, rule, number_rule(grammar, terms, !(types & LKS_TYPE_FRACTION)));
    }
    if (types & LKS_TYPE_STRING) {
        lks_grammar_link(grammar, rule, string_rule(compiler, terms));
    }
    if (types & LKS_TYPE_ARRAY) {
        lks_grammar_link(grammar, rule, lks_schema_array(compiler, terms));
    }
    if (types & LKS_TYPE_OBJECT) {
        lks_grammar_link(grammar, rule, lks_schema_object(compiler, terms));
    }
}

static void build_rule(lks_schema_compiler *compiler, int32_t list) {
    size_t bytes = 0;
    const lks_term *stored = lks_interner_key(&compiler->lists, list, &bytes);
    lks_terms terms = {0};
    LKS_APPEND(&terms, stored, bytes / sizeof *stored);
    int rule = compiler->rules.items[list];
    if (!link_branches(compiler, rule, &terms)) {
        bool settled = terms.count > 0 && terms.items[0].settled & SETTLED_LITERALS;
        json_t *literals = settled ? NULL : lks_terms_literals(&compiler->document, &terms);
        if (literals) {
            link_literals(compiler, rule, &terms, literals);
        } else {
            link_types(compiler, rule, &terms);
        }
        json_decref(literals);
    }
    if (terms.count > 0) {
        lks_document_blame(&compiler->document, terms.items[terms.count - 1].schema);
    }
    free(terms.items);
}

/* Appends the way from `value` to `wanted`, if there is one. */
static bool find_path(const json_t *value, const json_t *wanted, lks_buffer *path) {
    size_t length = path->length;
    if (value == wanted) {
        return true;
    }
    for (size_t i = 0; i < json_array_size(value); i++) {
        lks_buffer_format(path, "/%zu", i);
        if (find_path(json_array_get(value, i), wanted, path)) {
            return true;
        }
        lks_buffer_truncate(path, length);
    }
    const char *name;
    json_t *member;
    json_object_foreach((json_t *)value, name, member) {
        lks_buffer_format(path, "/%s", name);
        if (find_path(member, wanted, path)) {
            return true;
        }
        lks_buffer_truncate(path, length);
    }
    return false;
}

static void locate_failure(const lks_document *document) {
    lks_buffer path = {0};
    if (document->culprit && find_path(document->root, document->culprit, &path) && path.length) {
        lks_error_prefix(&document->effort->error, "at #%.300s", path.data);
    }
    lks_buffer_free(&path);
}

int lks_then_schema(lks_grammar *grammar, const json_t *schema, lks_schema_style style, int next) {
    lks_effort *effort = grammar->effort;
    if (effort->code) {
        return next;
    }
    lks_schema_compiler compiler = {
        .grammar = grammar,
        .document = {.effort = effort, .root = schema},
        .space = LKS_NOWHERE,
        .made = json_pack("[{s:s}]", "type", "object"),
    };
    if (!style.compact) {
        lks_automaton space =
            lks_regex_compile(effort, WHITE_SPACE, strlen(WHITE_SPACE), LKS_MATCH_WHOLE);
        compiler.space = lks_then_automaton(grammar, space, LKS_RULE_END);
    }
    lks_terms terms = {0};
    lks_terms_add(&compiler.document, &terms, schema);
    if (style.only_objects) {
        lks_terms_add(&compiler.document, &terms, json_array_get(compiler.made, 0));
    }
    int rule = lks_schema_rule(&compiler, terms);
    for (size_t list = 0; list < compiler.rules.count && !effort->code; list++) {
        build_rule(&compiler, (int32_t)list);
    }
    locate_failure(&compiler.document);
    json_decref(compiler.made);
    free(compiler.rules.items);
    lks_interner_free(&compiler.lists);
    return lks_then_call(grammar, rule, next);
}
