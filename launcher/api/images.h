/* A chat request's images, from their URLs to their places among the prompt's tokens. */
#pragma once

#include "launcher/api/fields.h"
#include "launcher/api/request.h"

/* Whether a part of a message's content is an image, by its `type`. */
bool lks_is_image_part(const json_t *part);

/* Checks such a part, but reads no image. */
bool lks_image_part_check(const lks_api *api, const json_t *part, lks_refusal *refusal);

/* Loads the images of `messages`, which have been checked, and repeats each one's placeholder in
 * the prompt for each of its tokens. */
bool lks_images_insert(const lks_api *api, const json_t *messages, lks_prompt *prompt,
                       lks_refusal *refusal);

/* A hash of what decides the images of `messages` beside their text: the content of the files that
 * they name, and the limits on their size. It is zero if they have none. */
lks_prefix lks_images_digest(const lks_api *api, const json_t *messages);
