/* Turns attention's items and page tables into FlashInfer's lists. */
#include "base/memory.h"
#include "kernels/trace/capture.h"

typedef LKS_ARRAY(lks_attention_item) sequence_list; /* an item with all its sequence's tokens */
typedef LKS_ARRAY(int32_t) page_list;

static int by_row(const void *left, const void *right) {
    return ((const lks_attention_item *)left)->row - ((const lks_attention_item *)right)->row;
}

static int by_value(const void *left, const void *right) {
    return *(const int32_t *)left - *(const int32_t *)right;
}

static sequence_list read_sequences(const lks_capture *capture, const lks_attention_args *args) {
    lks_buffer bytes = {0};
    lks_capture_read(capture, &bytes, args->items, args->count, sizeof *args->items,
                     sizeof *args->items);
    lks_attention_item *items = (lks_attention_item *)bytes.data;
    qsort(items, args->count, sizeof *items, by_row);
    sequence_list sequences = {0};
    for (const lks_attention_item *item = items; item < items + args->count; item++) {
        if (item->tokens == 0 || item->split > 0) {
            continue;
        }
        if (sequences.count > 0 && sequences.items[sequences.count - 1].slot == item->slot) {
            sequences.items[sequences.count - 1].tokens += item->tokens;
        } else {
            LKS_PUSH(&sequences, *item);
        }
    }
    lks_buffer_free(&bytes);
    return sequences;
}

static lks_range pages_seen(const lks_attention_item *sequence, int window) {
    int first = window ? (int)lks_max(0, sequence->position + 1 - window) / LKS_PAGE_TOKENS : 0;
    int end = (int)lks_divide_up(sequence->position + sequence->tokens, LKS_PAGE_TOKENS);
    return (lks_range){first, end - first};
}

static void append_int(lks_buffer *list, int32_t value) {
    lks_buffer_append(list, &value, sizeof value);
}

/* Closes the gaps between the pages, which keeps their order and what sequences share. Returns the
 * pages that the new numbers stand for. */
static page_list renumber(lks_buffer *indices) {
    int32_t *pages = (int32_t *)indices->data;
    size_t count = indices->length / sizeof *pages;
    page_list used = {.items = LKS_NEW(int32_t, count)};
    qsort(memcpy(used.items, pages, indices->length), count, sizeof *pages, by_value);
    for (size_t i = 0; i < count; i++) {
        if (i == 0 || used.items[i] != used.items[used.count - 1]) {
            used.items[used.count++] = used.items[i];
        }
    }
    for (size_t i = 0; i < count; i++) {
        const int32_t *found = bsearch(&pages[i], used.items, used.count, sizeof *pages, by_value);
        pages[i] = (int32_t)(found - used.items);
    }
    return used;
}

static page_list read_lists(lks_capture *capture, const lks_attention_args *args,
                            const sequence_list *sequences) {
    lks_snapshot *snapshot = &capture->snapshot;
    lks_buffer *row_ends = lks_snapshot_add(snapshot, "qo_indptr");
    lks_buffer *page_ends = lks_snapshot_add(snapshot, "kv_indptr");
    lks_buffer *indices = lks_snapshot_add(snapshot, "kv_indices");
    lks_buffer *last_lengths = lks_snapshot_add(snapshot, "kv_last_page_len");
    append_int(row_ends, 0);
    append_int(page_ends, 0);
    int rows = 0;
    for (size_t i = 0; i < sequences->count; i++) {
        const lks_attention_item *sequence = &sequences->items[i];
        lks_range pages = pages_seen(sequence, args->window);
        const int32_t *table =
            args->cache.page_table + (size_t)sequence->slot * args->cache.table_width;
        size_t bytes = sizeof *table * pages.count;
        lks_capture_read(capture, indices, table + pages.first, 1, bytes, bytes);
        append_int(row_ends, rows += sequence->tokens);
        append_int(page_ends, (int32_t)(indices->length / sizeof *table));
        append_int(last_lengths, (sequence->position + sequence->tokens - 1) % LKS_PAGE_TOKENS + 1);
    }
    lks_buffer_append(lks_snapshot_add(snapshot, "sm_scale"), &args->scale, sizeof args->scale);
    return renumber(indices);
}

/* Our pages have each head's tokens together, and the definition's have each token's heads. */
static void read_pages(lks_capture *capture, const lks_attention_args *args, const page_list *used,
                       bool values) {
    lks_buffer *target = lks_snapshot_add(&capture->snapshot, values ? "v_cache" : "k_cache");
    size_t head_bytes = sizeof(lks_bf16) * args->shape.head_dim, heads = args->shape.kv_heads;
    size_t block_bytes = LKS_PAGE_TOKENS * head_bytes;
    for (size_t i = 0; i < used->count; i++) {
        const char *blocks =
            (char *)args->cache.pages + (2 * (size_t)used->items[i] + values) * heads * block_bytes;
        for (size_t token = 0; token < LKS_PAGE_TOKENS; token++) {
            lks_capture_read(capture, target, blocks + token * head_bytes, heads, head_bytes,
                             block_bytes);
        }
    }
}

static void read_queries(lks_capture *capture, const lks_attention_args *args,
                         const sequence_list *sequences) {
    lks_buffer *target = lks_snapshot_add(&capture->snapshot, "q");
    size_t head_bytes = sizeof(lks_bf16) * args->shape.head_dim;
    size_t bytes = head_bytes * args->shape.heads;
    size_t stride = head_bytes * lks_row_heads(args->shape, args->queries_only);
    capture->output_run_bytes = bytes;
    for (size_t i = 0; i < sequences->count; i++) {
        size_t first = sequences->items[i].row, rows = sequences->items[i].tokens;
        lks_capture_read(capture, target, (const char *)args->qkv + first * stride, rows, bytes,
                         stride);
        for (size_t row = first; row < first + rows; row++) {
            LKS_PUSH(&capture->output_runs, (const char *)args->output + row * bytes);
        }
    }
    if (args->sinks) {
        lks_capture_read(capture, lks_snapshot_add(&capture->snapshot, "sinks"), args->sinks,
                         args->shape.heads, sizeof(lks_bf16), sizeof(lks_bf16));
    }
}

void lks_capture_attention(lks_capture *capture, const lks_attention_args *args, lks_form form) {
    sequence_list sequences = read_sequences(capture, args);
    int count = (int)sequences.count, tokens = 0, pages = 0;
    for (int i = 0; i < count; i++) {
        tokens += sequences.items[i].tokens;
        pages += pages_seen(&sequences.items[i], args->window).count;
    }
    lks_call_class class = {lks_size_class(tokens), lks_size_class(pages)};
    if (count > 0 && lks_capture_begin(capture, lks_attention_definition(args, form), class)) {
        page_list used = read_lists(capture, args, &sequences);
        lks_shape shape = {{tokens, pages, (int)used.count, count + 1, count}};
        if (lks_capture_wants_all(capture, shape) && !args->output_scale) {
            read_queries(capture, args, &sequences);
            read_pages(capture, args, &used, false);
            read_pages(capture, args, &used, true);
        }
        free(used.items);
    }
    free(sequences.items);
}
