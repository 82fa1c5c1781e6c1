#include "launcher/text/tokens/post_processor.h"

#include <stdlib.h>

#include "launcher/text/tokens/component.h"
#include "launcher/text/tokens/vocabulary.h"

static bool read_id(const json_t *value, lks_tokens *tokens, lks_error *error) {
    json_int_t id = json_integer_value(value);
    if (!json_is_integer(value) || id < 0 || id >= LKS_TOKEN_ID_LIMIT) {
        return LKS_FAIL(error, "a special token has no valid id");
    }
    LKS_PUSH(tokens, (int32_t)id);
    return true;
}

static bool read_special_token(const json_t *component, const json_t *item, lks_tokens *tokens,
                               lks_error *error) {
    const char *name = lks_component_text(json_object_get(item, "SpecialToken"), "id");
    const json_t *definition = json_object_get(json_object_get(component, "special_tokens"), name);
    const json_t *ids = json_object_get(definition, "ids");
    if (!json_is_array(ids)) {
        return LKS_FAIL(error, "\"%s\" is in the template but not in \"special_tokens\"", name);
    }
    for (size_t i = 0; i < json_array_size(ids); i++) {
        if (!read_id(json_array_get(ids, i), tokens, error)) {
            return false;
        }
    }
    return true;
}

static bool read_template(const json_t *component, lks_post_processor *outer, lks_error *error) {
    const json_t *items = json_object_get(component, "single");
    int texts = 0;
    for (size_t i = 0; i < json_array_size(items); i++) {
        const json_t *item = json_array_get(items, i);
        if (json_object_get(item, "Sequence")) {
            texts++;
        } else if (!read_special_token(component, item, texts ? &outer->after : &outer->before,
                                       error)) {
            return false;
        }
    }
    return texts == 1 || LKS_FAIL(error, "the template \"single\" must hold the text once");
}

static bool read_surroundings(const json_t *component, lks_post_processor *outer,
                              lks_error *error) {
    if (lks_component_is(component, "ByteLevel")) {
        return true; /* it only adjusts offsets */
    }
    if (lks_component_is(component, "TemplateProcessing")) {
        return read_template(component, outer, error);
    }
    if (lks_component_is(component, "RobertaProcessing") ||
        lks_component_is(component, "BertProcessing")) {
        const json_t *opening = json_array_get(json_object_get(component, "cls"), 1);
        const json_t *closing = json_array_get(json_object_get(component, "sep"), 1);
        return read_id(opening, &outer->before, error) && read_id(closing, &outer->after, error);
    }
    return lks_component_refuse(
        component, "TemplateProcessing, ByteLevel, RobertaProcessing and BertProcessing", error);
}

/* Each member of a Sequence goes around those before it. */
static bool read_component(void *target, const json_t *component, lks_error *error) {
    lks_post_processor *processor = target;
    lks_post_processor outer = {0};
    bool ok = read_surroundings(component, &outer, error);
    LKS_APPEND(&outer.before, processor->before.items, processor->before.count);
    LKS_APPEND(&processor->after, outer.after.items, outer.after.count);
    free(processor->before.items);
    free(outer.after.items);
    processor->before = outer.before;
    return ok;
}

bool lks_post_processor_read(lks_post_processor *processor, const json_t *component,
                             lks_error *error) {
    return lks_components_read(component, "processors", read_component, processor, error);
}

static bool are_below(const lks_tokens *tokens, int32_t size, lks_error *error) {
    for (size_t i = 0; i < tokens->count; i++) {
        if (tokens->items[i] >= size) {
            return LKS_FAIL(error, "it adds token id %d, but the vocabulary ends at %d",
                            tokens->items[i], size - 1);
        }
    }
    return true;
}

bool lks_post_processor_check(const lks_post_processor *processor, int32_t size, lks_error *error) {
    return are_below(&processor->before, size, error) && are_below(&processor->after, size, error);
}

void lks_post_processor_free(lks_post_processor *processor) {
    free(processor->before.items);
    free(processor->after.items);
}
