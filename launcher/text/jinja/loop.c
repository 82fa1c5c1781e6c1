/* For loops and their `loop` variable. */
#include "launcher/text/jinja/builtins.h"
#include "launcher/text/jinja/interpreter.h"
#include "launcher/text/jinja/text.h"

/* A loop's condition is tested as late as possible, because the body may change what it reads. */
struct lks_jinja_loop {
    const lks_jinja_node *node;
    lks_jinja_scope *scope; /* around the loop */
    lks_jinja_value items;
    uint32_t *kept; /* the indices of the items that passed the condition; NULL without one */
    size_t kept_count, tested_count;
    size_t index; /* among the kept items */
    int depth;
    lks_jinja_value last_seen; /* the arguments of the last loop.changed() */
};

/* Whether the loop has an iteration `index`. */
static bool reaches(lks_jinja_state *state, lks_jinja_loop *loop, size_t index) {
    while (loop->kept_count <= index && loop->tested_count < loop->items.length) {
        size_t candidate = loop->tested_count++;
        lks_jinja_region mark = state->memory;
        int64_t escapes = state->escapes;
        lks_jinja_scope *scope = lks_jinja_new_scope(state, loop->scope);
        lks_jinja_assign(state, scope, loop->node->target, lks_jinja_at(loop->items, candidate));
        if (lks_jinja_truth(lks_jinja_evaluate(state, scope, loop->node->condition))) {
            loop->kept[loop->kept_count++] = candidate;
        }
        if (state->escapes == escapes) {
            lks_jinja_release(&state->memory, mark);
        }
    }
    return index < loop->kept_count;
}

static lks_jinja_value item_at(const lks_jinja_loop *loop, size_t index) {
    return lks_jinja_at(loop->items, loop->kept ? loop->kept[index] : index);
}

/* What an iteration allocates is garbage afterwards, unless something outside was given it. */
static lks_jinja_flow run_iteration(lks_jinja_state *state, lks_jinja_loop *loop) {
    lks_jinja_region mark = state->memory;
    int64_t escapes = state->escapes;
    lks_jinja_scope *scope = lks_jinja_new_scope(state, loop->scope);
    lks_jinja_bind(state, scope, lks_jinja_literal("loop"),
                   (lks_jinja_value){.kind = LKS_JINJA_LOOP, .loop = loop});
    state->line = loop->node->line;
    lks_jinja_assign(state, scope, loop->node->target, item_at(loop, loop->index));
    lks_jinja_flow flow = lks_jinja_execute(state, scope, loop->node->body);
    if (state->escapes == escapes) {
        lks_jinja_release(&state->memory, mark);
    }
    return flow;
}

lks_jinja_flow lks_jinja_run_loop(lks_jinja_state *state, lks_jinja_scope *scope,
                                  const lks_jinja_node *node, lks_jinja_value items, int depth) {
    lks_jinja_loop *loop = LKS_JINJA_NEW(state, lks_jinja_loop, 1);
    *loop = (lks_jinja_loop){
        .node = node, .scope = scope, .items = lks_jinja_iterate(state, items), .depth = depth};
    if (node->condition) {
        loop->kept = LKS_JINJA_NEW(state, uint32_t, loop->items.length);
    } else {
        loop->kept_count = loop->tested_count = loop->items.length;
    }
    /* Jinja runs the else block unless some iteration got to the end of the body. */
    bool finished_one = false;
    lks_jinja_flow flow = LKS_JINJA_FINISHED;
    for (size_t i = 0; flow != LKS_JINJA_BROKE && reaches(state, loop, i); i++) {
        loop->index = i;
        flow = run_iteration(state, loop);
        finished_one |= flow == LKS_JINJA_FINISHED;
    }
    return finished_one
               ? LKS_JINJA_FINISHED
               : lks_jinja_execute(state, lks_jinja_new_scope(state, scope), node->otherwise);
}

lks_jinja_value lks_jinja_call_loop(lks_jinja_state *state, const lks_jinja_loop *loop,
                                    lks_jinja_value items) {
    if (!loop->node->recursive) {
        lks_jinja_fail(state, "only a loop that is marked 'recursive' can be called");
    }
    size_t start = state->text.length;
    lks_jinja_run_loop(state, loop->scope, loop->node, items, loop->depth + 1);
    return lks_jinja_take_text(state, start);
}

static lks_jinja_value cycle(lks_jinja_state *state, const lks_jinja_call *call) {
    if (call->rest.length == 0) {
        lks_jinja_fail(state, "loop.cycle needs values");
    }
    return call->rest.items[call->self.loop->index % call->rest.length];
}

static lks_jinja_value changed(lks_jinja_state *state, const lks_jinja_call *call) {
    bool differs = !lks_jinja_equal(state, call->self.loop->last_seen, call->rest);
    call->self.loop->last_seen = call->rest;
    state->escapes++;
    return lks_jinja_boolean(differs);
}

lks_jinja_value lks_jinja_loop_attribute(lks_jinja_state *state, lks_jinja_loop *loop,
                                         lks_jinja_value name) {
    static const lks_jinja_builtin methods[] = {
        {"cycle", cycle, .variadic = true},
        {"changed", changed, .variadic = true},
        {0},
    };
    size_t index = loop->index;
    if (lks_jinja_is(name, "index") || lks_jinja_is(name, "index0")) {
        return lks_jinja_integer(index + lks_jinja_is(name, "index"));
    }
    if (lks_jinja_is(name, "first")) {
        return lks_jinja_boolean(index == 0);
    }
    if (lks_jinja_is(name, "last")) {
        return lks_jinja_boolean(!reaches(state, loop, index + 1));
    }
    if (lks_jinja_is(name, "previtem") && index > 0) {
        return item_at(loop, index - 1);
    }
    if (lks_jinja_is(name, "nextitem") && reaches(state, loop, index + 1)) {
        return item_at(loop, index + 1);
    }
    if (lks_jinja_is(name, "length") || lks_jinja_is(name, "revindex") ||
        lks_jinja_is(name, "revindex0")) {
        reaches(state, loop, SIZE_MAX);
        size_t passed = lks_jinja_is(name, "length") ? 0 : index + lks_jinja_is(name, "revindex0");
        return lks_jinja_integer(loop->kept_count - passed);
    }
    if (lks_jinja_is(name, "depth") || lks_jinja_is(name, "depth0")) {
        return lks_jinja_integer(loop->depth + lks_jinja_is(name, "depth"));
    }
    const lks_jinja_builtin *method = lks_jinja_find_builtin(methods, name);
    return method ? lks_jinja_bound(state, method,
                                    (lks_jinja_value){.kind = LKS_JINJA_LOOP, .loop = loop})
                  : lks_jinja_undefined(name);
}
