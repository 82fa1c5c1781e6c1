/* Hopper's product for a token or two, where all the time goes into reading the weights once.
 *
 * A block takes a tile of routes, and then bands in turn; the grid is (tiles, shares of the bands).
 * A band's columns pass through a ring of stages in shared memory. One more warp feeds the ring and
 * finishes the bands. It starts on the weights while the kernel that makes the input still runs. */
#include "kernels/cuda/band.cuh"
#include "kernels/cuda/ring.cuh"

constexpr int THREADS = (BAND_WARPS + 1) * WARP;
constexpr int RESIDENT = 2; /* blocks on a multiprocessor */

/* A stage has a band's codes, their entries, the routes' inputs, their scales step by step, and at
 * the band's end the warps' terms. Sizes and offsets are in bytes. */
struct stream_layout {
    ring_shape ring;
    int bands, row_steps;
    int steps;        /* in a stage */
    int routes;       /* the most that a tile has */
    int step_entries; /* of a row in a step */
    int code_pitch, entry_pitch, input_pitch;
    int entries, inputs, scales, terms;

    __device__ int scale(int step, int place) const {
        return scales + (step * LKS_STREAMED_TOKENS + place) * sizeof(float);
    }

    /* A warp's sums for a route and a pair of rows. */
    __host__ __device__ int term(int place, int warp, int pair) const {
        return terms + ((place * BAND_WARPS + warp) * 8 + pair) * sizeof(float2);
    }

    int stages_in_band() const {
        return (int)lks_max(1, lks_divide_up(row_steps, steps));
    }
};

/* A stage of a block's work. */
struct cursor {
    int band = blockIdx.y, step = 0;

    __device__ bool is_inside(const stream_layout &layout) const {
        return band < layout.bands;
    }

    __device__ int steps(const stream_layout &layout) const {
        return min(layout.steps, layout.row_steps - step);
    }

    /* Returns whether that ended a band. */
    __device__ bool advance(const stream_layout &layout) {
        step += layout.steps;
        if (step < layout.row_steps) {
            return false;
        }
        band += gridDim.y;
        step = 0;
        return true;
    }
};

/* By a warp, whose lane r gives the source of row r. Rows get `bytes`, and zeros up to `padded`. */
template <bool BULK, bool IS_PASSING = false>
static __device__ void copy_rows(uint32_t target, int pitch, int rows, const char *source,
                                 int bytes, int padded, shared_barrier landed) {
    const int lane = threadIdx.x % WARP;
    if (BULK && bytes > 0) {
        if (lane == 0) {
            landed.expect_bytes(rows * bytes);
        }
        if (lane < rows) {
            copy_bulk<IS_PASSING>(target + lane * pitch, source, bytes, landed);
        }
    }
    const int done = BULK ? bytes : 0;
#pragma unroll 1
    for (int row = 0; row < rows && done < padded; row++) {
        auto *from = reinterpret_cast<char *>(__shfl_sync(ALL_LANES, (uintptr_t)source, row));
#pragma unroll 1
        for (int at = done + 16 * lane; at < padded; at += 16 * WARP) {
            copy_async(target + row * pitch + at, from + at, at < bytes);
        }
    }
}

/* A block's work. A stage's weights and its inputs are each fetched, and published, by one warp. */
template <typename Operands>
struct band_stream {
    using step_of = band_step<Operands>;
    using format = typename Operands::weights;

    const lks_product_args &args;
    const stream_layout &layout;
    const route_tile &tile;
    const int warp = threadIdx.x / WARP, lane = threadIdx.x % WARP;
    const size_t input_row = max(tile.input_row(args, lane), 0);

    __device__ void fetch_weights(stage_ring &ring, cursor from) const {
        const lks_planes &planes = args.planes;
        const int2 pair = row_pair(args, from.band, lane % 8);
        const int row = lane % BAND < 8 ? pair.x : pair.y;
        const int skipped = from.step * step_of::CODE_BYTES;
        const int padded = from.steps(layout) * step_of::CODE_BYTES;
        copy_rows<true, PASSING>(ring.stage(), layout.code_pitch, BAND,
                                 tile.weight(args) + row * planes.code_stride + skipped,
                                 min(padded, (int)planes.code_stride - skipped), padded,
                                 ring.landing());
        if constexpr (HAS_ENTRIES<format>) {
            const char *entries = tile.weight(args) + planes.groups_offset +
                                  row * planes.group_stride + from.step * layout.step_entries;
            const uint32_t target =
                ring.stage() + layout.entries + lane % BAND * layout.entry_pitch;
            const int bytes = from.steps(layout) * layout.step_entries;
            const int each = planes.group_stride % 16 ? 4 : 16;
#pragma unroll 1
            for (int at = lane / BAND * each; at < bytes; at += 2 * each) {
                copy_words_async(target + at, entries + at, each);
            }
        }
        ring.publish_copies();
    }

    template <bool BULK>
    __device__ void fetch_inputs(stage_ring &ring, cursor from) const {
        const int row_bytes = args.weight.columns * step_of::VALUE_BYTES;
        const int skipped = from.step * step_of::INPUT_BYTES;
        const int padded = from.steps(layout) * step_of::INPUT_BYTES;
        copy_rows<BULK>(ring.stage() + layout.inputs, layout.input_pitch, tile.count,
                        static_cast<const char *>(args.input) + input_row * row_bytes + skipped,
                        min(padded, row_bytes - skipped), padded, ring.landing());
#pragma unroll 1
        for (int place = 0; place < tile.count && step_of::INPUT_SCALES; place++) {
            size_t first = __shfl_sync(ALL_LANES, input_row, place) * layout.row_steps + from.step;
            if (lane < from.steps(layout)) {
                copy_words_async(ring.stage() + layout.scale(lane, place),
                                 args.input_scaling.scales + first + lane);
            }
        }
        ring.publish_copies();
    }

    /* The last warp's part. Lane 8n + g finishes pair g of each band for route n. */
    __device__ void feed(stage_ring &ring) const {
        cursor ahead;
        for (int i = 0; i < layout.ring.stages; i++, ring.advance()) {
            if (ahead.is_inside(layout)) {
                fetch_weights(ring, ahead);
                ahead.advance(layout);
            }
        }
        const int route = tile.route(args, lane / 8);
        int2 rows = row_pair(args, blockIdx.y, lane % 8);
        row_finisher finish(args, tile, rows, format::UNIT);
        await_predecessor();
        const float factor = input_scale(args, route);
        for (cursor now; now.is_inside(layout); ring.advance()) {
            const bool more = ahead.is_inside(layout);
            const uint32_t stage = ring.await_empty();
            if (more) {
                fetch_weights(ring, ahead);
            }
            if (now.advance(layout) && route >= 0) {
                store_pair(args, finish, route, rows, sum_over_warps(stage), factor);
                rows = row_pair(args, now.band, lane % 8);
                finish = row_finisher(args, tile, rows, format::UNIT);
            }
            if (more) {
                fetch_inputs<true>(ring, ahead);
                ahead.advance(layout);
            }
        }
    }

    __device__ float2 sum_over_warps(uint32_t stage) const {
        float2 total = {};
#pragma unroll
        for (int other = 0; other < BAND_WARPS; other++) {
            auto term = load_shared<float2>(stage + layout.term(lane / 8, other, lane % 8));
            total = {total.x + term.x, total.y + term.y};
        }
        return total;
    }

    /* The warps that multiply fetch the inputs for the ring's first round, and not in bulk, where
     * those would queue behind all of its weights. */
    __device__ void fetch_first_inputs(stage_ring ring) const {
        await_predecessor();
        cursor from;
        for (int i = 0; i < layout.ring.stages && from.is_inside(layout); i++, ring.advance()) {
            if (i % BAND_WARPS == warp) {
                fetch_inputs<false>(ring, from);
            }
            from.advance(layout);
        }
    }

    /* Routes that the tile lacks give sums that nobody stores. */
    __device__ void add_step(float (&sums)[4], uint32_t stage, int step) const {
        typename step_of::slice rows[2];
#pragma unroll
        for (int r = 0; r < 2; r++) {
            const int row = lane / 4 + 8 * r;
            uint32_t codes = stage + row * layout.code_pitch + step * step_of::CODE_BYTES;
#pragma unroll
            for (int v = 0; v < step_of::VECTORS; v++) {
                rows[r].codes[v] = load_shared<uint4>(codes + 64 * v + lane % 4 * 16);
            }
            if constexpr (HAS_ENTRIES<format>) {
                using entry = typename format::entry;
                rows[r].entry = load_shared<entry>(
                    stage + layout.entries + row * layout.entry_pitch + step * layout.step_entries +
                    format::entry_index(lane % 4, args.weight.group) * sizeof(entry));
            }
        }
        const uint32_t input = stage + layout.inputs + step * step_of::INPUT_BYTES +
                               min(lane / 4, layout.routes - 1) * layout.input_pitch;
        step_of::add(
            sums, rows,
            [&](int column) { return load_shared<uint4>(input + column * step_of::VALUE_BYTES); },
            [&](int place) { return load_shared<float>(stage + layout.scale(step, place)); });
    }

    __device__ void multiply(stage_ring &ring) const {
        static_assert(LKS_STREAMED_TOKENS == 2,
                      "the first lane of a quad has all the routes' sums");
        fetch_first_inputs(ring);
        float sums[4] = {};
        for (cursor now; now.is_inside(layout); ring.advance()) {
            const uint32_t stage = ring.await_full();
#pragma unroll 1
            for (int step = warp; step < now.steps(layout); step += BAND_WARPS) {
                add_step(sums, stage, step);
            }
            if (now.advance(layout)) {
#pragma unroll
                for (int place = 0; place < 2; place++) {
                    if (lane % 4 == 0 && place < layout.routes) {
                        store_shared(stage + layout.term(place, warp, lane / 4),
                                     float2{sums[place], sums[2 + place]});
                    }
                    sums[place] = sums[2 + place] = 0;
                }
            }
            ring.release(ring.place());
        }
    }
};

template <typename Operands>
static __global__ void __launch_bounds__(THREADS,
                                         RESIDENT + 1) /* which leaves room for small kernels */
    streamed_product(const __grid_constant__ lks_product_args args,
                     const __grid_constant__ stream_layout layout) {
#if __CUDA_ARCH__ == 900
    stage_ring ring(layout.ring, 2 * WARP, BAND_WARPS, sizeof(uint4));
    admit_once_tiles_are_known(args);
    const route_tile tile(args, blockIdx.x);
    if (blockIdx.x >= count_tiles(args) || tile.count == 0) {
        await_predecessor();
    } else if (uniform(threadIdx.x / WARP) == BAND_WARPS) {
        band_stream<Operands>{args, layout, tile}.feed(ring);
    } else {
        band_stream<Operands>{args, layout, tile}.multiply(ring);
    }
#endif
}

/* Rows are out of step with each other, so that a quad's neighbours read other banks. */
template <typename Step>
static stream_layout lay_out(const lks_product_args &args, int most_steps) {
    stream_layout layout = {};
    layout.bands = (int)lks_divide_up(args.weight.rows, BAND);
    layout.row_steps = (int)lks_divide_up(args.weight.columns, Step::COLUMNS);
    layout.routes = args.lone_routes ? 1 : args.tokens;
    layout.steps = (int)lks_max(1, lks_min(most_steps, layout.row_steps));
    layout.step_entries = (int)(args.planes.group_stride / lks_max(1, layout.row_steps));
    layout.code_pitch = (int)lks_round_up(layout.steps * Step::CODE_BYTES, 128) + 64;
    layout.entry_pitch = (int)lks_round_up(layout.steps * layout.step_entries, 32) + 16;
    layout.input_pitch = layout.steps * Step::INPUT_BYTES + (Step::INPUT_BYTES == 256 ? 16 : 64);
    layout.entries = BAND * layout.code_pitch;
    layout.inputs = layout.entries + BAND * layout.entry_pitch;
    layout.scales = layout.inputs + layout.routes * layout.input_pitch;
    int scale_bytes = Step::INPUT_SCALES ? layout.steps * LKS_STREAMED_TOKENS * sizeof(float) : 0;
    layout.terms = layout.scales + (int)lks_round_up(scale_bytes, 16);
    layout.ring.stage_bytes = layout.term(layout.routes, 0, 0);
    return layout;
}

/* Memory is faster in long runs, so stages are as long as leaves a block room for three. */
template <typename Step>
static stream_layout choose_stages(const lks_product_args &args, int room) {
    stream_layout whole = lay_out<Step>(args, 3 * BAND_WARPS);
    if (whole.steps == whole.row_steps && 3 * whole.ring.stage_bytes <= room) {
        return whole;
    }
    stream_layout longer = lay_out<Step>(args, 2 * BAND_WARPS);
    return 3 * longer.ring.stage_bytes <= room ? longer : lay_out<Step>(args, BAND_WARPS);
}

constexpr int OVERHEAD_BYTES = 1024; /* of shared memory, for a block */

/* Whether the card's shared memory holds the whole weight, with a block for each band. It can then
 * all be there by the time that the input is. */
static bool fits_whole(const lks_cuda_device &cuda, const stream_layout &layout, int64_t tiles) {
    const int stages = layout.stages_in_band();
    const int64_t blocks = lks_divide_up(tiles * layout.bands, cuda.processors);
    return stages <= MOST_RING_STAGES && blocks <= RESIDENT + 1 &&
           blocks * (stages * layout.ring.stage_bytes + OVERHEAD_BYTES) <= cuda.shared_bytes;
}

/* Otherwise RESIDENT blocks fill a multiprocessor's shared memory. With room for more, they would
 * crowd onto some and leave others empty. */
template <typename Operands>
static void launch_for(lks_device *device, const lks_product_args &args) {
    constexpr int MOST_BLOCK_BYTES = 1 << 20; /* of weights */
    const lks_cuda_device *cuda = lks_cuda(device);
    const int room = cuda->shared_bytes / RESIDENT - OVERHEAD_BYTES;
    stream_layout layout = choose_stages<band_step<Operands>>(args, room);
    const int64_t tiles = most_tiles(args);
    ring_shape &ring = layout.ring;
    int64_t bands_each = 1;
    if (fits_whole(*cuda, layout, tiles)) {
        ring.stages = layout.stages_in_band();
    } else {
        bands_each =
            lks_max(1, lks_min(lks_divide_up(tiles * layout.bands, RESIDENT * cuda->processors),
                               MOST_BLOCK_BYTES / lks_max(1, BAND * args.planes.code_stride)));
        ring.stages = (int)lks_min(bands_each * layout.stages_in_band(),
                                   lks_min(room / ring.stage_bytes, MOST_RING_STAGES));
    }
    launch(device, "streamed_product", streamed_product<Operands>,
           {dim3(tiles, blocks_for(layout.bands, bands_each)), THREADS,
            (size_t)ring.stages * ring.stage_bytes},
           args, layout);
}

void lks_cuda_streamed_product(lks_device *device, const lks_product_args *args) {
    auto run = [&](auto kinds) { launch_for<decltype(kinds)>(device, *args); };
    if (lks_is_quantised(args->weight.dtype)) {
        with_operands(args->weight.dtype, args->input_scaling.kind, run);
    } else {
        run(operands<bf16_weights, false>());
    }
}
