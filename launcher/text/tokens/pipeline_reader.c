/* Turns the normalizers and pre-tokenizers of tokenizer.json into steps. */
#include <string.h>

#include "launcher/text/tokens/component.h"
#include "launcher/text/tokens/pipeline.h"

enum {
    MOST_STEPS = 256 /* each is a level of recursion */
};

static const char GPT2_WORDS[] =
    "'s|'t|'re|'ve|'m|'ll|'d| ?\\p{L}+| ?\\p{N}+| ?[^\\s\\p{L}\\p{N}]+|\\s+(?!\\S)|\\s+";

/* Digits asks Rust's standard library, which also knows the numbers of Unicode 17. */
static const char DIGIT[] = "[\\p{N}\\x{11DE0}-\\x{11DE9}\\x{16FF4}-\\x{16FF6}]";

static const char PUNCTUATION[] = "[!-/:-@\\[-`{-~\\p{P}]";

static const lks_span SPACE = {" ", 1};

/* The result lasts until the next step is added. */
static lks_text_step *add_step(lks_text_pipeline *pipeline, lks_text_step step) {
    LKS_PUSH(pipeline, step);
    return &pipeline->items[pipeline->count - 1];
}

static lks_text_step *add_step_with(lks_text_pipeline *pipeline, lks_text_step step,
                                    lks_span content) {
    lks_buffer_append(&step.content, content.data, content.length);
    return add_step(pipeline, step);
}

static bool add_split(lks_text_pipeline *pipeline, const char *regex, lks_split_behavior behavior,
                      lks_error *error) {
    lks_text_step *step =
        add_step(pipeline, (lks_text_step){.kind = LKS_TEXT_SPLIT, .behavior = behavior});
    return lks_pattern_from_regex(&step->pattern, (lks_span){regex, strlen(regex)}, error);
}

static bool read_normalizer(void *target, const json_t *component, lks_error *error) {
    static const struct {
        const char *type;
        lks_normal_form form;
    } FORMS[] = {
        {"NFC", {.composed = true}},
        {"NFD", {.composed = false}},
        {"NFKC", {.composed = true, .compatibility = true}},
        {"NFKD", {.composed = false, .compatibility = true}},
    };
    lks_text_pipeline *pipeline = target;
    for (size_t i = 0; i < LKS_LENGTH(FORMS); i++) {
        if (lks_component_is(component, FORMS[i].type)) {
            add_step(pipeline, (lks_text_step){.kind = LKS_TEXT_NORMALIZE, .form = FORMS[i].form});
            return true;
        }
    }
    if (lks_component_is(component, "Prepend")) {
        add_step_with(pipeline, (lks_text_step){.kind = LKS_TEXT_PREPEND},
                      lks_span_of_json(json_object_get(component, "prepend")));
        return true;
    }
    if (lks_component_is(component, "Replace")) {
        lks_text_step *step =
            add_step_with(pipeline, (lks_text_step){.kind = LKS_TEXT_REPLACE},
                          lks_span_of_json(json_object_get(component, "content")));
        return lks_pattern_read(&step->pattern, component, error);
    }
    return lks_component_refuse(component, "NFC, NFD, NFKC, NFKD, Prepend and Replace", error);
}

static bool read_behavior(const json_t *component, lks_split_behavior *behavior, lks_error *error) {
    static const char *const NAMES[] = {
        [LKS_SPLIT_ISOLATED] = "Isolated",
        [LKS_SPLIT_REMOVED] = "Removed",
        [LKS_SPLIT_MERGED_WITH_PREVIOUS] = "MergedWithPrevious",
        [LKS_SPLIT_MERGED_WITH_NEXT] = "MergedWithNext",
        [LKS_SPLIT_CONTIGUOUS] = "Contiguous",
    };
    const char *name = lks_component_text(component, "behavior");
    for (size_t i = 0; i < LKS_LENGTH(NAMES); i++) {
        if (strcmp(*name ? name : "Isolated", NAMES[i]) == 0) {
            *behavior = (lks_split_behavior)i;
            return true;
        }
    }
    return LKS_FAIL(error, "the behavior \"%s\" is not supported", name);
}

static bool read_split(lks_text_pipeline *pipeline, const json_t *component, lks_error *error) {
    lks_text_step *step = add_step(pipeline, (lks_text_step){.kind = LKS_TEXT_SPLIT});
    step->invert = lks_component_flag(component, "invert", false);
    return read_behavior(component, &step->behavior, error) &&
           lks_pattern_read(&step->pattern, component, error);
}

static bool read_byte_level(lks_text_pipeline *pipeline, const json_t *component,
                            lks_error *error) {
    if (lks_component_flag(component, "add_prefix_space", true)) {
        add_step_with(pipeline, (lks_text_step){.kind = LKS_TEXT_PREPEND, .unless_present = true},
                      SPACE);
    }
    if (lks_component_flag(component, "use_regex", true) &&
        !add_split(pipeline, GPT2_WORDS, LKS_SPLIT_ISOLATED, error)) {
        return false;
    }
    add_step(pipeline, (lks_text_step){.kind = LKS_TEXT_BYTE_ALPHABET});
    return true;
}

static bool read_metaspace(lks_text_pipeline *pipeline, const json_t *component, lks_error *error) {
    lks_span marker = lks_span_of_json(json_object_get(component, "replacement"));
    lks_text_step *step =
        add_step_with(pipeline, (lks_text_step){.kind = LKS_TEXT_REPLACE}, marker);
    if (!lks_pattern_from_string(&step->pattern, SPACE, error)) {
        return false;
    }
    lks_prepend_scheme scheme = lks_component_prepend_scheme(component);
    if (scheme != LKS_PREPEND_NEVER) {
        step = add_step_with(pipeline, (lks_text_step){.kind = LKS_TEXT_PREPEND}, marker);
        step->unless_present = true;
        step->only_opening = scheme == LKS_PREPEND_FIRST;
    }
    if (!lks_component_flag(component, "split", true)) {
        return true;
    }
    step = add_step(
        pipeline, (lks_text_step){.kind = LKS_TEXT_SPLIT, .behavior = LKS_SPLIT_MERGED_WITH_NEXT});
    return lks_pattern_from_string(&step->pattern, marker, error);
}

static bool read_pre_tokenizer(void *target, const json_t *component, lks_error *error) {
    lks_text_pipeline *pipeline = target;
    if (lks_component_is(component, "Split")) {
        return read_split(pipeline, component, error);
    }
    if (lks_component_is(component, "ByteLevel")) {
        return read_byte_level(pipeline, component, error);
    }
    if (lks_component_is(component, "Metaspace")) {
        return read_metaspace(pipeline, component, error);
    }
    if (lks_component_is(component, "Digits")) {
        bool each = lks_component_flag(component, "individual_digits", false);
        return add_split(pipeline, DIGIT, each ? LKS_SPLIT_ISOLATED : LKS_SPLIT_CONTIGUOUS, error);
    }
    if (lks_component_is(component, "Punctuation")) {
        lks_split_behavior behavior;
        return read_behavior(component, &behavior, error) &&
               add_split(pipeline, PUNCTUATION, behavior, error);
    }
    if (lks_component_is(component, "WhitespaceSplit")) {
        return add_split(pipeline, "\\s", LKS_SPLIT_REMOVED, error);
    }
    return lks_component_refuse(
        component, "Split, ByteLevel, Metaspace, Digits, Punctuation and WhitespaceSplit", error);
}

static bool check_length(const lks_text_pipeline *pipeline, lks_error *error) {
    return pipeline->count <= MOST_STEPS ||
           LKS_FAIL(error, "it has %zu steps, and the limit is %d", pipeline->count, MOST_STEPS);
}

bool lks_text_pipeline_read_normalizer(lks_text_pipeline *pipeline, const json_t *component,
                                       lks_error *error) {
    return lks_components_read(component, "normalizers", read_normalizer, pipeline, error) &&
           check_length(pipeline, error);
}

bool lks_text_pipeline_read_pre_tokenizer(lks_text_pipeline *pipeline, const json_t *component,
                                          lks_error *error) {
    return lks_components_read(component, "pretokenizers", read_pre_tokenizer, pipeline, error) &&
           check_length(pipeline, error);
}
