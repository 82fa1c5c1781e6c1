/* The format of Gemma 4.
 *
 *   <|channel>thought\nreasoning\n<channel|>content<|tool_call>call<tool_call|><|tool_response>
 *
 * A mark that is out of place is text. */
#include <string.h>

#include "launcher/api/chat_format.h"

/* The first four are in the places of their kin among the tags, so one grammar serves both. */
enum {
    CHANNEL = LKS_TAG_THINK,
    CHANNEL_END = LKS_TAG_THINK_END,
    CALL = LKS_TAG_CALL,
    CALL_END = LKS_TAG_CALL_END,
    QUOTE,
    RESPONSE,
    TURN_END,
    MARKS
};

static bool enter(lks_chat_place *place, lks_section section) {
    place->section = section;
    return true;
}

static bool read_mark(lks_chat_place *place, int mark) {
    lks_section section = place->section;
    switch (mark) {
    case CHANNEL:
        return section == LKS_SECTION_CONTENT && enter(place, LKS_SECTION_HEADER);
    case CHANNEL_END:
        return (section == LKS_SECTION_HEADER || section == LKS_SECTION_REASONING) &&
               enter(place, LKS_SECTION_CONTENT);
    case CALL:
        return section == LKS_SECTION_CONTENT && place->calls != LKS_CALLS_NONE &&
               enter(place, LKS_SECTION_UNDECIDED);
    case CALL_END:
        return section == LKS_SECTION_UNDECIDED && enter(place, LKS_SECTION_CONTENT);
    default:
        return false;
    }
}

/* The channel's name is a line. */
static void read_text(lks_chat_place *place, const char *bytes, size_t length) {
    if (place->section == LKS_SECTION_HEADER && length > 0 && memchr(bytes, '\n', length)) {
        enter(place, LKS_SECTION_REASONING);
    }
}

static bool adopt(lks_chat_format *format, __attribute__((unused)) const char *template) {
    format->calls = LKS_CALLS_BARE_KEYS;
    for (int mark = 0; mark < MARKS; mark++) {
        if (format->marks[mark] == LKS_NO_TOKEN) {
            return false;
        }
    }
    return true;
}

const lks_chat_syntax lks_gemma = {
    .marks = {[CHANNEL] = "<|channel>",
              [CHANNEL_END] = "<channel|>",
              [CALL] = "<|tool_call>",
              [CALL_END] = "<tool_call|>",
              [QUOTE] = LKS_QUOTE_MARK,
              [RESPONSE] = "<|tool_response>",
              [TURN_END] = "<turn|>"},
    .mark_count = MARKS,
    .stop_marks = MARKS - RESPONSE,
    .pads_marks = true,
    .reasoning_member = "reasoning",
    .adopt = adopt,
    .read_mark = read_mark,
    .read_text = read_text,
};
