/* A model's chat template: turns a conversation into prompt text as `transformers` does.
 * Once loaded it is immutable, and any number of threads may render it at once. */
#pragma once

#include <jansson.h>
#include <time.h>

#include "base/buffer.h"
#include "weights/assets.h"

typedef struct lks_chat_template lks_chat_template;

/* A conversation. Rendering only reads the JSON. */
typedef struct {
    const json_t *messages;      /* an array */
    const json_t *tools;         /* an array, or NULL */
    const json_t *documents;     /* an array, or NULL */
    const json_t *variables;     /* chat_template_kwargs: an object, or NULL */
    bool add_generation_prompt;  /* end with the start of the assistant's turn */
    bool continue_final_message; /* end inside the last message, after its text */
    time_t now;                  /* what strftime_now() shows, in local time */
} lks_chat;

/* Takes the template from the first of `override` (the contents of --chat-template, or NULL),
 * chat_template.jinja, chat_template.json and tokenizer_config.json, and keeps no pointer to
 * either argument. It never fails, since a model without a usable template still serves
 * completions: the problem is reported by lks_chat_template_check and by each render. */
lks_chat_template *lks_chat_template_load(const lks_assets *assets, const lks_buffer *override);

void lks_chat_template_free(lks_chat_template *template);

/* Whether conversations without tools can be rendered, and if not, why. */
bool lks_chat_template_check(const lks_chat_template *template, lks_error *error);

/* The template's text, followed by that of the `tool_use` variant if there is one. May be "". */
const char *lks_chat_template_source(const lks_chat_template *template);

/* The text of the end-of-sequence token, or NULL if the tokenizer's settings name none. */
const char *lks_chat_template_eos_token(const lks_chat_template *template);

/* Whether the template loops over the parts of a message's content ([{"type": "text", ...}]).
 * One that does not needs each content joined into a string. */
bool lks_chat_template_takes_parts(const lks_chat_template *template, bool with_tools);

/* Appends the prompt to `prompt`, which is left as it was on failure. */
bool lks_chat_template_render(const lks_chat_template *template, const lks_chat *chat,
                              lks_buffer *prompt, lks_error *error);
