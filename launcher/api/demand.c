#include "launcher/api/demand.h"

#include <string.h>

#include "launcher/api/languages.h"
#include "launcher/api/prompts.h"

typedef struct {
    lks_demand demand; /* it owns its JSON */
    const char *field; /* that a failure is put down to */
    lks_refusal *refusal;
} reading;

/* Takes over `content`. */
static bool demand_content(reading *read, const char *field, lks_content_kind kind,
                           json_t *content) {
    if (read->demand.kind != LKS_CONTENT_NONE) {
        json_decref(content);
        return LKS_REFUSE(read->refusal, "invalid_value",
                          "`%s` and `%s` both constrain the answer; keep one", read->field, field);
    }
    read->demand.kind = kind;
    read->demand.content = content;
    read->field = field;
    return true;
}

static bool demand_any_object(reading *read, const char *field) {
    return demand_content(read, field, LKS_CONTENT_SCHEMA, json_pack("{s:s}", "type", "object"));
}

static bool read_response_format(reading *read, const lks_fields *fields) {
    const json_t *format = lks_member(fields->object, "response_format");
    const json_t *type = lks_member(format, "type");
    if (!format || lks_json_says(type, "text")) {
        return true;
    }
    if (lks_json_says(type, "json_object") && !lks_member(format, "schema")) {
        return demand_any_object(read, "response_format");
    }
    json_t *schema = lks_member(lks_member(format, "json_schema"), "schema");
    return lks_json_says(type, "json_schema") && schema
               ? demand_content(read, "response_format", LKS_CONTENT_SCHEMA, json_incref(schema))
               : lks_field_refuse(fields, "response_format",
                                  "{\"type\": \"text\"}, {\"type\": \"json_object\"} or {\"type\": "
                                  "\"json_schema\", \"json_schema\": {\"schema\": {...}}}");
}

static bool read_schema(reading *read, const lks_fields *outputs, json_t *given) {
    json_t *schema = json_is_string(given)
                         ? json_loadb(json_string_value(given), json_string_length(given),
                                      JSON_DECODE_ANY | JSON_ALLOW_NUL, NULL)
                         : json_incref(given);
    return schema ? demand_content(read, "structured_outputs.json", LKS_CONTENT_SCHEMA, schema)
                  : lks_field_refuse(outputs, "json", "a schema, or a string that holds one");
}

static bool is_list_of_strings(const json_t *list) {
    size_t strings = 0;
    while (json_is_string(json_array_get(list, strings))) {
        strings++;
    }
    return strings > 0 && strings == json_array_size(list);
}

static bool read_output(reading *read, const lks_fields *outputs, const char *name, json_t *value) {
    bool flag = false;
    if (strcmp(name, "json") == 0) {
        return read_schema(read, outputs, value);
    }
    if (strcmp(name, "regex") == 0) {
        return json_is_string(value) ? demand_content(read, "structured_outputs.regex",
                                                      LKS_CONTENT_REGEX, json_incref(value))
                                     : lks_field_refuse(outputs, name, "a string");
    }
    if (strcmp(name, "choice") == 0) {
        return is_list_of_strings(value)
                   ? demand_content(read, "structured_outputs.choice", LKS_CONTENT_CHOICE,
                                    json_incref(value))
                   : lks_field_refuse(outputs, name, "a list of at least one string");
    }
    if (strcmp(name, "json_object") == 0) {
        return lks_field_flag(outputs, name, &flag) &&
               (!flag || demand_any_object(read, "structured_outputs.json_object"));
    }
    if (strcmp(name, "disable_any_whitespace") == 0) {
        return lks_field_flag(outputs, name, &read->demand.compact);
    }
    return json_is_false(value) ||
           LKS_REFUSE(read->refusal, "unsupported",
                      "`structured_outputs` has `%.80s`, which is not supported: use `json`, "
                      "`json_object`, `regex` or `choice`",
                      name);
}

static bool read_structured_outputs(reading *read, const lks_fields *fields) {
    json_t *outputs = lks_member(fields->object, "structured_outputs");
    if (outputs && !json_is_object(outputs)) {
        return lks_field_refuse(fields, "structured_outputs",
                                "an object such as {\"choice\": [\"yes\", \"no\"]}");
    }
    const char *name;
    json_t *value;
    json_object_foreach(outputs, name, value) {
        if (!json_is_null(value) &&
            !read_output(read, &(lks_fields){outputs, read->refusal}, name, value)) {
            return false;
        }
    }
    return true;
}

/* ---- Tools ---- */

/* All of the tools' functions, or the one with this name. */
static bool list_functions(reading *read, const lks_fields *fields, const json_t *wanted) {
    const json_t *tools = lks_member(fields->object, "tools");
    read->demand.functions = json_array();
    for (size_t i = 0; i < json_array_size(tools); i++) {
        json_t *function = lks_member(json_array_get(tools, i), "function");
        const json_t *name = lks_member(function, "name");
        if (json_string_length(name) == 0 ||
            strcspn(json_string_value(name), " \t\r\n") != json_string_length(name)) {
            return lks_field_refuse(fields, "tools",
                                    "a list of tools that each have a `function` whose `name` is "
                                    "one word");
        }
        if (!wanted || json_equal(name, wanted)) {
            json_array_append(read->demand.functions, function);
        }
    }
    return json_array_size(read->demand.functions) > 0 ||
           LKS_REFUSE(read->refusal, "invalid_value",
                      "`tool_choice` is %s, but `tools` has no such function",
                      lks_quote(lks_member(fields->object, "tool_choice")).text);
}

/* A forced call leaves no room for content. Beside constrained content, a call stays possible. */
static bool read_tool_choice(reading *read, const lks_api *api, const lks_fields *fields,
                             const lks_request *request) {
    const json_t *choice = lks_member(fields->object, "tool_choice");
    const json_t *name = lks_member(lks_member(choice, "function"), "name");
    bool forced = json_is_string(name) || lks_json_says(choice, "required");
    bool parallel = true;
    if (choice && !forced && !lks_json_says(choice, "auto") && !lks_json_says(choice, "none")) {
        return lks_field_refuse(fields, "tool_choice",
                                "\"auto\", \"none\", \"required\" or {\"type\": \"function\", "
                                "\"function\": {\"name\": \"...\"}}");
    }
    if (!lks_field_flag(fields, "parallel_tool_calls", &parallel)) {
        return false;
    }
    read->demand.one_call = name || !parallel;
    if (!forced && (request->calls == LKS_CALLS_NONE || read->demand.kind == LKS_CONTENT_NONE)) {
        return parallel || lks_json_says(choice, "none") ||
               json_array_size(lks_member(fields->object, "tools")) == 0 ||
               LKS_REFUSE(read->refusal, "unsupported",
                          "`parallel_tool_calls` is false, which is supported only where "
                          "`tool_choice` forces a call");
    }
    if (api->chat_format.calls == LKS_CALLS_NONE) {
        return LKS_REFUSE(read->refusal, "unsupported",
                          "a call cannot be forced, since this model has no format for calls that "
                          "lockstep knows; set `tool_choice` to \"auto\" or \"none\"");
    }
    if (forced) {
        read->demand.kind = LKS_CONTENT_NONE;
        read->field = "tool_choice";
    }
    return list_functions(read, fields, name);
}

/* ---- The whole ---- */

/* A template turns reasoning off by closing it, which leaves a token or two of newlines. */
static bool may_reason(const lks_chat_format *format, const lks_prompt *prompt) {
    const lks_tokens *tokens = &prompt->tokens;
    for (size_t back = 1; back <= 3 && back <= tokens->count; back++) {
        if (tokens->items[tokens->count - back] == format->marks[LKS_TAG_THINK_END]) {
            return false;
        }
    }
    return format->marks[LKS_TAG_THINK_END] != LKS_NO_TOKEN && prompt->text.length == 0;
}

static lks_opening find_opening(const lks_chat_format *format, const lks_request *request) {
    if (!request->chat || !format->syntax) {
        return LKS_OPENING_ANSWER;
    }
    const lks_prompt *prompt = &request->prompts.items[0];
    lks_chat_place place = lks_chat_format_start(format, &prompt->tokens);
    lks_chat_place_free(&place);
    if (place.section != LKS_SECTION_CONTENT) {
        return place.section == LKS_SECTION_REASONING ? LKS_OPENING_REASONING
               : place.section == LKS_SECTION_HEADER  ? LKS_OPENING_UNDECIDED
                                                      : LKS_OPENING_ANSWER;
    }
    return format->syntax != &lks_harmony && may_reason(format, prompt) ? LKS_OPENING_UNDECIDED
                                                                        : LKS_OPENING_ANSWER;
}

static bool compile(reading *read, const lks_api *api, lks_request *request) {
    if (!lks_require_tokenizer(api, read->field, read->refusal)) {
        return false;
    }
    if (api->stop_tokens.count == 0) {
        return LKS_REFUSE(read->refusal, "unsupported",
                          "`%s` needs a token that ends the text, and this model names none",
                          read->field);
    }
    if (request->min_tokens > 0) {
        return LKS_REFUSE(read->refusal, "unsupported",
                          "`min_tokens` cannot go with `%s`, which decides where the answer ends",
                          read->field);
    }
    read->demand.opening = find_opening(&api->chat_format, request);
    request->language =
        lks_languages_take(api->languages, &read->demand, &request->language_bytes, read->refusal);
    return request->language || LKS_FAIL_WITHIN(&read->refusal->error, "`%s`", read->field);
}

bool lks_demand_read(const lks_api *api, const lks_fields *fields, lks_request *request) {
    reading read = {.refusal = fields->refusal};
    bool valid = read_response_format(&read, fields) && read_structured_outputs(&read, fields) &&
                 read_tool_choice(&read, api, fields, request) &&
                 (!read.field || compile(&read, api, request));
    json_decref(read.demand.content);
    json_decref(read.demand.functions);
    return valid;
}
