/* Attention within images, as prefill_attention.cu does it over pages: a block takes a tile of an
 * image's patches and a head, and tiles of keys and values come one ahead of their use. */
#include "kernels/cuda/attention_tiles.cuh"
#include "kernels/cuda/image_attention.h"

constexpr int WARPS = 8;
constexpr int TILE_PATCHES = WARPS * 16;

/* `keys` are the head's in the image's first patch. Rows from `patches` on become zeros. */
template <int D>
static __device__ void fetch(uint32_t stage, const lks_bf16 *keys, lks_image_heads shape, int first,
                             int patches) {
    using tile = kv_tile<D>;
    const size_t width = shape.heads * shape.head_dim;
    for (int i = threadIdx.x; i < tile::TOKENS * tile::VECTORS; i += WARPS * WARP) {
        int row = i / tile::VECTORS;
        int vector = i % tile::VECTORS;
        bool wanted = first + row < patches && vector * VECTOR < shape.head_dim;
        const lks_bf16 *source = wanted ? keys + (first + row) * 3 * width + vector * VECTOR : keys;
        copy_async(stage + tile::offset(row, vector), source, wanted);
        copy_async(stage + tile::offset(row, vector) + tile::BYTES, source + width, wanted);
    }
    commit_copies();
}

/* The grid is (images * tiles, heads), where the longest image has `tiles`. */
template <int D>
static __global__ void __launch_bounds__(WARPS *WARP)
    image_attention(lks_image_attention_args args, int tiles) {
    using tile = kv_tile<D>;
    extern __shared__ uint4 memory[];
    auto stage_of = [](int round) {
        return shared_address(memory) + round % 2 * tile::STAGE_BYTES;
    };
    admit_successor();
    const int start = args.starts[blockIdx.x / tiles];
    const int patches = args.starts[blockIdx.x / tiles + 1] - start;
    const int first_query = blockIdx.x % tiles * TILE_PATCHES;
    await_predecessor();
    if (first_query >= patches) {
        return;
    }
    const lks_image_heads shape = args.shape;
    const size_t width = shape.heads * shape.head_dim;
    const lks_bf16 *head = args.qkv + start * 3 * width + blockIdx.y * shape.head_dim;
    fetch<D>(stage_of(0), head + width, shape, 0, patches);

    query_rows<D> rows;
    const lks_bf16 *queries[2] = {};
    int outputs[2] = {-1, -1};
#pragma unroll
    for (int i = 0; i < 2; i++) {
        int patch = first_query + threadIdx.x / WARP * 16 + threadIdx.x % WARP / 4 + 8 * i;
        rows.position[i] = patches - 1; /* which sees them all */
        if (patch < patches) {
            queries[i] = head + patch * 3 * width;
            outputs[i] = (start + patch) * shape.heads + blockIdx.y;
        }
    }
    rows.load(queries, shape.head_dim);

    const float scale = LOG2_E / sqrtf(shape.head_dim);
    for (int first = 0, round = 0; first < patches; first += tile::TOKENS, round++) {
        await_copies<0>();
        __syncthreads(); /* this stage has arrived, and nobody still reads the other */
        if (first + tile::TOKENS < patches) {
            fetch<D>(stage_of(round + 1), head + width, shape, first + tile::TOKENS, patches);
        }
        float scores[tile::TOKENS / 8][4] = {};
        rows.score(scores, stage_of(round));
        if (first + tile::TOKENS > patches) {
            rows.mask(scores, first, 0);
        }
        rows.absorb(scores, scale);
        rows.add_values(scores, stage_of(round) + tile::BYTES);
    }
    lks_attention_args plain = {};
    plain.output = args.output;
    plain.shape = {shape.heads, shape.heads, shape.head_dim};
    rows.store(plain, outputs, 1);
}

template <int D>
static void launch_for(lks_device *device, const lks_image_attention_args *args) {
    int tiles = blocks_for(args->longest, TILE_PATCHES);
    launch(
        device, "image_attention", image_attention<D>,
        {dim3(args->images * tiles, args->shape.heads), WARPS * WARP, 2 * kv_tile<D>::STAGE_BYTES},
        *args, tiles);
}

void lks_cuda_portable_image_attention(lks_device *device, const lks_image_attention_args *args) {
    (args->shape.head_dim <= 64 ? launch_for<64> : launch_for<LKS_CUDA_MAX_IMAGE_HEAD_DIM>)(device,
                                                                                            args);
}

constexpr int LISTING_THREADS = 128;

static __global__ void list_images(lks_image_attention_args args, lks_image_lists lists) {
    await_predecessor();
    int i = blockIdx.x * LISTING_THREADS + threadIdx.x;
    int start = args.starts[min(i, args.images)];
    if (i <= lists.count) {
        lists.output_offsets[i] = start * args.shape.heads * args.shape.head_dim;
        lists.qkv_offsets[i] = 3 * lists.output_offsets[i];
    }
    if (i < lists.count) {
        lists.lengths[i] = args.starts[min(i + 1, args.images)] - start;
    }
}

void lks_cuda_list_images(lks_device *device, const lks_image_attention_args *args,
                          lks_image_lists lists) {
    launch(device, "list_images", list_images,
           {blocks_for(lists.count + 1, LISTING_THREADS), LISTING_THREADS}, *args, lists);
    fence_next_launch(device); /* ours are not the kernels that come between */
}
