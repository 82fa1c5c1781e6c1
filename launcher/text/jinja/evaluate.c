#include "launcher/text/jinja/builtins.h"
#include "launcher/text/jinja/interpreter.h"
#include "launcher/text/jinja/text.h"

static lks_jinja_value evaluate_name(lks_jinja_state *state, const lks_jinja_scope *scope,
                                     const lks_jinja_node *node) {
    const lks_jinja_value *variable = lks_jinja_look_up(state, scope, node->value);
    if (variable) {
        return *variable;
    }
    return node->builtin ? (lks_jinja_value){.kind = LKS_JINJA_FUNCTION, .function = node->builtin}
                         : lks_jinja_undefined(node->value);
}

static lks_jinja_value evaluate_list(lks_jinja_state *state, lks_jinja_scope *scope,
                                     const lks_jinja_node *first, lks_jinja_kind kind) {
    lks_jinja_builder list = {0};
    for (const lks_jinja_node *item = first; item; item = item->next) {
        lks_jinja_push(state, &list, lks_jinja_evaluate(state, scope, item));
    }
    return lks_jinja_finish(list, kind);
}

static lks_jinja_value evaluate_dict(lks_jinja_state *state, lks_jinja_scope *scope,
                                     const lks_jinja_node *node) {
    lks_jinja_value items = evaluate_list(state, scope, node->arguments, LKS_JINJA_LIST);
    lks_jinja_value dict = lks_jinja_new_dict(state);
    for (size_t i = 0; i < items.length; i += 2) {
        lks_jinja_put(state, dict.dict, items.items[i], items.items[i + 1]);
    }
    return dict;
}

static lks_jinja_arguments evaluate_arguments(lks_jinja_state *state, lks_jinja_scope *scope,
                                              const lks_jinja_node *node) {
    lks_jinja_builder positional = {0};
    lks_jinja_dict keywords = {0};
    for (const lks_jinja_node *argument = node->arguments; argument; argument = argument->next) {
        lks_jinja_value value = lks_jinja_evaluate(state, scope, argument->subject);
        if (argument->kind == LKS_JINJA_NODE_POSITIONAL) {
            lks_jinja_push(state, &positional, value);
        } else if (argument->kind == LKS_JINJA_NODE_KEYWORD) {
            lks_jinja_put(state, &keywords, argument->value, value);
        } else if (argument->kind == LKS_JINJA_NODE_SPREAD) {
            lks_jinja_value items = lks_jinja_iterate(state, value);
            for (size_t i = 0; i < items.length; i++) {
                lks_jinja_push(state, &positional, lks_jinja_at(items, i));
            }
        } else if (value.kind == LKS_JINJA_DICT) {
            for (size_t i = 0; i < value.dict->count; i++) {
                const lks_jinja_value *pair = &value.dict->pairs[2 * i];
                lks_jinja_put(state, &keywords, lks_jinja_need_string(state, pair[0]), pair[1]);
            }
        } else {
            lks_jinja_refuse(state, "take keyword arguments from", value);
        }
    }
    return (lks_jinja_arguments){.positional = lks_jinja_finish(positional, LKS_JINJA_TUPLE),
                                 .keywords = keywords};
}

static bool is_parameter(lks_jinja_state *state, const lks_jinja_node *macro, lks_jinja_value name,
                         size_t filled) {
    size_t index = 0;
    for (const lks_jinja_node *parameter = macro->arguments; parameter;
         parameter = parameter->next) {
        lks_jinja_spend(state, 1);
        if (index++ >= filled && lks_jinja_same_text(parameter->value, name)) {
            return true;
        }
    }
    return false;
}

/* Binds `caller`, `varargs` and `kwargs`. */
static void bind_extras(lks_jinja_state *state, lks_jinja_scope *scope, const lks_jinja_node *macro,
                        const lks_jinja_arguments *arguments, size_t used) {
    lks_jinja_value varargs = lks_jinja_slice(state, arguments->positional, lks_jinja_integer(used),
                                              lks_jinja_none(), lks_jinja_none());
    if (macro->takes_varargs) {
        lks_jinja_bind(state, scope, lks_jinja_literal("varargs"), varargs);
    } else if (varargs.length) {
        lks_jinja_fail(state, "the macro '%.*s' takes at most %zu arguments",
                       LKS_JINJA_QUOTE(macro->value), used);
    }
    lks_jinja_value kwargs = lks_jinja_new_dict(state);
    for (size_t i = 0; i < arguments->keywords.count; i++) {
        const lks_jinja_value *pair = &arguments->keywords.pairs[2 * i];
        if (lks_jinja_is(pair[0], "caller")) {
            lks_jinja_bind(state, scope, pair[0], pair[1]);
        } else if (!is_parameter(state, macro, pair[0], arguments->positional.length)) {
            if (!macro->takes_kwargs) {
                lks_jinja_fail(state, "the macro '%.*s' takes no argument '%.*s'",
                               LKS_JINJA_QUOTE(macro->value), LKS_JINJA_QUOTE(pair[0]));
            }
            lks_jinja_put(state, kwargs.dict, pair[0], pair[1]);
        }
    }
    if (macro->takes_kwargs) {
        lks_jinja_bind(state, scope, lks_jinja_literal("kwargs"), kwargs);
    }
}

static lks_jinja_value capture(lks_jinja_state *state, lks_jinja_scope *scope,
                               const lks_jinja_node *body) {
    size_t start = state->text.length;
    lks_jinja_execute(state, scope, body);
    return lks_jinja_take_text(state, start);
}

static lks_jinja_value call_macro(lks_jinja_state *state, lks_jinja_value callee,
                                  const lks_jinja_arguments *arguments) {
    lks_jinja_scope *scope = lks_jinja_new_scope(state, callee.closure);
    size_t index = 0;
    for (const lks_jinja_node *parameter = callee.macro->arguments; parameter;
         parameter = parameter->next) {
        const lks_jinja_value *given =
            index < arguments->positional.length
                ? &arguments->positional.items[index]
                : lks_jinja_find(state, &arguments->keywords, parameter->value);
        lks_jinja_value value = given ? *given : lks_jinja_undefined(parameter->value);
        if (!given && parameter->subject) {
            value = lks_jinja_evaluate(state, scope, parameter->subject);
        }
        lks_jinja_bind(state, scope, parameter->value, value);
        index++;
    }
    bind_extras(state, scope, callee.macro, arguments, index);
    return capture(state, scope, callee.macro->body);
}

static lks_jinja_value evaluate_call(lks_jinja_state *state, lks_jinja_scope *scope,
                                     const lks_jinja_node *node, lks_jinja_value callee) {
    lks_jinja_arguments arguments = evaluate_arguments(state, scope, node);
    if (callee.kind == LKS_JINJA_MACRO) {
        return call_macro(state, callee, &arguments);
    }
    if (callee.kind == LKS_JINJA_FUNCTION) {
        return lks_jinja_invoke(state, callee.function,
                                callee.receiver ? *callee.receiver : lks_jinja_none(), &arguments);
    }
    if (callee.kind == LKS_JINJA_LOOP && arguments.positional.length == 1) {
        return lks_jinja_call_loop(state, callee.loop, arguments.positional.items[0]);
    }
    if (callee.kind == LKS_JINJA_UNDEFINED && !callee.reason) {
        callee.reason = "is undefined, or is a function or method that is not supported";
    }
    lks_jinja_refuse(state, "call", callee);
}

/* An unknown name fails only when it is reached, as it does in a branch of Jinja's. */
static lks_jinja_value evaluate_filter_or_test(lks_jinja_state *state, lks_jinja_scope *scope,
                                               const lks_jinja_node *node,
                                               lks_jinja_value subject) {
    if (!node->builtin) {
        lks_jinja_refuse_builtin(state, node->kind == LKS_JINJA_NODE_TEST ? "test" : "filter",
                                 node->value);
    }
    lks_jinja_arguments arguments = evaluate_arguments(state, scope, node);
    return lks_jinja_invoke(state, node->builtin, subject, &arguments);
}

static lks_jinja_value evaluate_comparison(lks_jinja_state *state, lks_jinja_scope *scope,
                                           const lks_jinja_node *node, lks_jinja_value left) {
    for (const lks_jinja_node *link = node->arguments; link; link = link->next) {
        lks_jinja_value right = lks_jinja_evaluate(state, scope, link->operand);
        if (!lks_jinja_operate(state, link->operation, left, right).integer) {
            return lks_jinja_boolean(false);
        }
        left = right;
    }
    return lks_jinja_boolean(true);
}

/* The expressions that start by evaluating their subject. */
static lks_jinja_value apply(lks_jinja_state *state, lks_jinja_scope *scope,
                             const lks_jinja_node *node, lks_jinja_value subject) {
    switch (node->kind) {
    case LKS_JINJA_NODE_ATTRIBUTE:
        return lks_jinja_attribute(state, subject, node->value);
    case LKS_JINJA_NODE_ITEM:
        return lks_jinja_item(state, subject, lks_jinja_evaluate(state, scope, node->operand));
    case LKS_JINJA_NODE_SLICE: {
        lks_jinja_value bounds = evaluate_list(state, scope, node->arguments, LKS_JINJA_LIST);
        return lks_jinja_slice(state, subject, lks_jinja_at(bounds, 0), lks_jinja_at(bounds, 1),
                               lks_jinja_at(bounds, 2));
    }
    case LKS_JINJA_NODE_CALL:
        return evaluate_call(state, scope, node, subject);
    case LKS_JINJA_NODE_FILTER:
    case LKS_JINJA_NODE_TEST:
        return evaluate_filter_or_test(state, scope, node, subject);
    case LKS_JINJA_NODE_SIGN:
        lks_jinja_need_number(state, subject);
        return lks_jinja_operate(state, LKS_JINJA_MULTIPLY, subject, node->value);
    case LKS_JINJA_NODE_NOT:
        return lks_jinja_boolean(!lks_jinja_truth(subject));
    case LKS_JINJA_NODE_AND:
        return lks_jinja_truth(subject) ? lks_jinja_evaluate(state, scope, node->operand) : subject;
    case LKS_JINJA_NODE_OR:
        return lks_jinja_truth(subject) ? subject : lks_jinja_evaluate(state, scope, node->operand);
    case LKS_JINJA_NODE_COMPARE:
        return evaluate_comparison(state, scope, node, subject);
    default:
        return lks_jinja_operate(state, node->operation, subject,
                                 lks_jinja_evaluate(state, scope, node->operand));
    }
}

static lks_jinja_value evaluate_node(lks_jinja_state *state, lks_jinja_scope *scope,
                                     const lks_jinja_node *node) {
    switch (node->kind) {
    case LKS_JINJA_NODE_CONSTANT:
        return node->value;
    case LKS_JINJA_NODE_NAME:
        return evaluate_name(state, scope, node);
    case LKS_JINJA_NODE_LIST:
        return evaluate_list(state, scope, node->arguments, LKS_JINJA_LIST);
    case LKS_JINJA_NODE_TUPLE:
        return evaluate_list(state, scope, node->arguments, LKS_JINJA_TUPLE);
    case LKS_JINJA_NODE_DICT:
        return evaluate_dict(state, scope, node);
    case LKS_JINJA_NODE_CHOICE: {
        bool holds = lks_jinja_truth(lks_jinja_evaluate(state, scope, node->condition));
        return lks_jinja_evaluate(state, scope, holds ? node->subject : node->otherwise);
    }
    case LKS_JINJA_NODE_CAPTURE:
        return capture(state, lks_jinja_new_scope(state, scope), node->body);
    case LKS_JINJA_NODE_MACRO:
        return (lks_jinja_value){.kind = LKS_JINJA_MACRO, .macro = node, .closure = scope};
    default:
        return apply(state, scope, node, lks_jinja_evaluate(state, scope, node->subject));
    }
}

lks_jinja_value lks_jinja_evaluate(lks_jinja_state *state, lks_jinja_scope *scope,
                                   const lks_jinja_node *node) {
    int outer_line = state->line;
    state->line = node->line;
    lks_jinja_enter(state);
    lks_jinja_value value = evaluate_node(state, scope, node);
    lks_jinja_leave(state);
    state->line = outer_line;
    return value;
}
