/* The tree of a compiled template. */
#pragma once

#include "launcher/text/jinja/operators.h"

/* Each kind, with the fields that it uses. */
typedef enum {
    /* Expressions */
    LKS_JINJA_NODE_CONSTANT,  /* value */
    LKS_JINJA_NODE_NAME,      /* value; `builtin` is the global function of that name, if any */
    LKS_JINJA_NODE_LIST,      /* [arguments] */
    LKS_JINJA_NODE_TUPLE,     /* (arguments) */
    LKS_JINJA_NODE_DICT,      /* {arguments}, keys and values in turn */
    LKS_JINJA_NODE_ATTRIBUTE, /* subject.value */
    LKS_JINJA_NODE_ITEM,      /* subject[operand] */
    LKS_JINJA_NODE_SLICE,     /* subject[arguments], which are start, stop and step */
    LKS_JINJA_NODE_CALL,      /* subject(arguments) */
    LKS_JINJA_NODE_FILTER,    /* subject | value(arguments); `builtin` is NULL if it is unknown */
    LKS_JINJA_NODE_TEST,      /* subject is value(arguments); likewise */
    LKS_JINJA_NODE_SIGN,      /* -subject or +subject; value is -1 or 1 */
    LKS_JINJA_NODE_NOT,       /* not subject */
    LKS_JINJA_NODE_AND,       /* subject and operand */
    LKS_JINJA_NODE_OR,        /* subject or operand */
    LKS_JINJA_NODE_BINARY,    /* subject operation operand */
    LKS_JINJA_NODE_COMPARE,   /* subject, then the operation and operand of each of the arguments */
    LKS_JINJA_NODE_CHOICE,    /* subject if condition else otherwise */
    LKS_JINJA_NODE_CAPTURE,   /* the output of body, as a string */
    LKS_JINJA_NODE_MACRO,     /* value(arguments) body; a parameter is a NAME whose subject is its
                                 default */

    /* The arguments of calls, filters and tests */
    LKS_JINJA_NODE_POSITIONAL,      /* subject */
    LKS_JINJA_NODE_KEYWORD,         /* value=subject */
    LKS_JINJA_NODE_SPREAD,          /* *subject */
    LKS_JINJA_NODE_SPREAD_KEYWORDS, /* **subject */

    /* Statements */
    LKS_JINJA_NODE_OUTPUT, /* subject */
    LKS_JINJA_NODE_IF,     /* condition, body, otherwise */
    LKS_JINJA_NODE_FOR,    /* for target in subject if condition: body, otherwise */
    LKS_JINJA_NODE_SET,  /* target = subject; a target is a NAME, an ATTRIBUTE or a TUPLE of targets
                          */
    LKS_JINJA_NODE_WITH, /* body, in a scope with the SETs in arguments */
    LKS_JINJA_NODE_BREAK,
    LKS_JINJA_NODE_CONTINUE,
} lks_jinja_node_kind;

typedef struct lks_jinja_node lks_jinja_node;

struct lks_jinja_node {
    lks_jinja_node_kind kind;
    int line;
    lks_jinja_operator operation;
    bool recursive;                   /* a FOR whose `loop` may be called */
    bool takes_varargs, takes_kwargs; /* a MACRO whose body names them */
    lks_jinja_value value;
    const struct lks_jinja_builtin *builtin;
    lks_jinja_node *subject, *operand, *condition, *target;
    lks_jinja_node *arguments, *body, *otherwise; /* lists, linked by `next` */
    lks_jinja_node *next;
    const lks_jinja_node *earlier; /* the previous FOR or SET of the template */
};

typedef struct {
    const lks_jinja_node *statements;
    const lks_jinja_node *loops, *assignments; /* all of them, linked by `earlier` */
} lks_jinja_tree;
