#include "rank/schedule/demand.h"

#include <search.h>
#include <string.h>

#include "base/memory.h"

typedef struct {
    lks_prefix prefix; /* first, as the tree's key */
    int requests;
} entry;

static int compare_names(const void *left, const void *right) {
    return memcmp(left, right, sizeof(lks_prefix));
}

static entry *find(const lks_demand *demand, lks_prefix prefix) {
    entry **node = tfind(&prefix, &demand->prefixes, compare_names);
    return node ? *node : NULL;
}

void lks_demand_free(lks_demand *demand) {
    tdestroy(demand->prefixes, free);
}

void lks_demand_add(lks_demand *demand, lks_request *request) {
    const lks_sequence *first = &request->sequences[0];
    int pages = request->generation.prompt_tokens / LKS_PAGE_TOKENS;
    request->names = LKS_NEW(lks_prefix, pages + 1);
    for (int page = 0; page < pages; page++) {
        request->names[page + 1] = lks_sequence_extend_prefix(first, request->names[page], page);
    }
    request->awaited = true;
    request->awaited_pages = lks_sequence_first_row(first) / LKS_PAGE_TOKENS;
    demand->choices += request->generation.choices;
    for (int end = 1; end <= request->awaited_pages; end++) {
        entry *counted = find(demand, request->names[end]);
        if (!counted) {
            counted = LKS_NEW(entry, 1);
            counted->prefix = request->names[end];
            tsearch(counted, &demand->prefixes, compare_names);
        }
        counted->requests++;
    }
}

void lks_demand_withdraw(lks_demand *demand, lks_request *request) {
    if (!request->awaited) {
        return;
    }
    request->awaited = false;
    demand->choices -= request->generation.choices;
    for (int end = 1; end <= request->awaited_pages; end++) {
        entry *counted = find(demand, request->names[end]);
        if (--counted->requests == 0) {
            tdelete(counted, &demand->prefixes, compare_names);
            free(counted);
        }
    }
}

int lks_demand_for(const lks_demand *demand, lks_prefix prefix) {
    const entry *counted = find(demand, prefix);
    return counted ? counted->requests : 0;
}
