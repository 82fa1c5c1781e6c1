#include "launcher/text/tokens/pipeline.h"

#include <string.h>

#include "base/memory.h"

struct lks_text_step_scratch {
    lks_search search;
    lks_buffer rewritten;
};

static bool run_from(const lks_flow *flow, size_t index, lks_text_piece piece, lks_error *error);

/* A split in progress. Stretches of text, delimiters or not, join the pending piece or end it. */
typedef struct {
    const lks_flow *flow;
    size_t index;
    lks_text_piece whole;
    size_t start, end; /* of the pending piece */
    bool after_delimiter;
} splitting;

static bool joins(lks_split_behavior behavior, bool after_delimiter, bool delimiter) {
    switch (behavior) {
    case LKS_SPLIT_MERGED_WITH_PREVIOUS:
        return delimiter && !after_delimiter;
    case LKS_SPLIT_MERGED_WITH_NEXT:
        return after_delimiter && !delimiter;
    case LKS_SPLIT_CONTIGUOUS:
        return delimiter == after_delimiter;
    default:
        return false;
    }
}

static bool pass_on(splitting *split, lks_error *error) {
    lks_text_piece pending = lks_text_piece_between(split->whole, split->start, split->end);
    split->start = split->end;
    bool removed = split->after_delimiter &&
                   split->flow->pipeline->items[split->index].behavior == LKS_SPLIT_REMOVED;
    return removed || run_from(split->flow, split->index + 1, pending, error);
}

static bool add_stretch(splitting *split, size_t end, bool matched, lks_error *error) {
    if (!matched && end == split->end) {
        return true;
    }
    const lks_text_step *step = &split->flow->pipeline->items[split->index];
    bool delimiter = matched != step->invert;
    if (!joins(step->behavior, split->after_delimiter, delimiter) && !pass_on(split, error)) {
        return false;
    }
    split->end = end;
    split->after_delimiter = delimiter;
    return true;
}

static bool run_split(const lks_flow *flow, size_t index, lks_text_piece piece, lks_error *error) {
    splitting split = {.flow = flow, .index = index, .whole = piece};
    lks_search *search = &flow->scratch[index].search;
    lks_search_start(search, &flow->pipeline->items[index].pattern, piece.text);
    while (lks_search_next(search, error)) {
        if (!add_stretch(&split, search->start, false, error) ||
            !add_stretch(&split, search->end, true, error)) {
            return false;
        }
    }
    return !search->failed && add_stretch(&split, piece.text.length, false, error) &&
           pass_on(&split, error);
}

static void prepend(const lks_text_step *step, lks_text_piece piece, lks_buffer *rewritten) {
    lks_span prefix = lks_span_of(&step->content);
    bool present = piece.text.length >= prefix.length &&
                   memcmp(piece.text.data, prefix.data, prefix.length) == 0;
    if (!(step->unless_present && present) && (piece.opening || !step->only_opening)) {
        lks_buffer_append(rewritten, prefix.data, prefix.length);
    }
    lks_buffer_append(rewritten, piece.text.data, piece.text.length);
}

static void spell_bytes(lks_span bytes, lks_buffer *rewritten) {
    for (size_t at = 0; at < bytes.length;) {
        char spelled[256]; /* appending a character at a time would cost more than all the rest */
        size_t length = 0;
        for (; at < bytes.length && length + 2 <= sizeof spelled; at++) {
            int32_t character = lks_character_of_byte(bytes.data[at]);
            if (character < 0x80) {
                spelled[length++] = (char)character;
            } else {
                spelled[length++] = (char)(0xC0 | character >> 6);
                spelled[length++] = (char)(0x80 | (character & 0x3F));
            }
        }
        lks_buffer_append(rewritten, spelled, length);
    }
}

static bool run_from(const lks_flow *flow, size_t index, lks_text_piece piece, lks_error *error) {
    if (piece.text.length == 0) {
        return true;
    }
    if (index == flow->pipeline->count) {
        return flow->sink(flow->context, piece, error);
    }
    const lks_text_step *step = &flow->pipeline->items[index];
    lks_buffer *rewritten = &flow->scratch[index].rewritten;
    lks_buffer_truncate(rewritten, 0);
    switch (step->kind) {
    case LKS_TEXT_SPLIT:
        return run_split(flow, index, piece, error);
    case LKS_TEXT_NORMALIZE:
        lks_normalize(step->form, piece.text, rewritten);
        break;
    case LKS_TEXT_REPLACE:
        if (!lks_search_replace(&flow->scratch[index].search, &step->pattern, piece.text,
                                lks_span_of(&step->content), rewritten, error)) {
            return false;
        }
        break;
    case LKS_TEXT_PREPEND:
        prepend(step, piece, rewritten);
        break;
    case LKS_TEXT_BYTE_ALPHABET:
        spell_bytes(piece.text, rewritten);
        break;
    }
    piece.text = lks_span_of(rewritten);
    return run_from(flow, index + 1, piece, error);
}

lks_flow lks_flow_start(const lks_text_pipeline *pipeline, lks_text_piece_sink *sink,
                        void *context) {
    return (lks_flow){.pipeline = pipeline,
                      .sink = sink,
                      .context = context,
                      .scratch = LKS_NEW(struct lks_text_step_scratch, pipeline->count)};
}

bool lks_flow_feed(const lks_flow *flow, lks_text_piece piece, lks_error *error) {
    return run_from(flow, 0, piece, error);
}

void lks_flow_free(lks_flow *flow) {
    for (size_t i = 0; i < flow->pipeline->count; i++) {
        lks_search_free(&flow->scratch[i].search);
        lks_buffer_free(&flow->scratch[i].rewritten);
    }
    free(flow->scratch);
}

void lks_text_pipeline_free(lks_text_pipeline *pipeline) {
    for (size_t i = 0; i < pipeline->count; i++) {
        lks_pattern_free(&pipeline->items[i].pattern);
        lks_buffer_free(&pipeline->items[i].content);
    }
    free(pipeline->items);
}
