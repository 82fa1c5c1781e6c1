/* The small files that come with a model's weights, byte for byte as published. */
#pragma once

#include <stdint.h>

#include "base/buffer.h"

typedef enum {
    LKS_ASSET_CONFIG,             /* config.json */
    LKS_ASSET_GENERATION_CONFIG,  /* generation_config.json */
    LKS_ASSET_QUANT_CONFIG,       /* hf_quant_config.json */
    LKS_ASSET_TOKENIZER,          /* tokenizer.json */
    LKS_ASSET_TOKENIZER_CONFIG,   /* tokenizer_config.json */
    LKS_ASSET_SPECIAL_TOKENS,     /* special_tokens_map.json */
    LKS_ASSET_CHAT_TEMPLATE,      /* chat_template.jinja */
    LKS_ASSET_CHAT_TEMPLATE_JSON, /* chat_template.json */
    LKS_ASSET_IMAGE_PROCESSOR,    /* preprocessor_config.json */
    LKS_ASSET_PROCESSOR,          /* processor_config.json */
    LKS_ASSET_COUNT,
} lks_asset;

typedef struct {
    lks_buffer files[LKS_ASSET_COUNT]; /* `data` is NULL where the model has no such file */
} lks_assets;

enum {
    LKS_ASSET_MAX_BYTES = 128 << 20
};

const char *lks_asset_name(lks_asset asset);

/* Reads those that `folder` has into zeroed `assets`, which the caller frees either way. */
bool lks_assets_read(const char *folder, lks_assets *assets, lks_error *error);

/* Reads one from `path`, whatever that is called, in place of any that is there. */
bool lks_assets_replace(lks_assets *assets, lks_asset asset, const char *path, lks_error *error);

/* Exchanges the tokenizers, with their special tokens and chat templates. */
void lks_assets_swap_tokenizers(lks_assets *a, lks_assets *b);

/* A hash of all their contents. */
uint64_t lks_assets_digest(const lks_assets *assets);

void lks_assets_free(lks_assets *assets);
