/* Floors under ceilings of one byte or one operation a second, which makes them counts. */
#include "launcher/bench/floor.h"
#include "tests/testing.h"

enum {
    HIDDEN = 256,
    WIDTH = 512,
    HEAD_DIM = 64,
    ROWS = 6 * HEAD_DIM + HIDDEN + 2 * WIDTH + HIDDEN,
    WEIGHTS = HIDDEN * (6 * HEAD_DIM + 4 * HEAD_DIM + 3 * WIDTH),
};

static const lks_ceilings READING = {.read.median = 1, .multiply.median = INFINITY};
static const lks_ceilings MULTIPLYING = {.read.median = INFINITY, .multiply.median = 1};

typedef struct {
    double step, attention;
} floors;

/* Of one token at position 9 in a model of one layer, with no sample drawn. */
static floors one_token(lks_tensor_format format, lks_floor_basis basis) {
    lks_layer_description layer = {
        .attention = {.heads = 4, .kv_heads = 1, .head_dim = HEAD_DIM},
        .feed_forward = {.width = WIDTH, .gate_up_format = format, .down_format = format},
    };
    layer.attention.qkv_format = layer.attention.output_format = format;
    basis.architecture = &(lks_architecture){.hidden = HIDDEN, .layer_count = 1, .layers = &layer};
    return (floors){lks_step_floor(&basis, 1, 0, 1), lks_decode_attention_floor(&basis, 9, 2)};
}

static double weight_bytes(lks_dtype dtype, int group) {
    lks_tensor_format format = {.dtype = dtype, .group = group};
    return one_token(format, (lks_floor_basis){.ceilings = READING}).step;
}

static double cache_bytes(lks_dtype dtype) {
    lks_floor_basis basis = {.ceilings = READING, .cache_dtype = dtype};
    return one_token((lks_tensor_format){0}, basis).attention;
}

static double operations(lks_quantisation activations, bool multiplies_fp8) {
    lks_tensor_format format = {.dtype = LKS_FP8, .activations = activations};
    lks_floor_basis basis = {.ceilings = MULTIPLYING, .multiplies_fp8 = multiplies_fp8};
    return one_token(format, basis).step;
}

TEST(weights_count_with_their_scales) {
    assert_true(weight_bytes(LKS_BF16, 0) == 2.0 * WEIGHTS);
    assert_true(weight_bytes(LKS_FP8, 0) == WEIGHTS + 4.0 * ROWS);
    assert_true(weight_bytes(LKS_FP8_BLOCKS, 128) == WEIGHTS * (1 + 4.0 / 128));
    assert_true(weight_bytes(LKS_INT4, 64) == WEIGHTS * (0.5 + 4.0 / 64));
    assert_true(weight_bytes(LKS_MXFP4, 32) == WEIGHTS * (0.5 + 1.0 / 32));
    assert_true(weight_bytes(LKS_NVFP4, 16) == WEIGHTS * (0.5 + 1.0 / 16) + 4.0 * ROWS);
}

TEST(the_cache_counts_in_its_format) {
    double values = 10 * 2 * HEAD_DIM;
    assert_true(cache_bytes(LKS_BF16) == 2 * values);
    assert_true(cache_bytes(LKS_FP8) == values);
    assert_true(cache_bytes(LKS_NVFP4) == values * 9 / 16);
}

TEST(only_fp8_activations_double_the_rate) {
    assert_true(operations(LKS_QUANTISE_STATIC, true) == WEIGHTS);
    assert_true(operations(LKS_QUANTISE_STATIC, false) == 2.0 * WEIGHTS);
    assert_true(operations(LKS_QUANTISE_NONE, true) == 2.0 * WEIGHTS);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(weights_count_with_their_scales),
        cmocka_unit_test(the_cache_counts_in_its_format),
        cmocka_unit_test(only_fp8_activations_double_the_rate),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
