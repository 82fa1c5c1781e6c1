/* The settings of the model's image processor. */
#include "rank/vision/tower.h"

enum {
    MAX_PIXELS = 1 << 26, /* so that a side has fewer than 65,536 patches */
    BICUBIC = 3,          /* as Pillow numbers its filters */
};

/* In `size`, what are called edges are areas. */
static void read_limits(lks_config config, lks_tower *tower) {
    lks_config size = lks_config_section(config, "size");
    int least = lks_config_integer(size, "shortest_edge", tower->least_pixels, 1, MAX_PIXELS);
    int most = lks_config_integer(size, "longest_edge", tower->most_pixels, 1, MAX_PIXELS);
    tower->least_pixels = lks_config_integer(config, "min_pixels", least, 1, MAX_PIXELS);
    tower->most_pixels = lks_config_integer(config, "max_pixels", most, 1, MAX_PIXELS);
    if (tower->least_pixels > tower->most_pixels) {
        lks_config_refuse(config, "min_pixels (%d) is more than max_pixels (%d); set both",
                          tower->least_pixels, tower->most_pixels);
    }
}

static void read_channels(lks_config config, const char *key, double values[LKS_CHANNELS]) {
    if (lks_config_has(config, key) &&
        lks_config_numbers(config, key, values, LKS_CHANNELS) != LKS_CHANNELS) {
        lks_config_refuse(config, "%s must have a number for each of red, green and blue", key);
    }
}

/* Where they are silent, transformers takes those of Qwen2-VL's processor, whose class it is. */
static void read_levels(lks_config config, lks_tower *tower) {
    double means[LKS_CHANNELS] = {0.48145466, 0.4578275, 0.40821073};
    double deviations[LKS_CHANNELS] = {0.26862954, 0.26130258, 0.27577711};
    read_channels(config, "image_mean", means);
    read_channels(config, "image_std", deviations);
    bool normalises = lks_config_flag(config, "do_normalize", true);
    double factor = lks_config_flag(config, "do_rescale", true)
                        ? lks_config_positive(config, "rescale_factor", 1 / 255.0)
                        : 1;
    for (int channel = 0; channel < LKS_CHANNELS; channel++) {
        tower->mean[channel] = (float)((normalises ? means[channel] : 0) / factor);
        tower->deviation[channel] = (float)((normalises ? deviations[channel] : 1) / factor);
        if (!isnormal(tower->deviation[channel]) || !isfinite(tower->mean[channel])) {
            lks_config_refuse(config, "image_mean and image_std must be finite, and the latter "
                                      "not zero");
        }
    }
}

static void read_processor(lks_config config, lks_tower *tower) {
    lks_config_integer(config, "patch_size", tower->patch_side, tower->patch_side,
                       tower->patch_side);
    lks_config_integer(config, "merge_size", tower->merge_side, tower->merge_side,
                       tower->merge_side);
    lks_config_integer(config, "resample", BICUBIC, BICUBIC, BICUBIC);
    if (!lks_config_flag(config, "do_resize", true)) {
        lks_config_refuse(config, "do_resize is false, which is not supported");
    }
    tower->least_pixels = 56 * 56;
    tower->most_pixels = 28 * 28 * 1280;
    read_limits(config, tower);
    read_levels(config, tower);
}

/* Newer checkpoints keep the settings in a section of the whole processor's file, which wins. */
bool lks_tower_read_processor(lks_tower *tower, const lks_assets *assets, lks_error *error) {
    const lks_asset places[] = {LKS_ASSET_PROCESSOR, LKS_ASSET_IMAGE_PROCESSOR};
    bool found = tower->blocks == 0;
    for (size_t i = 0; !found && i < LKS_LENGTH(places); i++) {
        const lks_buffer *text = &assets->files[places[i]];
        lks_config file;
        if (!text->data) {
            continue;
        }
        if (!lks_config_open(text, lks_asset_name(places[i]), &file, error)) {
            return false;
        }
        lks_config config = i == 0 ? lks_config_section(file, "image_processor") : file;
        found = config.object != NULL;
        if (found) {
            read_processor(config, tower);
        }
        if (!lks_config_close(file, error)) {
            return false;
        }
    }
    return true;
}

bool lks_tower_override(lks_tower *tower, const char *json, lks_error *error) {
    const char *flag = "--mm-processor-kwargs";
    if (tower->blocks == 0) {
        return LKS_FAIL(error, "%s is for images, which this model does not take", flag);
    }
    lks_config config;
    if (!lks_config_open(&(lks_buffer){.data = (char *)json, .length = strlen(json)}, flag, &config,
                         error)) {
        return false;
    }
    const char *key;
    json_t *value;
    json_object_foreach(config.object, key, value) {
        if (strcmp(key, "min_pixels") != 0 && strcmp(key, "max_pixels") != 0 &&
            strcmp(key, "size") != 0) {
            lks_config_refuse(config, "%s is not supported; min_pixels, max_pixels and size are",
                              key);
        }
    }
    read_limits(config, tower);
    return lks_config_close(config, error);
}
