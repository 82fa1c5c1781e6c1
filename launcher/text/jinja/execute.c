#include "launcher/text/jinja/interpreter.h"
#include "launcher/text/jinja/print.h"
#include "launcher/text/jinja/text.h"

typedef struct binding {
    lks_jinja_value name, value;
    struct binding *next;
} binding;

struct lks_jinja_scope {
    lks_jinja_scope *parent;
    binding *bindings;
};

lks_jinja_scope *lks_jinja_new_scope(lks_jinja_state *state, lks_jinja_scope *parent) {
    lks_jinja_scope *scope = LKS_JINJA_NEW(state, lks_jinja_scope, 1);
    scope->parent = parent;
    return scope;
}

static binding *find_binding(lks_jinja_state *state, const lks_jinja_scope *scope,
                             lks_jinja_value name) {
    size_t passed = 0;
    binding *found = scope->bindings;
    for (; found && !lks_jinja_same_text(found->name, name); found = found->next) {
        passed++;
    }
    state->steps += (int64_t)(passed / 16); /* the next step checks the limit */
    return found;
}

void lks_jinja_bind(lks_jinja_state *state, lks_jinja_scope *scope, lks_jinja_value name,
                    lks_jinja_value value) {
    binding *variable = find_binding(state, scope, name);
    if (!variable) {
        variable = LKS_JINJA_NEW(state, binding, 1);
        *variable = (binding){.name = name, .next = scope->bindings};
        scope->bindings = variable;
    }
    variable->value = value;
}

const lks_jinja_value *lks_jinja_look_up(lks_jinja_state *state, const lks_jinja_scope *scope,
                                         lks_jinja_value name) {
    for (; scope; scope = scope->parent) {
        const binding *variable = find_binding(state, scope, name);
        if (variable) {
            return &variable->value;
        }
    }
    return NULL;
}

static void assign_field(lks_jinja_state *state, lks_jinja_scope *scope,
                         const lks_jinja_node *target, lks_jinja_value value) {
    lks_jinja_value owner = lks_jinja_evaluate(state, scope, target->subject);
    if (owner.kind != LKS_JINJA_NAMESPACE) {
        lks_jinja_refuse(state, "set a field of", owner);
    }
    size_t fields = owner.dict->count;
    lks_jinja_put(state, owner.dict, target->value, value);
    bool self_contained = value.kind == LKS_JINJA_NONE || lks_jinja_is_number(value);
    state->escapes += !self_contained || owner.dict->count != fields;
}

static void unpack(lks_jinja_state *state, lks_jinja_scope *scope, const lks_jinja_node *targets,
                   lks_jinja_value value) {
    lks_jinja_value items = lks_jinja_iterate(state, value);
    size_t count = 0;
    for (const lks_jinja_node *target = targets; target; target = target->next) {
        count++;
    }
    if (count != items.length) {
        lks_jinja_fail(state, "cannot unpack %zu values into %zu names", items.length, count);
    }
    for (size_t i = 0; targets; targets = targets->next) {
        lks_jinja_assign(state, scope, targets, lks_jinja_at(items, i++));
    }
}

void lks_jinja_assign(lks_jinja_state *state, lks_jinja_scope *scope, const lks_jinja_node *target,
                      lks_jinja_value value) {
    if (target->kind == LKS_JINJA_NODE_NAME) {
        lks_jinja_bind(state, scope, target->value, value);
    } else if (target->kind == LKS_JINJA_NODE_ATTRIBUTE) {
        assign_field(state, scope, target, value);
    } else {
        unpack(state, scope, target->arguments, value);
    }
}

static lks_jinja_flow execute_with(lks_jinja_state *state, lks_jinja_scope *scope,
                                   const lks_jinja_node *node) {
    lks_jinja_scope *inner = lks_jinja_new_scope(state, scope);
    for (const lks_jinja_node *set = node->arguments; set; set = set->next) {
        lks_jinja_assign(state, inner, set->target, lks_jinja_evaluate(state, scope, set->subject));
    }
    return lks_jinja_execute(state, inner, node->body);
}

static lks_jinja_flow execute_statement(lks_jinja_state *state, lks_jinja_scope *scope,
                                        const lks_jinja_node *node) {
    switch (node->kind) {
    case LKS_JINJA_NODE_OUTPUT:
        lks_jinja_print(state, lks_jinja_evaluate(state, scope, node->subject));
        return LKS_JINJA_FINISHED;
    case LKS_JINJA_NODE_SET:
        lks_jinja_assign(state, scope, node->target,
                         lks_jinja_evaluate(state, scope, node->subject));
        return LKS_JINJA_FINISHED;
    case LKS_JINJA_NODE_IF: {
        bool holds = lks_jinja_truth(lks_jinja_evaluate(state, scope, node->condition));
        return lks_jinja_execute(state, scope, holds ? node->body : node->otherwise);
    }
    case LKS_JINJA_NODE_FOR:
        return lks_jinja_run_loop(state, scope, node,
                                  lks_jinja_evaluate(state, scope, node->subject), 0);
    case LKS_JINJA_NODE_WITH:
        return execute_with(state, scope, node);
    default:
        return node->kind == LKS_JINJA_NODE_BREAK ? LKS_JINJA_BROKE : LKS_JINJA_CONTINUED;
    }
}

lks_jinja_flow lks_jinja_execute(lks_jinja_state *state, lks_jinja_scope *scope,
                                 const lks_jinja_node *statements) {
    lks_jinja_enter(state);
    lks_jinja_flow flow = LKS_JINJA_FINISHED;
    for (const lks_jinja_node *node = statements; node && flow == LKS_JINJA_FINISHED;
         node = node->next) {
        state->line = node->line;
        flow = execute_statement(state, scope, node);
    }
    lks_jinja_leave(state);
    return flow;
}
