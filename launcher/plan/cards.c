#include "launcher/plan/cards.h"

#include <strings.h>

#include "base/array.h"
#include "base/buffer.h"

/* From the MiB that nvidia-smi shows, of which the driver keeps some: 616 on an H200. */
#define USABLE(mebibytes) ((size_t)((mebibytes)-616) << 20)

static const lks_card CARDS[] = {
    {"h100", "h100-80gb", {USABLE(81559), 132, true}, 3.06e12, 691e12, 450e9, "measured"},
    {"h200", NULL, {USABLE(143771), 132, true}, 4.38e12, 686e12, 450e9, "measured"},
    {"b200", NULL, {USABLE(183359), 148, false}, 7.7e12, 2250e12, 900e9, "datasheet"},
    {"a100-80gb", "a100", {USABLE(81920), 108, false}, 2.039e12, 312e12, 300e9, "datasheet"},
    {"a100-40gb", NULL, {USABLE(40960), 108, false}, 1.555e12, 312e12, 300e9, "datasheet"},
    {"l40s", NULL, {USABLE(46068), 142, false}, 0.864e12, 362e12, 32e9, "datasheet"},
};

const lks_card *lks_card_find(const char *name, lks_error *error) {
    for (const lks_card *card = CARDS; card < CARDS + LKS_LENGTH(CARDS); card++) {
        if (strcasecmp(name, card->name) == 0 ||
            (card->alias && strcasecmp(name, card->alias) == 0)) {
            return card;
        }
    }
    lks_buffer names = {0};
    for (size_t i = 0; i < LKS_LENGTH(CARDS); i++) {
        lks_buffer_format(&names, "%s%s", i ? ", " : "", CARDS[i].name);
    }
    lks_error_set(error, "--gpu is '%s' but must be one of %s", name, names.data);
    lks_buffer_free(&names);
    return NULL;
}
