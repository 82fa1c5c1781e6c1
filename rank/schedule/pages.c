#include "rank/schedule/pages.h"

#include "base/memory.h"
#include "rank/schedule/plan.h"

static void join_ring(lks_pages *pool, int page, int previous) {
    lks_page *pages = pool->pages;
    int next = pages[previous].next;
    pages[page].previous = previous;
    pages[page].next = next;
    pages[previous].next = page;
    pages[next].previous = page;
    pool->unused++;
}

static void leave_ring(lks_pages *pool, int page) {
    lks_page *pages = pool->pages;
    pages[pages[page].previous].next = pages[page].next;
    pages[pages[page].next].previous = pages[page].previous;
    pool->unused--;
}

void lks_pages_init(lks_pages *pool, int count) {
    *pool = (lks_pages){
        .pages = LKS_NEW(lks_page, count),
        .prefixes = lks_prefix_cache_create(count),
    };
    for (int page = LKS_DUMMY_PAGE + 1; page < count; page++) {
        join_ring(pool, page, page - 1);
    }
}

void lks_pages_free(lks_pages *pool) {
    lks_prefix_cache_destroy(pool->prefixes);
    free(pool->pages);
}

int lks_pages_next(const lks_pages *pool) {
    return pool->pages[LKS_DUMMY_PAGE].next;
}

int lks_pages_take(lks_pages *pool) {
    int page = lks_pages_next(pool);
    lks_prefix_cache_forget(pool->prefixes, page);
    lks_pages_share(pool, page);
    return page;
}

void lks_pages_share(lks_pages *pool, int page) {
    if (pool->pages[page].users++ == 0) {
        leave_ring(pool, page);
    }
}

void lks_pages_release(lks_pages *pool, const int32_t *pages, int count) {
    for (int i = count - 1; i >= 0; i--) {
        int page = pages[i];
        if (--pool->pages[page].users == 0) {
            bool named = lks_prefix_cache_holds(pool->prefixes, page);
            join_ring(pool, page, named ? pool->pages[LKS_DUMMY_PAGE].previous : LKS_DUMMY_PAGE);
        }
    }
}
