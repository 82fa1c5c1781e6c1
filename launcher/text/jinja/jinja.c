#include "launcher/text/jinja/jinja.h"

#include "base/memory.h"
#include "launcher/text/jinja/interpreter.h"
#include "launcher/text/jinja/parser.h"
#include "launcher/text/jinja/text.h"

struct lks_jinja_template {
    lks_jinja_region memory;
    lks_jinja_tree tree;
};

static bool try_parse(lks_jinja_state *state, const char *source, size_t length,
                      lks_jinja_tree *tree) {
    if (setjmp(state->on_failure)) {
        return false;
    }
    *tree = lks_jinja_parse(state, lks_jinja_tokenize(state, source, length));
    return true;
}

lks_jinja_template *lks_jinja_compile(const char *source, size_t length, lks_error *error) {
    lks_jinja_template *template = LKS_NEW(lks_jinja_template, 1);
    lks_jinja_state state = {.limits = LKS_JINJA_DEFAULT_LIMITS, .error = error};
    bool parsed = try_parse(&state, source, length, &template->tree);
    template->memory = state.memory;
    lks_buffer_free(&state.text);
    if (!parsed) {
        lks_jinja_free(template);
        return NULL;
    }
    return template;
}

void lks_jinja_free(lks_jinja_template *template) {
    if (template) {
        lks_jinja_release(&template->memory, (lks_jinja_region){0});
        free(template);
    }
}

static bool try_render(lks_jinja_state *state, const lks_jinja_template *template,
                       const lks_jinja_input *input) {
    if (setjmp(state->on_failure)) {
        return false;
    }
    lks_jinja_scope *scope = lks_jinja_new_scope(state, NULL);
    for (size_t i = 0; i < input->variable_count; i++) {
        const lks_jinja_variable *variable = &input->variables[i];
        lks_jinja_bind(state, scope, lks_jinja_literal(variable->name),
                       lks_jinja_from_json(state, variable->value));
    }
    lks_jinja_execute(state, scope, template->tree.statements);
    return true;
}

bool lks_jinja_render(const lks_jinja_template *template, const lks_jinja_input *input,
                      lks_buffer *output, lks_error *error) {
    lks_jinja_state state = {.limits = input->limits, .now = input->now, .error = error};
    bool rendered = try_render(&state, template, input);
    lks_jinja_release(&state.memory, (lks_jinja_region){0});
    if (rendered) {
        lks_buffer_append(output, state.text.data, state.text.length);
    }
    lks_buffer_free(&state.text);
    return rendered;
}

/* The expression whose items `node` filters, slices or prefers. */
static const lks_jinja_node *origin(const lks_jinja_node *node) {
    while (node->kind == LKS_JINJA_NODE_FILTER || node->kind == LKS_JINJA_NODE_SLICE ||
           node->kind == LKS_JINJA_NODE_OR || node->kind == LKS_JINJA_NODE_CHOICE) {
        node = node->subject;
    }
    return node;
}

/* Whether `node` is name, x.name, x['name'] or x.get('name'). */
static bool reads(const lks_jinja_node *node, const char *name) {
    if (node->kind == LKS_JINJA_NODE_ITEM) {
        node = node->operand;
    } else if (node->kind == LKS_JINJA_NODE_CALL && node->arguments &&
               lks_jinja_is(node->subject->value, "get")) {
        node = node->arguments->subject;
    }
    return lks_jinja_is(node->value, name);
}

bool lks_jinja_loops_over(const lks_jinja_template *template, const char *name) {
    for (const lks_jinja_node *loop = template->tree.loops; loop; loop = loop->earlier) {
        const lks_jinja_node *items = origin(loop->subject);
        if (reads(items, name)) {
            return true;
        }
        const lks_jinja_node *set =
            items->kind == LKS_JINJA_NODE_NAME ? template->tree.assignments : NULL;
        for (; set; set = set->earlier) {
            if (lks_jinja_same_text(set->target->value, items->value) &&
                reads(origin(set->subject), name)) {
                return true;
            }
        }
    }
    return false;
}
