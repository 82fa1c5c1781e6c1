/* The product for prefill with quantised weights, dense or grouped.
 *
 * Weights stay packed as far as the registers, which can only be wgmma's left operand. So this
 * computes the transposed output: each warpgroup takes 64 rows of the weight against the tile's
 * routes, in one or two halves of 64. While one warpgroup unpacks, the others' products run. */
#include "kernels/cuda/weight_formats.cuh"
#include "kernels/cuda/wide.cuh"

constexpr int STEP = LKS_QUANTISATION_GROUP; /* columns in a stage */
constexpr int HALF_ROUTES = LKS_WIDE_TILE / 2;
constexpr int INPUT_TILE_BYTES = LKS_WIDE_TILE * TILE_ROW_BYTES;

/* A stage: tiles of the input, the weights' codes, their entries, and the routes' scales. */
template <typename Operands>
struct stage_layout {
    using format = typename Operands::weights;
    /* Block scales need a second set of sums, which leaves registers for fewer warps. */
    static constexpr int MULTIPLIERS = format::BLOCK_SCALES ? 2 : 3;
    static constexpr int ROWS = 64 * MULTIPLIERS;
    static constexpr int INPUT_TILES = Operands::FP8_INPUT ? 1 : 2;
    static constexpr int ROW_VECTORS = format::BITS;

    static constexpr int CODES = INPUT_TILES * INPUT_TILE_BYTES;
    static constexpr int ENTRIES = CODES + ROWS * ROW_VECTORS * 16;
    static constexpr int ROUTE_SCALES = ENTRIES + ROWS * 16;
    static constexpr int END = ROUTE_SCALES + (format::BLOCK_SCALES ? LKS_WIDE_TILE * 4 : 0);
    using ring = stage_ring<(END + TILE_ALIGNMENT - 1) / TILE_ALIGNMENT * TILE_ALIGNMENT>;

    static __device__ uint32_t code_offset(int row, int vector) {
        return CODES + (ROW_VECTORS == 8 ? tile_offset(row, vector)
                                         : row * 64 + (vector ^ row / 2 % 4) * 16);
    }

    static __host__ __device__ int columns(const lks_product_args &args) {
        return args.gate ? ROWS / 2 : ROWS;
    }
};

/* The output column of row n of a job. A thread's rows g and g + 8 are a gate and its up, or else
 * are placed so that a thread holds four neighbouring columns once the sums are transposed. */
static __device__ int column_of(bool gated, int n) {
    int g = n % 8;
    return gated ? n / 16 * 8 + g : n / 16 * 16 + g / 2 * 4 + n / 8 % 2 * 2 + g % 2;
}

/* Rows past the weight's end repeat its last ones, and give sums that nobody stores. */
static __device__ int weight_row(const lks_product_args &args, int first_column, int n) {
    int width = output_width(args);
    return min(first_column + column_of(args.gate, n), width - 1) +
           (args.gate && n / 8 % 2 ? width : 0);
}

template <typename Operands, typename Stage = stage_layout<Operands>>
static __device__ void gather_job(const lks_product_args &args, typename Stage::ring &ring,
                                  const route_tile &tile, int first_column) {
    constexpr int ROWS_AT_ONCE = WARPGROUP / Stage::ROW_VECTORS;
    constexpr int ENTRY_ROUNDS = (Stage::ROWS + WARPGROUP - 1) / WARPGROUP;
    const int thread = threadIdx.x % WARPGROUP;
    const int vector = thread % Stage::ROW_VECTORS;
    const lks_matrix &weight = args.weight;
    const lks_planes &planes = args.planes;
    const char *data = tile.weight(args);
    const int steps = (weight.columns + STEP - 1) / STEP;
    const int entry_bytes = (int)planes.group_stride / max(steps, 1); /* of a row in a step */

    const input_gatherer inputs(args, tile);
    const int scales_in_row = (args.input_width + STEP - 1) / STEP;
    const int scaled_row = tile.input_row(args, thread);
    const char *codes[Stage::ROWS / ROWS_AT_ONCE];
    const char *entries[ENTRY_ROUNDS];
#pragma unroll
    for (int i = 0; i < Stage::ROWS / ROWS_AT_ONCE; i++) {
        int n = thread / Stage::ROW_VECTORS + i * ROWS_AT_ONCE;
        codes[i] = data + weight_row(args, first_column, n) * planes.code_stride + vector * 16;
    }
#pragma unroll
    for (int i = 0; i < ENTRY_ROUNDS; i++) {
        int row = weight_row(args, first_column, thread + i * WARPGROUP);
        entries[i] = data + planes.groups_offset + row * planes.group_stride;
    }

    for (int step = 0; step < steps; step++, ring.advance()) {
        uint32_t stage = ring.await_empty();
#pragma unroll
        for (int i = 0; i < Stage::ROWS / ROWS_AT_ONCE; i++) {
            copy_async<STREAMED>(
                stage + Stage::code_offset(thread / Stage::ROW_VECTORS + i * ROWS_AT_ONCE, vector),
                codes[i] + step * Stage::ROW_VECTORS * 16, true);
        }
#pragma unroll
        for (int i = 0; i < ENTRY_ROUNDS; i++) {
            int n = thread + i * WARPGROUP;
#pragma unroll 1
            for (int at = 0; at < entry_bytes && n < Stage::ROWS; at += 4) {
                copy_word_async(stage + Stage::ENTRIES + n * 16 + at,
                                entries[i] + step * entry_bytes + at);
            }
        }
#pragma unroll
        for (int i = 0; i < Stage::INPUT_TILES; i++) {
            inputs.fetch(stage + i * INPUT_TILE_BYTES, args, Stage::INPUT_TILES,
                         (step * Stage::INPUT_TILES + i) * TILE_ROW_BYTES);
        }
        if (Operands::FP8_INPUT && Stage::format::BLOCK_SCALES && scaled_row >= 0) {
            copy_word_async(stage + Stage::ROUTE_SCALES + thread * 4,
                            args.input_scaling.scales + (size_t)scaled_row * scales_in_row + step);
        }
        ring.publish_copies();
    }
}

/* A warp's 16 rows against one tile of the input, as the tensor cores want them. */
template <typename Operands, typename Stage = stage_layout<Operands>>
static __device__ void read_weights(uint4 (&a)[4], uint32_t stage, int input_tile, int group) {
    using format = typename Operands::weights;
    const int lane = threadIdx.x % WARP;
    const int first_row = threadIdx.x / WARP * 16;
    auto matrices = [&](int vector) {
        return load_matrices(stage + Stage::code_offset(first_row + lane % 16, vector + lane / 16));
    };
    if constexpr (Operands::FP8_INPUT) {
#pragma unroll
        for (int k = 0; k < 4; k++) {
            a[k] = matrices(2 * k);
        }
    } else if constexpr (format::BITS == 8) {
#pragma unroll
        for (int k = 0; k < 4; k++) {
            auto pair = [&](int row, int column) {
                uint32_t vector =
                    stage + Stage::code_offset(first_row + lane / 4 + row, 4 * input_tile + k);
                return widen_pair<0>(load_shared<uint16_t>(vector + column + lane % 4 * 2));
            };
            a[k] = {pair(0, 0), pair(8, 0), pair(0, 8), pair(8, 8)};
        }
    } else {
        uint4 words = matrices(2 * input_tile);
#pragma unroll
        for (int c = 0; c < 2; c++) {
            using entry = typename format::entry;
            uint32_t at = stage + Stage::ENTRIES + (first_row + lane / 4) * 16 +
                          format::entry_index(2 * input_tile + c, group) * sizeof(entry);
            uint4 upper = format::unpack(word_of(words, 2 * c), load_shared<entry>(at));
            uint4 lower =
                format::unpack(word_of(words, 2 * c + 1), load_shared<entry>(at + 8 * 16));
            a[2 * c] = {upper.x, lower.x, upper.y, lower.y};
            a[2 * c + 1] = {upper.z, lower.z, upper.w, lower.w};
        }
    }
}

/* sums += block * the rows' and the routes' scales for this step, fused alike in every place. */
template <typename Operands, typename Stage = stage_layout<Operands>>
static __device__ void add_block(half_sums &sums, const half_sums &block, uint32_t stage,
                                 int half) {
    uint32_t entry =
        stage + Stage::ENTRIES + (threadIdx.x / WARP * 16 + threadIdx.x % WARP / 4) * 16;
    float2 rows = {load_shared<float>(entry), load_shared<float>(entry + 8 * 16)};
#pragma unroll
    for (int j = 0; j < 8; j++) {
        int place = half * HALF_ROUTES + 8 * j + threadIdx.x % 4 * 2;
        float2 routes = Operands::FP8_INPUT
                            ? load_shared<float2>(stage + Stage::ROUTE_SCALES + 4 * place)
                            : float2{1, 1};
#pragma unroll
        for (int i = 0; i < 4; i++) {
            float row = i / 2 ? rows.y : rows.x;
            sums[j][i] = Operands::FP8_INPUT
                             ? fmaf(block[j][i] * row, i % 2 ? routes.y : routes.x, sums[j][i])
                             : fmaf(block[j][i], row, sums[j][i]);
        }
    }
}

template <typename Operands, typename Product, int HALVES, typename Stage = stage_layout<Operands>>
static __device__ void add_stage(half_sums (&sums)[HALVES], uint32_t stage, int group) {
    constexpr int HALF_BYTES = HALF_ROUTES * TILE_ROW_BYTES;
    uint4 a[Stage::INPUT_TILES][4];
    if constexpr (Stage::format::BLOCK_SCALES) {
#pragma unroll
        for (int i = 0; i < Stage::INPUT_TILES; i++) {
            read_weights<Operands>(a[i], stage, i, group);
        }
#pragma unroll
        for (int half = 0; half < HALVES; half++) {
            half_sums block[1] = {};
#pragma unroll
            for (int i = 0; i < Stage::INPUT_TILES; i++) {
                Product::template add<Operands::FP8_INPUT>(
                    block, a[i], stage + i * INPUT_TILE_BYTES + half * HALF_BYTES);
            }
            Product::await(block);
            add_block<Operands>(sums[half], block[0], stage, half);
        }
    } else {
#pragma unroll
        for (int i = 0; i < Stage::INPUT_TILES; i++) {
            read_weights<Operands>(a[i], stage, i, group);
            Product::template add<Operands::FP8_INPUT>(sums, a[i], stage + i * INPUT_TILE_BYTES);
        }
        Product::await(sums);
    }
}

/* `own` is the route at the lane's place in each 32 of the half; `column` is the warp's first. */
static __device__ void store_half(const lks_product_args &args, const half_sums &sums,
                                  const int (&own)[2], const row_finisher &finish, int column) {
    const int width = output_width(args);
    const int g = threadIdx.x % WARP / 4;
    const int t = threadIdx.x % 4;
#pragma unroll
    for (int j = 0; j < 8; j++) {
        auto route_at = [&](int place) {
            return __shfl_sync(ALL_LANES, own[j / 4], 8 * j + place);
        };
        float2 values[2];
#pragma unroll
        for (int e = 0; e < 2; e++) {
            int route = route_at(2 * t + e);
            values[e] = finish(args.gate, {sums[j][e], sums[j][2 + e]}, input_scale(args, route));
            if (args.output_dtype == LKS_F32 && route >= 0 &&
                column + column_of(false, g) < width) {
                float *output = static_cast<float *>(args.output) + (size_t)route * width + column;
                output[column_of(false, g)] = values[e].x;
                output[column_of(false, g + 8)] = values[e].y;
            }
        }
        uint2 pairs = {transpose_matrix(pack_pair(values[0].x, values[1].x)),
                       transpose_matrix(pack_pair(values[0].y, values[1].y))};
        int route = route_at(g);
        int at = column + t * (args.gate ? 2 : 4);
        size_t index = (size_t)route * width + at;
        if (route >= 0 && at < width && args.gate) {
            store_activations(args.output, index, pairs.x, args.output_scale);
        } else if (route >= 0 && at < width && args.output_dtype == LKS_BF16) {
            static_cast<uint2 *>(args.output)[index / 4] = pairs;
        }
    }
}

template <typename Operands, typename Product, int HALVES, typename Ring>
static __device__ void multiply_job(const lks_product_args &args, Ring &ring,
                                    const route_tile &tile, int first_column) {
    const int row = threadIdx.x / WARP * 16 + threadIdx.x % WARP / 4;
    half_sums sums[HALVES] = {};
    for (int done = 0; done < args.weight.columns; done += STEP, ring.advance()) {
        uint32_t stage = ring.await_full();
        Product::observe_copies();
        add_stage<Operands, Product>(sums, stage, args.weight.group);
        ring.release(ring.place());
    }
    int routes[HALVES][2];
#pragma unroll
    for (int i = 0; i < 2 * HALVES; i++) {
        routes[i / 2][i % 2] = tile.route(args, i * WARP + threadIdx.x % WARP);
    }
    const row_finisher finish(
        args, tile, {weight_row(args, first_column, row), weight_row(args, first_column, row + 8)},
        Operands::weights::UNIT);
#pragma unroll
    for (int half = 0; half < HALVES; half++) {
        store_half(args, sums[half], routes[half], finish,
                   first_column + column_of(args.gate, row / 16 * 16));
    }
}

template <typename Operands, typename Product, typename Stage = stage_layout<Operands>>
static __global__ void __launch_bounds__((Stage::MULTIPLIERS + 1) * WARPGROUP, 1)
    wide_packed_product(const __grid_constant__ lks_products products, int stages) {
    const lks_product_args &args = products.at[blockIdx.y];
    typename Stage::ring ring(stages);
    await_predecessor();
    if (uniform(threadIdx.x / WARPGROUP) == Stage::MULTIPLIERS) {
        for_each_job(args, Stage::columns(args), [&](const route_tile &tile, int first_column) {
            gather_job<Operands>(args, ring, tile, first_column);
        });
        finish_gathering();
        return;
    }
    for_each_job(args, Stage::columns(args), [&](const route_tile &tile, int first_column) {
        if (uniform(tile.count) <= HALF_ROUTES) {
            multiply_job<Operands, Product, 1>(args, ring, tile, first_column);
        } else {
            multiply_job<Operands, Product, 2>(args, ring, tile, first_column);
        }
    });
}

void lks_cuda_wide_packed_product(lks_device *device, const lks_products *products) {
    const lks_product_args *args = &products->at[0];
    with_operands(args->weight.dtype, args->input_scaling.kind, [&](auto kinds) {
        using Operands = decltype(kinds);
        using Stage = stage_layout<Operands>;
        auto kernel = wide_packed_product<Operands, hopper_register_product>;
        if constexpr (!Operands::FP8_INPUT) { /* which only Hopper is given */
            kernel = lks_cuda(device)->hopper
                         ? kernel
                         : wide_packed_product<Operands, portable_register_product>;
        }
        launch(device, "wide_packed_product", kernel,
               {wide_blocks(device, *products, Stage::columns(*args)),
                (Stage::MULTIPLIERS + 1) * WARPGROUP, Stage::ring::bytes_on(device)},
               *products, Stage::ring::stages_on(device));
    });
}
