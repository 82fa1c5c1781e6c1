#include "launcher/api/choice.h"

#include <stdlib.h>
#include <string.h>

/* Where the present section's text goes; NULL in a header, and while that is undecided. */
static lks_buffer *section_text(lks_choice *choice) {
    switch (choice->place.section) {
    case LKS_SECTION_CONTENT:
        return &choice->text;
    case LKS_SECTION_REASONING:
        return &choice->reasoning;
    case LKS_SECTION_CALL:
        return &choice->calls.items[choice->calls.count - 1].arguments;
    default:
        return NULL;
    }
}

/* Sections of one kind are joined with a newline, but each call stands alone. */
static void open_section(lks_choice *choice) {
    if (choice->place.section == LKS_SECTION_CALL) {
        lks_tool_call call = {0};
        lks_buffer_append(&call.function, choice->place.function.data,
                          choice->place.function.length);
        LKS_PUSH(&choice->calls, call);
    }
    lks_buffer *text = section_text(choice);
    if (text) {
        lks_buffer_append_string(text, text->length > 0 ? "\n" : "");
    }
}

lks_choice lks_choice_start(const lks_api *api, const lks_request *request,
                            const lks_prompt *prompt) {
    lks_choice choice = {0};
    if (api->tokenizer) {
        /* A chat's answer is a text of its own, unless it goes on from the assistant's words. A
         * grammar has counted its first space, so that must stay too. */
        bool continues = !request->chat || prompt->text.length > 0 || request->language;
        choice.detokenizer =
            lks_detokenizer_start(api->tokenizer, request->skip_special_tokens,
                                  prompt->tokens.items, continues ? prompt->tokens.count : 0);
        choice.has_text = true;
    }
    if (request->chat && api->chat_format.syntax) {
        choice.format = &api->chat_format;
        choice.place = lks_chat_format_start(choice.format, &prompt->tokens);
        choice.place.calls = request->calls;
        choice.unmarked = choice.place.section == LKS_SECTION_HEADER;
        if (choice.place.section == LKS_SECTION_CALL) {
            open_section(&choice);
        }
    }
    return choice;
}

/* Ends the choice at the first stop string that reaches past the `settled` bytes of its text. */
static bool cut_at_stop_string(lks_choice *choice, const lks_request *request, size_t settled) {
    lks_buffer *text = &choice->text;
    if (text->length == settled || choice->tokens.ids.count <= (size_t)request->min_tokens) {
        return false;
    }
    const lks_buffer *first = NULL;
    size_t first_start = 0;
    for (size_t i = 0; i < request->stops.count; i++) {
        const lks_buffer *stop = &request->stops.items[i];
        size_t from = settled >= stop->length ? settled - stop->length + 1 : 0;
        const char *found =
            memmem(text->data + from, text->length - from, stop->data, stop->length);
        if (found && (!first || (size_t)(found - text->data) < first_start)) {
            first = stop;
            first_start = found - text->data;
        }
    }
    if (!first) {
        return false;
    }
    lks_buffer_truncate(text, first_start + (request->include_stop ? first->length : 0));
    choice->stop_string = first;
    choice->ended = true;
    return true;
}

/* Moves held text to its section, less the padding, and maybe less the newlines at its end. */
static void release(lks_choice *choice, bool keep_newlines) {
    lks_buffer *held = &choice->held;
    lks_buffer *text = section_text(choice);
    if (!text || held->length == 0) {
        return;
    }
    size_t start = 0;
    for (; choice->place.padding > 0 && start < held->length && held->data[start] == '\n';
         start++) {
        choice->place.padding--;
    }
    size_t end = held->length;
    while (keep_newlines && end > start && held->data[end - 1] == '\n') {
        end--;
    }
    if (end > start) {
        choice->place.padding = 0;
        lks_buffer_append(text, held->data + start, end - start);
    }
    memmove(held->data, held->data + end, held->length - end);
    lks_buffer_truncate(held, held->length - end);
}

/* The undecided text, which reaches to `end`, becomes calls, or else stays as content. */
static void decide(lks_choice *choice, const lks_request *request, size_t end) {
    lks_buffer *held = &choice->held;
    if (end > choice->undecided &&
        lks_tool_calls_read(held->data + choice->undecided, end - choice->undecided, choice->marked,
                            request->tools, &choice->calls)) {
        lks_buffer_truncate(held, 0);
    }
    choice->undecided = 0;
    choice->marked = false;
}

/* `from` is the section that the mark ended. Marks around what is no call come back as text. */
static void pass_mark(lks_choice *choice, const lks_request *request, lks_section from,
                      int32_t token) {
    lks_buffer *held = &choice->held;
    size_t end = held->length;
    if (choice->place.section == LKS_SECTION_UNDECIDED) {
        lks_detokenizer_push(&choice->detokenizer, token, held);
        choice->undecided = held->length;
        choice->marked = true;
    } else if (from == LKS_SECTION_UNDECIDED) {
        lks_detokenizer_push(&choice->detokenizer, token, held);
        decide(choice, request, end);
    } else {
        lks_buffer_truncate(held, 0);
        if (from == LKS_SECTION_HEADER) {
            open_section(choice);
        }
    }
}

/* Whether newlines may turn out to be the padding before a mark. */
static bool holds_newlines(const lks_choice *choice) {
    return choice->format && choice->format->syntax->pads_marks &&
           (choice->place.section == LKS_SECTION_REASONING ||
            choice->place.calls != LKS_CALLS_NONE);
}

static void add_text(lks_choice *choice, const lks_request *request, int32_t token) {
    lks_section from = choice->place.section;
    const lks_chat_format *format = choice->format;
    bool is_mark = format && lks_chat_format_has_mark(format, token);
    if (is_mark) {
        lks_detokenizer_finish(&choice->detokenizer, &choice->held);
        release(choice, holds_newlines(choice));
    }
    if (format && lks_chat_format_read(format, &choice->place, token)) {
        choice->unmarked = choice->unmarked && choice->stop_token;
        pass_mark(choice, request, from, token);
    } else if (is_mark && from == LKS_SECTION_UNDECIDED && !choice->stop_token) {
        size_t length = 0; /* a call needs its marks, even if they are special */
        const char *bytes = lks_token_bytes(format->tokenizer, token, &length);
        lks_buffer_append(&choice->held, bytes, length);
    } else if (from != LKS_SECTION_HEADER && (!choice->stop_token || request->include_stop)) {
        lks_detokenizer_push(&choice->detokenizer, token, &choice->held);
    }
    release(choice, holds_newlines(choice));
}

bool lks_choice_push(lks_choice *choice, const lks_request *request, int32_t token,
                     const lks_sample *score) {
    if (choice->ended) {
        return false;
    }
    size_t settled = choice->text.length;
    LKS_PUSH(&choice->tokens.ids, token);
    if (score) {
        LKS_PUSH(&choice->tokens.scores, *score);
        LKS_PUSH(&choice->tokens.starts, settled);
    }
    size_t stop = lks_tokens_find(&request->stop_tokens, token);
    if (stop < request->stop_tokens.count) {
        choice->stop_token = &request->stop_tokens.items[stop];
    }
    if (choice->has_text) {
        add_text(choice, request, token);
    }
    return cut_at_stop_string(choice, request, settled);
}

/* A model that answers without its markup has written content, and not one long header. */
static void reread_as_content(lks_choice *choice) {
    choice->place.section = LKS_SECTION_CONTENT;
    for (size_t i = 0; i + (choice->stop_token != NULL) < choice->tokens.ids.count; i++) {
        lks_detokenizer_push(&choice->detokenizer, choice->tokens.ids.items[i], &choice->text);
    }
}

static void finish_text(lks_choice *choice, const lks_request *request) {
    lks_buffer *held = &choice->held;
    lks_detokenizer_finish(&choice->detokenizer, held);
    if (choice->place.section == LKS_SECTION_UNDECIDED) {
        choice->place.section = LKS_SECTION_CONTENT;
        decide(choice, request, held->length);
    }
    bool after_calls = choice->place.section == LKS_SECTION_CONTENT && choice->calls.count > 0;
    release(choice, after_calls);
    if (choice->place.section == LKS_SECTION_CONTENT && !after_calls) {
        lks_buffer_append_string(&choice->text, "");
    }
}

void lks_choice_finish(lks_choice *choice, const lks_request *request) {
    if (!choice->ended && choice->has_text) {
        size_t settled = choice->text.length;
        if (choice->unmarked) {
            reread_as_content(choice);
        }
        finish_text(choice, request);
        cut_at_stop_string(choice, request, settled);
    }
    choice->ended = true;
}

void lks_scored_tokens_free(lks_scored_tokens *tokens) {
    free(tokens->ids.items);
    free(tokens->scores.items);
    free(tokens->starts.items);
}

void lks_choice_free(lks_choice *choice) {
    lks_scored_tokens_free(&choice->tokens);
    lks_buffer_free(&choice->text);
    lks_detokenizer_free(&choice->detokenizer);
    lks_chat_place_free(&choice->place);
    lks_buffer_free(&choice->reasoning);
    lks_buffer_free(&choice->held);
    lks_tool_calls_truncate(&choice->calls, 0);
    free(choice->calls.items);
}
