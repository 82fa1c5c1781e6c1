/* One continuation of a prompt, growing a token at a time: its text, and where that ends. Its
 * reasoning and calls only ever grow, so what is new after a token can be sent on at once. */
#pragma once

#include "launcher/api/request.h"
#include "launcher/api/tool_calls.h"
#include "launcher/text/detokenizer.h"

/* Tokens as log-probabilities report them. The last two are filled only if those were asked for. */
typedef struct {
    lks_tokens ids;
    LKS_ARRAY(lks_sample) scores;
    LKS_ARRAY(size_t) starts; /* for each token, the bytes of text that were settled before it */
} lks_scored_tokens;

typedef struct {
    lks_scored_tokens tokens;
    bool has_text;   /* false if the model has no tokenizer */
    lks_buffer text; /* in a chat, the content; stop strings look only here */
    lks_detokenizer detokenizer;
    bool ended;

    /* A chat in the model's format. `data` is NULL in a text whose section has not been opened. */
    const lks_chat_format *format; /* NULL if it is all content */
    lks_chat_place place;
    bool unmarked; /* it started in a header, and has had no mark but a stop token */
    lks_buffer reasoning;
    lks_tool_calls calls;
    /* Text that has no place yet: newlines that a mark may follow, and then what is undecided. */
    lks_buffer held;
    size_t undecided; /* where in `held` that starts, after its mark */
    bool marked;      /* it has a mark */

    /* The request's stop that it met, if any. A string comes first if it met both. */
    const lks_buffer *stop_string;
    const int32_t *stop_token;
} lks_choice;

lks_choice lks_choice_start(const lks_api *api, const lks_request *request,
                            const lks_prompt *prompt);

/* Adds a token, with its score or NULL. The engine runs ahead of the text, so tokens may still come
 * after a stop string; they are dropped. Returns whether this token completed a stop string. */
bool lks_choice_push(lks_choice *choice, const lks_request *request, int32_t token,
                     const lks_sample *score);

/* Settles the text, after the last token. */
void lks_choice_finish(lks_choice *choice, const lks_request *request);

static inline bool lks_choice_met_a_stop(const lks_choice *choice) {
    return choice->stop_string || choice->stop_token;
}

void lks_choice_free(lks_choice *choice);
void lks_scored_tokens_free(lks_scored_tokens *tokens);
