#include "launcher/text/chat_template.h"

#include <string.h>

#include "base/array.h"
#include "base/byte_order_mark.h"
#include "base/memory.h"
#include "launcher/text/jinja/jinja.h"
#include "launcher/text/jinja/text.h"

/* Put after the text of a message that is to be continued, to find the place in the output. It is
 * the one that transformers uses, so a template that measures or changes text does the same. */
#define CONTINUE_MARK "CONTINUE_FINAL_MESSAGE_TAG"

typedef struct {
    lks_jinja_template *compiled; /* NULL if there is a problem */
    lks_error problem;
    bool takes_parts;
} variant;

struct lks_chat_template {
    variant usual, tool_use;
    bool has_tool_use;
    lks_buffer source;
    json_t *special_tokens; /* an object of strings */
};

static lks_buffer without_byte_order_mark(lks_buffer file) {
    size_t mark = lks_byte_order_mark_bytes(file.data, file.length);
    if (mark > 0) {
        file.data += mark;
        file.length -= mark;
    }
    return file;
}

/* NULL if the file is absent, or is malformed, in which case `problem` is set. */
static json_t *parse_asset(const lks_assets *assets, lks_asset asset, lks_error *problem) {
    lks_buffer file = without_byte_order_mark(assets->files[asset]);
    if (!file.data) {
        return NULL;
    }
    /* model_max_length is often 10^30, written out. */
    json_error_t error;
    json_t *json =
        json_loadb(file.data, file.length, JSON_DECODE_INT_AS_REAL | JSON_ALLOW_NUL, &error);
    if (!json) {
        lks_error_set(problem, "%s:%d: %s", lks_asset_name(asset), error.line, error.text);
    }
    return json;
}

/* Takes entries such as "bos_token": "<s>" and "bos_token": {"content": "<s>"}. */
static void add_special_tokens(json_t *tokens, json_t *settings, bool any_name) {
    const char *name;
    json_t *value;
    json_object_foreach(settings, name, value) {
        const char *suffix = strrchr(name, '_');
        json_t *text = json_is_object(value) ? json_object_get(value, "content") : value;
        if (json_is_string(text) && (any_name || (suffix && strcmp(suffix, "_token") == 0))) {
            json_object_set(tokens, name, text);
        }
    }
}

static json_t *collect_special_tokens(json_t *config, json_t *map) {
    /* The older file counts for more only beside settings that are as old. */
    bool config_wins = json_object_get(config, "added_tokens_decoder") != NULL;
    json_t *files[] = {config_wins ? map : config, config_wins ? config : map};
    json_t *tokens = json_object();
    for (size_t i = 0; i < LKS_LENGTH(files); i++) {
        add_special_tokens(tokens, files[i], false);
        add_special_tokens(tokens, json_object_get(files[i], "extra_special_tokens"), true);
    }
    if (config_wins) {
        const char *name;
        json_t *value;
        json_object_foreach(config, name, value) {
            if (json_is_null(value)) {
                json_object_del(tokens, name);
            }
        }
    }
    return tokens;
}

static void compile(lks_chat_template *template, variant *target, const char *source,
                    size_t length) {
    lks_buffer_append(&template->source, source, length);
    target->compiled = lks_jinja_compile(source, length, &target->problem);
    if (target->compiled) {
        target->takes_parts = lks_jinja_loops_over(target->compiled, "content");
    } else {
        lks_error_prefix(&target->problem, "chat template");
    }
}

/* Of a list of {"name", "template"}, or of an object. */
static const json_t *find_named(const json_t *templates, const char *wanted) {
    for (size_t i = 0; i < json_array_size(templates); i++) {
        const json_t *entry = json_array_get(templates, i);
        const char *name = json_string_value(json_object_get(entry, "name"));
        if (name && strcmp(name, wanted) == 0) {
            return json_object_get(entry, "template");
        }
    }
    return json_object_get(templates, wanted);
}

static void compile_setting(lks_chat_template *template, const json_t *setting) {
    const json_t *usual = json_is_string(setting) ? setting : find_named(setting, "default");
    const json_t *tool_use = find_named(setting, "tool_use");
    if (json_is_string(usual)) {
        compile(template, &template->usual, json_string_value(usual), json_string_length(usual));
    } else {
        lks_error_set(&template->usual.problem,
                      "the model has no %schat template; give one with --chat-template FILE, or "
                      "send completions",
                      json_array_size(setting) || json_object_size(setting) ? "default " : "");
    }
    template->has_tool_use = json_is_string(tool_use);
    if (template->has_tool_use) {
        compile(template, &template->tool_use, json_string_value(tool_use),
                json_string_length(tool_use));
    }
}

lks_chat_template *lks_chat_template_load(const lks_assets *assets, const lks_buffer *override) {
    lks_chat_template *template = LKS_NEW(lks_chat_template, 1);
    lks_error *problem = &template->usual.problem;
    bool has_file = override || assets->files[LKS_ASSET_CHAT_TEMPLATE].data;
    json_t *config = parse_asset(assets, LKS_ASSET_TOKENIZER_CONFIG, problem);
    json_t *map = parse_asset(assets, LKS_ASSET_SPECIAL_TOKENS, problem);
    json_t *wrapper = has_file ? NULL : parse_asset(assets, LKS_ASSET_CHAT_TEMPLATE_JSON, problem);
    template->special_tokens = collect_special_tokens(config, map);

    /* Without its special tokens a template would render, but wrongly. */
    bool readable = problem->message[0] == '\0';
    if (readable && has_file) {
        lks_buffer file =
            without_byte_order_mark(override ? *override : assets->files[LKS_ASSET_CHAT_TEMPLATE]);
        compile(template, &template->usual, file.data, file.length);
    } else if (readable) {
        const json_t *setting = json_object_get(wrapper, "chat_template");
        compile_setting(template, setting ? setting : json_object_get(config, "chat_template"));
    }
    json_decref(config);
    json_decref(map);
    json_decref(wrapper);
    return template;
}

void lks_chat_template_free(lks_chat_template *template) {
    if (template) {
        lks_jinja_free(template->usual.compiled);
        lks_jinja_free(template->tool_use.compiled);
        lks_buffer_free(&template->source);
        json_decref(template->special_tokens);
        free(template);
    }
}

static const variant *choose(const lks_chat_template *template, bool with_tools) {
    return with_tools && template->has_tool_use ? &template->tool_use : &template->usual;
}

static bool check_variant(const variant *chosen, lks_error *error) {
    return chosen->compiled || LKS_FAIL(error, "%s", chosen->problem.message);
}

bool lks_chat_template_check(const lks_chat_template *template, lks_error *error) {
    return check_variant(&template->usual, error);
}

const char *lks_chat_template_source(const lks_chat_template *template) {
    return template->source.data ? template->source.data : "";
}

const char *lks_chat_template_eos_token(const lks_chat_template *template) {
    return json_string_value(json_object_get(template->special_tokens, "eos_token"));
}

bool lks_chat_template_takes_parts(const lks_chat_template *template, bool with_tools) {
    return choose(template, with_tools)->takes_parts;
}

typedef LKS_ARRAY(lks_jinja_variable) variable_list;

static void add_variables(variable_list *variables, const json_t *object) {
    const char *name;
    json_t *value;
    json_object_foreach((json_t *)object, name, value) {
        LKS_PUSH(variables, (lks_jinja_variable){.name = name, .value = value});
    }
}

static bool render_messages(const lks_chat_template *template, const lks_chat *chat,
                            const json_t *messages, lks_buffer *prompt, lks_error *error) {
    /* The extra variables win over everything but the messages. */
    variable_list variables = {0};
    add_variables(&variables, template->special_tokens);
    LKS_PUSH(&variables, (lks_jinja_variable){"tools", chat->tools});
    LKS_PUSH(&variables, (lks_jinja_variable){"documents", chat->documents});
    LKS_PUSH(&variables, (lks_jinja_variable){"add_generation_prompt",
                                              json_boolean(chat->add_generation_prompt)});
    add_variables(&variables, chat->variables);
    LKS_PUSH(&variables, (lks_jinja_variable){"messages", messages});
    lks_jinja_input input = {
        .variables = variables.items,
        .variable_count = variables.count,
        .now = chat->now,
        .limits = LKS_JINJA_DEFAULT_LIMITS,
    };
    bool rendered =
        lks_jinja_render(choose(template, chat->tools)->compiled, &input, prompt, error);
    free(variables.items);
    return rendered || LKS_FAIL_WITHIN(error, "chat template");
}

/* Appends the mark to the last text of the last message, if it has any. */
static bool mark_final_text(json_t *messages) {
    json_t *text =
        json_object_get(json_array_get(messages, json_array_size(messages) - 1), "content");
    json_t *parts = text;
    for (size_t i = json_array_size(parts); i > 0 && !json_is_string(text); i--) {
        text = json_object_get(json_array_get(parts, i - 1), "text");
    }
    if (!json_is_string(text)) {
        return false;
    }
    lks_buffer marked = {0};
    lks_buffer_append(&marked, json_string_value(text), json_string_length(text));
    lks_buffer_append_string(&marked, CONTINUE_MARK " ");
    json_string_setn_nocheck(text, marked.data, marked.length);
    lks_buffer_free(&marked);
    return true;
}

/* Cuts what was appended after `start` at its last mark. */
static bool cut_at_mark(lks_buffer *prompt, size_t start) {
    lks_jinja_value text = lks_jinja_string(prompt->data + start, prompt->length - start);
    size_t mark_bytes = strlen(CONTINUE_MARK);
    for (size_t end = text.length; end >= mark_bytes; end--) {
        size_t cut = end - mark_bytes;
        if (memcmp(text.bytes + cut, CONTINUE_MARK, mark_bytes) != 0) {
            continue;
        }
        /* A template that trimmed the mark's space would have trimmed the text's too. */
        bool trims = text.bytes[end] != ' ';
        while (trims && cut > 0 &&
               lks_jinja_is_space(lks_jinja_code_point(text, lks_jinja_before(text, cut)))) {
            cut = lks_jinja_before(text, cut);
        }
        lks_buffer_truncate(prompt, start + cut);
        return true;
    }
    lks_buffer_truncate(prompt, start);
    return false;
}

static bool render_continued(const lks_chat_template *template, const lks_chat *chat,
                             lks_buffer *prompt, lks_error *error) {
    if (chat->add_generation_prompt) {
        return LKS_FAIL(error, "continue_final_message needs add_generation_prompt to be false");
    }
    size_t start = prompt->length;
    json_t *messages = json_deep_copy(chat->messages);
    bool rendered =
        mark_final_text(messages)
            ? render_messages(template, chat, messages, prompt, error)
            : LKS_FAIL(error, "continue_final_message is set, but the last message has no text");
    json_decref(messages);
    if (rendered && !cut_at_mark(prompt, start)) {
        return LKS_FAIL(
            error,
            "continue_final_message is set, but the chat template drops the last message's text");
    }
    return rendered;
}

bool lks_chat_template_render(const lks_chat_template *template, const lks_chat *chat,
                              lks_buffer *prompt, lks_error *error) {
    if (!check_variant(choose(template, chat->tools), error)) {
        return false;
    }
    return chat->continue_final_message
               ? render_continued(template, chat, prompt, error)
               : render_messages(template, chat, chat->messages, prompt, error);
}
