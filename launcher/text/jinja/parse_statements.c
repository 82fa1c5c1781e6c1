#include "base/array.h"
#include "launcher/text/jinja/parser.h"
#include "launcher/text/jinja/text.h"

static lks_jinja_node *parse_statements(lks_jinja_parser *parser);

/* Finishes the current tag and reads up to the name of the tag that ends the block. */
static lks_jinja_node *parse_block(lks_jinja_parser *parser) {
    lks_jinja_accept(parser, ":");
    lks_jinja_expect(parser, "%}");
    lks_jinja_nest(parser);
    lks_jinja_node *body = parse_statements(parser);
    parser->nesting--;
    return body;
}

/* A whole block that break and continue cannot leave. */
static lks_jinja_node *parse_closed_block(lks_jinja_parser *parser, const char *end) {
    bool in_loop = parser->in_loop;
    parser->in_loop = false;
    lks_jinja_node *body = parse_block(parser);
    parser->in_loop = in_loop;
    lks_jinja_expect(parser, end);
    return body;
}

static lks_jinja_node *parse_target(lks_jinja_parser *parser) {
    if (lks_jinja_accept(parser, "(")) {
        lks_jinja_nest(parser);
        lks_jinja_node *tuple = lks_jinja_parse_tuple(parser, parse_target);
        parser->nesting--;
        lks_jinja_expect(parser, ")");
        return tuple;
    }
    lks_jinja_node *target = lks_jinja_parse_name(parser);
    if (lks_jinja_accept(parser, ".")) {
        target = lks_jinja_new_node(parser, LKS_JINJA_NODE_ATTRIBUTE, target);
        target->value = lks_jinja_parse_name(parser)->value;
    }
    return target;
}

static lks_jinja_node *parse_if(lks_jinja_parser *parser) {
    lks_jinja_node *first = NULL;
    lks_jinja_node **tail = &first;
    do {
        lks_jinja_node *branch = lks_jinja_new_node(parser, LKS_JINJA_NODE_IF, NULL);
        branch->condition = lks_jinja_parse_tuple(parser, lks_jinja_parse_expression);
        branch->body = parse_block(parser);
        *tail = branch;
        tail = &branch->otherwise;
    } while (lks_jinja_accept(parser, "elif"));
    if (lks_jinja_accept(parser, "else")) {
        *tail = parse_block(parser);
    }
    lks_jinja_expect(parser, "endif");
    return first;
}

static lks_jinja_node *parse_for(lks_jinja_parser *parser) {
    lks_jinja_node *node = lks_jinja_new_node(parser, LKS_JINJA_NODE_FOR, NULL);
    node->earlier = parser->tree.loops;
    parser->tree.loops = node;
    node->target = lks_jinja_parse_tuple(parser, parse_target);
    lks_jinja_expect(parser, "in");
    node->subject = lks_jinja_parse_tuple(parser, lks_jinja_parse_unconditional);
    if (lks_jinja_accept(parser, "if")) {
        node->condition = lks_jinja_parse_expression(parser);
    }
    node->recursive = lks_jinja_accept(parser, "recursive");
    bool in_loop = parser->in_loop;
    parser->in_loop = true;
    node->body = parse_block(parser);
    parser->in_loop = in_loop;
    if (lks_jinja_accept(parser, "else")) {
        node->otherwise = parse_block(parser);
    }
    lks_jinja_expect(parser, "endfor");
    return node;
}

/* A block's output passed through filters, the first of which may come without a bar. */
static lks_jinja_node *parse_capture(lks_jinja_parser *parser, bool starts_with_filter,
                                     const char *end) {
    lks_jinja_node *capture = lks_jinja_new_node(parser, LKS_JINJA_NODE_CAPTURE, NULL);
    lks_jinja_node *node = starts_with_filter ? lks_jinja_parse_filter(parser, capture) : capture;
    while (lks_jinja_accept(parser, "|")) {
        node = lks_jinja_parse_filter(parser, node);
    }
    capture->body = parse_closed_block(parser, end);
    return node;
}

static lks_jinja_node *parse_set(lks_jinja_parser *parser) {
    lks_jinja_node *node = lks_jinja_new_node(parser, LKS_JINJA_NODE_SET, NULL);
    node->earlier = parser->tree.assignments;
    parser->tree.assignments = node;
    node->target = lks_jinja_parse_tuple(parser, parse_target);
    node->subject = lks_jinja_accept(parser, "=")
                        ? lks_jinja_parse_tuple(parser, lks_jinja_parse_expression)
                        : parse_capture(parser, false, "endset");
    return node;
}

static lks_jinja_node *parse_filter_block(lks_jinja_parser *parser) {
    return lks_jinja_new_node(parser, LKS_JINJA_NODE_OUTPUT,
                              parse_capture(parser, true, "endfilter"));
}

/* It marks the assistant's text for training, and renders as its body does. */
static lks_jinja_node *parse_generation(lks_jinja_parser *parser) {
    lks_jinja_node *node = lks_jinja_new_node(parser, LKS_JINJA_NODE_WITH, NULL);
    node->body = parse_closed_block(parser, "endgeneration");
    return node;
}

static lks_jinja_node *parse_with(lks_jinja_parser *parser) {
    lks_jinja_node *node = lks_jinja_new_node(parser, LKS_JINJA_NODE_WITH, NULL);
    for (lks_jinja_node **tail = &node->arguments; !lks_jinja_sees(parser, "%}");
         tail = &(*tail)->next) {
        if (node->arguments) {
            lks_jinja_expect(parser, ",");
        }
        *tail = lks_jinja_new_node(parser, LKS_JINJA_NODE_SET, NULL);
        (*tail)->target = lks_jinja_parse_tuple(parser, parse_target);
        lks_jinja_expect(parser, "=");
        (*tail)->subject = lks_jinja_parse_expression(parser);
    }
    node->body = parse_block(parser);
    lks_jinja_expect(parser, "endwith");
    return node;
}

/* A macro with its parameters, if they follow, and no body yet. */
static lks_jinja_node *parse_signature(lks_jinja_parser *parser, lks_jinja_value name) {
    lks_jinja_node *macro = lks_jinja_new_node(parser, LKS_JINJA_NODE_MACRO, NULL);
    macro->value = name;
    if (!lks_jinja_accept(parser, "(")) {
        return macro;
    }
    lks_jinja_node **tail = &macro->arguments;
    for (bool first = true; lks_jinja_more_items(parser, ")", first);
         first = false, tail = &(*tail)->next) {
        *tail = lks_jinja_parse_name(parser);
        if (lks_jinja_accept(parser, "=")) {
            (*tail)->subject = lks_jinja_parse_expression(parser);
        }
    }
    return macro;
}

static void parse_macro_body(lks_jinja_parser *parser, lks_jinja_node *macro, const char *end) {
    lks_jinja_node *outer = parser->macro;
    parser->macro = macro;
    macro->body = parse_closed_block(parser, end);
    parser->macro = outer;
}

static lks_jinja_node *parse_macro(lks_jinja_parser *parser) {
    lks_jinja_node *node = lks_jinja_new_node(parser, LKS_JINJA_NODE_SET, NULL);
    node->target = lks_jinja_parse_name(parser);
    node->subject = parse_signature(parser, node->target->value);
    parse_macro_body(parser, node->subject, "endmacro");
    return node;
}

/* The block becomes a macro, passed to the call as `caller`. */
static lks_jinja_node *parse_call(lks_jinja_parser *parser) {
    lks_jinja_node *caller = lks_jinja_new_node(parser, LKS_JINJA_NODE_KEYWORD, NULL);
    caller->value = lks_jinja_literal("caller");
    caller->subject = parse_signature(parser, caller->value);
    lks_jinja_node *call = lks_jinja_parse_expression(parser);
    if (call->kind != LKS_JINJA_NODE_CALL) {
        lks_jinja_fail(parser->state, "the 'call' tag needs a call");
    }
    caller->next = call->arguments;
    call->arguments = caller;
    parse_macro_body(parser, caller->subject, "endcall");
    return lks_jinja_new_node(parser, LKS_JINJA_NODE_OUTPUT, call);
}

static lks_jinja_node *parse_output(lks_jinja_parser *parser) {
    return lks_jinja_new_node(parser, LKS_JINJA_NODE_OUTPUT,
                              lks_jinja_parse_tuple(parser, lks_jinja_parse_expression));
}

/* Reads from a tag's name up to the last %} of the statement. */
static lks_jinja_node *parse_tag(lks_jinja_parser *parser) {
    static const struct {
        const char *name;
        lks_jinja_node *(*parse)(lks_jinja_parser *parser);
    } tags[] = {
        {"if", parse_if},        {"for", parse_for},
        {"set", parse_set},      {"macro", parse_macro},
        {"call", parse_call},    {"filter", parse_filter_block},
        {"with", parse_with},    {"generation", parse_generation},
        {"print", parse_output},
    };
    lks_jinja_value name = lks_jinja_parse_name(parser)->value;
    for (size_t i = 0; i < LKS_LENGTH(tags); i++) {
        if (lks_jinja_is(name, tags[i].name)) {
            return tags[i].parse(parser);
        }
    }
    if (!lks_jinja_is(name, "break") && !lks_jinja_is(name, "continue")) {
        lks_jinja_fail(parser->state, "the tag '%.*s' is not supported", LKS_JINJA_QUOTE(name));
    }
    if (!parser->in_loop) {
        lks_jinja_fail(parser->state, "'%.*s' is outside a loop", LKS_JINJA_QUOTE(name));
    }
    return lks_jinja_new_node(
        parser, lks_jinja_is(name, "break") ? LKS_JINJA_NODE_BREAK : LKS_JINJA_NODE_CONTINUE, NULL);
}

static bool sees_end_of_block(const lks_jinja_parser *parser) {
    lks_jinja_value name = parser->token->value;
    return lks_jinja_sees(parser, "else") || lks_jinja_sees(parser, "elif") ||
           (parser->token->kind == LKS_JINJA_TOKEN_NAME && name.length >= 3 &&
            memcmp(name.bytes, "end", 3) == 0);
}

static lks_jinja_node *parse_statements(lks_jinja_parser *parser) {
    lks_jinja_node *first = NULL;
    for (lks_jinja_node **tail = &first; parser->token->kind != LKS_JINJA_TOKEN_END;
         tail = &(*tail)->next) {
        if (parser->token->kind == LKS_JINJA_TOKEN_TEXT) {
            *tail = lks_jinja_new_node(parser, LKS_JINJA_NODE_OUTPUT,
                                       lks_jinja_new_node(parser, LKS_JINJA_NODE_CONSTANT, NULL));
            (*tail)->subject->value = parser->token->value;
            parser->token = parser->token->next;
        } else if (lks_jinja_accept(parser, "{{")) {
            *tail = parse_output(parser);
            lks_jinja_expect(parser, "}}");
        } else {
            lks_jinja_expect(parser, "{%");
            if (sees_end_of_block(parser)) {
                break;
            }
            *tail = parse_tag(parser);
            lks_jinja_expect(parser, "%}");
        }
    }
    return first;
}

lks_jinja_tree lks_jinja_parse(lks_jinja_state *state, const lks_jinja_token *tokens) {
    lks_jinja_parser parser = {.state = state, .token = tokens};
    parser.tree.statements = parse_statements(&parser);
    if (parser.token->kind != LKS_JINJA_TOKEN_END) {
        lks_jinja_fail(state, "'%.*s' has no block to end", LKS_JINJA_QUOTE(parser.token->value));
    }
    return parser.tree;
}
