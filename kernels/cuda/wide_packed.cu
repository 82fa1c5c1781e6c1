/* The product for prefill with quantised weights, dense or grouped.
 *
 * Weights stay packed as far as the registers, which can only be wgmma's left operand. So this
 * computes the transposed output: each warpgroup takes 64 rows of the weight against the tile's
 * routes, in as narrow a product as holds them. */
#include "kernels/cuda/packed_stage.cuh"

/* On Hopper; they share out a block's 4 x 128. */
constexpr int GATHERER_REGISTERS = 56, MULTIPLIER_REGISTERS = 152;

using route_sums = float[LKS_WIDE_TILE / 8][4];

/* A gathering thread's share of a job's codes and entries. Rows past the weight's end give sums
 * that nobody stores, whatever they hold. */
template <typename Stage, bool BULK>
class weight_gatherer {
    static constexpr int ENTRY_ROUNDS = (Stage::ROWS + WARPGROUP - 1) / WARPGROUP;

    const lks_product_args &args;
    const int thread = threadIdx.x % WARPGROUP;
    const int expert, first_column, later_row; /* with which the second half starts */
    const char *entries[ENTRY_ROUNDS];
    int entry_bytes; /* of a row in a step */

    __device__ int row_at(int place) const {
        return min(Stage::weight_row(args, first_column, place), args.weight.rows - 1);
    }

    __device__ void fetch_codes(const CUtensorMap &map, const stage_ring &ring, int step) const {
        constexpr int VECTORS = Stage::ROW_BYTES / 16, HALF_BYTES = Stage::ENTRIES / 2;
        const int byte = step * Stage::ROW_BYTES;
        if constexpr (!BULK) {
            const char *codes = static_cast<const char *>(args.weight.data) +
                                expert * args.planes.bytes + byte + thread % VECTORS * 16;
#pragma unroll
            for (int done = 0; done < Stage::ROWS; done += WARPGROUP / VECTORS) {
                int place = done + thread / VECTORS;
                copy_async<STREAMED>(ring.stage() + Stage::code_offset(place, thread % VECTORS),
                                     codes + row_at(place) * args.planes.code_stride, true);
            }
        } else if (thread == WARPGROUP - 1) { /* the last warp has the fewest entries */
            ring.landing().expect_bytes(2 * HALF_BYTES);
            copy_box(ring.stage(), map, {byte, first_column, expert}, ring.landing());
            copy_box(ring.stage() + HALF_BYTES, map, {byte, later_row, expert}, ring.landing());
        }
    }

  public:
    __device__ weight_gatherer(const lks_product_args &of, const route_tile &tile, int column,
                               int steps)
        : args(of), expert(tile.expert), first_column(column),
          later_row(Stage::weight_row(of, column, Stage::ROWS / 2)),
          entry_bytes(Stage::ENTRY_BYTES <= 4 ? 4 : (int)of.planes.group_stride / max(steps, 1)) {
#pragma unroll
        for (int i = 0; i < ENTRY_ROUNDS; i++) {
            entries[i] = tile.weight(args) + args.planes.groups_offset +
                         row_at(i * WARPGROUP + thread) * args.planes.group_stride;
        }
    }

    __device__ void fetch(const CUtensorMap &map, const stage_ring &ring, int step) {
        fetch_codes(map, ring, step);
#pragma unroll
        for (int i = 0; i < ENTRY_ROUNDS && Stage::ENTRY_BYTES > 0; i++) {
            if (int place = i * WARPGROUP + thread; place < Stage::ROWS) {
                copy_words_async(ring.stage() + Stage::ENTRIES + place * Stage::ENTRY_BYTES,
                                 entries[i], entry_bytes);
            }
            entries[i] += entry_bytes;
        }
    }
};

template <typename Stage, bool BULK>
static __device__ void gather_job(const lks_product_args &args, const CUtensorMap &map,
                                  stage_ring &ring, const route_tile &tile, int first_column) {
    const int thread = threadIdx.x % WARPGROUP;
    const int steps = (args.weight.columns + STEP - 1) / STEP;
    const int scaled_row = Stage::ROUTE_SCALES ? tile.input_row(args, thread) : -1;
    input_gatherer inputs(args, tile, Stage::FP8 ? sizeof(lks_fp8) : sizeof(lks_bf16));
    weight_gatherer<Stage, BULK> weights(args, tile, first_column, steps);
    const float *scales =
        args.input_scaling.scales + (ptrdiff_t)scaled_row * ((args.input_width + STEP - 1) / STEP);
    for (int step = 0; step < steps; step++, ring.advance()) {
        uint32_t stage = ring.await_empty();
        weights.fetch(map, ring, step);
        inputs.fetch<Stage::INPUT_TILES>(stage + Stage::INPUTS, args.tile_routes * TILE_ROW_BYTES);
        if (scaled_row >= 0) {
            copy_words_async(stage + Stage::SCALES + thread * 4, scales + step);
        }
        ring.publish_copies();
    }
}

/* Each block of 128 columns has sums of its own, which take the registers of half a wide tile. */
template <typename Product, int N, typename Stage>
static __device__ void add_scaled_stages(const lks_product_args &args, stage_ring &ring,
                                         const Stage &view, route_sums &sums) {
    constexpr int PART = N < 64 ? N : 64;
    for (int done = 0; done < args.weight.columns; done += STEP, ring.advance()) {
        uint32_t stage = ring.await_full();
        Product::observe_copies();
        uint4 a[Stage::INPUT_TILES][4];
#pragma unroll
        for (int i = 0; i < Stage::INPUT_TILES; i++) {
            view.read(a[i], stage, i);
        }
#pragma unroll
        for (int first = 0; first < N; first += PART) {
            uint32_t inputs = stage + first * TILE_ROW_BYTES;
            float block[PART / 8][4];
            Product::template add<PART, Stage::FP8, false>(block, a[0], inputs + Stage::INPUTS);
            if constexpr (Stage::INPUT_TILES > 1) {
                Product::template add<PART, false>(block, a[1],
                                                   inputs + Stage::input_offset(args, 1));
            }
            Product::template finish<PART>(block);
            view.template add_block<PART>(sums + first / 8, block, stage, first);
        }
        ring.release(ring.place());
    }
}

/* With two tiles of input, the second's weights are unpacked while the first's product runs. */
template <typename Product, int N, typename Stage>
static __device__ void add_stages(const lks_product_args &args, stage_ring &ring, const Stage &view,
                                  route_sums &sums) {
    if constexpr (Stage::format::BLOCK_SCALES) {
        add_scaled_stages<Product, N>(args, ring, view, sums);
    } else {
        for (int done = 0; done < args.weight.columns; done += STEP, ring.advance()) {
            uint32_t stage = ring.await_full();
            Product::observe_copies();
#pragma unroll
            for (int i = 0; i < Stage::INPUT_TILES; i++) {
                uint4 a[4];
                view.read(a, stage, i);
                Product::template add<N, Stage::FP8>(sums, a, stage + Stage::input_offset(args, i));
            }
            Product::template finish<N>(sums);
            ring.release(ring.place());
        }
    }
}

/* Writes a warp's sums to its columns of the routes' outputs. */
template <typename Stage>
struct job_output {
    static constexpr int HELD = LKS_WIDE_TILE / WARP;
    static constexpr bool FACTORS = Stage::FP8 && !Stage::ROUTE_SCALES;

    const lks_product_args &args;
    const int count, column; /* the warp's first */
    int routes[HELD];        /* at the lane's place in each 32 of the tile, as are the factors */
    float factors[HELD];
    row_finisher finish;

    /* Before the sums are made, so that what it reads has time to arrive. */
    __device__ job_output(const lks_product_args &of, const Stage &view, const route_tile &tile,
                          int first_column)
        : args(of), count(tile.count),
          column(first_column + threadIdx.x / WARP * (of.gate ? 8 : 16)),
          finish(of, tile,
                 {Stage::weight_row(of, first_column, view.rows.x),
                  Stage::weight_row(of, first_column, view.rows.y)},
                 Stage::format::UNIT) {
#pragma unroll
        for (int i = 0; i < HELD; i++) {
            routes[i] = tile.route(args, i * WARP + threadIdx.x % WARP);
        }
    }

    __device__ int route_at(int j, int place) const {
        return __shfl_sync(ALL_LANES, routes[j / 4], 8 * j + place);
    }

    /* Calls store(j, early, late) for each 8 routes, with the values of routes 2t and 2t + 1. */
    template <typename Store>
    __device__ void for_each_eight(lks_gate_kind gate, const route_sums &sums, Store store) const {
#pragma unroll
        for (int j = 0; j < LKS_WIDE_TILE / 8; j++) {
            if ((j == 2 || j % 4 == 0) && 8 * j >= count) {
                return;
            }
            auto values = [&](int e) {
                int place = 8 * j + threadIdx.x % 4 * 2 + e;
                return finish(gate, {sums[j][e], sums[j][2 + e]},
                              FACTORS ? __shfl_sync(ALL_LANES, factors[j / 4], place) : 1);
            };
            store(j, values(0), values(1));
        }
    }

    __device__ void store(const route_sums &sums) {
        const int width = output_width(args);
        const int g = threadIdx.x % WARP / 4, t = threadIdx.x % 4;
#pragma unroll
        for (int i = 0; i < HELD && FACTORS; i++) {
            factors[i] = input_scale(args, routes[i]);
        }
        const float fp8_factor = args.output_scale ? __frcp_rn(*args.output_scale) : 0;
        auto gated = [&](int j, float2 early, float2 late) {
            uint32_t pair = transpose_matrix(pack_pair(early.x, late.x));
            auto codes = (uint16_t)pair_to_fp8(pair, fp8_factor);
            int route = route_at(j, g);
            size_t index = ((size_t)route * width + column) / 2 + t;
            if (route >= 0 && column < width && args.output_scale) {
                static_cast<uint16_t *>(args.output)[index] = codes;
            }
            if (route >= 0 && column < width && !args.output_scale) {
                static_cast<uint32_t *>(args.output)[index] = pair;
            }
        };
        auto rounded = [&](int j, float2 early, float2 late) {
            uint32_t upper = transpose_matrix(pack_pair(early.x, late.x));
            uint32_t lower = transpose_matrix(pack_pair(early.y, late.y));
            if (int route = route_at(j, g); route >= 0 && column + 4 * t < width) {
                static_cast<uint2 *>(args.output)[((size_t)route * width + column) / 4 + t] =
                    t < 2 ? uint2{upper, lower} : uint2{lower, upper};
            }
        };
        auto whole = [&](int j, float2 early, float2 late) {
#pragma unroll
            for (int e = 0; e < 2; e++) {
                if (int route = route_at(j, 2 * t + e);
                    route >= 0 && column + shuffled_row(g) < width) {
                    float *output =
                        static_cast<float *>(args.output) + (size_t)route * width + column;
                    output[shuffled_row(g)] = (e ? late : early).x;
                    output[shuffled_row(g + 8)] = (e ? late : early).y;
                }
            }
        };
        if (args.gate) {
            with_gate(args.gate, [&](auto gate) { for_each_eight(gate.KIND, sums, gated); });
        } else if (args.output_dtype == LKS_BF16) {
            for_each_eight(LKS_GATE_NONE, sums, rounded);
        } else {
            for_each_eight(LKS_GATE_NONE, sums, whole);
        }
    }
};

template <typename Stage, typename Product>
static __device__ void multiply(const lks_product_args &args, stage_ring &ring) {
    const Stage view(args);
    for_each_job(args, Stage::columns(args), [&](const route_tile &tile, int first_column) {
        job_output<Stage> output(args, view, tile, first_column);
        route_sums sums = {};
        int count = uniform(tile.count);
        count <= 16   ? add_stages<Product, 16>(args, ring, view, sums)
        : count <= 32 ? add_stages<Product, 32>(args, ring, view, sums)
        : count <= 64 ? add_stages<Product, 64>(args, ring, view, sums)
                      : add_stages<Product, 128>(args, ring, view, sums);
        output.store(sums);
    });
}

template <typename Stage, typename Product>
static __global__ void __launch_bounds__((Stage::MULTIPLIERS + 1) * WARPGROUP, 1)
    wide_packed_product(const __grid_constant__ weight_maps maps,
                        const __grid_constant__ lks_products products,
                        const __grid_constant__ ring_shape shape) {
    if constexpr (Product::BUILT) {
        const lks_product_args &args = products.at[blockIdx.y];
        stage_ring ring(shape, WARPGROUP, 4 * Stage::MULTIPLIERS, TILE_ALIGNMENT);
        await_predecessor();
        if (uniform(threadIdx.x / WARPGROUP) == Stage::MULTIPLIERS) {
            if constexpr (Stage::MULTIPLIERS == 3) {
                Product::template keep_registers<GATHERER_REGISTERS>();
            }
            for_each_job(args, Stage::columns(args), [&](const route_tile &tile, int column) {
                gather_job<Stage, Product::HOPPER>(args, maps.at[blockIdx.y], ring, tile, column);
            });
            finish_gathering();
        } else {
            if constexpr (Stage::MULTIPLIERS == 3) {
                Product::template keep_registers<MULTIPLIER_REGISTERS>();
            }
            multiply<Stage, Product>(args, ring);
        }
    }
}

/* A box is half of a stage's codes. */
template <typename Stage>
static lks_mapped_array map_codes(const lks_product_args &args, size_t experts) {
    const lks_planes &planes = args.planes;
    return {args.weight.data,
            3,
            {{planes.code_stride, 0, Stage::ROW_BYTES},
             {(size_t)args.weight.rows, planes.code_stride, Stage::ROWS / 2},
             {experts, planes.bytes, 1}}};
}

template <typename Stage, typename Product>
static void launch_for(lks_device *device, const lks_products &products) {
    const lks_product_args &args = products.at[0];
    const ring_shape ring = ring_of_tiles(device, Stage::input_offset(args, Stage::INPUT_TILES));
    launch(device, "wide_packed_product", wide_packed_product<Stage, Product>,
           {wide_blocks(device, products, Stage::columns(args)),
            (Stage::MULTIPLIERS + 1) * WARPGROUP, ring_bytes(ring)},
           weight_maps(device, products, map_codes<Stage>), products, ring);
}

void lks_cuda_wide_packed_product(lks_device *device, const lks_products *products) {
    const lks_product_args &args = products->at[0];
    with_operands(args.weight.dtype, args.input_scaling.kind, [&](auto kinds) {
        using Operands = decltype(kinds);
        /* Widened weights and a second set of sums together leave registers for fewer warps. */
        constexpr bool CROWDED = Operands::weights::BLOCK_SCALES && !Operands::FP8_INPUT;
        if (lks_cuda(device)->hopper) {
            launch_for<packed_stage<Operands, CROWDED ? 2 : 3>, hopper_product>(device, *products);
        } else if constexpr (!Operands::FP8_INPUT) { /* which only Hopper is given */
            launch_for<packed_stage<Operands, 2>, portable_product>(device, *products);
        }
    });
}
