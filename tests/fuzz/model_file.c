/* Opens, reads and verifies a model file. The input is its index and then, after a zero byte, bits
 * to flip in the header's fields. The checksums are made to match, or they would stop every input.
 */
#include <xxhash.h>

#include "base/memory.h"
#include "tests/fuzz/fuzzing.h"
#include "weights/model_file.h"

enum {
    DATA_BYTES = 8192, /* of zeros, after the header */
    MOST_BLOCKS = 256,
    TABLE_OFFSET = sizeof(lks_model_header) + DATA_BYTES,
    INDEX_OFFSET = TABLE_OFFSET + MOST_BLOCKS * sizeof(uint64_t),
};

/* Fills the file's table of checksums, and returns its size. */
static int64_t sum_blocks(char *file, lks_extent text) {
    lks_model_index index = {0};
    bool parsed = lks_model_index_parse(file + text.offset, (size_t)text.bytes,
                                        text.offset + text.bytes, &index);
    int64_t blocks = parsed && index.blocks <= MOST_BLOCKS ? index.blocks : 0;
    for (size_t i = 0; blocks > 0 && i < index.datasets.count; i++) {
        const lks_dataset *dataset = &index.datasets.items[i];
        for (int panel = 0; dataset->rows > 0 && panel < dataset->panels; panel++) {
            lks_block_run run = {panel, {0, dataset->rows}};
            uint64_t *table = (uint64_t *)(file + TABLE_OFFSET);
            lks_block_run_checksums(dataset, run, file + lks_block_run_extent(dataset, run).offset,
                                    table + lks_block_run_first(dataset, run));
        }
    }
    free(index.datasets.items);
    return blocks * (int64_t)sizeof(uint64_t);
}

static memory_file build_file(const uint8_t *data, size_t size) {
    size_t length = strnlen((const char *)data, size);
    char *contents = LKS_NEW(char, INDEX_OFFSET + length);
    memcpy(contents + INDEX_OFFSET, data, length);
    lks_model_header header = {
        .magic = LKS_MODEL_MAGIC,
        .version = LKS_MODEL_FORMAT_VERSION,
        .file_bytes = (int64_t)(INDEX_OFFSET + length),
        .index = {INDEX_OFFSET, (int64_t)length},
        .index_checksum = XXH3_64bits(data, length),
    };
    header.checksums = (lks_extent){TABLE_OFFSET, sum_blocks(contents, header.index)};
    header.checksums_checksum =
        XXH3_64bits(contents + TABLE_OFFSET, (size_t)header.checksums.bytes);
    uint8_t *field = (uint8_t *)&header + offsetof(lks_model_header, version);
    for (size_t i = length + 1; i < size && field < (uint8_t *)header.zeros; i++) {
        *field++ ^= data[i];
    }
    header.checksum = XXH3_64bits(&header, offsetof(lks_model_header, checksum));
    memcpy(contents, &header, sizeof header);
    memory_file file = memory_file_of(contents, INDEX_OFFSET + length);
    free(contents);
    return file;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    memory_file stored = build_file(data, size);
    lks_error error = {0};
    lks_model_file *file = lks_model_file_open(stored.path, &error);
    require(file || error.message[0]);
    if (file) {
        lks_assets assets = {0};
        lks_model_file_assets(file, &assets, &error);
        lks_assets_free(&assets);
        lks_tensor_spec spec = {.name = "w", .rows = 6, .columns = 10};
        lks_bf16 values[4][7];
        lks_slice slice = {.rows = {1, 4}, .columns = {3, 7}};
        lks_model_file_read(file, &spec, LKS_PLANE_VALUES, slice, values, sizeof values[0], &error);
        lks_model_file_digest(file);
        lks_model_file_verify(file, &error);
        lks_model_file_close(file);
    }
    close(stored.descriptor);
    return 0;
}
