#include "launcher/api/images.h"

#include <stdlib.h>

typedef struct {
    const json_t *url; /* a string, once the part has been checked */
    size_t message, part;
} image_part;

typedef LKS_ARRAY(image_part) part_list;

bool lks_is_image_part(const json_t *part) {
    const json_t *type = lks_member(part, "type");
    return lks_json_says(type, "image_url") || lks_json_says(type, "input_image");
}

/* Clients give the URL itself, or an object that has it. */
static const json_t *url_of(const json_t *part) {
    const json_t *image = lks_member(part, "image_url");
    return json_is_object(image) ? lks_member(image, "url") : image;
}

bool lks_image_part_check(const lks_api *api, const json_t *part, lks_refusal *refusal) {
    if (!api->images) {
        return LKS_REFUSE(
            refusal, "unsupported",
            "`content` has an \"image_url\" part, which is not supported: lockstep runs this "
            "model on text alone");
    }
    if (!json_is_string(url_of(part))) {
        return lks_field_refuse(&(lks_fields){part, refusal}, "image_url",
                                "an object such as {\"url\": \"data:image/png;base64,...\"}");
    }
    const json_t *detail = lks_member(lks_member(part, "image_url"), "detail");
    detail = detail ? detail : lks_member(part, "detail");
    return !detail || lks_json_says(detail, "auto") || lks_json_says(detail, "high") ||
           LKS_REFUSE(refusal, "unsupported",
                      "an image's `detail` is %s, which is not supported: remove it, and lower "
                      "max_pixels in --mm-processor-kwargs for less",
                      lks_quote(detail).text);
}

static part_list list_parts(const json_t *messages) {
    part_list parts = {0};
    for (size_t message = 0; message < json_array_size(messages); message++) {
        const json_t *content = lks_member(json_array_get(messages, message), "content");
        for (size_t part = 0; part < json_array_size(content); part++) {
            if (lks_is_image_part(json_array_get(content, part))) {
                LKS_PUSH(&parts,
                         (image_part){url_of(json_array_get(content, part)), message, part});
            }
        }
    }
    return parts;
}

static bool placeholders_match(const lks_api *api, const lks_tokens *tokens, size_t images,
                               lks_refusal *refusal) {
    size_t placeholders = 0;
    for (size_t i = 0; i < tokens->count; i++) {
        placeholders += tokens->items[i] == api->image_token;
    }
    return placeholders == images ||
           LKS_REFUSE(refusal, "invalid_value",
                      "`messages` has %zu image%s, but the prompt has %zu placeholder%s: %s",
                      images, images == 1 ? "" : "s", placeholders, placeholders == 1 ? "" : "s",
                      placeholders > images
                          ? "remove the placeholder token from the text"
                          : "the chat template leaves some out, so put images in user messages");
}

/* Appends the image to the prompt, in which `room` tokens are left for it. */
static bool append_image(const lks_api *api, const image_part *part, int64_t room,
                         lks_prompt *prompt, lks_refusal *refusal) {
    lks_image_order order = {.url = json_string_value(part->url),
                             .length = json_string_length(part->url),
                             .room = (int)lks_max(room, 0)};
    lks_image *image = lks_image_load(api->images, &order, &refusal->error);
    if (!image) {
        refusal->code = order.tokens > order.room ? "context_length_exceeded" : "invalid_image";
        return LKS_FAIL_WITHIN(&refusal->error, "messages[%zu].content[%zu]", part->message,
                               part->part);
    }
    lks_prompt_images_add(&prompt->images, image, (int)prompt->tokens.count);
    for (int i = 0; i < lks_image_tokens(image); i++) {
        LKS_PUSH(&prompt->tokens, api->image_token);
    }
    lks_image_release(image);
    return true;
}

static bool expand(const lks_api *api, const part_list *parts, lks_prompt *prompt,
                   lks_refusal *refusal) {
    lks_tokens text = prompt->tokens;
    prompt->tokens = (lks_tokens){0};
    bool ok = true;
    for (size_t i = 0; ok && i < text.count; i++) {
        if (text.items[i] != api->image_token) {
            LKS_PUSH(&prompt->tokens, text.items[i]);
            continue;
        }
        int64_t others = (int64_t)(prompt->tokens.count + text.count - i - 1);
        ok = append_image(api, &parts->items[prompt->images.count],
                          api->settings.max_model_len - others, prompt, refusal);
    }
    free(text.items);
    return ok;
}

bool lks_images_insert(const lks_api *api, const json_t *messages, lks_prompt *prompt,
                       lks_refusal *refusal) {
    part_list parts = list_parts(messages);
    bool ok = parts.count == 0 || (placeholders_match(api, &prompt->tokens, parts.count, refusal) &&
                                   expand(api, &parts, prompt, refusal));
    free(parts.items);
    return ok;
}

lks_prefix lks_images_digest(const lks_api *api, const json_t *messages) {
    lks_prefix digest = {0};
    part_list parts = api->images ? list_parts(messages) : (part_list){0};
    for (const image_part *part = parts.items; part && part < parts.items + parts.count; part++) {
        digest = lks_image_digest(api->images, digest, json_string_value(part->url),
                                  json_string_length(part->url));
    }
    free(parts.items);
    return digest;
}
