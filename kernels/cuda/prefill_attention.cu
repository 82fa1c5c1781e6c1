/* Causal attention of a tile of tokens over their sequence's pages.
 *
 * A block takes an item and a KV head. Its rows are (token, query head) pairs, so a tile of keys
 * serves the whole group of heads; each warp keeps 16 rows' queries and outputs in registers. Tiles
 * of keys and values are gathered from the pages into shared memory, one ahead of their use.
 * Where two warps share each head, two blocks share the item's rows.
 *
 * Tiles start on multiples of their size, and one that a row cannot see changes none of its bits.
 * So a row's result does not depend on its item, and the same kernel decodes for --deterministic.
 * Where the compiler could fuse the arithmetic in more than one way, it is spelled out. */
#include "kernels/cuda/attention_tiles.cuh"

constexpr int PREFILL_WARPS = LKS_PREFILL_TILE_ROWS / 16;
constexpr int DECODE_WARPS = 2; /* so that registers allow as many blocks as shared memory does */

/* Brings a tile into a stage, with zeros for the positions outside `seen`. BF16 is copied in the
 * background. The other formats wait in registers, and are unpacked by `deliver`. */
template <int D, typename Format, int WARPS>
struct tile_loader {
    using tile = kv_tile<D>;
    static constexpr bool COPIES = sizeof(typename Format::packed) == sizeof(uint4);
    static constexpr int ROUNDS = tile::TOKENS * tile::VECTORS / (WARPS * WARP);

    typename Format::packed keys[ROUNDS], values[ROUNDS];

    static __device__ int token_of(int round) {
        return (round * WARPS * WARP + threadIdx.x) / tile::VECTORS;
    }

    static __device__ uint32_t offset_of(int round) {
        return tile::offset(token_of(round), threadIdx.x % tile::VECTORS);
    }

    __device__ void fetch(char *stage, const sequence_pages &cache, int head_dim, int first,
                          int2 seen) {
        int column = threadIdx.x % tile::VECTORS * VECTOR;
#pragma unroll
        for (int round = 0; round < ROUNDS; round++) {
            int position = first + token_of(round);
            bool wanted = position >= seen.x && position < seen.y && column < head_dim;
            const char *block =
                cache.keys(wanted ? cache.table[position / LKS_PAGE_TOKENS] : 0, blockIdx.y);
            int index = wanted ? position % LKS_PAGE_TOKENS * head_dim + column : 0;
            if constexpr (COPIES) {
                uint32_t target = shared_address(stage) + offset_of(round);
                copy_async(target, block + 2 * index, wanted);
                copy_async(target + tile::BYTES, block + cache.value_offset + 2 * index, wanted);
            } else {
                keys[round] = Format::load(block, head_dim, index, wanted);
                values[round] = Format::load(block + cache.value_offset, head_dim, index, wanted);
            }
        }
        commit_copies();
    }

    __device__ void deliver(char *stage) const {
#pragma unroll
        for (int round = 0; round < ROUNDS && !COPIES; round++) {
            store_vector(stage + offset_of(round), Format::unpack(keys[round]));
            store_vector(stage + offset_of(round) + tile::BYTES, Format::unpack(values[round]));
        }
        await_copies<0>();
    }
};

template <int D, typename Format, int WARPS>
static __global__ void __launch_bounds__(WARPS *WARP) prefill_attention(lks_attention_args args) {
    using tile = kv_tile<D>;
    using split = head_split<D>;
    extern __shared__ uint4 memory[];
    auto stage_of = [](int round) {
        return reinterpret_cast<char *>(memory) + round % 2 * tile::STAGE_BYTES;
    };
    admit_successor();
    const lks_attention_item item = args.items[blockIdx.x];
    const lks_attention_shape shape = args.shape;
    const sequence_pages cache(args.cache, shape, item.slot);
    await_predecessor();
    const int group = shape.heads / shape.kv_heads;
    const int block_row = split::PARTS > 1 ? blockIdx.z * (WARPS * 16 / split::PARTS) : 0;
    if (block_row >= item.tokens * group) {
        return;
    }
    const int2 seen = {window_start(item.position, args.window), item.position + item.tokens};
    int first = seen.x / tile::TOKENS * tile::TOKENS;
    tile_loader<D, Format, WARPS> loader;
    loader.fetch(stage_of(0), cache, shape.head_dim, first, seen);

    const int warp_row = block_row + split::team() * 16;
    query_rows<D> rows;
    const lks_bf16 *queries[2] = {};
    int outputs[2] = {-1, -1};
#pragma unroll
    for (int i = 0; i < 2; i++) {
        int row = warp_row + threadIdx.x % WARP / 4 + 8 * i;
        size_t token = item.row + row / group;
        int head = blockIdx.y * group + row % group;
        rows.position[i] = item.position + row / group;
        if (row / group < item.tokens) {
            queries[i] = args.qkv +
                         (token * lks_row_heads(shape, args.queries_only) + head) * shape.head_dim;
            outputs[i] = (int)token * shape.heads + head;
        }
    }
    rows.load(queries, shape.head_dim);

    const int earliest = item.position + warp_row / group;
    const int latest = item.position + (warp_row + 15) / group;
    for (int round = 0; first < seen.y; first += tile::TOKENS, round++) {
        loader.deliver(stage_of(round));
        __syncthreads(); /* this stage has arrived, and nobody still reads the other */
        uint32_t stage = shared_address(stage_of(round));
        if (first + tile::TOKENS < seen.y) {
            loader.fetch(stage_of(round + 1), cache, shape.head_dim, first + tile::TOKENS, seen);
        }
        const bool idle = earliest >= seen.y || first > latest;
        float scores[tile::TOKENS / 8][4] = {};
        if (!idle) {
            rows.score(scores, stage);
        }
        split::template complete<WARPS * WARP>(scores);
        if (idle) {
            continue;
        }
        if (first + tile::TOKENS - 1 > earliest || first < window_start(latest, args.window)) {
            rows.mask(scores, first, args.window);
        }
        rows.absorb(scores, args.scale * LOG2_E * Format::factor(args.cache.key_scale));
        rows.add_values(scores, stage + tile::BYTES);
    }
    rows.store(args, outputs, Format::factor(args.cache.value_scale));
}

template <int D, int WARPS>
static void launch_for(lks_device *device, const lks_attention_args *args) {
    dim3 blocks(args->count, args->shape.kv_heads, head_split<D>::PARTS);
    with_cache_format(args->cache, [&](auto format) {
        launch(device, "prefill_attention", prefill_attention<D, decltype(format), WARPS>,
               {blocks, WARPS * WARP, 2 * kv_tile<D>::STAGE_BYTES}, *args);
    });
}

template <int WARPS>
static void launch_with(lks_device *device, const lks_attention_args *args) {
    int head_dim = args->shape.head_dim;
    (head_dim <= 64    ? launch_for<64, WARPS>
     : head_dim <= 128 ? launch_for<128, WARPS>
     : head_dim <= 256 ? launch_for<256, WARPS>
                       : launch_for<512, WARPS>)(device, args);
}

void lks_cuda_prefill_attention(lks_device *device, const lks_attention_args *args) {
    launch_with<PREFILL_WARPS>(device, args);
}

void lks_cuda_decode_as_prefill(lks_device *device, const lks_attention_args *args) {
    bool few_heads = args->shape.heads <= 16 * DECODE_WARPS * args->shape.kv_heads;
    (few_heads ? launch_with<DECODE_WARPS> : launch_with<PREFILL_WARPS>)(device, args);
}
