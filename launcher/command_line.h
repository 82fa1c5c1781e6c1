/* Reads a command's words by the table in options.h, and explains them. */
#pragma once

#include "base/error.h"
#include "launcher/options.h"

typedef struct {
    const char *name;
    const char *usage; /* the words after the name */
    const char *summary;
    unsigned bit; /* its LKS_FOR_* */
    int least_operands, most_operands;
    int (*execute)(const lks_options *options);
} lks_command;

/* Fills `options` from the words after the command's name. Underscores in a flag's name count as
 * dashes, a value follows '=' or is the next word, the last of a repeated flag wins, and every word
 * after "--" is an operand. The caller frees options->operands.items, after a failure too. */
bool lks_command_line_parse(const lks_command *command, int count, char *const *words,
                            lks_options *options, lks_error *error);

/* Prints the command's usage and flags on standard output. */
void lks_command_line_explain(const lks_command *command);
