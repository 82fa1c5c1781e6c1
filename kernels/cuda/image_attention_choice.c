/* cuDNN does the work once it has agreed with our kernel on a few small images. Ours does it
 * otherwise, whenever cuDNN refuses a step, and where bits must not depend on the batch. */
#include "base/arena.h"
#include "base/array.h"
#include "base/log.h"
#include "base/memory.h"
#include "kernels/cuda/image_attention.h"

/* Images that end inside tiles, with one of a bucket left empty. */
static const int32_t TRIAL_STARTS[] = {0, 300, 440, 444};

/* Values reach 2, and both round their weights and their outputs to BF16. */
static const float TRIAL_TOLERANCE = 0x1p-5f;

static void warn(lks_device *device, const lks_error *cause) {
    if (!lks_cuda(device)->warned_of_cudnn) {
        lks_log("warning: the image encoder's attention uses a slower kernel in place of cuDNN: %s",
                cause->message);
    }
    lks_cuda(device)->warned_of_cudnn = true;
}

/* The output has room for both results, one after the other. */
static lks_image_attention_args lay_out_trial(lks_image_heads shape, lks_arena *memory) {
    int images = LKS_LENGTH(TRIAL_STARTS) - 1;
    lks_image_attention_args args = {.shape = shape,
                                     .images = images,
                                     .patches = TRIAL_STARTS[images],
                                     .longest = TRIAL_STARTS[1]};
    size_t values = (size_t)args.patches * shape.heads * shape.head_dim;
    args.qkv = LKS_TAKE(memory, lks_bf16, 3 * values);
    args.output = LKS_TAKE(memory, lks_bf16, 2 * values);
    args.starts = LKS_TAKE(memory, int32_t, images + 1);
    args.scratch = lks_arena_take(memory, LKS_IMAGE_ATTENTION_SCRATCH_BYTES);
    return args;
}

static bool agrees(lks_device *device, lks_image_attention_args args, lks_error *error) {
    int width = args.shape.heads * args.shape.head_dim;
    size_t values = (size_t)args.patches * width;
    lks_fill_rows(device, (lks_bf16 *)args.qkv, args.patches, 3 * width, (lks_dummy){.spread = 2});
    lks_device_copy(device, (int32_t *)args.starts, TRIAL_STARTS, sizeof TRIAL_STARTS);
    if (!lks_cudnn_attend(lks_cuda(device)->cudnn, &args, error)) {
        return false;
    }
    args.output += values;
    lks_cuda_portable_image_attention(device, &args);
    lks_bf16 *results = LKS_NEW(lks_bf16, 2 * values);
    lks_device_copy(device, results, args.output - values, sizeof *results * 2 * values);
    bool ok = device->runtime->finish(device, error);
    for (size_t i = 0; ok && i < values; i++) {
        float theirs = lks_from_bf16(results[i]), ours = lks_from_bf16(results[values + i]);
        ok = fabsf(theirs - ours) <= TRIAL_TOLERANCE ||
             LKS_FAIL(error, "in a trial it gave %g where that kernel gave %g", theirs, ours);
    }
    free(results);
    return ok;
}

static bool passes_trial(lks_device *device, lks_image_heads shape, lks_error *error) {
    lks_arena needed = {0};
    lay_out_trial(shape, &needed);
    lks_arena memory = {.base = device->runtime->allocate(device, needed.peak, error),
                        .capacity = needed.peak};
    bool ok = memory.base && agrees(device, lay_out_trial(shape, &memory), error);
    device->runtime->release(device, memory.base);
    return ok;
}

void lks_cuda_expect_images(lks_device *device, lks_image_heads shape) {
    lks_cuda_device *cuda = lks_cuda(device);
    if (cuda->portable || device->deterministic || shape.heads == 0) {
        return;
    }
    lks_error cause;
    cuda->cudnn = cuda->cudnn ? cuda->cudnn : lks_cudnn_open(device, &cause);
    if (!cuda->cudnn || !passes_trial(device, shape, &cause)) {
        lks_cudnn_close(cuda->cudnn);
        cuda->cudnn = NULL;
        warn(device, &cause);
    }
}

void lks_cuda_image_attention(lks_device *device, const lks_image_attention_args *args) {
    lks_cudnn *cudnn = lks_cuda(device)->cudnn;
    lks_error cause;
    if (args->images == 0 || args->shape.heads == 0 ||
        (cudnn && lks_cudnn_attend(cudnn, args, &cause))) {
        return;
    }
    if (cudnn) {
        warn(device, &cause);
    }
    lks_cuda_portable_image_attention(device, args);
}
