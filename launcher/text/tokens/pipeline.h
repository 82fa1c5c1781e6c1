/* What happens to text before BPE. A normalizer and a pre-tokenizer are each a pipeline: a list of
 * a few kinds of step, each of which rewrites a piece of text or splits it. Pieces flow through
 * depth first, so no list of them is ever built. */
#pragma once

#include "base/array.h"
#include "launcher/text/tokens/normal_form.h"
#include "launcher/text/tokens/pattern.h"

typedef enum {
    LKS_TEXT_NORMALIZE,     /* to `form` */
    LKS_TEXT_REPLACE,       /* each match of `pattern` by `content` */
    LKS_TEXT_PREPEND,       /* `content` */
    LKS_TEXT_SPLIT,         /* at the matches of `pattern`, the delimiters */
    LKS_TEXT_BYTE_ALPHABET, /* each byte becomes a printable character */
} lks_text_step_kind;

/* What becomes of a delimiter. */
typedef enum {
    LKS_SPLIT_ISOLATED,
    LKS_SPLIT_REMOVED,
    LKS_SPLIT_MERGED_WITH_PREVIOUS,
    LKS_SPLIT_MERGED_WITH_NEXT,
    LKS_SPLIT_CONTIGUOUS,
} lks_split_behavior;

typedef struct {
    lks_text_step_kind kind;
    lks_normal_form form;
    lks_pattern pattern;
    lks_buffer content;
    bool unless_present, only_opening; /* when to prepend */
    lks_split_behavior behavior;
    bool invert; /* what lies between the matches delimits */
} lks_text_step;

typedef LKS_ARRAY(lks_text_step) lks_text_pipeline;

/* These fill a zeroed pipeline from a component of tokenizer.json. Free it also if they fail. */
bool lks_text_pipeline_read_normalizer(lks_text_pipeline *pipeline, const json_t *component,
                                       lks_error *error);
bool lks_text_pipeline_read_pre_tokenizer(lks_text_pipeline *pipeline, const json_t *component,
                                          lks_error *error);

void lks_text_pipeline_free(lks_text_pipeline *pipeline);

typedef struct {
    lks_span text;
    bool opening; /* it starts where the whole input does */
} lks_text_piece;

static inline lks_text_piece lks_text_piece_between(lks_text_piece piece, size_t start,
                                                    size_t end) {
    return (lks_text_piece){lks_span_between(piece.text, start, end), piece.opening && start == 0};
}

/* Takes a piece, which is not empty and lasts only for the call. */
typedef bool lks_text_piece_sink(void *context, lks_text_piece piece, lks_error *error);

/* One thread's use of a pipeline. */
typedef struct {
    const lks_text_pipeline *pipeline;
    lks_text_piece_sink *sink;
    void *context;
    struct lks_text_step_scratch *scratch;
} lks_flow;

lks_flow lks_flow_start(const lks_text_pipeline *pipeline, lks_text_piece_sink *sink,
                        void *context);

/* Gives the sink what the pipeline makes of `piece`, in order. */
bool lks_flow_feed(const lks_flow *flow, lks_text_piece piece, lks_error *error);

void lks_flow_free(lks_flow *flow);
