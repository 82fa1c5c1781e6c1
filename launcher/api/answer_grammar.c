#include "launcher/api/answer_grammar.h"

#include <string.h>

#include "launcher/api/fields.h"
#include "launcher/grammar/json_strings.h"
#include "launcher/grammar/regex.h"

static int then_mark(lks_grammar *grammar, int mark, int next) {
    return lks_then_symbol(grammar, LKS_FIRST_MARK + mark, next);
}

static int then_any_text(lks_grammar *grammar, int next) {
    return lks_then_automaton(grammar, lks_automaton_of_anything(), next);
}

/* One of a list of strings, or one string. */
static int then_word(lks_grammar *grammar, const json_t *strings, int next) {
    lks_words words = {0};
    for (size_t i = 0; i < (json_is_array(strings) ? json_array_size(strings) : 1); i++) {
        const json_t *word = json_is_array(strings) ? json_array_get(strings, i) : strings;
        lks_words_add(&words, json_string_value(word), json_string_length(word));
    }
    return lks_then_automaton(grammar, lks_automaton_of_words(grammar->effort, &words), next);
}

static int content(lks_grammar *grammar, const lks_demand *demand) {
    const json_t *given = demand->content;
    switch (demand->kind) {
    case LKS_CONTENT_SCHEMA:
        return lks_then_schema(grammar, given, (lks_schema_style){.compact = demand->compact},
                               LKS_RULE_END);
    case LKS_CONTENT_REGEX:
        return lks_then_automaton(grammar,
                                  lks_regex_compile(grammar->effort, json_string_value(given),
                                                    json_string_length(given), LKS_MATCH_WHOLE),
                                  LKS_RULE_END);
    case LKS_CONTENT_CHOICE:
        return then_word(grammar, given, LKS_RULE_END);
    default:
        return lks_grammar_node(grammar);
    }
}

static int then_arguments(lks_grammar *grammar, const json_t *function, int next) {
    const json_t *parameters = lks_member(function, "parameters");
    if (!parameters || grammar->effort->code) {
        return lks_then_text(grammar, "{}", next);
    }
    int start =
        lks_then_schema(grammar, parameters, (lks_schema_style){.only_objects = true}, next);
    if (grammar->effort->code) {
        lks_error_prefix(&grammar->effort->error, "the `parameters` of %s",
                         lks_quote(lks_member(function, "name")).text);
    }
    return start;
}

/* {"name": NAME, "arguments": ARGUMENTS} for any of the functions. */
static int then_json_call(lks_grammar *grammar, const json_t *functions, const char *between,
                          int next) {
    int names = lks_grammar_node(grammar);
    int close = lks_then_text(grammar, "}", next);
    for (size_t i = 0; i < json_array_size(functions); i++) {
        const json_t *function = json_array_get(functions, i);
        const json_t *name = lks_member(function, "name");
        int rest = lks_then_text(grammar, between, then_arguments(grammar, function, close));
        lks_grammar_link(
            grammar, names,
            lks_then_quoted(grammar, json_string_value(name), json_string_length(name), rest));
    }
    return lks_then_text(grammar, "{\"name\": ", names);
}

/* Models that write XML or bare keys between the tags get JSON too, since only that can follow a
 * schema. */
static int tagged_calls(lks_grammar *grammar, const lks_demand *demand) {
    int after = lks_grammar_node(grammar);
    int close = lks_then_text(grammar, "\n", then_mark(grammar, LKS_TAG_CALL_END, after));
    int call = then_json_call(grammar, demand->functions, ", \"arguments\": ", close);
    int open = then_mark(grammar, LKS_TAG_CALL, lks_then_text(grammar, "\n", call));
    lks_grammar_link(grammar, after, LKS_RULE_END);
    if (!demand->one_call) {
        lks_grammar_link(grammar, after, lks_then_text(grammar, "\n", open));
    }
    return open;
}

static int tags_answer(lks_grammar *grammar, const lks_chat_format *format,
                       const lks_demand *demand) {
    int answer = content(grammar, demand);
    if (demand->functions) {
        int calls =
            format->calls == LKS_CALLS_BARE_JSON
                ? then_json_call(grammar, demand->functions, ", \"parameters\": ", LKS_RULE_END)
                : tagged_calls(grammar, demand);
        answer = lks_either(grammar, answer, calls);
    }
    if (demand->opening == LKS_OPENING_ANSWER) {
        return answer;
    }
    int padded = format->syntax == &lks_tags ? lks_then_text(grammar, "\n\n", answer) : answer;
    int end = then_mark(grammar, LKS_TAG_THINK_END, padded);
    int reasoning = then_any_text(grammar, end);
    return demand->opening == LKS_OPENING_REASONING
               ? reasoning
               : lks_either(grammar, answer, then_mark(grammar, LKS_TAG_THINK, reasoning));
}

/* The end of a header, which may say that JSON follows. */
static int then_message(lks_grammar *grammar, bool json, int next) {
    int message = then_mark(grammar, LKS_HARMONY_MESSAGE, next);
    int kind = then_mark(grammar, LKS_HARMONY_CONSTRAIN, lks_then_text(grammar, "json", message));
    return json ? lks_either(grammar, message, lks_then_text(grammar, " ", kind)) : message;
}

static int harmony_answer(lks_grammar *grammar, const lks_demand *demand) {
    int answer = content(grammar, demand);
    if (demand->opening == LKS_OPENING_ANSWER) {
        return answer;
    }
    int channels = lks_grammar_node(grammar);
    int final = then_message(grammar, demand->kind == LKS_CONTENT_SCHEMA, answer);
    lks_grammar_link(grammar, channels, lks_then_text(grammar, "final", final));
    for (size_t i = 0; i < json_array_size(demand->functions); i++) {
        const json_t *function = json_array_get(demand->functions, i);
        int call = then_message(grammar, true, then_arguments(grammar, function, LKS_RULE_END));
        int name = then_word(grammar, lks_member(function, "name"), call);
        lks_grammar_link(grammar, channels,
                         lks_then_text(grammar, "commentary to=functions.", name));
    }
    int header = then_mark(grammar, LKS_HARMONY_CHANNEL, channels);
    int again = then_mark(grammar, LKS_HARMONY_START, lks_then_text(grammar, "assistant", header));
    int reasoning = then_any_text(grammar, then_mark(grammar, LKS_HARMONY_END, again));
    int analysis = lks_then_text(grammar, "analysis", then_message(grammar, false, reasoning));
    return demand->opening == LKS_OPENING_REASONING
               ? reasoning
               : lks_either(grammar, header, then_mark(grammar, LKS_HARMONY_CHANNEL, analysis));
}

lks_grammar lks_answer_grammar(lks_effort *effort, const lks_chat_format *format,
                               const lks_demand *demand) {
    lks_grammar grammar = lks_grammar_begin(effort);
    lks_grammar_finish(&grammar, format->syntax == &lks_harmony
                                     ? harmony_answer(&grammar, demand)
                                     : tags_answer(&grammar, format, demand));
    return grammar;
}
