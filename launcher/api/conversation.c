#include "launcher/api/conversation.h"

#include <string.h>
#include <time.h>

#include "launcher/api/images.h"

/* The text of one part of a message's content, or NULL if it has none. */
static json_t *read_part(json_t *part, lks_refusal *refusal) {
    static const struct {
        const char *type, *member;
    } kinds[] = {
        {"text", "text"},       {"input_text", "text"},   {"output_text", "text"},
        {"refusal", "refusal"}, {"thinking", "thinking"},
    };
    if (json_is_string(part)) {
        return part;
    }
    const json_t *type = lks_member(part, "type");
    for (size_t i = 0; i < LKS_LENGTH(kinds); i++) {
        if (lks_json_says(type, kinds[i].type)) {
            json_t *text = lks_member(part, kinds[i].member);
            if (json_is_string(text)) {
                return text;
            }
            lks_field_refuse(&(lks_fields){part, refusal}, kinds[i].member, "a string");
            return NULL;
        }
    }
    refusal->code = type ? "unsupported" : "invalid_value";
    lks_error_set(&refusal->error,
                  "`content` has a part whose `type` is %s, but only parts such as {\"type\": "
                  "\"text\", \"text\": \"...\"} and \"image_url\" ones are supported",
                  lks_quote(type).text);
    return NULL;
}

static void join_parts(const json_t *parts, lks_buffer *joined) {
    lks_buffer_append_string(joined, "");
    for (size_t i = 0; i < json_array_size(parts); i++) {
        const json_t *text = json_object_get(json_array_get(parts, i), "text");
        if (text) {
            lks_buffer_append_string(joined, i > 0 ? "\n" : "");
            lks_buffer_append(joined, json_string_value(text), json_string_length(text));
        }
    }
}

/* The part as templates know it, or NULL. */
static json_t *adapt_part(const lks_api *api, json_t *part, lks_refusal *refusal) {
    if (lks_is_image_part(part)) {
        return lks_image_part_check(api, part, refusal) ? json_pack("{s:s}", "type", "image")
                                                        : NULL;
    }
    json_t *text = read_part(part, refusal);
    return text ? json_pack("{s:s, s:O}", "type", "text", "text", text) : NULL;
}

/* Leaves `content` a string, or a list of parts if the template takes those or there are images. */
static bool adapt_content(const lks_api *api, json_t *message, bool takes_parts,
                          lks_refusal *refusal) {
    const json_t *content = lks_member(message, "content");
    if (json_is_string(content)) {
        return true;
    }
    if (!content && lks_json_says(lks_member(message, "role"), "assistant")) {
        json_object_set_new(message, "content", json_string(""));
        return true;
    }
    if (!json_is_array(content)) {
        return lks_field_refuse(&(lks_fields){message, refusal}, "content",
                                "a string or a list of parts");
    }
    json_t *parts = json_array();
    for (size_t i = 0; i < json_array_size(content); i++) {
        json_t *part = adapt_part(api, json_array_get(content, i), refusal);
        if (!part) {
            json_decref(parts);
            return false;
        }
        json_array_append_new(parts, part);
        takes_parts |= !lks_member(part, "text");
    }
    if (takes_parts) {
        json_object_set(message, "content", parts);
    } else {
        lks_buffer joined = {0};
        join_parts(parts, &joined);
        json_object_set_new(message, "content", json_stringn(joined.data, joined.length));
        lks_buffer_free(&joined);
    }
    json_decref(parts);
    return true;
}

static bool decode_arguments(json_t *function, lks_refusal *refusal) {
    const json_t *text = lks_member(function, "arguments");
    if (text && !json_is_string(text)) {
        return true;
    }
    json_t *arguments = json_string_length(text) == 0
                            ? json_object()
                            : json_loadb(json_string_value(text), json_string_length(text),
                                         JSON_DECODE_ANY | JSON_ALLOW_NUL, NULL);
    if (!arguments) {
        return lks_field_refuse(&(lks_fields){function, refusal}, "arguments", "valid JSON");
    }
    json_object_set_new(function, "arguments", arguments);
    return true;
}

static bool adapt_tool_calls(json_t *message, lks_refusal *refusal) {
    const lks_fields fields = {message, refusal};
    const json_t *given = NULL;
    if (!lks_field_list(&fields, "tool_calls", SIZE_MAX, &given)) {
        return false;
    }
    if (json_array_size(given) == 0) { /* templates ask whether the member is there */
        json_object_del(message, "tool_calls");
        return true;
    }
    json_t *calls = json_deep_copy(given);
    json_object_set_new(message, "tool_calls", calls);
    for (size_t i = 0; i < json_array_size(calls); i++) {
        json_t *function = lks_member(json_array_get(calls, i), "function");
        if (!json_is_string(lks_member(function, "name"))) {
            return lks_field_refuse(&fields, "tool_calls",
                                    "a list of calls that each have a `function` with a `name`");
        }
        if (!decode_arguments(function, refusal)) {
            return LKS_FAIL_WITHIN(&refusal->error, "tool_calls[%zu]", i);
        }
    }
    return true;
}

/* Fills the empty object `message`. Members that mean nothing here are the template's business. */
static bool adapt_message(const lks_api *api, json_t *given, bool takes_parts, json_t *message,
                          lks_refusal *refusal) {
    if (!json_is_object(given)) {
        return LKS_REFUSE(refusal, "invalid_value",
                          "the message is %s, but must be an object with `role` and `content`",
                          lks_quote(given).text);
    }
    const char *name;
    json_t *value;
    json_object_foreach(given, name, value) {
        if (!json_is_null(value)) {
            json_object_set(message, name, value);
        }
    }
    if (json_string_length(lks_member(message, "role")) == 0) {
        return lks_field_refuse(&(lks_fields){message, refusal}, "role",
                                "a string such as \"system\", \"user\" or \"assistant\"");
    }
    json_t *reasoning = lks_member(message, "reasoning");
    if (reasoning && !lks_member(message, "reasoning_content")) { /* the name that templates use */
        json_object_set(message, "reasoning_content", reasoning);
    }
    return adapt_content(api, message, takes_parts, refusal) && adapt_tool_calls(message, refusal);
}

static bool read_messages(const lks_api *api, const lks_fields *fields, bool takes_parts,
                          json_t *messages) {
    const json_t *given = lks_member(fields->object, "messages");
    if (!given) {
        return LKS_REFUSE(fields->refusal, "missing_field", "a chat request needs `messages`");
    }
    if (json_array_size(given) == 0) {
        return lks_field_refuse(fields, "messages", "a list of at least one message");
    }
    for (size_t i = 0; i < json_array_size(given); i++) {
        json_t *message = json_object();
        json_array_append_new(messages, message);
        if (!adapt_message(api, json_array_get(given, i), takes_parts, message, fields->refusal)) {
            return LKS_FAIL_WITHIN(&fields->refusal->error, "messages[%zu]", i);
        }
    }
    return true;
}

/* Sets `*list` to NULL for an empty one too, as templates ask whether there is any. */
static bool read_objects(const lks_fields *fields, const char *name, const json_t **list) {
    if (!lks_field_list(fields, name, SIZE_MAX, list)) {
        return false;
    }
    for (size_t i = 0; i < json_array_size(*list); i++) {
        const json_t *element = json_array_get(*list, i);
        if (!json_is_object(element)) {
            return lks_field_refuse(fields, name, "a list of objects");
        }
    }
    if (json_array_size(*list) == 0) {
        *list = NULL;
    }
    return true;
}

static bool read_tools(const lks_api *api, const lks_fields *fields, lks_chat *chat) {
    if (!read_objects(fields, "tools", &chat->tools)) {
        return false;
    }
    if (api->chat_format.calls == LKS_CALLS_ADDRESSED &&
        lks_json_says(lks_member(fields->object, "tool_choice"), "none")) {
        chat->tools = NULL; /* or it would call them */
    }
    return true;
}

static bool read_ending(const lks_fields *fields, lks_chat *chat) {
    if (!lks_field_flag(fields, "continue_final_message", &chat->continue_final_message)) {
        return false;
    }
    chat->add_generation_prompt = !chat->continue_final_message;
    if (!lks_field_flag(fields, "add_generation_prompt", &chat->add_generation_prompt)) {
        return false;
    }
    return !(chat->add_generation_prompt && chat->continue_final_message) ||
           lks_field_refuse(fields, "add_generation_prompt", "false with `continue_final_message`");
}

static bool read_variables(const lks_fields *fields, json_t *variables) {
    json_t *given = lks_member(fields->object, "chat_template_kwargs");
    if (given && json_object_update(variables, given) != 0) {
        return lks_field_refuse(fields, "chat_template_kwargs", "an object");
    }
    const char *const taken[] = {"messages", "tools", "documents", "add_generation_prompt",
                                 "continue_final_message"};
    for (size_t i = 0; i < LKS_LENGTH(taken); i++) {
        if (json_object_get(variables, taken[i])) {
            return LKS_REFUSE(fields->refusal, "invalid_value",
                              "`chat_template_kwargs` sets `%s`: move that up into the body",
                              taken[i]);
        }
    }
    json_t *effort = lks_member(fields->object, "reasoning_effort");
    if (effort && !json_is_string(effort)) {
        return lks_field_refuse(fields, "reasoning_effort", "a string such as \"low\"");
    }
    if (effort) {
        json_object_set(variables, "reasoning_effort", effort);
    }
    return true;
}

/* Lets a response's message be sent back as it is. Such templates refuse reasoning beside content.
 */
static void pass_reasoning(const lks_chat_syntax *syntax, json_t *messages) {
    for (size_t i = 0; syntax && i < json_array_size(messages); i++) {
        json_t *message = json_array_get(messages, i);
        json_t *reasoning = lks_member(message, "reasoning_content");
        if (reasoning && lks_json_says(lks_member(message, "content"), "") &&
            !lks_member(message, syntax->reasoning_member)) {
            json_object_set(message, syntax->reasoning_member, reasoning);
        }
    }
}

static void write_echo(const json_t *messages, lks_buffer *echo) {
    const json_t *last = json_array_get(messages, json_array_size(messages) - 1);
    const json_t *content =
        lks_json_says(lks_member(last, "role"), "assistant") ? lks_member(last, "content") : NULL;
    if (json_is_string(content)) {
        lks_buffer_append(echo, json_string_value(content), json_string_length(content));
    } else {
        join_parts(content, echo);
    }
}

/* A date in a prompt changes the answer. The fixed one reads alike in every time zone. */
static int64_t template_time(const lks_api *api) {
    struct tm fixed = {.tm_year = 2025 - 1900, .tm_mday = 1, .tm_hour = 12, .tm_isdst = -1};
    return api->settings.deterministic ? mktime(&fixed) : api->settings.clock;
}

bool lks_conversation_render(const lks_api *api, const lks_fields *fields, lks_buffer *prompt,
                             lks_buffer *echo) {
    const lks_chat_template *template = api->chat_template;
    json_t *messages = json_array();
    json_t *variables = json_object();
    lks_chat chat = {.messages = messages, .variables = variables, .now = template_time(api)};
    bool valid =
        read_tools(api, fields, &chat) && read_objects(fields, "documents", &chat.documents) &&
        read_ending(fields, &chat) && read_variables(fields, variables) &&
        read_messages(api, fields, lks_chat_template_takes_parts(template, chat.tools), messages);
    pass_reasoning(api->chat_format.syntax, messages);
    if (valid && !lks_chat_template_render(template, &chat, prompt, &fields->refusal->error)) {
        fields->refusal->code = "template_error";
        valid = false;
    }
    if (valid) {
        lks_buffer_append_string(prompt, "");
        write_echo(messages, echo);
    }
    json_decref(messages);
    json_decref(variables);
    return valid;
}
