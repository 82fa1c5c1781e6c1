/* What the delta rule's kernels share. Heads narrower than HEAD are padded with zeros. */
#pragma once

#include "kernels/cuda/gate.cuh"

constexpr int HEAD = LKS_CUDA_MAX_DELTA_DIM;

/* Queues a wave's long spans. */
void lks_cuda_delta_tiles(lks_device *device, const lks_delta_args *args,
                          const lks_delta_wave &wave);

/* A value head's memory in a state, or null for LKS_NO_STATE. */
__device__ inline float *memory_of(const lks_delta_args &args, int state, int head) {
    return state == LKS_NO_STATE ? nullptr
                                 : reinterpret_cast<float *>(lks_delta_record(&args, state, head));
}

__device__ inline lks_bf16 *kept_inputs(const lks_delta_args &args, int state, int head) {
    return reinterpret_cast<lks_bf16 *>(lks_delta_record(&args, state, head) +
                                        lks_delta_memory_bytes(&args.shape));
}

/* One of a value head's channels along a span. */
struct span_channel {
    const lks_bf16 *projected; /* of the span's first token */
    const lks_bf16 *kept;      /* just past the source's last input; null without a source */
    int stride, kept_stride;

    __device__ span_channel(const lks_delta_args &args, const lks_delta_span &span, int head,
                            int index)
        : projected(args.projected + (size_t)span.row * args.stride +
                    lks_delta_channel(&args.shape, head, index)),
          kept(nullptr), stride(args.stride), kept_stride(lks_delta_head_channels(&args.shape)) {
        if (span.source != LKS_NO_STATE) {
            kept =
                kept_inputs(args, span.source, head) + (args.shape.taps - 1) * kept_stride + index;
        }
    }

    /* The input of a token, which may lie before the span. Null stands for zero. */
    __device__ const lks_bf16 *find(int token) const {
        const lks_bf16 *start = token >= 0 ? projected : kept;
        return start ? start + token * (ptrdiff_t)(token >= 0 ? stride : kept_stride) : nullptr;
    }

    /* With those of the next channels. */
    template <typename T>
    __device__ T at(int token) const {
        const lks_bf16 *input = find(token);
        return input ? *reinterpret_cast<const T *>(input) : T{};
    }
};

__device__ inline const lks_bf16 *z_of(const lks_delta_args &args, size_t row, int head) {
    return args.projected + row * args.stride + lks_delta_channels(&args.shape) +
           head * args.shape.value_dim;
}

__device__ inline lks_bf16 *output_of(const lks_delta_args &args, size_t row, int head) {
    return args.output + (row * args.shape.value_heads + head) * args.shape.value_dim;
}
