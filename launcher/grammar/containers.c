/* The rules of arrays and objects. Whatever a bound requires at least once is a path of its own,
 * and not left to the counter, so that lks_grammar_finish sees when it cannot be had. */
#include <stdlib.h>
#include <string.h>

#include "base/memory.h"
#include "base/numbers.h"
#include "launcher/grammar/json_strings.h"
#include "launcher/grammar/regex.h"
#include "launcher/grammar/schema_compiler.h"

enum {
    MOST_DISTINCT = 12
};

/* An element or a member, after a comma unless it is the first. */
static int then_part(lks_schema_compiler *compiler, bool first, int rule, int next) {
    int part = lks_then_space(compiler, lks_then_call(compiler->grammar, rule, next));
    return first ? part : lks_then_symbol(compiler->grammar, ',', part);
}

/* From `least` to `most` parts, and at least one. */
static int then_parts(lks_schema_compiler *compiler, bool first, int rule, int least, int most,
                      int next) {
    lks_grammar *grammar = compiler->grammar;
    int after = lks_grammar_node(grammar);
    lks_grammar_link(grammar, after, lks_then_check(grammar, least, next));
    lks_grammar_link(grammar, after,
                     lks_then_count(grammar, least, most, then_part(compiler, false, rule, after)));
    return lks_then_count(grammar, least, most, then_part(compiler, first, rule, after));
}

static int less(int bound, int taken) {
    return bound == LKS_UNBOUNDED ? bound : (int)lks_max(0, bound - taken);
}

/* ---- Arrays ---- */

/* A rule for each of the values that the elements are limited to. */
static lks_tokens list_distinct(lks_schema_compiler *compiler, const lks_terms *terms) {
    lks_effort *effort = compiler->grammar->effort;
    lks_terms element = lks_terms_of_element(&compiler->document, terms, 0);
    json_t *values = lks_terms_literals(&compiler->document, &element);
    if (!values || json_array_size(values) > MOST_DISTINCT || lks_terms_prefix_length(terms) > 0) {
        LKS_GIVE_UP(
            effort, "unsupported",
            "`uniqueItems` cannot be enforced unless `items` has an `enum` of up to %d values",
            MOST_DISTINCT);
    }
    lks_tokens rules = {0};
    for (size_t i = 0; i < json_array_size(values) && !effort->code; i++) {
        size_t first = 0;
        while (first < i &&
               !lks_same_value(effort, json_array_get(values, first), json_array_get(values, i))) {
            first++;
        }
        if (first == i) {
            json_t *only = json_pack("{s:O}", "const", json_array_get(values, i));
            json_array_append_new(compiler->made, only);
            LKS_PUSH(&rules, lks_schema_rule(compiler,
                                             lks_terms_with(&compiler->document, &element, only)));
        }
    }
    json_decref(values);
    free(element.items);
    return rules;
}

/* There is a node for each set of values that may have been written. */
static int then_distinct(lks_schema_compiler *compiler, const lks_terms *terms, int least, int most,
                         int close) {
    lks_grammar *grammar = compiler->grammar;
    lks_tokens rules = list_distinct(compiler, terms);
    int first = grammar->nodes;
    grammar->nodes += 1 << rules.count;
    for (int set = 0; set < 1 << rules.count; set++) {
        int written = __builtin_popcount(set);
        if (written >= least) {
            lks_grammar_link(grammar, first + set, close);
        }
        for (size_t i = 0; i < rules.count && written < most; i++) {
            if (!(set >> i & 1)) {
                lks_grammar_link(
                    grammar, first + set,
                    then_part(compiler, set == 0, rules.items[i], first + (set | 1 << i)));
            }
        }
    }
    free(rules.items);
    return first;
}

int lks_schema_array(lks_schema_compiler *compiler, const lks_terms *terms) {
    lks_grammar *grammar = compiler->grammar;
    int least = lks_terms_least(terms, "minItems");
    int most = lks_terms_most(terms, "maxItems");
    int close = lks_then_space(compiler, lks_then_symbol(grammar, ']', LKS_RULE_END));
    for (size_t i = 0; i < terms->count && most > 1; i++) {
        if (json_is_true(json_object_get(terms->items[i].schema, "uniqueItems"))) {
            return lks_then_symbol(grammar, '[',
                                   then_distinct(compiler, terms, least, most, close));
        }
    }
    int prefix = (int)lks_min((int64_t)lks_terms_prefix_length(terms), most);
    int next = LKS_NOWHERE;
    for (int index = prefix; index >= 0; index--) {
        int node = lks_grammar_node(grammar);
        int rule =
            lks_schema_rule(compiler, lks_terms_of_element(&compiler->document, terms, index));
        if (index >= least) {
            lks_grammar_link(grammar, node, close);
        }
        if (index < prefix) {
            lks_grammar_link(grammar, node, then_part(compiler, index == 0, rule, next));
        } else if (index < most && least <= most) {
            lks_grammar_link(grammar, node,
                             then_parts(compiler, index == 0, rule, less(least, index),
                                        less(most, index), close));
        }
        next = node;
    }
    return lks_then_symbol(grammar, '[', next);
}

/* ---- The names of members ---- */

/* Each name that the terms describe or require, in order, and whether it is required. */
static json_t *list_members(lks_effort *effort, const lks_terms *terms) {
    json_t *members = json_object();
    for (size_t i = 0; i < terms->count; i++) {
        const char *name;
        json_t *value;
        json_object_foreach(json_object_get(terms->items[i].schema, "properties"), name, value) {
            json_object_set_new(members, name, json_false());
        }
    }
    for (size_t i = 0; i < terms->count; i++) {
        size_t index;
        json_t *name;
        json_array_foreach(json_object_get(terms->items[i].schema, "required"), index, name) {
            json_object_setn_new(members, json_string_value(name), json_string_length(name),
                                 json_true());
        }
    }
    lks_spend(effort, 8 * (int64_t)json_object_size(members));
    return members;
}

static lks_automaton automaton_of_strings(lks_effort *effort, const json_t *list) {
    lks_words words = {0};
    for (size_t i = 0; i < json_array_size(list); i++) {
        const json_t *string = json_array_get(list, i);
        if (json_is_string(string)) {
            lks_words_add(&words, json_string_value(string), json_string_length(string));
        }
    }
    return lks_automaton_of_words(effort, &words);
}

/* What `propertyNames` allows. */
static lks_automaton allowed_names(lks_document *document, const lks_terms *terms) {
    lks_effort *effort = document->effort;
    lks_terms own = {0};
    for (size_t i = 0; i < terms->count; i++) {
        lks_terms_add(document, &own, json_object_get(terms->items[i].schema, "propertyNames"));
    }
    for (size_t i = 0; i < own.count; i++) {
        if (json_object_get(own.items[i].schema, "anyOf") ||
            json_object_get(own.items[i].schema, "oneOf")) {
            LKS_GIVE_UP(effort, "unsupported", "branches in `propertyNames` cannot be enforced");
        }
    }
    lks_automaton names;
    if (!lks_terms_patterns(document, &own, &names)) {
        names = lks_automaton_of_anything();
    }
    json_t *literals =
        lks_terms_types(&own) & LKS_TYPE_STRING ? lks_terms_literals(document, &own) : json_array();
    if (literals) {
        names = lks_automaton_intersect(effort, names, automaton_of_strings(effort, literals));
    }
    names = lks_automaton_limit(effort, names, lks_terms_least(&own, "minLength"),
                                lks_terms_most(&own, "maxLength"));
    json_decref(literals);
    free(own.items);
    return names;
}

/* Frees the terms. */
static int then_value(lks_schema_compiler *compiler, lks_terms value) {
    lks_grammar *grammar = compiler->grammar;
    int call = lks_then_call(grammar, lks_schema_rule(compiler, value), LKS_RULE_END);
    return lks_then_symbol(grammar, ':', lks_then_space(compiler, call));
}

/* ---- Members that the schema does not name ---- */

/* A set of names on its way through the terms, which split it by the patterns that it matches. */
typedef struct {
    lks_automaton names;
    lks_terms value;
    size_t term;
    void *pattern; /* the next of that term's, as an iterator */
    bool matched;  /* one of that term's */
} name_class;

static json_t *patterns_of(const lks_terms *terms, size_t term) {
    return term < terms->count ? json_object_get(terms->items[term].schema, "patternProperties")
                               : NULL;
}

/* Leaves the names that surely do not match the next pattern, and returns those that surely do. */
static name_class split_class(lks_document *document, const lks_terms *terms, name_class *class) {
    lks_effort *effort = document->effort;
    const char *pattern = json_object_iter_key(class->pattern);
    const json_t *schema = json_object_iter_value(class->pattern);
    class->pattern = json_object_iter_next(patterns_of(terms, class->term), class->pattern);
    name_class matching = *class;
    matching.matched = true;
    matching.value = lks_terms_with(document, &class->value, schema);
    matching.names = lks_automaton_intersect(
        effort, lks_automaton_copy(effort, &class->names),
        lks_regex_compile(effort, pattern, strlen(pattern), LKS_MATCH_WITHIN));
    class->names = lks_automaton_subtract(
        effort, class->names,
        lks_regex_compile(effort, pattern, strlen(pattern), LKS_MATCH_MAYBE_WITHIN));
    return matching;
}

static bool accepts_any(const lks_automaton *names) {
    size_t state = 0;
    while (state < names->states.count && !names->states.items[state].accepts) {
        state++;
    }
    return state < names->states.count;
}

/* The rule of any member with one of `names`, which it frees. */
static int unnamed_member(lks_schema_compiler *compiler, const lks_terms *terms,
                          lks_automaton names) {
    lks_grammar *grammar = compiler->grammar;
    int rule = lks_grammar_node(grammar);
    LKS_ARRAY(name_class) classes = {0};
    LKS_PUSH(&classes, (name_class){names, .pattern = json_object_iter(patterns_of(terms, 0))});
    while (classes.count > 0) {
        name_class *class = &classes.items[classes.count - 1];
        if (grammar->effort->code || !accepts_any(&class->names)) {
            lks_automaton_free(&class->names);
            free(class->value.items);
            classes.count--;
        } else if (class->pattern) {
            name_class matching = split_class(&compiler->document, terms, class);
            LKS_PUSH(&classes, matching);
        } else if (class->term < terms->count) {
            const json_t *schema = terms->items[class->term++].schema;
            const json_t *rest = json_object_get(schema, "additionalProperties");
            if (!class->matched) { /* patterns without it describe all that is wanted */
                bool closed = !rest && json_object_size(patterns_of(terms, class->term - 1)) > 0;
                lks_terms_add(&compiler->document, &class->value, closed ? json_false() : rest);
            }
            class->matched = false;
            class->pattern = json_object_iter(patterns_of(terms, class->term));
        } else {
            int value = then_value(compiler, class->value);
            lks_grammar_link(grammar, rule, lks_then_string(grammar, class->names, value));
            classes.count--;
        }
    }
    free(classes.items);
    return rule;
}

/* Whoever lists properties does not want others invented, unless the schema says so. */
static bool wants_unnamed(const lks_terms *terms, bool too_few_named) {
    bool lists = false;
    bool invites = too_few_named;
    for (size_t i = 0; i < terms->count; i++) {
        const json_t *rest = json_object_get(terms->items[i].schema, "additionalProperties");
        bool has_patterns = json_object_size(patterns_of(terms, i)) > 0;
        if (json_is_false(rest) && !has_patterns) {
            return false;
        }
        lists = lists || json_object_get(terms->items[i].schema, "properties");
        invites = invites || rest || has_patterns;
    }
    return invites || !lists;
}

/* ---- Objects ---- */

typedef struct {
    int rule;
    bool required;
} named_member;

typedef struct {
    LKS_ARRAY(named_member) named;
    int unnamed; /* a rule, or LKS_NOWHERE */
    int least, most;
} object_parts;

static object_parts describe_object(lks_schema_compiler *compiler, const lks_terms *terms) {
    lks_grammar *grammar = compiler->grammar;
    object_parts parts = {.unnamed = LKS_NOWHERE,
                          .least = lks_terms_least(terms, "minProperties"),
                          .most = lks_terms_most(terms, "maxProperties")};
    lks_automaton names = allowed_names(&compiler->document, terms);
    json_t *members = list_members(grammar->effort, terms);
    json_t *taken = json_array();
    for (void *at = json_object_iter(members); at && !grammar->effort->code;
         at = json_object_iter_next(members, at)) {
        const char *name = json_object_iter_key(at);
        size_t length = json_object_iter_key_len(at);
        int value =
            then_value(compiler, lks_terms_of_member(&compiler->document, terms, name, length));
        int rule = lks_automaton_accepts(&names, name, length)
                       ? lks_then_quoted(grammar, name, length, value)
                       : lks_grammar_node(grammar);
        LKS_PUSH(&parts.named, (named_member){rule, json_is_true(json_object_iter_value(at))});
        json_array_append_new(taken, json_stringn(name, length));
    }
    if (wants_unnamed(terms, parts.least > (int)parts.named.count)) {
        lks_automaton named = automaton_of_strings(grammar->effort, taken);
        parts.unnamed =
            unnamed_member(compiler, terms, lks_automaton_subtract(grammar->effort, names, named));
    } else {
        lks_automaton_free(&names);
    }
    json_decref(taken);
    json_decref(members);
    return parts;
}

/* What may follow the named members, if `written` of them were. A model may repeat a name of its
 * own, so all of those count as one towards the least. */
static int then_rest(lks_schema_compiler *compiler, const object_parts *parts, int written,
                     int close) {
    int node = lks_grammar_node(compiler->grammar);
    if (written >= parts->least) {
        lks_grammar_link(compiler->grammar, node, close);
    }
    if (parts->unnamed != LKS_NOWHERE && written + 1 >= parts->least && written < parts->most) {
        lks_grammar_link(compiler->grammar, node,
                         then_parts(compiler, written == 0, parts->unnamed, 0,
                                    less(parts->most, written), close));
    }
    return node;
}

/* Named members come in the schema's order. There is a node for each member and each number of
 * members before it, as far as the bounds tell those numbers apart. */
int lks_schema_object(lks_schema_compiler *compiler, const lks_terms *terms) {
    lks_grammar *grammar = compiler->grammar;
    object_parts parts = describe_object(compiler, terms);
    int named = (int)parts.named.count;
    if (parts.unnamed != LKS_NOWHERE && parts.least > named + 1) {
        LKS_GIVE_UP(grammar->effort, "unsupported",
                    "`minProperties` cannot be enforced beyond one more than the named properties");
    }
    int top =
        (int)lks_min(named, parts.most != LKS_UNBOUNDED ? parts.most : lks_max(parts.least, 1));
    int close = lks_then_space(compiler, lks_then_symbol(grammar, '}', LKS_RULE_END));
    int *nodes = LKS_NEW(int, top + 1);
    for (int written = 0; written <= top; written++) {
        nodes[written] = then_rest(compiler, &parts, written, close);
    }
    for (int index = named - 1; index >= 0 && !grammar->effort->code; index--) {
        named_member member = parts.named.items[index];
        for (int written = 0; written <= lks_min(top, index); written++) {
            int node = lks_grammar_node(grammar);
            if (!member.required) {
                lks_grammar_link(grammar, node, nodes[written]);
            }
            if (written < parts.most) {
                int next = nodes[lks_min(written + 1, top)];
                lks_grammar_link(grammar, node,
                                 then_part(compiler, written == 0, member.rule, next));
            }
            nodes[written] = node;
        }
    }
    int start = lks_then_symbol(grammar, '{', nodes[0]);
    free(nodes);
    free(parts.named.items);
    return start;
}
