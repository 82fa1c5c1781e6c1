#include "launcher/text/tokens/pattern.h"

#include <string.h>

#include "base/array.h"
#include "base/memory.h"
#include "launcher/text/tokens/component.h"

/* PCRE2's own \s also takes U+180E, and its \w leaves out marks. */
#define SPACE "\\t-\\r\\x{85}\\p{Z}"
#define WORD "\\p{L}\\p{M}\\p{Nd}\\p{Nl}\\p{Pc}"
#define HEXADECIMAL "0-9A-Fa-f"

/* Escapes that differ, as they are spelled outside a class and inside one; NULL where they cannot
 * be. */
static const struct {
    char letter;
    const char *outside, *inside;
} ESCAPES[] = {
    {'s', "[" SPACE "]", SPACE},
    {'S', "[^" SPACE "]", "\\P{White_Space}"},
    {'w', "[" WORD "]", WORD},
    {'W', "[^" WORD "]", NULL},
    {'h', "[" HEXADECIMAL "]", HEXADECIMAL},
    {'H', "[^" HEXADECIMAL "]", NULL},
    {'v', "\\x{B}", "\\x{B}"},
};

typedef struct {
    const char *next, *end; /* a zero byte lies at `end` */
    bool in_class, uses_categories;
    lks_buffer output;
} translation;

static void copy(translation *regex, size_t length) {
    lks_buffer_append(&regex->output, regex->next, length);
    regex->next += length;
}

static bool starts_with(const translation *regex, const char *prefix) {
    return strncmp(regex->next, prefix, strlen(prefix)) == 0;
}

static bool is_script(const char *name, int length) {
    char *property = lks_format("\\p{sc:%.*s}", length, name);
    int status;
    size_t offset;
    pcre2_code *code = pcre2_compile((PCRE2_SPTR)property, PCRE2_ZERO_TERMINATED, PCRE2_UTF,
                                     &status, &offset, NULL);
    bool known = code != NULL;
    pcre2_code_free(code);
    free(property);
    return known;
}

/* To PCRE2, \p{Han} also takes the punctuation that is used with Han; \p{sc:Han} does not. */
static void translate_property(translation *regex) {
    copy(regex, starts_with(regex, "\\p{^") ? 4 : 3);
    size_t length = strcspn(regex->next, "}");
    if (is_script(regex->next, (int)length)) {
        lks_buffer_append_string(&regex->output, "sc:");
    }
    copy(regex, length);
}

static bool translate_escape(translation *regex, lks_error *error) {
    char letter = regex->next[1];
    regex->uses_categories |= letter != '\0' && strchr("pPwWdDbB", letter);
    for (size_t i = 0; i < LKS_LENGTH(ESCAPES); i++) {
        if (ESCAPES[i].letter == letter) {
            const char *spelling = regex->in_class ? ESCAPES[i].inside : ESCAPES[i].outside;
            if (!spelling) {
                return LKS_FAIL(error, "\\%c inside a class is not supported", letter);
            }
            lks_buffer_append_string(&regex->output, spelling);
            regex->next += 2;
            return true;
        }
    }
    if (letter == 'u' && strspn(regex->next + 2, "0123456789ABCDEFabcdef") >= 4) {
        lks_buffer_format(&regex->output, "\\x{%.4s}", regex->next + 2);
        regex->next += 6;
    } else if (starts_with(regex, "\\p{") || starts_with(regex, "\\P{")) {
        translate_property(regex);
    } else if (starts_with(regex, "\\x{")) {
        copy(regex, 3);
    } else {
        copy(regex, regex->next + 1 < regex->end ? 2 : 1);
    }
    return true;
}

static bool translate_in_class(translation *regex, lks_error *error) {
    if (starts_with(regex, "[") || starts_with(regex, "&&")) {
        return LKS_FAIL(error, "a class inside a class ([ or &&) is not supported");
    }
    regex->in_class = *regex->next != ']';
    copy(regex, 1);
    return true;
}

static bool translate_outside_class(translation *regex, lks_error *error) {
    if (starts_with(regex, "[")) {
        regex->in_class = true;
        copy(regex, starts_with(regex, "[^") ? 2 : 1);
        copy(regex, starts_with(regex, "]") ? 1 : 0); /* in first place it is a member */
    } else if (starts_with(regex, "{,")) {
        lks_buffer_append_string(&regex->output, "{0");
        regex->next++;
    } else if (starts_with(regex, "{") &&
               strncmp(regex->next + strspn(regex->next, "{0123456789,"), "}+", 2) == 0) {
        return LKS_FAIL(error, "a repeated interval ({n,m}+) is not supported");
    } else {
        copy(regex, 1);
    }
    return true;
}

static bool translate(translation *regex, lks_error *error) {
    bool ok = true;
    while (ok && regex->next < regex->end) {
        if (*regex->next == '\\') {
            ok = translate_escape(regex, error);
        } else if (regex->in_class) {
            ok = translate_in_class(regex, error);
        } else {
            ok = translate_outside_class(regex, error);
        }
    }
    return ok;
}

static bool fail_with_status(int status, lks_error *error) {
    PCRE2_UCHAR reason[256];
    pcre2_get_error_message(status, reason, sizeof reason);
    return LKS_FAIL(error, "%s", (const char *)reason);
}

static bool compile(lks_pattern *pattern, lks_span source, uint32_t options, lks_error *error) {
    int status;
    size_t offset;
    pattern->code = pcre2_compile((PCRE2_SPTR)source.data, source.length, PCRE2_UTF | options,
                                  &status, &offset, NULL);
    if (!pattern->code) {
        return fail_with_status(status, error);
    }
    pcre2_jit_compile(pattern->code, PCRE2_JIT_COMPLETE); /* if it cannot, PCRE2 interprets */

    /* Backing out of one long run of spaces would pass the default limit. */
    pattern->limits = pcre2_match_context_create(NULL);
    if (!pattern->limits) {
        return fail_with_status(PCRE2_ERROR_NOMEMORY, error);
    }
    pcre2_set_match_limit(pattern->limits, UINT32_MAX);
    return true;
}

bool lks_pattern_from_regex(lks_pattern *pattern, lks_span regex, lks_error *error) {
    char *source = lks_duplicate(regex.data, regex.length);
    translation translated = {.next = source, .end = source + regex.length};
    bool ok = translate(&translated, error) &&
              compile(pattern, lks_span_of(&translated.output), PCRE2_UCP | PCRE2_MULTILINE, error);
    if (!ok) {
        lks_error_prefix(error, "the regular expression %s", source);
    }
    pattern->uses_categories = translated.uses_categories;
    lks_buffer_free(&translated.output);
    free(source);
    return ok;
}

bool lks_pattern_from_string(lks_pattern *pattern, lks_span string, lks_error *error) {
    if (string.length == 0) {
        return LKS_FAIL(error, "the string to look for is missing or empty");
    }
    return compile(pattern, string, PCRE2_LITERAL, error);
}

bool lks_pattern_read(lks_pattern *pattern, const json_t *component, lks_error *error) {
    const json_t *spelling = json_object_get(component, "pattern");
    const json_t *regex = json_object_get(spelling, "Regex");
    if (json_is_string(regex)) {
        return lks_pattern_from_regex(pattern, lks_span_of_json(regex), error);
    }
    return lks_pattern_from_string(pattern, lks_span_of_json(json_object_get(spelling, "String")),
                                   error);
}

void lks_pattern_free(lks_pattern *pattern) {
    pcre2_code_free(pattern->code);
    pcre2_match_context_free(pattern->limits);
}

void lks_search_start(lks_search *search, const lks_pattern *pattern, lks_span text) {
    if (!search->match) {
        search->match = pcre2_match_data_create(1, NULL);
    }
    search->pattern = pattern;
    search->subject =
        pattern->uses_categories ? lks_with_stand_ins(text, &search->stand_ins) : text;
    search->start = search->end = 0;
    search->has_matched = search->failed = false;
}

static int match(lks_search *search, uint32_t options) {
    return pcre2_match(search->pattern->code, (PCRE2_SPTR)search->subject.data,
                       search->subject.length, search->end, options, search->match,
                       search->pattern->limits);
}

bool lks_search_next(lks_search *search, lks_error *error) {
    if (search->has_matched && search->end == search->subject.length) {
        return false;
    }
    uint32_t options = PCRE2_NO_UTF_CHECK | (search->has_matched ? PCRE2_NOTEMPTY_ATSTART : 0);
    int status = match(search, options);
    if (status == PCRE2_ERROR_JIT_STACKLIMIT) {
        status = match(search, options | PCRE2_NO_JIT); /* the interpreter's stack is the heap */
    }
    if (status == PCRE2_ERROR_NOMATCH) {
        return false;
    }
    if (status < 0) {
        search->failed = true;
        fail_with_status(status, error);
        return LKS_FAIL_WITHIN(error, "the tokenizer's regular expression fails on this text");
    }
    const size_t *offsets = pcre2_get_ovector_pointer(search->match);
    search->start = offsets[0];
    search->end = offsets[1];
    search->has_matched = true;
    return true;
}

bool lks_search_replace(lks_search *search, const lks_pattern *pattern, lks_span text,
                        lks_span content, lks_buffer *replaced, lks_error *error) {
    size_t done = 0;
    lks_search_start(search, pattern, text);
    while (lks_search_next(search, error)) {
        lks_buffer_append(replaced, text.data + done, search->start - done);
        lks_buffer_append(replaced, content.data, content.length);
        done = search->end;
    }
    lks_buffer_append(replaced, text.data + done, text.length - done);
    return !search->failed;
}

void lks_search_free(lks_search *search) {
    pcre2_match_data_free(search->match);
    lks_buffer_free(&search->stand_ins);
}
