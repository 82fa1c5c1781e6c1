#include "collectives/cuda/lanes.cuh"

constexpr int THREADS = 1024;
constexpr int BYTES_FOR_A_LANE = 32 << 10;

/* The first meeting says that every target is free, and the second that it is whole. */
template <typename Word>
static __global__ void __launch_bounds__(THREADS)
    push(const __grid_constant__ lks_peers peers, const __grid_constant__ lks_push_args args) {
    await_predecessor();
    meet_peers(peers);
    uint32_t row_words = args.bytes / sizeof(Word);
    for (int turn = 0; turn < peers.ranks; turn++) {
        int peer = (peers.rank + turn) % peers.ranks; /* so that all links are busy at once */
        const char *source = args.to[peer].source;
        char *target = static_cast<char *>(lks_on_peer(&peers, peer, args.to[peer].target));
        uint32_t words = args.to[peer].rows * row_words;
#pragma unroll 4
        for (uint32_t i = blockIdx.x * THREADS + threadIdx.x; i < words; i += gridDim.x * THREADS) {
            uint32_t row = i / row_words;
            reinterpret_cast<Word *>(target + row * args.target_stride)[i % row_words] =
                reinterpret_cast<const Word *>(source + row * args.source_stride)[i % row_words];
        }
    }
    meet_peers(peers);
}

void lks_cuda_push(lks_device *device, const lks_peers *peers, const lks_push_args *args) {
    int lanes = (int)lks_min(blocks_for(args->total_bytes, BYTES_FOR_A_LANE),
                             resident_lanes(peers, THREADS));
    launch_with_peers(device, "push",
                      args->bytes % sizeof(uint4) == 0 ? push<uint4> : push<uint32_t>,
                      {lanes, THREADS}, peers, *args);
}
