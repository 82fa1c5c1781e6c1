/* Making weights, packing them for `linear`, and reading rows back out of them. */
#include "kernels/cpu/cpu.h"

#include "kernels/dummy_codes.h"

static void fill_row(lks_cpu_worker *worker, const void *context, int row) {
    (void)worker;
    const lks_fill_dummy_args *args = context;
    lks_bf16 *target = args->target + (size_t)row * args->target_stride;
    uint64_t first = args->first_index + row * args->index_stride;
    for (int column = 0; column < args->columns; column++) {
        target[column] = lks_dummy_value(args->dummy, first + column);
    }
}

void lks_cpu_fill_dummy(lks_device *device, const lks_fill_dummy_args *args) {
    lks_cpu_run(device, fill_row, args, args->rows, 10 * (int64_t)args->columns);
}

static void fill_row_codes(lks_cpu_worker *worker, const void *context, int index) {
    (void)worker;
    const lks_fill_codes_args *args = context;
    const lks_matrix *matrix = &args->target;
    lks_planes planes = lks_matrix_planes(matrix);
    uint8_t *data = matrix->data;
    size_t row = (size_t)args->first_row + index;
    int whole_row = args->rows.first + index;

    int bits = lks_dtype_bits(matrix->dtype), first_byte = args->columns.first * bits / 8;
    uint8_t *codes = data + row * planes.code_stride;
    for (int i = 0, count = (int)lks_divide_up((int64_t)args->columns.count * bits, 8); i < count;
         i++) {
        codes[i] = lks_dummy_code(args->dummy, matrix->dtype, whole_row, first_byte + i);
    }
    uint8_t *entries = data + planes.groups_offset + row * planes.group_stride;
    for (int i = 0; matrix->group && i * matrix->group < args->columns.count; i++) {
        uint32_t entry = lks_dummy_group(args->dummy, matrix->dtype, whole_row,
                                         args->columns.first / matrix->group + i);
        memcpy(entries + i * planes.entry_bytes, &entry, planes.entry_bytes);
    }
    if (planes.bytes > planes.row_scales_offset) {
        float *scales = (float *)(data + planes.row_scales_offset);
        scales[row] = lks_dummy_row_scale(args->dummy, matrix->dtype, whole_row);
    }
}

void lks_cpu_fill_codes(lks_device *device, const lks_fill_codes_args *args) {
    lks_cpu_run(device, fill_row_codes, args, args->rows.count,
                10 + 10 * (int64_t)args->columns.count);
}

/* Of a block's rows of `stride` bytes. It is inlined so that an element's size is a constant. */
static inline void transpose(lks_cpu_worker *worker, uint8_t *block, size_t stride,
                             size_t element) {
    size_t bytes = LKS_SIMD_BLOCK_ROWS * stride;
    const uint8_t *rows = memcpy(lks_cpu_reserve(&worker->scratch, bytes), block, bytes);
    for (size_t offset = 0; offset < stride; offset += element) {
        for (size_t row = 0; row < LKS_SIMD_BLOCK_ROWS; row++, block += element) {
            memcpy(block, rows + row * stride + offset, element);
        }
    }
}

/* As lks_simd_piece describes. */
static void pack_block(lks_cpu_worker *worker, const void *context, int index) {
    const lks_matrix *matrix = context;
    lks_planes planes = lks_matrix_planes(matrix);
    uint8_t *data = matrix->data;
    size_t row = (size_t)index * LKS_SIMD_BLOCK_ROWS;
    transpose(worker, data + row * planes.code_stride, planes.code_stride, sizeof(uint32_t));
    if (matrix->group) {
        transpose(worker, data + planes.groups_offset + row * planes.group_stride,
                  planes.group_stride, planes.entry_bytes);
    }
}

static void pack_panel(lks_cpu_worker *worker, const void *context, int index) {
    const lks_matrix *matrix = context;
    size_t lanes = worker->simd->lanes;
    size_t columns = matrix->columns;
    size_t bytes = sizeof(lks_bf16) * 2 * lanes * columns;
    lks_bf16 *panel = (lks_bf16 *)matrix->data + index * 2 * lanes * columns;
    const lks_bf16 *rows = memcpy(lks_cpu_reserve(&worker->scratch, bytes), panel, bytes);
    for (size_t column = 0; column < columns; column++) {
        for (size_t lane = 0; lane < lanes; lane++) {
            *panel++ = rows[lane * columns + column];
            *panel++ = rows[(lanes + lane) * columns + column];
        }
    }
}

void lks_cpu_pack(lks_device *device, const lks_matrix *matrix) {
    bool quantised = lks_is_quantised(matrix->dtype);
    int rows = quantised ? LKS_SIMD_BLOCK_ROWS : 2 * ((lks_cpu *)device)->simd->lanes;
    int tasks = matrix->columns ? (int)lks_divide_up(matrix->rows, rows) : 0;
    lks_cpu_run(device, quantised ? pack_block : pack_panel, matrix, tasks,
                (int64_t)rows * matrix->columns);
}

static void embed_token(lks_cpu_worker *worker, const void *context, int index) {
    const lks_embed_args *args = context;
    int token = args->tokens[index];
    if (token == LKS_NO_TOKEN) {
        token = args->last_tokens[args->slots[index]];
    }
    int row = token - args->first_token;
    int columns = args->table.columns;
    lks_bf16 *output = args->output + (size_t)index * columns;
    if (row < 0 || row >= args->table.rows) {
        memset(output, 0, sizeof *output * columns);
        return;
    }
    const lks_bf16 *table = args->table.data;
    const lks_bf16 *source = table + lks_simd_packed_row(worker->simd, row, columns);
    for (int column = 0; column < columns; column++) {
        output[column] = source[(size_t)column * 2 * worker->simd->lanes];
    }
}

void lks_cpu_embed(lks_device *device, const lks_embed_args *args) {
    lks_cpu_run(device, embed_token, args, args->count, 4 * (int64_t)args->table.columns);
}
