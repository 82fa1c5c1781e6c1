#include "rank/schedule/swap.h"

#include <stdlib.h>
#include <string.h>

void lks_swap_free(lks_swap *swap) {
    free(swap->taken.items);
}

/* Takes the first gap that is large enough, and returns its offset, or -1. */
static int64_t take_extent(lks_swap *swap, int64_t bytes, int64_t space) {
    int64_t offset = 0;
    size_t place = 0;
    for (; place < swap->taken.count && swap->taken.items[place].offset - offset < bytes; place++) {
        offset = swap->taken.items[place].offset + swap->taken.items[place].bytes;
    }
    if (offset + bytes > space) {
        return -1;
    }
    LKS_RESERVE(&swap->taken, swap->taken.count + 1);
    lks_extent *extent = &swap->taken.items[place];
    memmove(extent + 1, extent, (swap->taken.count++ - place) * sizeof *extent);
    *extent = (lks_extent){offset, bytes};
    return offset;
}

void lks_swap_forget(lks_swap *swap, lks_sequence *sequence) {
    if (sequence->swapped_tokens == 0) {
        return;
    }
    lks_extent *extent = swap->taken.items;
    while (extent->offset != sequence->swap_offset) {
        extent++;
    }
    const lks_extent *last = &swap->taken.items[--swap->taken.count];
    memmove(extent, extent + 1, (size_t)(last - extent) * sizeof *extent);
    sequence->swapped_tokens = 0;
}

/* Lists the moves between the sequence's extent and its pages. Coming back, it leaves out those
 * that were found in the prefix cache. */
static void list_moves(const lks_capacity *capacity, const lks_sequence *sequence, bool back,
                       lks_swap_moves *moves) {
    int64_t offset = sequence->swap_offset;
    for (int group = 0; group < capacity->group_count; group++) {
        const lks_holding *holding = &sequence->holdings[group];
        for (int index = holding->first; index < lks_pages_for(sequence->computed); index++) {
            if (!back || index >= holding->found) {
                LKS_PUSH(moves, (lks_swap_move){group, holding->pages.items[index], offset});
            }
            offset += capacity->swap.page_bytes[group];
        }
    }
    if (capacity->states) {
        int state = lks_state_of_page(lks_current_state(sequence));
        LKS_PUSH(moves, (lks_swap_move){LKS_STATE_POOL, state, offset});
    }
}

bool lks_swap_out(lks_swap *swap, const lks_capacity *capacity, lks_step *step,
                  lks_sequence *sequence) {
    const lks_swap_space *space = &capacity->swap;
    int64_t copies = capacity->states > 0;
    int64_t bytes = copies * space->page_bytes[LKS_STATE_POOL];
    for (int group = 0; group < capacity->group_count; group++) {
        int pages = lks_pages_for(sequence->computed) - sequence->holdings[group].first;
        copies += pages;
        bytes += pages * space->page_bytes[group];
    }
    /* What it shares with others is likely to be in the prefix cache when it returns. */
    int at_risk = sequence->computed - sequence->shared_pages * LKS_PAGE_TOKENS;
    double cost = (double)copies * space->copy_cost + (double)bytes * space->byte_cost;
    int64_t offset = bytes > 0 && cost < at_risk ? take_extent(swap, bytes, space->bytes) : -1;
    if (offset < 0) {
        return false;
    }
    sequence->swap_offset = offset;
    sequence->swapped_tokens = sequence->computed;
    list_moves(capacity, sequence, false, &step->plan.swaps_out);
    return true;
}

void lks_swap_in(lks_swap *swap, const lks_capacity *capacity, lks_step *step,
                 lks_sequence *sequence) {
    list_moves(capacity, sequence, true, &step->plan.swaps_in);
    lks_swap_forget(swap, sequence);
}
