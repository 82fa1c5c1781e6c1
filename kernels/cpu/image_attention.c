/* One image at a time, its keys and values are laid out as a sequence's pages, and the language
 * model's attention runs over all of them. */
#include "kernels/cpu/cpu.h"

enum {
    ITEM_PATCHES = 64, /* enough queries to repay widening a page */
};

typedef struct {
    const lks_bf16 *qkv;
    lks_bf16 *pages;
    lks_image_heads shape;
} paging;

static void store_patch(lks_cpu_worker *worker, const void *context, int patch) {
    (void)worker;
    const paging *job = context;
    size_t heads = job->shape.heads, head_dim = job->shape.head_dim;
    const lks_bf16 *keys = job->qkv + (3 * (size_t)patch + 1) * heads * head_dim;
    for (size_t head = 0; head < 2 * heads; head++) {
        size_t block = (size_t)(patch / LKS_PAGE_TOKENS) * 2 * heads + head;
        memcpy(job->pages + (block * LKS_PAGE_TOKENS + patch % LKS_PAGE_TOKENS) * head_dim,
               keys + head * head_dim, sizeof *keys * head_dim);
    }
}

static void attend_image(lks_device *device, const lks_image_attention_args *args, int image) {
    lks_image_heads shape = args->shape;
    size_t first = args->starts[image], width = (size_t)shape.heads * shape.head_dim;
    int patches = args->starts[image + 1] - args->starts[image];
    int pages = (int)lks_divide_up(patches, LKS_PAGE_TOKENS);
    int count = (int)lks_divide_up(patches, ITEM_PATCHES);
    size_t page_bytes = sizeof(lks_bf16) * 2 * LKS_PAGE_TOKENS * width;
    char *memory =
        lks_cpu_reserve(&((lks_cpu *)device)->shared, (page_bytes + sizeof(int32_t)) * pages +
                                                          sizeof(lks_attention_item) * count);
    lks_attention_item *items = (lks_attention_item *)(memory + page_bytes * pages);
    int32_t *table = (int32_t *)(items + count);
    for (int page = 0; page < pages; page++) {
        table[page] = page;
    }
    for (int i = 0; i < count; i++) {
        lks_range share = lks_share(patches, i, count);
        items[i] = (lks_attention_item){.row = share.first, .tokens = share.count};
    }
    paging job = {args->qkv + 3 * first * width, (lks_bf16 *)memory, shape};
    lks_cpu_run(device, store_patch, &job, patches, (int64_t)width);
    lks_attention_args attention = {
        .qkv = job.qkv,
        .output = args->output + first * width,
        .cache = {.pages = memory, .page_table = table, .key_scale = 1, .value_scale = 1},
        .shape = {.heads = shape.heads, .kv_heads = shape.heads, .head_dim = shape.head_dim},
        .scale = 1 / sqrtf((float)shape.head_dim),
        .items = items,
        .count = count,
    };
    lks_cpu_attention_to_all(device, &attention, patches);
}

void lks_cpu_image_attention(lks_device *device, const lks_image_attention_args *args) {
    for (int image = 0; args->shape.heads > 0 && image < args->images; image++) {
        attend_image(device, args, image);
    }
}

void lks_cpu_expect_images(lks_device *device, lks_image_heads shape) {
    (void)device;
    (void)shape;
}
