/* The format of Qwen, Llama and their kin: plain text, with tags around what is not the answer.
 *
 *   <think>\nreasoning\n</think>\n\ncontent\n<tool_call>\ncall\n</tool_call>
 *   <|python_tag|>call
 *
 * A model may have any of the marks. One that is out of place is text. */
#include <string.h>

#include "launcher/api/chat_format.h"

static bool enter(lks_chat_place *place, lks_section section, int newlines) {
    place->section = section;
    place->padding = newlines;
    place->begun = false;
    return true;
}

static bool read_mark(lks_chat_place *place, int mark) {
    bool in_content = place->section == LKS_SECTION_CONTENT;
    switch (mark) {
    case LKS_TAG_THINK:
        return in_content && !place->begun && enter(place, LKS_SECTION_REASONING, 1);
    case LKS_TAG_THINK_END:
        return place->section == LKS_SECTION_REASONING && enter(place, LKS_SECTION_CONTENT, 2);
    case LKS_TAG_CALL_END:
        return place->section == LKS_SECTION_UNDECIDED && enter(place, LKS_SECTION_CONTENT, 0);
    default:
        return in_content && place->calls != LKS_CALLS_NONE &&
               enter(place, LKS_SECTION_UNDECIDED, 0);
    }
}

static void read_text(lks_chat_place *place, const char *bytes, size_t length) {
    for (size_t i = 0; i < length && !place->begun; i++) {
        place->begun = !strchr(" \t\r\n", bytes[i]);
        if (bytes[i] == '{' && place->section == LKS_SECTION_CONTENT &&
            place->calls == LKS_CALLS_BARE_JSON) {
            place->section = LKS_SECTION_UNDECIDED;
        }
    }
}

static bool adopt(lks_chat_format *format, const char *template) {
    const int32_t *marks = format->marks;
    bool tagged = marks[LKS_TAG_CALL] != LKS_NO_TOKEN && marks[LKS_TAG_CALL_END] != LKS_NO_TOKEN;
    if (marks[LKS_TAG_PYTHON] != LKS_NO_TOKEN && !(tagged && strstr(template, "<tool_call>"))) {
        format->calls = LKS_CALLS_BARE_JSON;
    } else if (tagged) {
        format->calls = strstr(template, "<function=") ? LKS_CALLS_XML : LKS_CALLS_TAGGED_JSON;
    }
    return format->calls != LKS_CALLS_NONE || marks[LKS_TAG_THINK_END] != LKS_NO_TOKEN;
}

const lks_chat_syntax lks_tags = {
    .marks = {[LKS_TAG_THINK] = "<think>",
              [LKS_TAG_THINK_END] = "</think>",
              [LKS_TAG_CALL] = "<tool_call>",
              [LKS_TAG_CALL_END] = "</tool_call>",
              [LKS_TAG_PYTHON] = "<|python_tag|>"},
    .mark_count = LKS_TAGS,
    .pads_marks = true,
    .reasoning_member = "reasoning_content",
    .adopt = adopt,
    .read_mark = read_mark,
    .read_text = read_text,
};
