#include "kernels/trace/ffi.h"

#include <dlfcn.h>
#include <unistd.h>

#include "base/memory.h"

/* ---- What dlpack.h and tvm/ffi/c_api.h lay down ---- */

enum {
    DEVICE_CPU = 1,
    DEVICE_CUDA = 2,
    CODE_INT = 0,
    CODE_FLOAT = 2,
    CODE_BFLOAT = 4,
    TAG_INT = 1,
    TAG_FLOAT = 3,
    TAG_TENSOR = 7,
    TAG_FIRST_OBJECT = 64,
};

typedef struct {
    const void *data;
    int32_t device_type, device_id, dimensions;
    uint8_t code, bits;
    uint16_t lanes;
    const int64_t *sizes, *strides;
    uint64_t offset;
} ffi_tensor;

typedef struct {
    int32_t tag, zero;
    union {
        int64_t integer;
        double real;
        void *pointer;
    };
} ffi_value;

typedef struct {
    uint64_t header[3];
    struct {
        const char *data;
        size_t length;
    } kind, message;
} ffi_error;

/* The last three are NULL if the library does not use the runtime. */
struct lks_ffi_function {
    int (*call)(void *handle, const ffi_value *arguments, int32_t count, ffi_value *result);
    int (*set_stream)(int32_t device_type, int32_t device_id, void *stream, void **before);
    void (*take_error)(ffi_error **error);
    int (*release)(void *object);
};

lks_ffi_function *lks_ffi_open(const char *library, const char *symbol, const char *runtime,
                               lks_error *error) {
    bool ready = access(runtime, F_OK) != 0 || dlopen(runtime, RTLD_NOW | RTLD_GLOBAL);
    void *handle = ready ? dlopen(library, RTLD_NOW | RTLD_LOCAL) : NULL;
    if (!handle) {
        lks_error_set(error, "its library does not load: %s", dlerror());
        return NULL;
    }
    char *name = lks_format("__tvm_ffi_%s", symbol);
    lks_ffi_function function = {.call = dlsym(handle, name),
                                 .set_stream = dlsym(handle, "TVMFFIEnvSetStream"),
                                 .take_error = dlsym(handle, "TVMFFIErrorMoveFromRaised"),
                                 .release = dlsym(handle, "TVMFFIObjectDecRef")};
    bool found = function.call || LKS_FAIL(error, "its library does not export %s", name);
    free(name);
    return found ? lks_duplicate(&function, sizeof function) : NULL;
}

void lks_ffi_close(lks_ffi_function *function) {
    free(function);
}

static ffi_value scalar_value(const lks_operand *operand, const void *value) {
    return operand->element == LKS_ELEMENT_F32
               ? (ffi_value){.tag = TAG_FLOAT, .real = *(const float *)value}
               : (ffi_value){.tag = TAG_INT, .integer = *(const int32_t *)value};
}

/* `tensor` has its data and its device. */
static ffi_value tensor_value(const lks_operand *operand, ffi_tensor *tensor, int64_t *strides) {
    int64_t stride = 1;
    for (int i = operand->dimensions - 1; i >= 0; stride *= operand->sizes[i--]) {
        strides[i] = stride;
    }
    tensor->dimensions = operand->dimensions;
    tensor->code = operand->element == LKS_ELEMENT_BF16  ? CODE_BFLOAT
                   : operand->element == LKS_ELEMENT_F32 ? CODE_FLOAT
                                                         : CODE_INT;
    tensor->bits = (uint8_t)(8 * lks_operand_type_bytes(operand->element));
    tensor->lanes = 1;
    tensor->sizes = operand->sizes;
    tensor->strides = strides;
    return (ffi_value){.tag = TAG_TENSOR, .pointer = tensor};
}

static bool explain(const lks_ffi_function *function, int status, lks_error *error) {
    ffi_error *raised = NULL;
    if (function->take_error && function->release) {
        function->take_error(&raised);
    }
    if (!raised) {
        return LKS_FAIL(error, "it failed with status %d", status);
    }
    lks_error_set(error, "it raised %.*s: %.*s", (int)raised->kind.length, raised->kind.data,
                  (int)raised->message.length, raised->message.data);
    function->release(raised);
    return false;
}

bool lks_ffi_call(const lks_ffi_function *function, lks_device *device,
                  const lks_operands *operands, const void *const *values, lks_error *error) {
    ffi_tensor place = {.device_type = DEVICE_CPU};
    if (device->kind == LKS_DEVICE_CUDA) {
        place.device_type = DEVICE_CUDA;
        void *stream = device->runtime->lend_queue(device, &place.device_id);
        if (function->set_stream) {
            function->set_stream(DEVICE_CUDA, place.device_id, stream, NULL);
        }
    }
    ffi_tensor tensors[LKS_MAX_OPERANDS];
    int64_t strides[LKS_MAX_OPERANDS][LKS_MAX_DIMENSIONS];
    ffi_value arguments[LKS_MAX_OPERANDS], result = {0};
    for (int i = 0; i < operands->count; i++) {
        const lks_operand *operand = &operands->items[i];
        tensors[i] = place;
        tensors[i].data = values[i];
        arguments[i] = operand->dimensions ? tensor_value(operand, &tensors[i], strides[i])
                                           : scalar_value(operand, values[i]);
    }
    int status = function->call(NULL, arguments, operands->count, &result);
    if (status == 0 && result.tag >= TAG_FIRST_OBJECT && function->release) {
        function->release(result.pointer);
    }
    return status == 0 || explain(function, status, error);
}
