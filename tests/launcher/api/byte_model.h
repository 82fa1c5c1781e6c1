/* A model for tests that need no weights. Token N below 256 is the byte N. */
#pragma once

#include "launcher/api/request.h"

enum {
    TOKEN_HELLO = 256, /* "hello", which encoding never gives */
    TOKEN_BEGIN,       /* <s>, put before a completion's prompt */
    TOKEN_END,         /* </s> */
    BYTE_MODEL_VOCABULARY,
    BYTE_MODEL_POSITIONS = 4096,
};

/* Its chat template writes what it was given as JSON. Free it with lks_assets_free. */
lks_assets byte_model_assets(void);

lks_api *byte_model_api(const lks_assets *assets, lks_error *error);

/* The same from unchanged assets. */
lks_api *byte_model(void);

/* Parses JSON written with ' for ". */
json_t *test_json(const char *text);

/* The request of a body, written likewise, that must be valid. */
lks_request test_request(const lks_api *api, const char *body);
