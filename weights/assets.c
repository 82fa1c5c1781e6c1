#include "weights/assets.h"

#include <errno.h>
#include <sys/stat.h>
#include <xxhash.h>

#include "base/file.h"
#include "base/memory.h"

static const struct {
    const char *name;
    bool of_tokenizer;
} ASSETS[LKS_ASSET_COUNT] = {
    [LKS_ASSET_CONFIG] = {"config.json", false},
    [LKS_ASSET_GENERATION_CONFIG] = {"generation_config.json", false},
    [LKS_ASSET_QUANT_CONFIG] = {"hf_quant_config.json", false},
    [LKS_ASSET_TOKENIZER] = {"tokenizer.json", true},
    [LKS_ASSET_TOKENIZER_CONFIG] = {"tokenizer_config.json", true},
    [LKS_ASSET_SPECIAL_TOKENS] = {"special_tokens_map.json", true},
    [LKS_ASSET_CHAT_TEMPLATE] = {"chat_template.jinja", true},
    [LKS_ASSET_CHAT_TEMPLATE_JSON] = {"chat_template.json", true},
    [LKS_ASSET_IMAGE_PROCESSOR] = {"preprocessor_config.json", false},
    [LKS_ASSET_PROCESSOR] = {"processor_config.json", false},
};

const char *lks_asset_name(lks_asset asset) {
    return ASSETS[asset].name;
}

bool lks_assets_replace(lks_assets *assets, lks_asset asset, const char *path, lks_error *error) {
    lks_buffer_free(&assets->files[asset]);
    return lks_file_read(path, LKS_ASSET_MAX_BYTES, &assets->files[asset], error);
}

bool lks_assets_read(const char *folder, lks_assets *assets, lks_error *error) {
    bool ok = true;
    for (lks_asset asset = 0; ok && asset < LKS_ASSET_COUNT; asset++) {
        char *path = lks_format("%s/%s", folder, ASSETS[asset].name);
        /* A link whose target is gone is a broken download, not an absent file. */
        bool absent = lstat(path, &(struct stat){0}) != 0 && errno == ENOENT;
        ok = absent || lks_assets_replace(assets, asset, path, error);
        free(path);
    }
    return ok;
}

void lks_assets_swap_tokenizers(lks_assets *a, lks_assets *b) {
    for (lks_asset asset = 0; asset < LKS_ASSET_COUNT; asset++) {
        if (ASSETS[asset].of_tokenizer) {
            lks_buffer kept = a->files[asset];
            a->files[asset] = b->files[asset];
            b->files[asset] = kept;
        }
    }
}

uint64_t lks_assets_digest(const lks_assets *assets) {
    uint64_t digest = 0;
    for (lks_asset asset = 0; asset < LKS_ASSET_COUNT; asset++) {
        const lks_buffer *file = &assets->files[asset];
        if (file->data) {
            digest = XXH3_64bits_withSeed(file->data, file->length, digest + asset);
        }
    }
    return digest;
}

void lks_assets_free(lks_assets *assets) {
    for (lks_asset asset = 0; asset < LKS_ASSET_COUNT; asset++) {
        lks_buffer_free(&assets->files[asset]);
    }
}
