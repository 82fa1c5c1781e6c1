/* Prefill attention on Hopper's wgmma.
 *
 * A block stays on its multiprocessor and takes jobs in turn: an item and a KV head, whose rows are
 * (token, query head) pairs. Its last warpgroup gathers the queries, and tiles of keys and of
 * values through a ring. The other two have 64 rows each. They take turns at the tensor cores, so
 * that one's softmax runs beside the other's products. */
#include "kernels/cuda/ring.cuh"
#include "kernels/cuda/softmax_rows.cuh"
#include "kernels/cuda/tensor_map.h"
#include "kernels/cuda/warpgroup.cuh"

constexpr int ROWS = LKS_PREFILL_TILE_ROWS;
constexpr int ATTENDERS = ROWS / 64;
constexpr int THREADS = (ATTENDERS + 1) * WARPGROUP;

/* Queries, keys and values all lie in panels of 64 dimensions, each a tile. */
template <int D>
struct attention_tiles {
    static constexpr int KEYS = D <= 128 ? 128 : 64;
    static constexpr int BYTES = KEYS * D * sizeof(lks_bf16);
    static constexpr int QUERY_BYTES = ROWS * D * sizeof(lks_bf16);
    static constexpr int PANEL_BYTES = KEYS * TILE_ROW_BYTES;
    static constexpr int QUERY_PANEL_BYTES = ROWS * TILE_ROW_BYTES;
};

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

constexpr int GATHERER_REGISTERS = 88, ATTENDER_REGISTERS = 208; /* of a block's 3 x 168 */

struct attention_job {
    lks_attention_item item;
    int kv_head;
    int2 seen; /* the first position and the end */

    template <int KEYS>
    __device__ int first_key() const {
        return seen.x / KEYS * KEYS;
    }
};

/* Items come costliest first, so dealing them to and fro evens out the blocks' work. */
template <typename Run>
static __device__ void for_each_job(const lks_attention_args &args, Run run) {
    const int kv_heads = args.shape.kv_heads, jobs = args.count * kv_heads;
    int job = blockIdx.x;
    lks_attention_item next = args.items[job / kv_heads];
    for (int round = 1; job < jobs; round++) {
        const lks_attention_item item = next;
        const int kv_head = job % kv_heads;
        job = round * gridDim.x + (round % 2 ? gridDim.x - 1 - blockIdx.x : blockIdx.x);
        next = args.items[min(job, jobs - 1) / kv_heads];
        if (uniform(item.tokens) > 0) {
            run(attention_job{item,
                              kv_head,
                              {uniform(window_start(item.position, args.window)),
                               uniform(item.position + item.tokens)}});
        }
    }
}

/* The one place for a job's queries, after the ring. */
struct query_buffer {
    uint32_t address;
    shared_barrier full, empty;
    uint32_t parity = 0;
};

/* A gathering thread's share of a tile: RUN vectors of every so many rows. */
template <int D, int RUN>
struct row_share {
    static constexpr int THREADS = D / VECTOR / RUN, AT_ONCE = WARPGROUP / THREADS; /* rows */

    const int row = threadIdx.x % WARPGROUP / THREADS, vector = threadIdx.x % THREADS * RUN;

    __device__ uint32_t offset(int later_rows, int panel_bytes) const {
        return vector / 8 * panel_bytes + tile_offset(row + later_rows % 8, vector % 8) +
               later_rows / 8 * TILE_ALIGNMENT;
    }
};

/* A narrow format's run lands in the place of one of its two vectors, and is widened there while
 * the next tile is on its way. */
template <int D, typename Format>
struct gatherer {
    using tiles = attention_tiles<D>;
    using cache_share = row_share<D, Format::RUN>;
    static constexpr int PAGES = tiles::KEYS / LKS_PAGE_TOKENS;
    static constexpr int ROUNDS = tiles::KEYS / cache_share::AT_ONCE;
    static constexpr bool NARROW = Format::RUN > 1;

    const lks_attention_args &args;
    const CUtensorMap &map;
    const cache_share share = {};
    /* Eight neighbours share no bank if those in odd panels start with their second vector. */
    const bool second_first = NARROW && share.vector / 8 % 2;
    uint32_t narrow_stage = 0; /* the one that is still to be widened, if any */
    shared_barrier narrow_landing = {};

    __device__ void fetch_queries(const attention_job &job, query_buffer &queries) const {
        constexpr int AT_ONCE = row_share<D, 1>::AT_ONCE;
        const row_share<D, 1> own = {};
        const lks_attention_shape &shape = args.shape;
        const int group = shape.heads / shape.kv_heads;
        const int row_heads = lks_row_heads(shape, args.queries_only);
        const lks_bf16 *first =
            args.qkv + own.vector * VECTOR +
            ((size_t)job.item.row * row_heads + job.kv_head * group) * shape.head_dim;
        const int tokens = own.vector * VECTOR < shape.head_dim ? job.item.tokens : 0;
        int token = own.row / group, head = own.row % group;
        queries.empty.await(queries.parity ^= 1);
#pragma unroll 4
        for (int later = 0; later < ROWS; later += AT_ONCE) {
            copy_async(queries.address + own.offset(later, tiles::QUERY_PANEL_BYTES),
                       first + (token * row_heads + head) * shape.head_dim, token < tokens);
            head += AT_ONCE % group;
            token += AT_ONCE / group + (head >= group);
            head -= head >= group ? group : 0;
        }
        queries.full.arrive_after_copies();
    }

    /* Lane p gets page p of the tile that starts at `first`. */
    __device__ int find_page(const attention_job &job, const sequence_pages &cache,
                             int first) const {
        int start = first + threadIdx.x % PAGES * LKS_PAGE_TOKENS;
        bool wanted = start < job.seen.y && start + LKS_PAGE_TOKENS > job.seen.x;
        return wanted ? cache.table[start / LKS_PAGE_TOKENS] : 0;
    }

    /* Where the thread's run of a round is in its page's block, and where it lands in a stage. */
    __device__ int index_of(int round) const {
        int token = (share.row + round * cache_share::AT_ONCE) % LKS_PAGE_TOKENS;
        return token * args.shape.head_dim + share.vector * VECTOR;
    }

    __device__ uint32_t place_of(int round) const {
        return share.offset(round * cache_share::AT_ONCE, tiles::PANEL_BYTES) ^ 16 * second_first;
    }

    /* Publishes the narrow stage, whose copies are followed by LATER groups of others. */
    template <int LATER>
    __device__ void widen_stage() const {
        if constexpr (NARROW) {
            if (!narrow_stage) {
                return;
            }
            await_copies<LATER>();
            typename Format::packed runs[ROUNDS][2];
#pragma unroll
            for (int round = 0; round < ROUNDS; round++) {
                Format::copied_run(runs[round], narrow_stage + place_of(round), index_of(round));
            }
#pragma unroll
            for (int round = 0; round < ROUNDS; round++) {
                const auto early = runs[round][0], late = runs[round][1];
                store_shared(narrow_stage + place_of(round),
                             Format::unpack(second_first ? late : early));
                store_shared(narrow_stage + (place_of(round) ^ 16),
                             Format::unpack(second_first ? early : late));
            }
            narrow_landing.arrive();
        }
    }

    /* A thread for each panel of each page, whose block of the cache it gives. */
    __device__ void copy_boxes(int block, uint32_t stage, shared_barrier landing) const {
        constexpr int BOX_BYTES = LKS_PAGE_TOKENS * TILE_ROW_BYTES;
        if (int box = threadIdx.x % WARPGROUP; box < tiles::BYTES / BOX_BYTES) {
            landing.expect_bytes(BOX_BYTES);
            copy_box(stage + box * BOX_BYTES, map, {box / PAGES * TILE_ROW_BYTES, 0, block},
                     landing);
        }
    }

    /* With zeros for the positions that are not seen. */
    __device__ void copy_runs(const attention_job &job, const sequence_pages &cache, int pages,
                              int first, bool values, uint32_t stage) const {
        const int head_dim = args.shape.head_dim;
        const unsigned own = first + share.row - job.seen.x;
        const unsigned count = share.vector * VECTOR < head_dim ? job.seen.y - job.seen.x : 0;
        const char *block = nullptr;
#pragma unroll
        for (int round = 0; round < ROUNDS; round++) {
            const int later = round * cache_share::AT_ONCE;
            if (later % LKS_PAGE_TOKENS == 0) {
                int page = __shfl_sync(ALL_LANES, pages, (share.row + later) / LKS_PAGE_TOKENS);
                block = cache.keys(page, job.kv_head) + (values ? cache.value_offset : 0);
            }
            Format::copy_run(stage + place_of(round), block, head_dim, index_of(round),
                             own + later < count);
        }
    }

    __device__ void fetch_tile(const attention_job &job, const sequence_pages &cache, int pages,
                               int first, bool values, stage_ring &ring) {
        const uint32_t stage = ring.await_empty();
        if (!NARROW && first >= job.seen.x && first + tiles::KEYS <= job.seen.y) {
            copy_boxes((2 * pages + values) * args.shape.kv_heads + job.kv_head, stage,
                       ring.landing());
        } else {
            copy_runs(job, cache, pages, first, values, stage);
        }
        if constexpr (NARROW) {
            commit_copies();
            widen_stage<1>();
            narrow_stage = stage;
            narrow_landing = ring.landing();
        } else {
            ring.publish_copies();
        }
        ring.advance();
    }

    /* In the order of their use, in which a tile's values follow the next tile's keys. */
    __device__ void fetch_job(const attention_job &job, stage_ring &ring, query_buffer &queries) {
        const sequence_pages cache(args.cache, args.shape, job.item.slot);
        int first = job.first_key<tiles::KEYS>();
        int pages = find_page(job, cache, first);
        int next_pages = find_page(job, cache, first + tiles::KEYS);
        fetch_tile(job, cache, pages, first, false, ring);
        fetch_queries(job, queries);
        for (; first < job.seen.y; first += tiles::KEYS) {
            int later_pages = find_page(job, cache, first + 2 * tiles::KEYS);
            if (first + tiles::KEYS < job.seen.y) {
                fetch_tile(job, cache, next_pages, first + tiles::KEYS, false, ring);
            }
            fetch_tile(job, cache, pages, first, true, ring);
            pages = next_pages;
            next_pages = later_pages;
        }
    }
};

/* Barriers 1 and 2 hand the tensor cores from one warpgroup to the other. */
static __device__ void await_turn(int warpgroup) {
    asm volatile("bar.sync %0, %1;" ::"r"(1 + warpgroup), "n"(ATTENDERS * WARPGROUP) : "memory");
}

static __device__ void pass_turn(int warpgroup) {
    asm volatile("bar.arrive %0, %1;" ::"r"(2 - warpgroup), "n"(ATTENDERS * WARPGROUP) : "memory");
}

template <int D, typename Format>
struct attender {
    using tiles = attention_tiles<D>;
    static constexpr int KEYS = tiles::KEYS;

    const lks_attention_args &args;
    stage_ring &ring;
    query_buffer &queries;
    const int warpgroup;

    softmax_rows<D, KEYS> rows;
    float scores[KEYS / 8][4];
    uint4 weights[KEYS / 16];

    /* Both take the ring's next stage, and return its place. */
    __device__ int start_scores() {
        uint64_t a = describe_tile(queries.address + warpgroup * 64 * TILE_ROW_BYTES);
        uint64_t b = describe_tile(ring.stage());
        begin_products();
        wgmma<KEYS, false>(scores, a, b);
#pragma unroll
        for (int k = 1; k < D / 16; k++) {
            wgmma<KEYS>(scores, skip_bytes(a, k / 4 * tiles::QUERY_PANEL_BYTES + k % 4 * 32),
                        skip_bytes(b, k / 4 * tiles::PANEL_BYTES + k % 4 * 32));
        }
        commit_products();
        return ring.take_place();
    }

    __device__ int start_values() {
        constexpr int N = D < 128 ? D : 128;
        uint64_t b = describe_tile(ring.stage(), tiles::PANEL_BYTES);
        begin_products();
#pragma unroll
        for (int i = 0; i < KEYS / 16 * (D / N); i++) {
            int k = i / (D / N), part = i % (D / N);
            wgmma<N, false, true, true>(
                rows.output + part * N / 8, weights[k],
                skip_bytes(b, 16 * k * TILE_ROW_BYTES + part * 2 * tiles::PANEL_BYTES));
        }
        commit_products();
        return ring.take_place();
    }

    /* Waits for so many stages, and for the tensor cores. */
    __device__ void await_stages(int count) {
        stage_ring ahead = ring;
        for (int i = 0; i < count; i++, ahead.advance()) {
            ahead.await_full();
        }
        fence_async_path();
        await_turn(warpgroup);
    }

    __device__ void weigh(const attention_job &job, int first, int keys_place) {
        pin_sums<KEYS>(scores);
        ring.release(keys_place);
        if (first + KEYS >= job.seen.y && threadIdx.x % WARP == 0) {
            queries.empty.arrive();
        }
        if (first + KEYS - 1 > job.item.position || first < window_start(job.seen.y, args.window)) {
            rows.mask(scores, first, args.window);
        }
        rows.weigh(scores, args.scale * LOG2_E * Format::factor(args.cache.key_scale));
    }

    __device__ void keep_weights() {
#pragma unroll
        for (int k = 0; k < KEYS / 16; k++) {
            weights[k] = as_operand(scores[2 * k], scores[2 * k + 1]);
            pin_operand(weights[k]);
        }
        pin_sums<D>(rows.output);
    }

    __device__ void finish_values(int place) {
        await_products<0>();
        pin_sums<D>(rows.output);
        ring.release(place);
    }

    /* A turn has a tile's scores, and the product with the values of the tile before it. */
    __device__ void attend(const attention_job &job) {
        const int group = args.shape.heads / args.shape.kv_heads;
        int outputs[2];
#pragma unroll
        for (int i = 0; i < 2; i++) {
            int row = threadIdx.x / WARP * 16 + threadIdx.x % WARP / 4 + 8 * i;
            int token = row / group;
            rows.position[i] = job.item.position + token;
            outputs[i] = token < job.item.tokens ? (job.item.row + token) * args.shape.heads +
                                                       job.kv_head * group + row % group
                                                 : -1;
        }
        int first = job.first_key<KEYS>();
        queries.full.await((queries.parity ^= 1) ^ 1);
        await_stages(1);
        int keys = start_scores();
        pass_turn(warpgroup);
        await_products<0>();
        weigh(job, first, keys);
        keep_weights();
        for (first += KEYS; first < job.seen.y; first += KEYS) {
            await_stages(2);
            keys = start_scores();
            int values = start_values();
            pass_turn(warpgroup);
            await_products<1>();
            weigh(job, first, keys);
            finish_values(values);
            rows.fade();
            keep_weights();
        }
        await_stages(1);
        int values = start_values();
        pass_turn(warpgroup);
        finish_values(values);
        rows.store(args, outputs, Format::factor(args.cache.value_scale));
    }
};

#endif

template <int D, typename Format>
static __global__ void __launch_bounds__(THREADS, 1)
    hopper_attention(const __grid_constant__ CUtensorMap map,
                     const __grid_constant__ lks_attention_args args,
                     const __grid_constant__ ring_shape shape) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
    __shared__ uint64_t barriers[2];
    const shared_barrier full = {kept_address(barriers)};
    if (threadIdx.x == 0) {
        full.expect(WARPGROUP);
        full[1].expect(ATTENDERS * WARPGROUP / WARP);
    }
    stage_ring ring(shape, WARPGROUP, 4 * ATTENDERS, TILE_ALIGNMENT);
    query_buffer queries = {ring.stage() + shape.stages * shape.stage_bytes, full, full[1]};
    admit_successor();
    await_predecessor();
    const int warpgroup = uniform(threadIdx.x / WARPGROUP);
    if (warpgroup == ATTENDERS) {
        lower_registers<GATHERER_REGISTERS>();
        gatherer<D, Format> gather = {args, map};
        for_each_job(args, [&](const attention_job &job) { gather.fetch_job(job, ring, queries); });
        gather.template widen_stage<0>();
        finish_gathering();
    } else {
        raise_registers<ATTENDER_REGISTERS>();
        if (warpgroup == 1) {
            pass_turn(warpgroup);
        }
        for_each_job(args, [&](const attention_job &job) {
            attender<D, Format>{args, ring, queries, warpgroup}.attend(job);
        });
        if (warpgroup == 0) {
            await_turn(warpgroup); /* which leaves the barrier as it was found */
        }
    }
#endif
}

/* A BF16 cache's blocks, however many there are. A box is one panel of one of them. */
static CUtensorMap map_blocks(lks_device *device, const lks_attention_args &args) {
    const size_t row = args.shape.head_dim * sizeof(lks_bf16);
    const lks_mapped_array blocks = {args.cache.pages,
                                     3,
                                     {{row, 0, TILE_ROW_BYTES},
                                      {LKS_PAGE_TOKENS, row, LKS_PAGE_TOKENS},
                                      {INT32_MAX, LKS_PAGE_TOKENS * row, 1}}};
    return args.cache.dtype == LKS_BF16 ? lks_tensor_map(device, &blocks) : CUtensorMap{};
}

template <int D>
static void launch_for(lks_device *device, const lks_attention_args *args) {
    using tiles = attention_tiles<D>;
    const lks_cuda_device *cuda = lks_cuda(device);
    const int room = cuda->shared_bytes - 2 * TILE_ALIGNMENT - tiles::QUERY_BYTES;
    const ring_shape ring = {(int)lks_min(MOST_RING_STAGES, room / tiles::BYTES), tiles::BYTES};
    const size_t bytes = ring.stages * tiles::BYTES + tiles::QUERY_BYTES + TILE_ALIGNMENT;
    const int64_t jobs = (int64_t)args->count * args->shape.kv_heads;
    with_cache_format(args->cache, [&](auto format) {
        launch(device, "hopper_attention", hopper_attention<D, decltype(format)>,
               {lks_min(jobs, cuda->processors), THREADS, bytes}, map_blocks(device, *args), *args,
               ring);
    });
}

void lks_cuda_hopper_attention(lks_device *device, const lks_attention_args *args) {
    int head_dim = args->shape.head_dim;
    (head_dim <= 64    ? launch_for<64>
     : head_dim <= 128 ? launch_for<128>
                       : launch_for<256>)(device, args);
}
