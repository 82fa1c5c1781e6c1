/* A regular expression as a tree. docs/structured-output.md lists the syntax. */
#pragma once

#include "launcher/grammar/code_set.h"

typedef enum {
    LKS_REGEX_SET,
    LKS_REGEX_SEQUENCE,
    LKS_REGEX_CHOICE,
    LKS_REGEX_REPEAT,
    LKS_REGEX_START,
    LKS_REGEX_END,
    LKS_REGEX_AHEAD,
    LKS_REGEX_NOT_AHEAD,
} lks_regex_kind;

typedef struct {
    lks_regex_kind kind;
    int last_child, previous; /* its sibling; LKS_NOWHERE for none */
    int least, most;
    lks_code_set set; /* tidy */
} lks_regex_node;

typedef struct {
    LKS_ARRAY(lks_regex_node) nodes;
    int root; /* a choice of sequences */
} lks_regex_tree;

/* Dialects differ on what \d, \s, \w and the dot match beyond ASCII. A class here has what it has
 * in all of them, or with `generous` what it has in any. `source` is valid UTF-8. */
lks_regex_tree lks_regex_parse(lks_effort *effort, const char *source, size_t length,
                               bool generous);

void lks_regex_tree_free(lks_regex_tree *tree);
