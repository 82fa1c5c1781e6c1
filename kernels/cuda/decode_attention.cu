/* Attention of one token over its pages, where all the time goes into reading them once.
 *
 * A tile is up to 8 query heads of one KV head. A block takes an item and one tile, whose pages its
 * warps take in turn; or, where there are blocks enough without that, two or four tiles.
 * Everything is transposed, so that a page fills the tensor cores' 16-row side and the heads their
 * 8-column side: scores^T = K * Q^T and output^T = V^T * P^T. Keys and values go straight from
 * memory to registers. The last block of a split token to finish merges the splits. */
#include "kernels/cuda/pages.cuh"

constexpr int WARPS = 4;
constexpr int TILE_HEADS = 8;
constexpr int PREFETCHED_PAGES = 4; /* by each warp, while the kernel before this one runs */

/* How LANES lanes divide COLUMNS dimensions of a token: in runs of vectors, which they take in
 * turn. The large kernels take single vectors, and so any head size. */
template <int COLUMNS, int LANES, typename Format>
struct lane_vectors {
    static constexpr int COUNT = COLUMNS / LANES / VECTOR;
    static constexpr int RUN = COLUMNS <= 128 && COUNT >= Format::RUN ? Format::RUN : 1;

    typename Format::packed at[COUNT];

    static __device__ int column(int lane, int vector) {
        return ((vector / RUN * LANES + lane) * RUN + vector % RUN) * VECTOR;
    }

    __device__ void load(const char *block, int head_dim, int token, int first_column, int lane,
                         bool wanted) {
#pragma unroll
        for (int v = 0; v < COUNT; v += RUN) {
            const int own = first_column + column(lane, v), index = token * head_dim + own;
            if constexpr (RUN > 1) {
                Format::load_run(at + v, block, head_dim, index, wanted && own < head_dim);
            } else {
                at[v] = Format::load(block, head_dim, index, wanted && own < head_dim);
            }
        }
    }

    __device__ uint4 operator[](int vector) const {
        return Format::unpack(at[vector]);
    }
};

/* One warp's softmax over the pages that it has seen. A lane works for heads 2t and 2t + 1. */
template <int D, typename Format>
struct running_softmax {
    using value_vectors = lane_vectors<D, 8, Format>;

    float output[D / 16][4] = {}; /* tile 4j + w: values 2w (0, 1) and 2w + 1 of vector j */
    float peak[2] = {NO_SCORE, NO_SCORE};
    float weight[2] = {}; /* of this lane's tokens */

    /* Turns scores, in units of log 2, into weights relative to the new peak. */
    template <int PAGES>
    __device__ void absorb(float (&scores)[PAGES][4]) {
#pragma unroll
        for (int h = 0; h < 2; h++) {
            float top = peak[h];
#pragma unroll
            for (auto &page : scores) {
                top = fmaxf(top, fmaxf(page[h], page[h + 2]));
            }
            top = reduce_lanes(top, larger(), 4);
            float fade = fast_exp2(peak[h] - top);
            peak[h] = top;
            weight[h] *= fade;
#pragma unroll
            for (auto &page : scores) {
                page[h] = fast_exp2(page[h] - top);
                page[h + 2] = fast_exp2(page[h + 2] - top);
                weight[h] += page[h] + page[h + 2];
            }
#pragma unroll
            for (auto &tile : output) {
                tile[h] *= fade;
                tile[h + 2] *= fade;
            }
        }
    }

    /* The values are those of tokens 2t, 2t + 1, 2t + 8 and 2t + 9 of a page. */
    __device__ void add_values(const float (&weights)[4], const value_vectors (&values)[4]) {
        uint32_t early = transpose_matrix(pack_pair(weights[0], weights[1]));
        uint32_t late = transpose_matrix(pack_pair(weights[2], weights[3]));
        auto add = [&](float(&tile)[4], uint32_t a, uint32_t b, uint32_t c, uint32_t d) {
            constexpr uint32_t LOWS = 0x5410;
            constexpr uint32_t HIGHS = 0x7632;
            mma(tile,
                {__byte_perm(a, b, LOWS), __byte_perm(a, b, HIGHS), __byte_perm(c, d, LOWS),
                 __byte_perm(c, d, HIGHS)},
                early, late);
        };
#pragma unroll
        for (int j = 0; j < value_vectors::COUNT; j++) {
            const uint4 v[4] = {values[0][j], values[1][j], values[2][j], values[3][j]};
            add(output[4 * j + 0], v[0].x, v[1].x, v[2].x, v[3].x);
            add(output[4 * j + 1], v[0].y, v[1].y, v[2].y, v[3].y);
            add(output[4 * j + 2], v[0].z, v[1].z, v[2].z, v[3].z);
            add(output[4 * j + 3], v[0].w, v[1].w, v[2].w, v[3].w);
        }
    }
};

/* Four dimensions of a head's output over part of the context, and their merging. */
struct partial_output {
    float4 sum = {};
    float peak = NO_SCORE;
    float weight = 0;

    __device__ void merge(float4 other_sum, float other_peak, float other_weight) {
        float top = fmaxf(peak, other_peak);
        float own = fast_exp2(peak - top);
        float other = fast_exp2(other_peak - top);
        sum = {sum.x * own + other_sum.x * other, sum.y * own + other_sum.y * other,
               sum.z * own + other_sum.z * other, sum.w * own + other_sum.w * other};
        weight = weight * own + other_weight * other;
        peak = top;
    }

    __device__ float4 mean(float factor = 1) const {
        float inverse = weight == 0 ? 0 : factor / weight;
        return {sum.x * inverse, sum.y * inverse, sum.z * inverse, sum.w * inverse};
    }

    /* Once the whole context is merged, so that the sink counts once. */
    __device__ void finish(const lks_attention_args &args, int head, size_t index, float factor) {
        merge({}, sink_score(args, head), 1);
        float4 m = mean(factor);
        with_activation_output(args.output, args.output_scale, [&](auto store) {
            store(index, uint2{pack_pair(m.x, m.y), pack_pair(m.z, m.w)});
        });
    }
};

/* How a launch deals an item's tiles to blocks, and a block's tiles to its teams of warps. */
struct tile_deal {
    int group, group_tiles; /* a KV head's query heads, and their tiles */
    int item_blocks, block_tiles;
    int sharers; /* the teams that have one tile */
};

/* What a team works on. */
struct assignment {
    int index;
    lks_attention_item item;
    int sharers, turn; /* which of them this is */
    int kv_head, first_head, heads;
    int first_page, end_page; /* of the sequence */
    int first_seen, seen;     /* a position, and how many from there lie before the end page */

    __device__ assignment(const lks_attention_args &args, const tile_deal &deal, int team)
        : index(blockIdx.x / deal.item_blocks), item(args.items[index]), sharers(deal.sharers),
          turn(team % sharers) {
        int tile = blockIdx.x % deal.item_blocks * deal.block_tiles + team / sharers;
        int skipped = tile % deal.group_tiles * TILE_HEADS;
        kv_head = tile / deal.group_tiles;
        first_head = kv_head * deal.group + skipped;
        heads = min(TILE_HEADS, deal.group - skipped);
        first_seen = window_start(item.position, args.window);
        int base = first_seen / LKS_PAGE_TOKENS;
        int pages = item.position / LKS_PAGE_TOKENS + 1 - base;
        int share = (pages + item.splits - 1) / max(item.splits, 1);
        first_page = base + min(pages, item.split * share);
        end_page = base + min(pages, (item.split + 1) * share);
        seen = min(item.position + 1, end_page * LKS_PAGE_TOKENS) - first_seen;
    }

    __device__ bool sees(int page, int token) const {
        return (unsigned)(page * LKS_PAGE_TOKENS + token - first_seen) < (unsigned)seen;
    }
};

/* A warp's keys and values of one round, which has as many pages as make about 8 KiB. */
template <int D, typename Format>
struct page_round {
    using split = head_split<D>;
    using key_vectors = lane_vectors<split::OWN, 4, Format>;
    using value_vectors = lane_vectors<split::OWN, 8, Format>;
    static constexpr int PAGES = D * sizeof(typename Format::packed) <= 1024 ? 2 : 1;

    const assignment &work;
    const sequence_pages cache;
    const int head_dim;
    const int g = threadIdx.x % WARP / 4, t = threadIdx.x % 4;

    int places[PAGES], next_places[PAGES]; /* in the pool */
    key_vectors keys[PAGES][2];            /* of tokens g and g + 8 */
    value_vectors values[PAGES][4];

    __device__ int place_of(int page) const {
        return page < work.end_page ? cache.table[page] : 0;
    }

    /* Moves on to the round before the one that starts with `page`. */
    __device__ void look_up(int page) {
#pragma unroll
        for (int p = 0; p < PAGES; p++) {
            places[p] = next_places[p];
            next_places[p] = place_of(page + p * work.sharers);
        }
    }

    /* L2 is coherent, so this is safe at any time. */
    __device__ void prefetch(int page) const {
        constexpr int LANES = WARP / PREFETCHED_PAGES;
        page += threadIdx.x % WARP / LANES * work.sharers;
        const char *block = cache.keys(place_of(page), work.kv_head);
        for (int at = threadIdx.x % LANES * 128; at < cache.block_bytes && page < work.end_page;
             at += LANES * 128) {
            prefetch_to_l2(block + at);
            prefetch_to_l2(block + cache.value_offset + at);
        }
    }

    __device__ void fetch_keys(int page) {
#pragma unroll
        for (int i = 0; i < 2 * PAGES; i++) {
            const int p = i / 2, token = g + i % 2 * 8;
            keys[p][i % 2].load(cache.keys(places[p], work.kv_head), head_dim, token,
                                split::first_column(), t,
                                work.sees(page + p * work.sharers, token));
        }
    }

    __device__ void fetch_values(int page) {
#pragma unroll
        for (int i = 0; i < 4 * PAGES; i++) {
            const int p = i / 4, token = 2 * t + i % 2 + i / 2 % 2 * 8;
            values[p][i % 4].load(cache.keys(places[p], work.kv_head) + cache.value_offset,
                                  head_dim, token, split::first_column(), g,
                                  work.sees(page + p * work.sharers, token));
        }
    }
};

template <int D, typename Format>
static __device__ void read_pages(const lks_attention_args &args, const assignment &work,
                                  running_softmax<head_split<D>::OWN, Format> &softmax) {
    using split = head_split<D>;
    using key_vectors = typename page_round<D, Format>::key_vectors;
    constexpr int PAGES = page_round<D, Format>::PAGES;
    const int head_dim = args.shape.head_dim, stride = PAGES * work.sharers;
    page_round<D, Format> round = {work, {args.cache, args.shape, work.item.slot}, head_dim};
    const int g = round.g;
    int page = work.first_page + work.turn;
    round.look_up(page);
    round.look_up(page + stride);
    round.prefetch(page);
    await_predecessor();

    int row_heads = lks_row_heads(args.shape, args.queries_only);
    const lks_bf16 *query =
        args.qkv + ((size_t)work.item.row * row_heads + work.first_head + g) * head_dim;
    uint4 queries[key_vectors::COUNT];
#pragma unroll
    for (int j = 0; j < key_vectors::COUNT; j++) {
        int column = split::first_column() + key_vectors::column(round.t, j);
        queries[j] = g < work.heads && column < head_dim ? load_vector(query + column) : uint4{};
    }
    round.fetch_keys(page);
    round.fetch_values(page);

    const float scale = args.scale * LOG2_E * Format::factor(args.cache.key_scale);
    /* Warps that trade scores meet at barriers, so then all make as many rounds as the first. */
    const int end = work.end_page + (split::PARTS > 1 ? work.turn : 0);
    for (; page < end; page += stride) {
        round.look_up(page + 2 * stride);
        float scores[PAGES][4] = {};
#pragma unroll
        for (int i = 0; i < PAGES * key_vectors::COUNT; i++) {
            const int p = i % PAGES, j = i / PAGES;
            mma_vectors(scores[p], round.keys[p][0][j], round.keys[p][1][j], queries[j]);
        }
        round.fetch_keys(page + stride);
        split::template complete<WARPS * WARP>(scores);
#pragma unroll
        for (int i = 0; i < 4 * PAGES; i++) {
            float &score = scores[i / 4][i % 4];
            score = work.sees(page + i / 4 * work.sharers, g + i % 4 / 2 * 8) ? score * scale
                                                                              : -INFINITY;
        }
        softmax.absorb(scores);
#pragma unroll
        for (int p = 0; p < PAGES; p++) {
            softmax.add_values(scores[p], round.values[p]);
        }
        round.fetch_values(page + stride);
    }
}

template <int D>
struct warp_results {
    using split = head_split<D>;
    static constexpr int TEAMS = WARPS / split::PARTS;

    alignas(16) float output[TEAMS][TILE_HEADS][D + 4]; /* padded against bank conflicts */
    float peak[TEAMS][TILE_HEADS], weight[TEAMS][TILE_HEADS];

    template <typename Softmax>
    __device__ void deposit(const Softmax &softmax) {
        int team = split::team();
        int g = threadIdx.x % WARP / 4;
#pragma unroll
        for (int h = 0; h < 2; h++) {
            int head = threadIdx.x % 4 * 2 + h;
            float total = reduce_lanes(softmax.weight[h], plus(), 4);
            if (g == 0 && split::first_column() == 0) {
                peak[team][head] = softmax.peak[h];
                weight[team][head] = total;
            }
#pragma unroll
            for (int tile = 0; tile < split::OWN / 16; tile++) {
                int column = Softmax::value_vectors::column(g, tile / 4) + tile % 4 * 2;
                *reinterpret_cast<float2 *>(&output[team][head][split::first_column() + column]) = {
                    softmax.output[tile][h], softmax.output[tile][h + 2]};
            }
        }
    }

    /* Over the teams that share this one's tile. */
    __device__ partial_output merged(const assignment &work, int head, int column) const {
        partial_output result;
#pragma unroll
        for (int i = 0, team = split::team() - work.turn; i < TEAMS; i++, team++) {
            if (i < work.sharers) {
                result.merge(*reinterpret_cast<const float4 *>(&output[team][head][column]),
                             peak[team][head], weight[team][head]);
            }
        }
        return result;
    }
};

/* The op's scratch. Each array is indexed by item * heads + head. */
struct split_results {
    uint32_t *arrivals;
    float *log_weights;
    float *outputs; /* [head_dim] each */
};

template <int D>
constexpr int RESIDENT = D > 128 ? 1 : 3; /* blocks on a multiprocessor, at least */

template <int D, typename Format>
static __global__ void __launch_bounds__(WARPS *WARP, RESIDENT<D>)
    decode_attention(lks_attention_args args, tile_deal deal, split_results splits) {
    constexpr int TEAM_THREADS = head_split<D>::PARTS * WARP;
    admit_successor();
    const assignment work(args, deal, head_split<D>::team());
    if (work.item.tokens == 0) { /* leaves at once, to make room for the next kernel */
        if (blockIdx.x == 0) {
            await_predecessor();
        }
        return;
    }
    __shared__ warp_results<D> warps;
    running_softmax<head_split<D>::OWN, Format> softmax;
    read_pages<D, Format>(args, work, softmax);
    warps.deposit(softmax);
    __syncthreads();

    const int head_dim = args.shape.head_dim;
    const int heads = args.shape.heads;
    const size_t output = ((size_t)work.item.row * heads + work.first_head) * head_dim;
    const float factor = Format::factor(args.cache.value_scale);
    const size_t own = (size_t)work.index * heads + work.first_head;
    const int stride = 4 * work.sharers * TEAM_THREADS, start = 4 * threadIdx.x % stride;
    for (int at = start; at < work.heads * head_dim; at += stride) {
        partial_output result = warps.merged(work, at / head_dim, at % head_dim);
        if (work.item.splits == 1) {
            result.finish(args, work.first_head + at / head_dim, output + at, factor);
            continue;
        }
        *reinterpret_cast<float4 *>(splits.outputs + own * head_dim + at) = result.mean();
        if (at % head_dim == 0) {
            splits.log_weights[own + at / head_dim] = result.peak + __log2f(result.weight);
        }
    }
    if (work.item.splits == 1) {
        return;
    }

    const size_t first = own - (size_t)work.item.split * heads;
    if (!arrives_last(splits.arrivals + first, work.item.splits)) {
        return;
    }
    for (int at = start; at < work.heads * head_dim; at += stride) {
        partial_output result;
#pragma unroll 8
        for (int split = 0; split < work.item.splits; split++) {
            size_t theirs = first + (size_t)split * heads;
            result.merge(
                __ldcg(reinterpret_cast<float4 *>(splits.outputs + theirs * head_dim + at)),
                __ldcg(splits.log_weights + theirs + at / head_dim), 1);
        }
        result.finish(args, work.first_head + at / head_dim, output + at, factor);
    }
}

/* A block's start and end are time without reads, and fewer, longer blocks have less of it. They
 * need several waves, though, or the last would leave memory idle. */
template <int D>
static tile_deal deal_tiles(lks_device *device, const lks_attention_args &args) {
    constexpr int LEAST_WAVES = 4;
    const int group = args.shape.heads / args.shape.kv_heads;
    const int group_tiles = (int)blocks_for(group, TILE_HEADS);
    const int64_t enough = LEAST_WAVES * RESIDENT<D> * lks_cuda(device)->processors;
    tile_deal deal = {group, group_tiles, args.shape.kv_heads * group_tiles, 1,
                      warp_results<D>::TEAMS};
    while (deal.sharers > 1 && deal.item_blocks % 2 == 0 &&
           (int64_t)args.sequences * deal.item_blocks / 2 >= enough) {
        deal.item_blocks /= 2;
        deal.block_tiles *= 2;
        deal.sharers /= 2;
    }
    return deal;
}

template <int D>
static void launch_for(lks_device *device, const lks_attention_args *args) {
    size_t entries = (size_t)lks_split_items_limit(&args->shape) * args->shape.heads;
    auto *scratch = static_cast<float *>(args->scratch);
    split_results splits = {reinterpret_cast<uint32_t *>(scratch), scratch + entries,
                            scratch + 2 * entries};
    const tile_deal deal = deal_tiles<D>(device, *args);
    with_cache_format(args->cache, [&](auto format) {
        launch(device, "decode_attention", decode_attention<D, decltype(format)>,
               {args->count * deal.item_blocks, WARPS * WARP}, *args, deal, splits);
    });
}

void lks_cuda_decode_attention(lks_device *device, const lks_attention_args *args) {
    const int head_dim = args->shape.head_dim;
    const bool runs = lks_cuda_reads_runs(args);
    if (args->shape.heads > 0) {
        (head_dim <= 64 && runs    ? launch_for<64>
         : head_dim <= 128 && runs ? launch_for<128>
         : head_dim <= 256         ? launch_for<256>
                                   : launch_for<512>)(device, args);
    }
}
