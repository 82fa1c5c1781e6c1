#include "launcher/batch/prefix_share.h"

#include "base/numbers.h"
#include "kernels/attention_work.h"

enum {
    MOST_SAMPLED = 1 << 20
};

static bool is_sampled(const lks_prefix_share *share, lks_digest prefix) {
    return (prefix.high & ((UINT64_C(1) << share->sparseness) - 1)) == 0;
}

static void halve_sample(lks_prefix_share *share) {
    lks_digest_set old = share->sample;
    share->sample = (lks_digest_set){0};
    share->sparseness++;
    for (size_t i = 0; i < old.members.count; i++) {
        if (is_sampled(share, old.members.items[i])) {
            lks_digest_set_add(&share->sample, old.members.items[i]);
        }
    }
    lks_digest_set_free(&old);
}

void lks_prefix_share_add(lks_prefix_share *share, const lks_tokens *prompt,
                          const lks_prompt_images *images) {
    lks_prefix name = {0};
    /* The last token is always computed, for its logits. */
    for (size_t at = 0; at + LKS_PAGE_TOKENS < prompt->count; at += LKS_PAGE_TOKENS) {
        name = lks_name_page(images, name, (int)(at / LKS_PAGE_TOKENS), prompt->items + at);
        lks_digest prefix = {.low = name.low, .high = name.high};
        share->pages++;
        if (is_sampled(share, prefix) && lks_digest_set_find(&share->sample, prefix) < 0) {
            lks_digest_set_add(&share->sample, prefix);
        }
        if (share->sample.members.count == MOST_SAMPLED) {
            halve_sample(share);
        }
    }
}

int64_t lks_prefix_share_tokens(const lks_prefix_share *share) {
    int64_t distinct = (int64_t)share->sample.members.count << share->sparseness;
    return lks_max(0, share->pages - distinct) * LKS_PAGE_TOKENS;
}

void lks_prefix_share_free(lks_prefix_share *share) {
    lks_digest_set_free(&share->sample);
}
