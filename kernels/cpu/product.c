/* Quantised weights stay packed. A piece at a time is unpacked into the first-level cache, where it
 * serves all the tokens. FP32 scales are applied to its sums, so no weight is rounded for them. */
#include "kernels/cpu/product.h"

enum {
    BLOCK = LKS_SIMD_BLOCK_ROWS,
    PIECE_COLUMNS = LKS_QUANTISATION_GROUP,
};

void lks_cpu_widen(const lks_cpu_activations *input, size_t row, float *target, int stride) {
    size_t columns = input->columns.count;
    size_t first = row * input->width + input->columns.first;
    lks_quantisation kind = input->scaling.kind;
    if (kind == LKS_QUANTISE_NONE) {
        const lks_bf16 *values = (const lks_bf16 *)input->values + first;
        for (size_t column = 0; column < columns; column++) {
            target[column * stride] = lks_from_bf16(values[column]);
        }
        return;
    }
    const lks_fp8 *codes = (const lks_fp8 *)input->values + first;
    const float *scales = input->scaling.scales + row * lks_scales_for(kind, input->width);
    for (size_t column = 0; column < columns; column++) {
        size_t group = (input->columns.first + column) / LKS_QUANTISATION_GROUP;
        float scale = scales[kind == LKS_QUANTISE_PER_GROUP ? group : 0];
        target[column * stride] = lks_from_fp8(codes[column]) * scale;
    }
}

/* Returns the FP32 scales that the piece's rows still lack, or NULL. */
static const float *unpack_piece(const lks_simd *simd, const lks_matrix *weight, int first_row,
                                 lks_range columns, lks_bf16 *block) {
    lks_planes planes = lks_matrix_planes(weight);
    const uint8_t *data = weight->data;
    size_t pieces = lks_divide_up(weight->columns, PIECE_COLUMNS);
    size_t before = (size_t)columns.first / PIECE_COLUMNS * BLOCK;
    const void *codes =
        data + first_row * planes.code_stride + before * (planes.code_stride / pieces);
    const void *entries = data + planes.groups_offset + first_row * planes.group_stride +
                          before * (planes.group_stride / pieces);
    simd->unpack(&(lks_simd_piece){.dtype = weight->dtype,
                                   .codes = codes,
                                   .entries = entries,
                                   .group = weight->group,
                                   .columns = columns.count},
                 block);
    if (weight->dtype == LKS_FP8_BLOCKS) {
        return entries;
    }
    bool has_row_scales = planes.bytes > planes.row_scales_offset;
    return has_row_scales ? (const float *)(data + planes.row_scales_offset) + first_row : NULL;
}

static void add_sums(const float *sums, const float *scales, float *products) {
    if (scales) {
#pragma omp simd
        for (int row = 0; row < BLOCK; row++) {
            products[row] += sums[row] * scales[row];
        }
        return;
    }
#pragma omp simd
    for (int row = 0; row < BLOCK; row++) {
        products[row] += sums[row];
    }
}

static void multiply_pieces(const lks_simd *simd, const lks_matrix *weight, int first_row,
                            const float *widened, int tokens, lks_cpu_products *products) {
    int tiles = lks_cpu_tiles(simd, tokens);
    memset(products, 0, sizeof *products * tokens);
    for (int first = 0; first < weight->columns; first += PIECE_COLUMNS) {
        lks_range columns = {first, (int)lks_min(PIECE_COLUMNS, weight->columns - first)};
        _Alignas(64) lks_bf16 block[BLOCK * PIECE_COLUMNS];
        const float *scales = unpack_piece(simd, weight, first_row, columns, block);
        for (int index = 0; index < tiles; index++) {
            lks_range tile = lks_share(tokens, index, tiles);
            const float *input = widened + (size_t)tile.first * weight->columns;
            _Alignas(64) lks_cpu_products sums[LKS_SIMD_MAX_TILE_TOKENS];
            simd->multiply(block, input + (size_t)first * tile.count, columns.count, tile.count,
                           (float *)sums);
            for (int token = 0; token < tile.count; token++) {
                add_sums(sums[token], scales, products[tile.first + token]);
            }
        }
    }
}

void lks_cpu_multiply(const lks_simd *simd, const lks_matrix *weight, int first_row,
                      const float *widened, int tokens, lks_cpu_products *products) {
    if (lks_is_quantised(weight->dtype)) {
        multiply_pieces(simd, weight, first_row, widened, tokens, products);
        return;
    }
    size_t columns = weight->columns;
    const lks_bf16 *block = (const lks_bf16 *)weight->data + first_row * columns;
    int tiles = lks_cpu_tiles(simd, tokens);
    for (int index = 0; index < tiles; index++) {
        lks_range tile = lks_share(tokens, index, tiles);
        simd->multiply(block, widened + tile.first * columns, weight->columns, tile.count,
                       (float *)(products + tile.first));
    }
}
