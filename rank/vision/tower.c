#include "rank/vision/tower.h"

enum {
    MAX_BLOCKS = 256,
    MAX_HIDDEN = 1 << 13,
    MAX_WIDTH = 1 << 16,
    MAX_TABLE_SIDE = 512,
    /* The published processors' limits. */
    LEAST_PIXELS = 256 * 256,
    MOST_PIXELS = 4096 * 4096,
};

static bool parse_gelu(lks_config config) {
    const char *name = lks_config_string(config, "hidden_act", "gelu_pytorch_tanh");
    bool exact = strcmp(name, "gelu") == 0;
    if (!exact && strcmp(name, "gelu_pytorch_tanh") != 0 && strcmp(name, "gelu_new") != 0) {
        lks_config_refuse(config, "the vision_config.hidden_act \"%s\" is not supported; gelu is",
                          name);
    }
    return exact;
}

/* A tap past the last block or the last text layer has no effect. */
static void parse_taps(lks_config config, int text_layers, lks_tower *tower) {
    const char *key = "deepstack_visual_indexes";
    double blocks[LKS_MAX_TAPS] = {8, 16, 24};
    int count =
        lks_config_has(config, key) ? lks_config_numbers(config, key, blocks, LKS_MAX_TAPS) : 3;
    for (int i = 0; i < count; i++) {
        if (blocks[i] < (i ? blocks[i - 1] + 1 : 0) || blocks[i] != floor(blocks[i])) {
            lks_config_refuse(config, "vision_config.%s must be block numbers that rise", key);
        } else if (blocks[i] < tower->blocks && i < text_layers) {
            tower->taps[tower->tap_count++] = (int)blocks[i];
        }
    }
}

static void refuse_misfits(lks_config config, const lks_tower *tower, int positions) {
    if (tower->hidden % (4 * tower->heads) != 0) {
        lks_config_refuse(config,
                          "vision_config.hidden_size (%d) is not a multiple of 4 times num_heads "
                          "(%d), as rotary positions need",
                          tower->hidden, tower->heads);
    }
    if (tower->table_side * tower->table_side != positions) {
        lks_config_refuse(config, "vision_config.num_position_embeddings (%d) is not a square",
                          positions);
    }
    lks_config_integer(config, "in_channels", LKS_CHANNELS, LKS_CHANNELS, LKS_CHANNELS);
}

lks_tower lks_tower_describe(lks_config top, lks_tower_host host) {
    lks_config config = lks_config_section(top, "vision_config");
    int placeholder = lks_config_integer(top, "image_token_id", host.placeholder, 0, INT32_MAX);
    if (!config.object || placeholder >= host.vocabulary ||
        lks_config_integer(config, "out_hidden_size", 3584, 1, INT32_MAX) != host.hidden) {
        return (lks_tower){0};
    }
    int positions = lks_config_integer(config, "num_position_embeddings", 2304, 1,
                                       MAX_TABLE_SIDE * MAX_TABLE_SIDE);
    lks_tower tower = {
        .blocks = lks_config_integer(config, "depth", 27, 1, MAX_BLOCKS),
        .hidden = lks_config_integer(config, "hidden_size", 1152, 4, MAX_HIDDEN),
        .heads = lks_config_integer(config, "num_heads", 16, 1, MAX_HIDDEN),
        .width = lks_config_integer(config, "intermediate_size", 4304, 1, MAX_WIDTH),
        .exact_gelu = parse_gelu(config),
        .theta = (float)lks_config_positive(lks_config_section(config, "rope_parameters"),
                                            "rope_theta", 10000),
        .patch_side = lks_config_integer(config, "patch_size", 16, 2, 64),
        .frames = lks_config_integer(config, "temporal_patch_size", 2, 1, 8),
        .merge_side = lks_config_integer(config, "spatial_merge_size", 2, 1, 4),
        .table_side = (int)sqrt(positions),
        .output = host.hidden,
        .image_token = placeholder,
        .least_pixels = LEAST_PIXELS,
        .most_pixels = MOST_PIXELS,
        .mean = {127.5f, 127.5f, 127.5f},
        .deviation = {127.5f, 127.5f, 127.5f},
    };
    parse_taps(config, host.tapped_layers, &tower);
    refuse_misfits(config, &tower, positions);
    return tower;
}

/* Each step is the processor's, in the same arithmetic, since a last bit can decide a token. */
lks_token_grid lks_tower_grid(const lks_tower *tower, int height, int width) {
    double side = lks_tower_token_side(tower), pixels = (double)height * width;
    double rows = nearbyint(height / side), columns = nearbyint(width / side);
    if (rows * columns * side * side > tower->most_pixels) {
        double shrinkage = sqrt(pixels / tower->most_pixels);
        rows = fmax(floor(height / shrinkage / side), 1);
        columns = fmax(floor(width / shrinkage / side), 1);
    } else if (rows * columns * side * side < tower->least_pixels) {
        double growth = sqrt(tower->least_pixels / pixels);
        rows = ceil(height * growth / side);
        columns = ceil(width * growth / side);
    }
    return (lks_token_grid){(int)rows, (int)columns};
}

lks_patch_place lks_tower_place(const lks_tower *tower, lks_token_grid grid, int patch) {
    int side = tower->merge_side;
    int token = patch / (side * side), within = patch % (side * side);
    return (lks_patch_place){.row = token / grid.columns * side + within / side,
                             .column = token % grid.columns * side + within % side,
                             .rows = grid.rows * side,
                             .columns = grid.columns * side};
}

/* A thin image that shrinks keeps one whole row, and one that grows is rounded up both ways. */
int lks_tower_most_tokens(const lks_tower *tower) {
    double area = pow(lks_tower_token_side(tower), 2);
    double most = tower->most_pixels / area, least = tower->least_pixels / area;
    double shrunk = fmax(most, sqrt(most * LKS_MAX_ASPECT));
    double grown = (sqrt(least * LKS_MAX_ASPECT) + 1) * (sqrt(least / LKS_MAX_ASPECT) + 1);
    return (int)ceil(fmax(shrunk, grown));
}
