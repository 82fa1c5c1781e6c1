/* How a model marks the reasoning, the answer and the tool calls in what it writes in a chat.
 *
 * A format only says which section each token belongs to, as the token arrives;
 * launcher/api/choice.h makes the text. To add one, write a file like tags.c and list it here
 * and in chat_format.c. */
#pragma once

#include "base/buffer.h"
#include "launcher/text/tokenizer.h"

enum {
    LKS_MAX_MARKS = 8,
};

typedef enum {
    LKS_SECTION_CONTENT,
    LKS_SECTION_REASONING,
    LKS_SECTION_CALL,      /* the arguments of a tool call */
    LKS_SECTION_HEADER,    /* says what comes next, and is not shown */
    LKS_SECTION_UNDECIDED, /* tool calls if it reads as such once it is whole, and else content */
} lks_section;

/* How a model writes a tool call. */
typedef enum {
    LKS_CALLS_NONE,
    LKS_CALLS_ADDRESSED,   /* as a message to the function */
    LKS_CALLS_TAGGED_JSON, /* {"name", "arguments"} in <tool_call> */
    LKS_CALLS_XML,         /* <function=NAME> in <tool_call> */
    LKS_CALLS_BARE_JSON,   /* {"name", "parameters"} as the answer, or after <|python_tag|> */
    LKS_CALLS_BARE_KEYS, /* call:NAME{key:value} in <|tool_call>, with strings in LKS_QUOTE_MARK */
} lks_call_style;

#define LKS_QUOTE_MARK "<|\"|>"

/* Where one answer stands. A zeroed one is in the content. */
typedef struct {
    lks_section section;
    lks_call_style calls; /* those to look for in the content */
    int padding;          /* newlines that, if they come next, are markup */
    bool begun;           /* the section has more than white space */
    lks_buffer header;    /* the format's own notes on the header so far */
    lks_buffer function;  /* in a call: the name */
} lks_chat_place;

typedef struct lks_chat_format lks_chat_format;

typedef struct {
    /* The tokens of its markup. The last `stop_marks` end the model's turn. */
    const char *marks[LKS_MAX_MARKS];
    int mark_count, stop_marks;
    bool pads_marks; /* newlines before a mark belong to it */
    /* The member in which its templates look for the reasoning that led to an earlier call. */
    const char *reasoning_member;
    /* Whether a model with these marks and this template has the syntax. It sets `calls`. */
    bool (*adopt)(lks_chat_format *format, const char *template);
    /* Moves on past a mark, given by its index, or returns false if it is mere text there. */
    bool (*read_mark)(lks_chat_place *place, int mark);
    void (*read_text)(lks_chat_place *place, const char *bytes, size_t length);
} lks_chat_syntax;

extern const lks_chat_syntax lks_harmony, lks_tags, lks_gemma;

/* The marks of the first two. */
enum {
    LKS_HARMONY_START,
    LKS_HARMONY_CHANNEL,
    LKS_HARMONY_CONSTRAIN,
    LKS_HARMONY_MESSAGE,
    LKS_HARMONY_END,
    LKS_HARMONY_CALL,
    LKS_HARMONY_RETURN,
    LKS_HARMONY_MARKS
};

enum {
    LKS_TAG_THINK,
    LKS_TAG_THINK_END,
    LKS_TAG_CALL,
    LKS_TAG_CALL_END,
    LKS_TAG_PYTHON,
    LKS_TAGS
};

/* A syntax, with a model's ids for its marks. */
struct lks_chat_format {
    const lks_chat_syntax *syntax; /* NULL if all that the model writes is content */
    const lks_tokenizer *tokenizer;
    int32_t marks[LKS_MAX_MARKS]; /* LKS_NO_TOKEN for one that the model lacks */
    lks_call_style calls;
};

/* The format of a model with this template source and this tokenizer, which must outlive it. */
lks_chat_format lks_chat_format_find(const lks_tokenizer *tokenizer, const char *template);

/* Where an answer to a prompt, which is not empty, starts. */
lks_chat_place lks_chat_format_start(const lks_chat_format *format, const lks_tokens *prompt);

bool lks_chat_format_has_mark(const lks_chat_format *format, int32_t token);

/* Moves on past a token, which may change the section. Returns true if it was markup. */
bool lks_chat_format_read(const lks_chat_format *format, lks_chat_place *place, int32_t token);

void lks_chat_place_free(lks_chat_place *place);
