#include "launcher/command_line.h"

#include <errno.h>
#include <math.h>
#include <stdio.h>
#include <string.h>

#include "base/buffer.h"
#include "base/log.h"
#include "base/memory.h"
#include "base/nearest.h"

enum {
    HELP_COLUMN = 34
};

static const char negation[] = "--no-";

static void *field_of(const lks_flag *flag, lks_options *options) {
    return (char *)options + flag->offset;
}

/* The index of `word` among the '|'-separated `choices`, or -1. */
static int find_choice(const char *choices, const char *word) {
    for (int index = 0; *choices; index++) {
        size_t length = strcspn(choices, "|");
        size_t same = 0;
        while (same < length && choices[same] == (word[same] == '_' ? '-' : word[same])) {
            same++;
        }
        if (same == length && !word[same]) {
            return index;
        }
        choices += length + (choices[length] == '|');
    }
    return -1;
}

static bool read_whole(const char *text, long long *value) {
    static const char suffixes[] = "kmgKMG";
    static const double factors[] = {1e3, 1e6, 1e9, 0x1p10, 0x1p20, 0x1p30};
    char *end = NULL;
    errno = 0;
    *value = strtoll(text, &end, 10);
    if (end != text && !*end) {
        return errno == 0;
    }
    double real = strtod(text, &end);
    const char *suffix = *end && !end[1] ? strchr(suffixes, *end) : NULL;
    if (end == text || (*end && !suffix)) {
        return false;
    }
    real = suffix ? round(real * factors[suffix - suffixes]) : real;
    if (real != floor(real) || fabs(real) > 0x1p53) {
        return false;
    }
    *value = (long long)real;
    return true;
}

static bool set_whole(const lks_flag *flag, const char *text, void *field, lks_error *error) {
    long long value = 0;
    if (!read_whole(text, &value) || (double)value < flag->least || (double)value > flag->most) {
        return LKS_FAIL(error, "takes a whole number from %s to %s, not '%s'",
                        lks_count((int64_t)flag->least).text,
                        lks_count(flag->most < 0x1p63 ? (int64_t)flag->most : INT64_MAX).text,
                        text);
    }
    if (flag->bytes == sizeof(int)) {
        *(int *)field = (int)value;
    } else {
        *(long long *)field = value;
    }
    return true;
}

static bool set_real(const lks_flag *flag, const char *text, double *field, lks_error *error) {
    char *end = NULL;
    *field = strtod(text, &end);
    return (end != text && !*end && *field >= flag->least && *field <= flag->most) ||
           LKS_FAIL(error, "takes a number from %.10g to %.10g, not '%s'", flag->least, flag->most,
                    text);
}

static bool set_part(const char *text, lks_batch_part *field, lks_error *error) {
    char *slash = NULL;
    char *end = NULL;
    long index = strtol(text, &slash, 10);
    long count = slash != text && *slash == '/' ? strtol(slash + 1, &end, 10) : 0;
    if (!end || *end || index < 0 || index > count || count < 1 || count > INT32_MAX) {
        return LKS_FAIL(error, "takes K/N with K from 0 to N, such as 1/4, not '%s'", text);
    }
    *field = (lks_batch_part){.index = (int)(index % count), .count = (int)count};
    return true;
}

/* A failure's message goes on from the flag's name. */
static bool set_value(const lks_flag *flag, const char *text, void *field, lks_error *error) {
    switch (flag->kind) {
    case LKS_FLAG_SWITCH: {
        int choice = find_choice("false|true|False|True|0|1", text);
        *(bool *)field = choice % 2 == 1;
        return choice >= 0 || LKS_FAIL(error, "takes true, false or no value, not '%s'", text);
    }
    case LKS_FLAG_TEXT:
        *(const char **)field = text;
        return *text || LKS_FAIL(error, "was given an empty value");
    case LKS_FLAG_CHOICE:
        *(int *)field = find_choice(flag->value, text);
        return *(int *)field >= 0 || LKS_FAIL(error, "takes %s, not '%s'", flag->value, text);
    case LKS_FLAG_WHOLE:
        return set_whole(flag, text, field, error);
    case LKS_FLAG_REAL:
        return set_real(flag, text, field, error);
    case LKS_FLAG_PART:
        return set_part(text, field, error);
    case LKS_FLAG_PAIRS:
        LKS_PUSH((lks_arguments *)field, text);
        return true;
    }
    return false;
}

static const lks_flag *find_flag(const char *name, bool *negated) {
    *negated = strncmp(name, negation, strlen(negation)) == 0;
    for (const lks_flag *flag = lks_flags; flag->names[0]; flag++) {
        if (*negated && flag->kind == LKS_FLAG_SWITCH &&
            strcmp(name + strlen(negation), flag->names[0] + strlen("--")) == 0) {
            return flag;
        }
        for (size_t i = 0; i < LKS_LENGTH(flag->names) && flag->names[i]; i++) {
            if (strcmp(name, flag->names[i]) == 0) {
                return flag;
            }
        }
    }
    return NULL;
}

static bool refuse_unknown(const lks_command *command, const char *name, bool negated,
                           lks_error *error) {
    char *positive = negated ? lks_format("--%s", name + strlen(negation)) : lks_format("%s", name);
    lks_nearest nearest = {.typed = positive};
    for (const lks_flag *flag = lks_flags; flag->names[0]; flag++) {
        bool fits = (flag->commands & command->bit) && (!negated || flag->kind == LKS_FLAG_SWITCH);
        for (size_t i = 0; fits && i < LKS_LENGTH(flag->names) && flag->names[i]; i++) {
            lks_nearest_offer(&nearest, flag->names[i]);
        }
    }
    free(positive);
    if (!nearest.best) {
        return LKS_FAIL(error, "unknown flag %s; `lockstep %s --help` lists the flags", name,
                        command->name);
    }
    return LKS_FAIL(error, "unknown flag %s; did you mean %s%s?", name, negated ? "--no" : "",
                    nearest.best + negated);
}

/* Takes the flag `name` from the word at `*at`, and its value from the next word if need be. */
static bool take_flag(const lks_command *command, const char *name, int count, char *const *words,
                      int *at, lks_options *options, lks_error *error) {
    bool negated = false;
    const lks_flag *flag = find_flag(name, &negated);
    if (!flag) {
        return refuse_unknown(command, name, negated, error);
    }
    if (!(flag->commands & command->bit)) {
        return LKS_FAIL(error, "%s does not take %s; `lockstep %s --help` lists its flags",
                        command->name, name, command->name);
    }
    const char *value = strchr(words[*at], '=');
    if (value && negated) {
        return LKS_FAIL(error, "%s takes no value", name);
    }
    if (value) {
        value++;
    } else if (flag->kind == LKS_FLAG_SWITCH) {
        value = negated ? "false" : "true";
    } else if (*at + 1 < count && strncmp(words[*at + 1], "--", 2) != 0) {
        value = words[++*at];
    } else {
        return LKS_FAIL(error, "%s needs a value: %s %s", name, name, flag->value);
    }
    lks_error cause;
    bool ok = set_value(flag, value, field_of(flag, options), &cause);
    while (flag->kind == LKS_FLAG_PAIRS && *at + 1 < count && words[*at + 1][0] != '-' &&
           strchr(words[*at + 1], '=')) {
        LKS_PUSH((lks_arguments *)field_of(flag, options), words[++*at]);
    }
    return ok || LKS_FAIL(error, "%s %s", name, cause.message);
}

static bool check_complete(const lks_command *command, lks_options *options, lks_error *error) {
    if (options->operands.count > (size_t)command->most_operands) {
        const char *word = options->operands.items[command->most_operands];
        return LKS_FAIL(error, "unexpected argument '%s'; usage: lockstep %s %s",
                        options->api_key ? "(not shown: it may be part of the key)" : word,
                        command->name, command->usage);
    }
    if (options->operands.count < (size_t)command->least_operands) {
        return LKS_FAIL(error, "an argument is missing; usage: lockstep %s %s", command->name,
                        command->usage);
    }
    for (const lks_flag *flag = lks_flags; flag->names[0]; flag++) {
        if ((flag->required_by & command->bit) && !*(const char **)field_of(flag, options)) {
            return LKS_FAIL(error, "%s is missing; usage: lockstep %s %s",
                            flag->names[flag->names[1] != NULL], command->name, command->usage);
        }
    }
    return true;
}

bool lks_command_line_parse(const lks_command *command, int count, char *const *words,
                            lks_options *options, lks_error *error) {
    *options = lks_default_options();
    bool ok = true;
    bool only_operands = false;
    for (int at = 0; ok && at < count; at++) {
        const char *word = words[at];
        if (only_operands || word[0] != '-' || !word[1]) {
            LKS_PUSH(&options->operands, word);
        } else if (strcmp(word, "--") == 0) {
            only_operands = true;
        } else {
            char *name = lks_duplicate(word, strcspn(word, "="));
            for (char *c = strchr(name, '_'); c; c = strchr(c, '_')) {
                *c = '-';
            }
            ok = take_flag(command, name, count, words, &at, options, error);
            free(name);
        }
    }
    return ok && check_complete(command, options, error);
}

static void explain_flag(const lks_flag *flag, const void *standard) {
    bool on = flag->kind == LKS_FLAG_SWITCH && *(const bool *)standard;
    lks_buffer names = {0};
    lks_buffer_format(&names, "  --%s%s", on ? "[no-]" : "", flag->names[0] + strlen("--"));
    for (size_t i = 1; i < LKS_LENGTH(flag->names) && flag->names[i]; i++) {
        lks_buffer_format(&names, ", %s", flag->names[i]);
    }
    if (flag->value) {
        lks_buffer_format(&names, " %s", flag->value);
    }
    if (names.length + 2 > HELP_COLUMN) {
        printf("%s\n", names.data);
        lks_buffer_truncate(&names, 0);
    }
    printf("%-*s%s", HELP_COLUMN, names.data, flag->help);
    if (on) {
        printf(" (default: on)");
    } else if (flag->kind == LKS_FLAG_REAL && *(const double *)standard > 0) {
        printf(" (default: %g)", *(const double *)standard);
    }
    printf("\n");
    lks_buffer_free(&names);
}

void lks_command_line_explain(const lks_command *command) {
    printf("usage: lockstep %s %s [flags]\n\n%s.\n\n", command->name, command->usage,
           command->summary);
    lks_options defaults = lks_default_options();
    for (const lks_flag *flag = lks_flags; flag->names[0]; flag++) {
        if (flag->commands & command->bit) {
            explain_flag(flag, field_of(flag, &defaults));
        }
    }
}
