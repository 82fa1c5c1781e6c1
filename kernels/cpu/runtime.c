/* The CPU as a device: its memory is the host's, and its queue is always empty. */
#include "kernels/cpu/cpu.h"

#include <errno.h>
#include <stdio.h>
#include <sys/mman.h>

#include "base/clock.h"
#include "base/log.h"
#include "base/memory.h"
#include "kernels/cpu/host_memory.h"

enum {
    HEADER_BYTES = 256 /* a mapping starts with its length */
};

struct lks_marker {
    double time;
};

static void close_device(lks_device *device) {
    lks_cpu *cpu = (lks_cpu *)device;
    lks_cpu_team_stop(cpu->team);
    free(cpu->shared.memory);
    free(cpu);
}

/* Pages are committed when they are first written, so a large cache costs only what is used. */
static void *allocate(lks_device *device, size_t bytes, lks_error *error) {
    (void)device;
    size_t length = bytes < SIZE_MAX - HEADER_BYTES ? HEADER_BYTES + bytes : SIZE_MAX;
    char *mapping = mmap(NULL, length, PROT_READ | PROT_WRITE,
                         MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (mapping == MAP_FAILED) {
        const char *cause = strerror(errno);
        lks_error_set(error, "cannot reserve %s of host memory: %s", lks_bytes(bytes).text, cause);
        return NULL;
    }
    memcpy(mapping, &length, sizeof length);
    madvise(mapping, length, MADV_HUGEPAGE); /* fewer faults and TLB misses, where it is allowed */
    return mapping + HEADER_BYTES;
}

static void release(lks_device *device, void *memory) {
    (void)device;
    if (memory) {
        size_t *mapping = (size_t *)((char *)memory - HEADER_BYTES);
        munmap(mapping, *mapping);
    }
}

static lks_device_memory measure_memory(lks_device *device) {
    (void)device;
    return lks_host_memory("");
}

static void copy(lks_device *device, const lks_copy_args *args) {
    (void)device;
    for (size_t row = 0; args->bytes && row < args->rows; row++) {
        memmove((char *)args->target + row * args->target_stride,
                (const char *)args->source + row * args->source_stride, args->bytes);
    }
}

static void zero(lks_device *device, void *target, size_t bytes) {
    (void)device;
    if (bytes) {
        memset(target, 0, bytes);
    }
}

static bool never_fails(lks_device *device, lks_error *error) {
    (void)device;
    (void)error;
    return true;
}

static lks_marker *create_marker(lks_device *device) {
    (void)device;
    return LKS_NEW(lks_marker, 1);
}

static void destroy_marker(lks_device *device, lks_marker *marker) {
    (void)device;
    free(marker);
}

static void mark(lks_device *device, lks_marker *marker) {
    (void)device;
    marker->time = lks_now();
}

static bool reached(lks_device *device, lks_marker *marker) {
    (void)device;
    (void)marker;
    return true;
}

static double seconds_between(lks_device *device, lks_marker *start, lks_marker *end) {
    (void)device;
    return end->time - start->time;
}

static void read_through(lks_device *device, const void *source, size_t bytes) {
    const uint64_t *words = source;
    uint64_t bits = 0;
#pragma omp parallel for simd reduction(^ : bits) num_threads(((lks_cpu *)device)->threads)
    for (size_t i = 0; i < bytes / sizeof *words; i++) {
        bits ^= words[i];
    }
    __asm__ volatile("" : : "r"(bits)); /* keeps the loads */
}

static const lks_runtime runtime = {
    .close = close_device,
    .allocate = allocate,
    .release = release,
    .allocate_staging = allocate,
    .release_staging = release,
    .memory = measure_memory,
    .copy = copy,
    .zero = zero,
    .read_through = read_through,
    .finish = never_fails,
    .create_marker = create_marker,
    .destroy_marker = destroy_marker,
    .mark = mark,
    .reached = reached,
    .healthy = never_fails,
    .seconds_between = seconds_between,
};

static const lks_ops ops = {
    .fill_dummy = lks_cpu_fill_dummy,
    .fill_codes = lks_cpu_fill_codes,
    .pack = lks_cpu_pack,
    .embed = lks_cpu_embed,
    .add_norm = lks_cpu_add_norm,
    .quantise = lks_cpu_quantise,
    .linear = lks_cpu_linear,
    .tree_linear = lks_cpu_tree_linear,
    .adapt = lks_cpu_adapt,
    .sum_tree = lks_cpu_sum_tree,
    .gate = lks_cpu_gate,
    .blend = lks_cpu_blend,
    .cap = lks_cpu_cap,
    .rotate = lks_cpu_rotate,
    .decode_attention = lks_cpu_attention,
    .prefill_attention = lks_cpu_attention,
    .delta_rule = lks_cpu_delta_rule,
    .route = lks_cpu_route,
    .experts = lks_cpu_experts,
    .gather = lks_cpu_gather,
    .expect_images = lks_cpu_expect_images,
    .prepare_patches = lks_cpu_prepare_patches,
    .layer_norm = lks_cpu_layer_norm,
    .linear_gelu = lks_cpu_linear_gelu,
    .rotate_patches = lks_cpu_rotate_patches,
    .image_attention = lks_cpu_image_attention,
    .move_rows = lks_cpu_move_rows,
    .scatter = lks_cpu_scatter,
    .copy_pages = lks_cpu_copy_pages,
    .sample = lks_cpu_sample,
    .remember = lks_cpu_remember,
};

lks_device *lks_cpu_open_with(int threads, const lks_simd *simd) {
    threads = (int)lks_max(threads, 1);
    lks_cpu *cpu = LKS_NEW(lks_cpu, 1);
    *cpu = (lks_cpu){
        .device = {.ops = &ops,
                   .runtime = &runtime,
                   .kind = LKS_DEVICE_CPU,
                   .address = "cpu",
                   .multiplies_fp8 = true},
        .simd = simd,
        .threads = threads,
        .team = lks_cpu_team_start(threads, simd),
    };
    snprintf(cpu->device.instructions, sizeof cpu->device.instructions, "%s", simd->name);
    snprintf(cpu->device.name, sizeof cpu->device.name, "CPU (%s, %d thread%s)", simd->name,
             threads, threads == 1 ? "" : "s");
    return &cpu->device;
}

lks_device *lks_cpu_open(int threads) {
    const lks_simd *simd = lks_simd_avx512();
    simd = simd ? simd : lks_simd_avx2();
    return lks_cpu_open_with(threads, simd ? simd : lks_simd_portable());
}
