#include "launcher/bench/dummy_matrices.h"

lks_matrix lks_take_matrices(lks_arena *memory, lks_tensor_format format, int count, int rows,
                             int columns) {
    lks_matrix first = {
        .dtype = format.dtype, .rows = rows, .columns = columns, .group = format.group};
    first.data = lks_arena_take(memory, count * lks_matrix_bytes(&first));
    return first;
}

lks_dummy lks_dummy_of(uint64_t key, float variance) {
    return (lks_dummy){.key = key, .spread = sqrtf(3 * variance)};
}

void lks_fill_matrices(lks_device *device, lks_matrix matrix, int count, uint64_t key) {
    for (int i = 0; i < count; i++) {
        lks_dummy dummy = lks_dummy_of(lks_random(key, i), 1 / (float)matrix.columns);
        if (lks_is_quantised(matrix.dtype)) {
            device->ops->fill_codes(device, &(lks_fill_codes_args){.target = matrix,
                                                                   .rows = {0, matrix.rows},
                                                                   .columns = {0, matrix.columns},
                                                                   .dummy = dummy});
        } else {
            lks_fill_rows(device, matrix.data, matrix.rows, matrix.columns, dummy);
        }
        device->ops->pack(device, &matrix);
        matrix.data = (char *)matrix.data + lks_matrix_bytes(&matrix);
    }
}
