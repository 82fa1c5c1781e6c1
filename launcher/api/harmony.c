/* Harmony, the format of gpt-oss. A turn is a run of messages:
 *
 *   <|start|>assistant<|channel|>analysis<|message|>reasoning<|end|>
 *   <|start|>assistant<|channel|>commentary to=functions.NAME
 * <|constrain|>json<|message|>{}<|call|>
 *   <|start|>assistant<|channel|>final<|message|>content<|return|>
 *
 * The recipient may also come before the channel. */
#include <string.h>

#include "launcher/api/chat_format.h"

#define SPACES " \t\r\n"
#define CHANNEL_NOTE " channel=" /* stands for the mark in a header's text */

/* The word that follows `key` in the header, which is empty if the key is not there. */
static const char *word_after(const lks_buffer *header, const char *key, size_t *length) {
    const char *found = header->data ? strstr(header->data, key) : NULL;
    const char *word = found ? found + strlen(key) : "";
    word += strspn(word, SPACES);
    *length = strcspn(word, SPACES);
    return word;
}

static bool on_channel(const lks_buffer *header, const char *channel) {
    size_t length = 0;
    const char *word = word_after(header, CHANNEL_NOTE, &length);
    return length == strlen(channel) && strncmp(word, channel, length) == 0;
}

/* A message to any other recipient, such as a built-in tool that nobody runs here, is not meant for
 * the user either, and so counts as reasoning. */
static void open_message(lks_chat_place *place) {
    size_t length = 0;
    const char *function = word_after(&place->header, "to=functions.", &length);
    if (length > 0) {
        place->section = LKS_SECTION_CALL;
        lks_buffer_truncate(&place->function, 0);
        lks_buffer_append(&place->function, function, length);
        return;
    }
    word_after(&place->header, "to=", &length);
    bool hidden = on_channel(&place->header, "analysis") ||
                  (length > 0 && !on_channel(&place->header, "final"));
    place->section = hidden ? LKS_SECTION_REASONING : LKS_SECTION_CONTENT;
}

static void open_header(lks_chat_place *place) {
    place->section = LKS_SECTION_HEADER;
    lks_buffer_truncate(&place->header, 0);
}

static bool read_mark(lks_chat_place *place, int mark) {
    bool in_header = place->section == LKS_SECTION_HEADER;
    switch (mark) {
    case LKS_HARMONY_CHANNEL:
        if (!in_header) { /* the model left out the end of a message */
            open_header(place);
        }
        lks_buffer_append_string(&place->header, CHANNEL_NOTE);
        break;
    case LKS_HARMONY_CONSTRAIN:
        lks_buffer_append_string(&place->header, " ");
        break;
    case LKS_HARMONY_MESSAGE:
        if (in_header) {
            open_message(place);
        }
        break;
    default:
        open_header(place);
    }
    return true;
}

static void read_text(lks_chat_place *place, const char *bytes, size_t length) {
    if (place->section == LKS_SECTION_HEADER) {
        lks_buffer_append(&place->header, bytes, length);
    }
}

static bool adopt(lks_chat_format *format, const char *template) {
    (void)template;
    for (int mark = 0; mark < LKS_HARMONY_MARKS; mark++) {
        if (format->marks[mark] == LKS_NO_TOKEN) {
            return false;
        }
    }
    format->calls = LKS_CALLS_ADDRESSED;
    return true;
}

const lks_chat_syntax lks_harmony = {
    .marks = {[LKS_HARMONY_START] = "<|start|>",
              [LKS_HARMONY_CHANNEL] = "<|channel|>",
              [LKS_HARMONY_CONSTRAIN] = "<|constrain|>",
              [LKS_HARMONY_MESSAGE] = "<|message|>",
              [LKS_HARMONY_END] = "<|end|>",
              [LKS_HARMONY_CALL] = "<|call|>",
              [LKS_HARMONY_RETURN] = "<|return|>"},
    .mark_count = LKS_HARMONY_MARKS,
    .stop_marks = LKS_HARMONY_MARKS - LKS_HARMONY_CALL,
    .reasoning_member = "thinking",
    .adopt = adopt,
    .read_mark = read_mark,
    .read_text = read_text,
};
