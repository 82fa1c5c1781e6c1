/* Low-rank adapters in two kernels, over tiles of tokens that share an adapter: `shrink` multiplies
 * by A, and `expand` multiplies that by B and adds it to the base model's products.
 *
 * With tiles of 8 tokens they are gathered matrix-vector products, and with tiles of 32 a segmented
 * GEMM. Both are bound by the traffic of activations, which go straight from memory to tensor-core
 * registers. A token's sums have the same order in either, whatever else the step holds. */
#include "kernels/cuda/gate.cuh"

constexpr int WARPS = 8, THREADS = WARPS * WARP;
constexpr int GROUP = 8;                    /* tokens that a lane has one of */
constexpr int SLAB = LKS_ADAPTER_RANK_UNIT; /* ranks in one mma */
constexpr int STRIP = 4 * VECTOR;           /* columns that a warp loads of a row at a time */
constexpr int SPLITS = LKS_ADAPTER_SPLITS;
constexpr int NARROW = LKS_NARROW_ADAPTER_TILE, WIDE = LKS_WIDE_ADAPTER_TILE;
constexpr int LINE_VALUES = 64; /* in a line of the L2 cache */

/* The scratch is FP32 [tokens, SPLITS, most_rank]. */
__device__ inline float *partial_sums(const lks_adapt_args &args, int row, int split) {
    return static_cast<float *>(args.scratch) +
           ((size_t)row * SPLITS + split) * args.stack.most_rank;
}

/* The row of this lane's token in each group, or -1. */
template <int GROUPS>
__device__ inline void find_rows(const lks_adapter_tile &tile, int (&rows)[GROUPS]) {
#pragma unroll
    for (int group = 0; group < GROUPS; group++) {
        int token = group * GROUP + threadIdx.x % WARP / 4;
        rows[group] = token < tile.tokens ? tile.rows[token] : -1;
    }
}

/* Weights do not depend on the kernel before, so they can be on their way while it ends. */
__device__ inline void prefetch_rows(const lks_bf16 *first, int rows, size_t stride, int columns) {
    int lines = (columns + LINE_VALUES - 1) / LINE_VALUES;
    for (int i = threadIdx.x; i < rows * lines; i += THREADS) {
        prefetch_to_l2(first + i / lines * stride + i % lines * LINE_VALUES);
    }
}

/* Adds up the warps' sums, in order, and stores them. */
template <int GROUPS, int SLABS>
__device__ inline void store_partial_sums(const lks_adapt_args &args, const lks_adapter_tile &tile,
                                          const float (&sums)[SLABS][GROUPS][4], lks_range ranks,
                                          int split) {
    constexpr int RANKS = SLABS * SLAB;
    __shared__ float of_warp[WARPS][GROUPS * GROUP][RANKS + 4]; /* padded across the banks */
    const int warp = threadIdx.x / WARP, g = threadIdx.x % WARP / 4, t = threadIdx.x % 4;
#pragma unroll
    for (int i = 0; i < SLABS * GROUPS * 4; i++) {
        int slab = i / (GROUPS * 4), group = i / 4 % GROUPS, sum = i % 4;
        of_warp[warp][group * GROUP + 2 * t + sum % 2][slab * SLAB + g + sum / 2 * 8] =
            sums[slab][group][sum];
    }
    __syncthreads();
    for (int i = threadIdx.x; i < tile.tokens * RANKS; i += THREADS) {
        int token = i / RANKS, rank = i % RANKS;
        float total = 0;
#pragma unroll
        for (int source = 0; source < WARPS; source++) {
            total += of_warp[source][token][rank];
        }
        if (rank < ranks.count) {
            partial_sums(args, tile.rows[token], split)[ranks.first + rank] = total;
        }
    }
}

/* A block takes a tile, SLABS slabs of A's rows, and one of SPLITS shares of the columns, whose
 * strips its warps take in turn. The grid is (splits x slabs, tiles), so that the blocks that read
 * the same tokens run together. */
template <int TOKENS, int SLABS>
static __global__ void __launch_bounds__(THREADS)
    shrink(const __grid_constant__ lks_adapt_args args) {
    constexpr int GROUPS = TOKENS / GROUP;
    constexpr int DEPTH = TOKENS == NARROW ? 4 : 2; /* strips in flight */
    admit_successor();
    const lks_adapter_tile &tile = args.tiles[blockIdx.y];
    const lks_lora &lora = args.stack.loras[tile.adapter];
    const int split = blockIdx.x % SPLITS, first_rank = blockIdx.x / SPLITS * SLABS * SLAB;
    const lks_range ranks = {first_rank, min(SLABS * SLAB, lora.rank - first_rank)};
    if (tile.tokens == 0 || ranks.count <= 0) {
        await_predecessor();
        return;
    }
    const size_t stride = args.columns;
    const lks_range strips = lks_share((args.columns + STRIP - 1) / STRIP, split, SPLITS);
    const int start = strips.first * STRIP, end = min(start + strips.count * STRIP, args.columns);
    const lks_bf16 *a = lora.a + first_rank * stride;
    int rows[GROUPS];
    find_rows(tile, rows);
    if (TOKENS == NARROW) {
        prefetch_rows(a + start, ranks.count, stride, end - start);
    }
    await_predecessor();

    const int warp = threadIdx.x / WARP, g = threadIdx.x % WARP / 4, t = threadIdx.x % 4;
    float sums[SLABS][GROUPS][4] = {};
    for (int strip = start + warp * STRIP; strip < end; strip += DEPTH * WARPS * STRIP) {
        uint4 weights[DEPTH][2 * SLABS], inputs[DEPTH][GROUPS];
#pragma unroll
        for (int step = 0; step < DEPTH; step++) {
            int column = strip + step * WARPS * STRIP + t * VECTOR;
#pragma unroll
            for (int half = 0; half < 2 * SLABS; half++) {
                weights[step][half] = stream_vector(a + (half * 8 + g) * stride + column,
                                                    column < end && half * 8 < ranks.count);
            }
#pragma unroll
            for (int group = 0; group < GROUPS; group++) {
                inputs[step][group] = stream_vector(args.input + rows[group] * stride + column,
                                                    column < end && rows[group] >= 0);
            }
        }
#pragma unroll
        for (int i = 0; i < DEPTH * SLABS * GROUPS; i++) {
            int step = i / (SLABS * GROUPS), slab = i / GROUPS % SLABS, group = i % GROUPS;
            mma_vectors(sums[slab][group], weights[step][2 * slab], weights[step][2 * slab + 1],
                        inputs[step][group]);
        }
    }
    store_partial_sums(args, tile, sums, ranks, split);
}

/* What `shrink` gave for a tile and a part, scaled and in BF16: four ranks to an element. */
template <int TOKENS>
struct shrunk_tile {
    uint2 at[TOKENS][LKS_MAX_ADAPTER_RANK / 4 + 4]; /* padded across the banks */
};

template <int TOKENS>
__device__ inline void collect(const lks_adapt_args &args, const lks_adapter_tile &tile,
                               const lks_lora_part &part, shrunk_tile<TOKENS> &shrunk) {
    const int quads = part.rank / 4;
    for (int i = threadIdx.x; i < TOKENS * quads; i += THREADS) {
        int token = i / quads, quad = i % quads;
        float4 total = {};
        if (token < tile.tokens) {
#pragma unroll
            for (int split = 0; split < SPLITS; split++) {
                const float *sums = partial_sums(args, tile.rows[token], split) + part.first_rank;
                float4 term = __ldcg(reinterpret_cast<const float4 *>(sums) + quad);
                total = {total.x + term.x, total.y + term.y, total.z + term.z, total.w + term.w};
            }
        }
        shrunk.at[token][quad] = {pack_pair(total.x * part.scale, total.y * part.scale),
                                  pack_pair(total.z * part.scale, total.w * part.scale)};
    }
}

/* Adds a part's terms to a strip of products, of which a lane has a vector for each group.
 *
 * Each of four mmas gives a lane two neighbouring columns, so their rows of B are chosen to make
 * the eight that it holds. A lane gives ranks 4t to 4t + 3 of both operands. */
template <int TOKENS>
__device__ inline void add_terms(uint4 (&products)[TOKENS / GROUP], const lks_lora_part &part,
                                 const shrunk_tile<TOKENS> &shrunk, int strip, int outputs) {
    constexpr int GROUPS = TOKENS / GROUP, PAIRS = (GROUPS + 1) / 2;
    if (part.rank == 0) {
        return;
    }
    const int g = threadIdx.x % WARP / 4, t = threadIdx.x % 4;
    const int first_output = strip + g / 2 * VECTOR + g % 2, quads = part.rank / 4;
    const uint2 *b = reinterpret_cast<const uint2 *>(part.b) + (size_t)first_output * quads;
    float terms[PAIRS][4][4] = {};
    for (int quad = t; quad < quads; quad += SLAB / 4) {
        uint2 weights[4];
#pragma unroll
        for (int i = 0; i < 4; i++) {
            weights[i] = first_output < outputs ? b[2 * i * quads + quad] : uint2{};
        }
#pragma unroll
        for (int pair = 0; pair < PAIRS; pair++) {
            uint2 upper = shrunk.at[2 * pair * GROUP + g][quad];
            uint2 lower =
                GROUPS > 1 ? shrunk.at[((2 * pair + 1) * GROUP + g) % TOKENS][quad] : uint2{};
#pragma unroll
            for (int i = 0; i < 4; i++) {
                mma(terms[pair][i], {upper.x, lower.x, upper.y, lower.y}, weights[i].x,
                    weights[i].y);
            }
        }
    }
#pragma unroll
    for (int group = 0; group < GROUPS; group++) {
        floats sums = unpack(products[group]);
#pragma unroll
        for (int i = 0; i < VECTOR; i++) {
            sums.at[i] += terms[group / 2][i / 2][group % 2 * 2 + i % 2];
        }
        products[group] = pack(sums);
    }
}

__device__ inline uint4 gate_vectors(lks_gate_kind kind, uint4 gates, uint4 ups) {
    floats values = unpack(gates), factors = unpack(ups);
#pragma unroll
    for (int i = 0; i < VECTOR; i++) {
        values.at[i] = apply_gate(kind, values.at[i], factors.at[i]);
    }
    return pack(values);
}

/* The outputs of a block: enough in a wide tile to repay collecting what `shrink` gave. */
template <int TOKENS>
constexpr int BLOCK_OUTPUTS = (TOKENS == NARROW ? 1 : 2) * WARPS *STRIP;

/* A block takes a tile and some outputs of one part or, to gate them, of both. The gate is fused
 * because those products are most of a layer's traffic, and are then read once and never written.
 * The grid is (the blocks of each part in turn, tiles). */
template <int TOKENS, bool GATED>
static __global__ void __launch_bounds__(THREADS, 2)
    expand(const __grid_constant__ lks_adapt_args args) {
    constexpr int GROUPS = TOKENS / GROUP, SIDES = GATED ? 2 : 1, SPAN = BLOCK_OUTPUTS<TOKENS>;
    __shared__ shrunk_tile<TOKENS> shrunk[SIDES];
    admit_successor();
    int index = 0, start = blockIdx.x * SPAN;
    for (; start >= args.stack.parts[index].count; index++) {
        start -= (args.stack.parts[index].count + SPAN - 1) / SPAN * SPAN;
    }
    const lks_range *outputs = &args.stack.parts[index];
    const int end = min(start + SPAN, outputs->count);
    const lks_adapter_tile &tile = args.tiles[blockIdx.y];
    lks_lora_part parts[SIDES];
#pragma unroll
    for (int side = 0; side < SIDES; side++) {
        parts[side] = args.stack.loras[tile.adapter].parts[index + side];
    }
    if (tile.tokens == 0 || (!GATED && parts[0].rank == 0)) {
        await_predecessor();
        return;
    }
    int rows[GROUPS];
    find_rows(tile, rows);
#pragma unroll
    for (const lks_lora_part &part : parts) {
        prefetch_rows(part.b + (size_t)start * part.rank, 1, 0, (end - start) * part.rank);
    }
    await_predecessor();

    const int first_strip = start + threadIdx.x / WARP * STRIP, offset = threadIdx.x % 4 * VECTOR;
    uint4 products[SIDES][GROUPS];
    auto place = [&](int side, int group, int column) {
        return args.products + (size_t)rows[group] * args.rows + outputs[side].first + column;
    };
    auto load = [&](int column) {
#pragma unroll
        for (int i = 0; i < SIDES * GROUPS; i++) {
            int side = i / GROUPS, group = i % GROUPS;
            products[side][group] =
                stream_vector(place(side, group, column), column < end && rows[group] >= 0);
        }
    };
    load(first_strip + offset);
#pragma unroll
    for (int side = 0; side < SIDES; side++) {
        collect(args, tile, parts[side], shrunk[side]);
    }
    __syncthreads();
    for (int strip = first_strip; strip < end; strip += WARPS * STRIP) {
        int column = strip + offset;
#pragma unroll
        for (int side = 0; side < SIDES; side++) {
            add_terms(products[side], parts[side], shrunk[side], strip, end);
        }
#pragma unroll
        for (int group = 0; group < GROUPS; group++) {
            if (column >= end || rows[group] < 0) {
                continue;
            }
            if (GATED) {
                store_vector(
                    args.gated + (size_t)rows[group] * (args.rows / 2) + column,
                    gate_vectors(args.gate, products[0][group], products[SIDES - 1][group]));
            } else {
                store_vector(place(0, group, column), products[0][group]);
            }
        }
        load(column + WARPS * STRIP);
    }
}

template <int TOKENS, int SLABS>
static void adapt_tiles(lks_device *device, const lks_adapt_args *args) {
    const lks_adapted_stack *stack = &args->stack;
    bool gated = args->gate != LKS_GATE_NONE;
    unsigned blocks = 0;
    for (int part = 0; part < (gated ? 1 : stack->part_count); part++) {
        blocks += blocks_for(stack->parts[part].count, BLOCK_OUTPUTS<TOKENS>);
    }
    dim3 shrinking(SPLITS * blocks_for(stack->most_rank, SLABS * SLAB), args->tile_count);
    launch(device, "shrink", shrink<TOKENS, SLABS>, {shrinking, THREADS}, *args);
    launch(device, "expand", gated ? expand<TOKENS, true> : expand<TOKENS, false>,
           {dim3(blocks, args->tile_count), THREADS}, *args);
}

void lks_cuda_adapt(lks_device *device, const lks_adapt_args *args) {
    if (lks_adapter_tile_tokens(args->tokens) == NARROW) {
        adapt_tiles<NARROW, 1>(device, args);
    } else if (args->stack.most_rank <= SLAB) {
        adapt_tiles<WIDE, 1>(device, args);
    } else {
        adapt_tiles<WIDE, 2>(device, args);
    }
}
