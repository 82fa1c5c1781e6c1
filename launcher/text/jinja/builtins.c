#include "launcher/text/jinja/builtins.h"

#include "launcher/text/jinja/text.h"

const lks_jinja_builtin *lks_jinja_find_builtin(const lks_jinja_builtin *table,
                                                lks_jinja_value name) {
    for (; table->name; table++) {
        if (lks_jinja_is(name, table->name)) {
            return table;
        }
    }
    return NULL;
}

void lks_jinja_refuse_builtin(lks_jinja_state *state, const char *sort, lks_jinja_value name) {
    lks_jinja_fail(state, "the %s '%.*s' is not supported", sort, LKS_JINJA_QUOTE(name));
}

lks_jinja_value lks_jinja_bound(lks_jinja_state *state, const lks_jinja_builtin *method,
                                lks_jinja_value receiver) {
    lks_jinja_value *kept = LKS_JINJA_NEW(state, lks_jinja_value, 1);
    *kept = receiver;
    return (lks_jinja_value){.kind = LKS_JINJA_FUNCTION, .function = method, .receiver = kept};
}

static void bind_keywords(lks_jinja_state *state, const lks_jinja_builtin *builtin,
                          int parameter_count, lks_jinja_call *call) {
    for (size_t i = 0; i < call->keywords->count; i++) {
        const lks_jinja_value *pair = &call->keywords->pairs[2 * i];
        int index = 0;
        while (index < parameter_count && !lks_jinja_is(pair[0], builtin->parameters[index])) {
            index++;
        }
        if (index < parameter_count && !call->given[index]) {
            call->arguments[index] = pair[1];
            call->given[index] = true;
        } else if (!builtin->variadic) {
            lks_jinja_fail(state, "'%s' got an unexpected argument '%.*s'", builtin->name,
                           LKS_JINJA_QUOTE(pair[0]));
        }
    }
}

lks_jinja_value lks_jinja_invoke(lks_jinja_state *state, const lks_jinja_builtin *builtin,
                                 lks_jinja_value self, const lks_jinja_arguments *arguments) {
    lks_jinja_call call = {.self = self,
                           .rest = arguments->positional,
                           .keywords = &arguments->keywords,
                           .variant = builtin->variant};
    int count = 0;
    for (; count < LKS_JINJA_MAX_PARAMETERS && builtin->parameters[count]; count++) {
        if (call.rest.length) {
            call.arguments[count] = *call.rest.items++;
            call.given[count] = true;
            call.rest.length--;
        }
    }
    if (call.rest.length && !builtin->variadic) {
        lks_jinja_fail(state, "'%s' takes at most %d arguments", builtin->name, count);
    }
    bind_keywords(state, builtin, count, &call);
    for (int i = 0; i < builtin->required; i++) {
        if (!call.given[i]) {
            lks_jinja_fail(state, "'%s' needs the argument '%s'", builtin->name,
                           builtin->parameters[i]);
        }
    }
    lks_jinja_spend(state, 1 + arguments->keywords.count);
    lks_jinja_enter(state);
    lks_jinja_value result = builtin->run(state, &call);
    lks_jinja_leave(state);
    return result;
}

bool lks_jinja_has_argument(const lks_jinja_call *call, int index) {
    return call->given[index] && call->arguments[index].kind != LKS_JINJA_NONE;
}

lks_jinja_value lks_jinja_argument_or(const lks_jinja_call *call, int index,
                                      lks_jinja_value fallback) {
    return lks_jinja_has_argument(call, index) ? call->arguments[index] : fallback;
}

int64_t lks_jinja_integer_or(lks_jinja_state *state, const lks_jinja_call *call, int index,
                             int64_t fallback) {
    return lks_jinja_need_integer(state,
                                  lks_jinja_argument_or(call, index, lks_jinja_integer(fallback)));
}
