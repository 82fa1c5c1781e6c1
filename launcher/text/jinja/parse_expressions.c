#include "base/array.h"
#include "launcher/text/jinja/builtins.h"
#include "launcher/text/jinja/parser.h"
#include "launcher/text/jinja/print.h"
#include "launcher/text/jinja/text.h"

lks_jinja_node *lks_jinja_new_node(lks_jinja_parser *parser, lks_jinja_node_kind kind,
                                   lks_jinja_node *subject) {
    lks_jinja_node *node = LKS_JINJA_NEW(parser->state, lks_jinja_node, 1);
    *node = (lks_jinja_node){.kind = kind, .line = parser->token->line, .subject = subject};
    return node;
}

static lks_jinja_value advance(lks_jinja_parser *parser) {
    lks_jinja_value value = parser->token->value;
    parser->state->line = parser->token->line;
    parser->token = parser->token->next;
    return value;
}

static bool spells(const lks_jinja_token *token, const char *spelling) {
    return (token->kind == LKS_JINJA_TOKEN_NAME || token->kind == LKS_JINJA_TOKEN_SYMBOL) &&
           lks_jinja_is(token->value, spelling);
}

bool lks_jinja_sees(const lks_jinja_parser *parser, const char *spelling) {
    return spells(parser->token, spelling);
}

bool lks_jinja_accept(lks_jinja_parser *parser, const char *spelling) {
    bool seen = lks_jinja_sees(parser, spelling);
    if (seen) {
        advance(parser);
    }
    return seen;
}

static _Noreturn void unexpected(lks_jinja_parser *parser, const char *quote, const char *wanted) {
    lks_jinja_value found = lks_jinja_to_string(parser->state, advance(parser));
    lks_jinja_fail(parser->state, "expected %s%s%s but found '%.*s'", quote, wanted, quote,
                   LKS_JINJA_QUOTE(found));
}

void lks_jinja_expect(lks_jinja_parser *parser, const char *spelling) {
    if (!lks_jinja_accept(parser, spelling)) {
        unexpected(parser, "'", spelling);
    }
}

static lks_jinja_value expect_name(lks_jinja_parser *parser) {
    if (parser->token->kind != LKS_JINJA_TOKEN_NAME) {
        unexpected(parser, "", "a name");
    }
    return advance(parser);
}

lks_jinja_node *lks_jinja_parse_name(lks_jinja_parser *parser) {
    lks_jinja_node *node = lks_jinja_new_node(parser, LKS_JINJA_NODE_NAME, NULL);
    node->value = expect_name(parser);
    return node;
}

void lks_jinja_nest(lks_jinja_parser *parser) {
    if (++parser->nesting > LKS_JINJA_MAX_NESTING) {
        lks_jinja_fail(parser->state, "blocks or brackets nest deeper than the limit of %d",
                       LKS_JINJA_MAX_NESTING);
    }
}

bool lks_jinja_more_items(lks_jinja_parser *parser, const char *closer, bool first) {
    if (first || lks_jinja_accept(parser, ",")) {
        return !lks_jinja_accept(parser, closer);
    }
    lks_jinja_expect(parser, closer);
    return false;
}

static lks_jinja_node *constant(lks_jinja_parser *parser, lks_jinja_value value) {
    lks_jinja_node *node = lks_jinja_new_node(parser, LKS_JINJA_NODE_CONSTANT, NULL);
    node->value = value;
    return node;
}

static lks_jinja_node *parse_collection(lks_jinja_parser *parser, lks_jinja_node_kind kind,
                                        const char *closer) {
    lks_jinja_node *node = lks_jinja_new_node(parser, kind, NULL);
    lks_jinja_node **tail = &node->arguments;
    for (bool first = true; lks_jinja_more_items(parser, closer, first);
         first = false, tail = &(*tail)->next) {
        *tail = lks_jinja_parse_expression(parser);
        if (kind == LKS_JINJA_NODE_DICT) {
            lks_jinja_expect(parser, ":");
            tail = &(*tail)->next;
            *tail = lks_jinja_parse_expression(parser);
        }
    }
    return node;
}

static bool sees_string(const lks_jinja_parser *parser) {
    return parser->token->kind == LKS_JINJA_TOKEN_CONSTANT &&
           parser->token->value.kind == LKS_JINJA_STRING;
}

static lks_jinja_node *parse_word(lks_jinja_parser *parser) {
    if (lks_jinja_accept(parser, "true") || lks_jinja_accept(parser, "True")) {
        return constant(parser, lks_jinja_boolean(true));
    }
    if (lks_jinja_accept(parser, "false") || lks_jinja_accept(parser, "False")) {
        return constant(parser, lks_jinja_boolean(false));
    }
    if (lks_jinja_accept(parser, "none") || lks_jinja_accept(parser, "None")) {
        return constant(parser, lks_jinja_none());
    }
    lks_jinja_node *node = lks_jinja_parse_name(parser);
    node->builtin = lks_jinja_find_global(node->value);
    if (parser->macro) {
        parser->macro->takes_varargs |= lks_jinja_is(node->value, "varargs");
        parser->macro->takes_kwargs |= lks_jinja_is(node->value, "kwargs");
    }
    return node;
}

static lks_jinja_node *parse_primary(lks_jinja_parser *parser) {
    if (parser->token->kind == LKS_JINJA_TOKEN_NAME) {
        return parse_word(parser);
    }
    if (sees_string(parser)) {
        while (sees_string(parser)) {
            lks_jinja_print(parser->state, advance(parser));
        }
        return constant(parser, lks_jinja_take_text(parser->state, 0));
    }
    if (parser->token->kind == LKS_JINJA_TOKEN_CONSTANT) {
        return constant(parser, advance(parser));
    }
    if (lks_jinja_accept(parser, "[")) {
        return parse_collection(parser, LKS_JINJA_NODE_LIST, "]");
    }
    if (lks_jinja_accept(parser, "{")) {
        return parse_collection(parser, LKS_JINJA_NODE_DICT, "}");
    }
    if (!lks_jinja_accept(parser, "(")) {
        unexpected(parser, "", "an expression");
    }
    lks_jinja_node *node = lks_jinja_sees(parser, ")")
                               ? lks_jinja_new_node(parser, LKS_JINJA_NODE_TUPLE, NULL)
                               : lks_jinja_parse_tuple(parser, lks_jinja_parse_expression);
    lks_jinja_expect(parser, ")");
    return node;
}

/* Reads from after the opening parenthesis. */
static lks_jinja_node *parse_arguments(lks_jinja_parser *parser) {
    lks_jinja_node *first = NULL;
    for (lks_jinja_node **tail = &first; lks_jinja_more_items(parser, ")", !first);
         tail = &(*tail)->next) {
        lks_jinja_node *argument = lks_jinja_new_node(parser, LKS_JINJA_NODE_POSITIONAL, NULL);
        if (lks_jinja_accept(parser, "*")) {
            argument->kind = LKS_JINJA_NODE_SPREAD;
        } else if (lks_jinja_accept(parser, "**")) {
            argument->kind = LKS_JINJA_NODE_SPREAD_KEYWORDS;
        } else if (spells(parser->token->next, "=")) {
            argument->kind = LKS_JINJA_NODE_KEYWORD;
            argument->value = expect_name(parser);
            advance(parser);
        }
        argument->subject = lks_jinja_parse_expression(parser);
        *tail = argument;
    }
    return first;
}

static lks_jinja_node *parse_bound(lks_jinja_parser *parser) {
    bool absent = lks_jinja_sees(parser, ":") || lks_jinja_sees(parser, "]");
    return absent ? constant(parser, lks_jinja_none()) : lks_jinja_parse_expression(parser);
}

static lks_jinja_node *parse_subscript(lks_jinja_parser *parser, lks_jinja_node *subject) {
    lks_jinja_node *node = lks_jinja_new_node(parser, LKS_JINJA_NODE_ITEM, subject);
    lks_jinja_node *start = parse_bound(parser);
    if (lks_jinja_accept(parser, ":")) {
        node->kind = LKS_JINJA_NODE_SLICE;
        node->arguments = start;
        start->next = parse_bound(parser);
        start->next->next = lks_jinja_accept(parser, ":") ? parse_bound(parser)
                                                          : constant(parser, lks_jinja_none());
    } else {
        node->operand = start;
    }
    lks_jinja_expect(parser, "]");
    return node;
}

static lks_jinja_node *parse_postfix(lks_jinja_parser *parser, lks_jinja_node *node) {
    for (;;) {
        if (lks_jinja_accept(parser, "[")) {
            node = parse_subscript(parser, node);
        } else if (lks_jinja_accept(parser, "(")) {
            node = lks_jinja_new_node(parser, LKS_JINJA_NODE_CALL, node);
            node->arguments = parse_arguments(parser);
        } else if (!lks_jinja_accept(parser, ".")) {
            return node;
        } else if (parser->token->value.kind == LKS_JINJA_INTEGER) {
            node = lks_jinja_new_node(parser, LKS_JINJA_NODE_ITEM, node);
            node->operand = constant(parser, advance(parser));
        } else {
            node = lks_jinja_new_node(parser, LKS_JINJA_NODE_ATTRIBUTE, node);
            node->value = expect_name(parser);
        }
    }
}

lks_jinja_node *lks_jinja_parse_filter(lks_jinja_parser *parser, lks_jinja_node *subject) {
    lks_jinja_node *node = lks_jinja_new_node(parser, LKS_JINJA_NODE_FILTER, subject);
    node->value = expect_name(parser);
    node->builtin = lks_jinja_find_filter(node->value);
    if (lks_jinja_accept(parser, "(")) {
        node->arguments = parse_arguments(parser);
    }
    return node;
}

/* Whether a test's argument follows without parentheses, as in `is divisibleby 3`. */
static bool sees_bare_argument(const lks_jinja_parser *parser) {
    if (parser->token->kind == LKS_JINJA_TOKEN_NAME) {
        return !lks_jinja_sees(parser, "else") && !lks_jinja_sees(parser, "or") &&
               !lks_jinja_sees(parser, "and") && !lks_jinja_sees(parser, "if");
    }
    return parser->token->kind == LKS_JINJA_TOKEN_CONSTANT || lks_jinja_sees(parser, "[") ||
           lks_jinja_sees(parser, "{");
}

static lks_jinja_node *parse_test(lks_jinja_parser *parser, lks_jinja_node *subject) {
    bool negated = lks_jinja_accept(parser, "not");
    lks_jinja_node *node = lks_jinja_new_node(parser, LKS_JINJA_NODE_TEST, subject);
    node->value = expect_name(parser);
    node->builtin = lks_jinja_find_test(node->value);
    if (lks_jinja_accept(parser, "(")) {
        node->arguments = parse_arguments(parser);
    } else if (sees_bare_argument(parser)) {
        node->arguments = lks_jinja_new_node(parser, LKS_JINJA_NODE_POSITIONAL,
                                             parse_postfix(parser, parse_primary(parser)));
    }
    return negated ? lks_jinja_new_node(parser, LKS_JINJA_NODE_NOT, node) : node;
}

static lks_jinja_node *parse_signed(lks_jinja_parser *parser) {
    bool negative = lks_jinja_accept(parser, "-");
    if (!negative && !lks_jinja_accept(parser, "+")) {
        return parse_postfix(parser, parse_primary(parser));
    }
    lks_jinja_nest(parser);
    lks_jinja_node *node = lks_jinja_new_node(parser, LKS_JINJA_NODE_SIGN, parse_signed(parser));
    node->value = lks_jinja_integer(negative ? -1 : 1);
    parser->nesting--;
    return node;
}

static lks_jinja_node *parse_filtered(lks_jinja_parser *parser) {
    lks_jinja_node *node = parse_signed(parser);
    for (;;) {
        if (lks_jinja_accept(parser, "|")) {
            node = lks_jinja_parse_filter(parser, node);
        } else if (lks_jinja_accept(parser, "is")) {
            node = parse_test(parser, node);
        } else {
            return node;
        }
    }
}

/* Consumes one of the operators from `first` to `last`. */
static bool accept_operator(lks_jinja_parser *parser, lks_jinja_operator first,
                            lks_jinja_operator last, lks_jinja_operator *found) {
    for (*found = first; *found <= last; ++*found) {
        if (*found == LKS_JINJA_NOT_IN && lks_jinja_sees(parser, "not") &&
            spells(parser->token->next, "in")) {
            advance(parser);
            return lks_jinja_accept(parser, "in");
        }
        if (lks_jinja_accept(parser, lks_jinja_operator_symbol(*found))) {
            return true;
        }
    }
    return false;
}

static lks_jinja_node *parse_binary(lks_jinja_parser *parser, size_t level) {
    /* From the loosest to the tightest. Unlike Python's, even ** groups from the left. */
    static const lks_jinja_operator levels[][2] = {
        {LKS_JINJA_ADD, LKS_JINJA_SUBTRACT},
        {LKS_JINJA_JOIN, LKS_JINJA_JOIN},
        {LKS_JINJA_MULTIPLY, LKS_JINJA_MODULO},
        {LKS_JINJA_POWER, LKS_JINJA_POWER},
    };
    if (level == LKS_LENGTH(levels)) {
        return parse_filtered(parser);
    }
    lks_jinja_node *node = parse_binary(parser, level + 1);
    lks_jinja_operator operation;
    while (accept_operator(parser, levels[level][0], levels[level][1], &operation)) {
        node = lks_jinja_new_node(parser, LKS_JINJA_NODE_BINARY, node);
        node->operation = operation;
        node->operand = parse_binary(parser, level + 1);
    }
    return node;
}

static lks_jinja_node *parse_comparison(lks_jinja_parser *parser) {
    lks_jinja_node *node = parse_binary(parser, 0);
    lks_jinja_node **tail = NULL;
    lks_jinja_operator operation;
    while (accept_operator(parser, LKS_JINJA_EQUAL, LKS_JINJA_NOT_IN, &operation)) {
        if (!tail) {
            node = lks_jinja_new_node(parser, LKS_JINJA_NODE_COMPARE, node);
            tail = &node->arguments;
        }
        lks_jinja_node *link = lks_jinja_new_node(parser, LKS_JINJA_NODE_BINARY, NULL);
        link->operation = operation;
        link->operand = parse_binary(parser, 0);
        *tail = link;
        tail = &link->next;
    }
    return node;
}

static lks_jinja_node *parse_not(lks_jinja_parser *parser) {
    if (!lks_jinja_accept(parser, "not")) {
        return parse_comparison(parser);
    }
    lks_jinja_nest(parser);
    lks_jinja_node *node = lks_jinja_new_node(parser, LKS_JINJA_NODE_NOT, parse_not(parser));
    parser->nesting--;
    return node;
}

static lks_jinja_node *parse_and(lks_jinja_parser *parser) {
    lks_jinja_node *node = parse_not(parser);
    while (lks_jinja_accept(parser, "and")) {
        node = lks_jinja_new_node(parser, LKS_JINJA_NODE_AND, node);
        node->operand = parse_not(parser);
    }
    return node;
}

lks_jinja_node *lks_jinja_parse_unconditional(lks_jinja_parser *parser) {
    lks_jinja_node *node = parse_and(parser);
    while (lks_jinja_accept(parser, "or")) {
        node = lks_jinja_new_node(parser, LKS_JINJA_NODE_OR, node);
        node->operand = parse_and(parser);
    }
    return node;
}

lks_jinja_node *lks_jinja_parse_expression(lks_jinja_parser *parser) {
    lks_jinja_nest(parser);
    lks_jinja_node *node = lks_jinja_parse_unconditional(parser);
    while (lks_jinja_accept(parser, "if")) {
        node = lks_jinja_new_node(parser, LKS_JINJA_NODE_CHOICE, node);
        node->condition = lks_jinja_parse_unconditional(parser);
        node->otherwise = lks_jinja_accept(parser, "else") ? lks_jinja_parse_expression(parser)
                                                           : constant(parser, (lks_jinja_value){0});
    }
    parser->nesting--;
    return node;
}

lks_jinja_node *lks_jinja_parse_tuple(lks_jinja_parser *parser,
                                      lks_jinja_node *(*item)(lks_jinja_parser *)) {
    lks_jinja_node *last = item(parser);
    if (!lks_jinja_sees(parser, ",")) {
        return last;
    }
    lks_jinja_node *tuple = lks_jinja_new_node(parser, LKS_JINJA_NODE_TUPLE, NULL);
    tuple->arguments = last;
    while (lks_jinja_accept(parser, ",") && !lks_jinja_sees(parser, ")") &&
           !lks_jinja_sees(parser, "}}") && !lks_jinja_sees(parser, "%}")) {
        last->next = item(parser);
        last = last->next;
    }
    return tuple;
}
