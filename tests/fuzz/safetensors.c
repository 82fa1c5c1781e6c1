/* Lists a safetensors file, and reads every tensor that it accepts. An input that starts as JSON is
 * a header and gets its length and some data, so that it can grow without breaking the file. */
#include "weights/safetensors.h"
#include "base/memory.h"
#include "tests/fuzz/fuzzing.h"

enum {
    DATA_BYTES = 256
};

static lks_buffer frame(const uint8_t *data, size_t size) {
    lks_buffer file = {0};
    bool is_header = size > 0 && data[0] == '{';
    lks_buffer_append(&file, &(uint64_t){size}, is_header ? sizeof(uint64_t) : 0);
    lks_buffer_append(&file, data, size);
    lks_buffer_append(&file, (char[DATA_BYTES]){0}, is_header ? DATA_BYTES : 0);
    return file;
}

static void read_tensor(const lks_safetensor *tensor, int64_t file_bytes) {
    require(tensor->offset >= 0 && tensor->bytes >= 0);
    require(tensor->offset + tensor->bytes <= file_bytes);
    if (!lks_safetensor_is_real(tensor)) {
        return;
    }
    uint64_t count = 1;
    for (int i = 0; i < tensor->dimensions; i++) {
        count *= (uint64_t)tensor->shape[i];
    }
    lks_bf16 *values = LKS_NEW(lks_bf16, count);
    lks_runs whole = {.count = 1, .length = (int)count};
    require(lks_safetensor_read(tensor, whole, LKS_AS_BF16, values, &(lks_error){{0}}));
    free(values);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    lks_buffer contents = frame(data, size);
    memory_file file = memory_file_of(contents.data, contents.length);
    lks_safetensors tensors = {0};
    lks_error error = {0};
    bool listed = lks_safetensors_list(file.path, &tensors, &error);
    require(listed || error.message[0]);
    for (size_t i = 0; listed && i < tensors.count; i++) {
        read_tensor(&tensors.items[i], (int64_t)contents.length);
    }
    lks_safetensors_free(&tensors);
    close(file.descriptor);
    lks_buffer_free(&contents);
    return 0;
}
