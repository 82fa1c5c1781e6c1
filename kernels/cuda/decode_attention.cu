/* Attention of one token over its pages, where all the time goes into reading them once.
 *
 * A block takes an item, a KV head and up to 8 of its query heads; its warps take pages in turn.
 * Everything is transposed, so that a page fills the tensor cores' 16-row side and the heads their
 * 8-column side: scores^T = K * Q^T and output^T = V^T * P^T. Keys and values go straight from
 * memory to registers. The last block of a split token to finish merges the splits. */
#include <type_traits>

#include "kernels/cuda/pages.cuh"

constexpr int WARPS = 4;
constexpr int TILE_HEADS = 8;
constexpr int PREFETCHED_PAGES = 4; /* by each warp, while the kernel before this one runs */

/* One warp's softmax over the pages that it has seen. A lane works for heads 2t and 2t + 1. */
template <int D>
struct running_softmax {
    float output[D / 16][4] = {}; /* tile 4j + w: dimensions 64j + 8g + 2w (0, 1) and the next */
    float peak[2] = {NO_SCORE, NO_SCORE};
    float weight[2] = {}; /* of this lane's tokens */

    /* Turns scores, in units of log 2, into weights relative to the new peak. */
    __device__ void absorb(float (&scores)[4]) {
#pragma unroll
        for (int h = 0; h < 2; h++) {
            float top = reduce_lanes(fmaxf(scores[h], scores[h + 2]), larger(), 4);
            top = fmaxf(top, peak[h]);
            float fade = fast_exp2(peak[h] - top);
            peak[h] = top;
            scores[h] = fast_exp2(scores[h] - top);
            scores[h + 2] = fast_exp2(scores[h + 2] - top);
            weight[h] = weight[h] * fade + scores[h] + scores[h + 2];
#pragma unroll
            for (auto &tile : output) {
                tile[h] *= fade;
                tile[h + 2] *= fade;
            }
        }
    }

    /* values[j][k] is the vector at dimension 64j + 8g of token 2t, 2t + 1, 2t + 8 or 2t + 9. */
    template <typename Format>
    __device__ void add_values(const float (&weights)[4],
                               const typename Format::packed (&values)[D / 64][4]) {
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
        for (int j = 0; j < D / 64; j++) {
            const uint4 v[4] = {Format::unpack(values[j][0]), Format::unpack(values[j][1]),
                                Format::unpack(values[j][2]), Format::unpack(values[j][3])};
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
            store(index, 0, pack_pair(m.x, m.y));
            store(index, 1, pack_pair(m.z, m.w));
        });
    }
};

/* What a block works on. */
struct assignment {
    lks_attention_item item;
    int kv_head, first_head, heads;
    int first_seen;           /* position */
    int first_page, end_page; /* of the sequence */

    __device__ explicit assignment(const lks_attention_args &args) : item(args.items[blockIdx.x]) {
        int group = args.shape.heads / args.shape.kv_heads;
        int tiles = (group + TILE_HEADS - 1) / TILE_HEADS;
        int skipped = blockIdx.y % tiles * TILE_HEADS;
        kv_head = blockIdx.y / tiles;
        first_head = kv_head * group + skipped;
        heads = min(TILE_HEADS, group - skipped);
        first_seen = window_start(item.position, args.window);
        int base = first_seen / LKS_PAGE_TOKENS;
        int pages = item.position / LKS_PAGE_TOKENS + 1 - base;
        int share = (pages + item.splits - 1) / max(item.splits, 1);
        first_page = base + min(pages, item.split * share);
        end_page = base + min(pages, (item.split + 1) * share);
    }

    __device__ bool sees(int page, int token) const {
        int position = page * LKS_PAGE_TOKENS + token;
        return page < end_page && position >= first_seen && position <= item.position;
    }
};

template <int D, typename Format>
static __device__ void read_pages(const lks_attention_args &args, const assignment &work,
                                  running_softmax<head_split<D>::OWN> &softmax) {
    using split = head_split<D>;
    constexpr int OWN = split::OWN;
    constexpr int TEAMS = WARPS / split::PARTS;
    const int lane = threadIdx.x % WARP;
    const int g = lane / 4;
    const int t = lane % 4;
    const int head_dim = args.shape.head_dim;
    const sequence_pages cache(args.cache, args.shape, work.item.slot);
    auto locate = [&](int page) {
        return cache.keys(page < work.end_page ? cache.table[page] : 0, work.kv_head);
    };

    typename Format::packed keys[OWN / 32][2];
    typename Format::packed values[OWN / 64][4];
    auto fetch_keys = [&](int page, const char *block) {
#pragma unroll
        for (int i = 0; i < OWN / 16; i++) {
            int token = g + i % 2 * 8;
            int column = split::first_column() + i / 2 * 32 + t * VECTOR;
            keys[i / 2][i % 2] = Format::load(block, head_dim, token * head_dim + column,
                                              work.sees(page, token) && column < head_dim);
        }
    };
    auto fetch_values = [&](int page, const char *block) {
#pragma unroll
        for (int i = 0; i < OWN / 16; i++) {
            int token = 2 * t + i % 2 + i / 2 % 2 * 8;
            int column = split::first_column() + i / 4 * 64 + g * VECTOR;
            values[i / 4][i % 4] =
                Format::load(block + cache.value_offset, head_dim, token * head_dim + column,
                             work.sees(page, token) && column < head_dim);
        }
    };

    int page = work.first_page + split::team();
    const char *current = locate(page);
    const char *next = locate(page + TEAMS);
    for (int ahead = page; ahead < min(page + PREFETCHED_PAGES * TEAMS, work.end_page);
         ahead += TEAMS) {
        const char *block = locate(ahead); /* L2 is coherent, so this is safe at any time */
        for (int offset = lane * 128; offset < cache.block_bytes; offset += WARP * 128) {
            prefetch_to_l2(block + offset);
            prefetch_to_l2(block + cache.value_offset + offset);
        }
    }
    await_predecessor();

    int row_heads = lks_row_heads(args.shape, args.queries_only);
    const lks_bf16 *query =
        args.qkv + ((size_t)work.item.row * row_heads + work.first_head + g) * head_dim;
    uint4 queries[OWN / 32];
#pragma unroll
    for (int j = 0; j < OWN / 32; j++) {
        int column = split::first_column() + j * 32 + t * VECTOR;
        queries[j] = g < work.heads && column < head_dim ? load_vector(query + column) : uint4{};
    }
    fetch_keys(page, current);
    fetch_values(page, current);

    const float scale = args.scale * LOG2_E * Format::factor(args.cache.key_scale);
    /* Warps that trade scores meet at barriers, so then all make as many rounds as the first. */
    const int end = work.end_page + (split::PARTS > 1 ? split::team() : 0);
    for (; page < end; page += TEAMS) {
        current = next;
        next = locate(page + 2 * TEAMS);
        float tiles[1][4] = {};
        float(&scores)[4] = tiles[0];
#pragma unroll
        for (int j = 0; j < OWN / 32; j++) {
            mma_vectors(scores, Format::unpack(keys[j][0]), Format::unpack(keys[j][1]), queries[j]);
        }
        fetch_keys(page + TEAMS, current);
        split::template complete<WARPS * WARP>(tiles);
#pragma unroll
        for (int i = 0; i < 4; i++) {
            scores[i] = work.sees(page, g + i / 2 * 8) ? scores[i] * scale : -INFINITY;
        }
        softmax.absorb(scores);
        softmax.template add_values<Format>(scores, values);
        fetch_values(page + TEAMS, current);
    }
}

template <int D>
struct warp_results {
    using split = head_split<D>;
    static constexpr int TEAMS = WARPS / split::PARTS;

    alignas(16) float output[TEAMS][TILE_HEADS][D + 4]; /* padded against bank conflicts */
    float peak[TEAMS][TILE_HEADS], weight[TEAMS][TILE_HEADS];

    __device__ void deposit(const running_softmax<split::OWN> &softmax) {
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
                float *pair = &output[team][head][split::first_column() + tile / 4 * 64 +
                                                  g * VECTOR + tile % 4 * 2];
                *reinterpret_cast<float2 *>(pair) = {softmax.output[tile][h],
                                                     softmax.output[tile][h + 2]};
            }
        }
    }

    __device__ partial_output merged(int head, int column) const {
        partial_output result;
#pragma unroll
        for (int team = 0; team < TEAMS; team++) {
            result.merge(*reinterpret_cast<const float4 *>(&output[team][head][column]),
                         peak[team][head], weight[team][head]);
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

/* FP8 pages wait in fewer registers, and more blocks must then keep as many bytes in flight. */
template <int D, typename Format>
constexpr int RESIDENT = D > 128                             ? 1
                         : std::is_same_v<Format, fp8_cache> ? 4
                                                             : 3;

template <int D, typename Format>
static __global__ void __launch_bounds__(WARPS *WARP, RESIDENT<D, Format>)
    decode_attention(lks_attention_args args, split_results splits) {
    admit_successor();
    const assignment work(args);
    if (work.item.tokens == 0) { /* leaves at once, to make room for the next kernel */
        if (blockIdx.x == 0) {
            await_predecessor();
        }
        return;
    }
    __shared__ warp_results<D> warps;
    running_softmax<head_split<D>::OWN> softmax;
    read_pages<D, Format>(args, work, softmax);
    warps.deposit(softmax);
    __syncthreads();

    const int head_dim = args.shape.head_dim;
    const int heads = args.shape.heads;
    const size_t output = ((size_t)work.item.row * heads + work.first_head) * head_dim;
    const float factor = Format::factor(args.cache.value_scale);
    const size_t own = (size_t)blockIdx.x * heads + work.first_head;
    for (int at = threadIdx.x * 4; at < work.heads * head_dim; at += blockDim.x * 4) {
        partial_output result = warps.merged(at / head_dim, at % head_dim);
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
    for (int at = threadIdx.x * 4; at < work.heads * head_dim; at += blockDim.x * 4) {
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

void lks_cuda_decode_attention(lks_device *device, const lks_attention_args *args) {
    const lks_attention_shape &shape = args->shape;
    if (shape.heads == 0) {
        return;
    }
    size_t entries = (size_t)lks_split_items_limit(&shape) * shape.heads;
    auto *scratch = static_cast<float *>(args->scratch);
    split_results splits = {reinterpret_cast<uint32_t *>(scratch), scratch + entries,
                            scratch + 2 * entries};
    dim3 blocks(args->count, shape.kv_heads * blocks_for(shape.heads / shape.kv_heads, TILE_HEADS));
    with_cache_format(args->cache, [&](auto format) {
        using Format = decltype(format);
        auto kernel = shape.head_dim <= 64    ? decode_attention<64, Format>
                      : shape.head_dim <= 128 ? decode_attention<128, Format>
                      : shape.head_dim <= 256 ? decode_attention<256, Format>
                                              : decode_attention<512, Format>;
        launch(device, "decode_attention", kernel, {blocks, WARPS * WARP}, *args, splits);
    });
}
