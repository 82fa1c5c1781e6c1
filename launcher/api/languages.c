#include "launcher/api/languages.h"

#include <pthread.h>
#include <string.h>
#include <sys/queue.h>
#include <xxhash.h>

#include "base/memory.h"

enum {
    MATCHER_BYTES = 256 << 20,
    /* Of those that no request holds. */
    MOST_IDLE = 1024,
    MOST_IDLE_BYTES = 128 << 20,
};

typedef struct entry {
    lks_language language; /* first, to be found from it */
    TAILQ_ENTRY(entry) neighbours;
    lks_languages *owner;
    XXH128_hash_t key;
    int holders;
    bool compiled;
    lks_effort effort; /* a failure is remembered too */
} entry;

TAILQ_HEAD(entry_list, entry);

struct lks_languages {
    const lks_api *api;
    pthread_mutex_t lock; /* for all that follows */
    pthread_cond_t compiled;
    lks_lexicon *lexicon; /* made for the first request that needs it, as is the next */
    lks_matcher *matcher;
    uint32_t serial;
    struct entry_list held, idle; /* the last used first */
    size_t idle_count, idle_bytes;
};

lks_languages *lks_languages_create(const lks_api *api) {
    lks_languages *languages = LKS_NEW(lks_languages, 1);
    languages->api = api;
    pthread_mutex_init(&languages->lock, NULL);
    pthread_cond_init(&languages->compiled, NULL);
    TAILQ_INIT(&languages->held);
    TAILQ_INIT(&languages->idle);
    return languages;
}

static void leave_idle(lks_languages *languages, entry *one) {
    TAILQ_REMOVE(&languages->idle, one, neighbours);
    languages->idle_count--;
    languages->idle_bytes -= lks_grammar_bytes(&one->language.grammar);
}

static void trim(lks_languages *languages, size_t count, size_t bytes) {
    entry *oldest = TAILQ_LAST(&languages->idle, entry_list);
    while (languages->idle_count > count || languages->idle_bytes > bytes) {
        entry *newer = TAILQ_PREV(oldest, entry_list, neighbours);
        leave_idle(languages, oldest);
        lks_grammar_free(&oldest->language.grammar);
        free(oldest);
        oldest = newer;
    }
}

void lks_languages_destroy(lks_languages *languages) {
    if (!languages) {
        return;
    }
    trim(languages, 0, 0);
    lks_matcher_destroy(languages->matcher);
    lks_lexicon_destroy(languages->lexicon);
    pthread_cond_destroy(&languages->compiled);
    pthread_mutex_destroy(&languages->lock);
    free(languages);
}

/* The order of members counts, since answers follow it. */
static XXH128_hash_t key_of(const lks_demand *demand) {
    json_t *all = json_pack("[i, O?, b, O?, b, i]", demand->kind, demand->content, demand->compact,
                            demand->functions, demand->one_call, demand->opening);
    char *text = json_dumps(all, JSON_COMPACT);
    XXH128_hash_t key = XXH3_128bits(text, strlen(text));
    free(text);
    json_decref(all);
    return key;
}

static entry *find(const struct entry_list *list, XXH128_hash_t key) {
    entry *one = TAILQ_FIRST(list);
    while (one && !XXH128_isEqual(one->key, key)) {
        one = TAILQ_NEXT(one, neighbours);
    }
    return one;
}

static entry *add_entry(lks_languages *languages, XXH128_hash_t key) {
    const lks_api *api = languages->api;
    if (!languages->matcher) {
        const lks_chat_format *format = &api->chat_format;
        languages->lexicon =
            lks_lexicon_create(api->tokenizer, api->vocabulary, &api->stop_tokens, format->marks,
                               format->syntax ? format->syntax->mark_count : 0);
        languages->matcher = lks_matcher_create(languages->lexicon, MATCHER_BYTES);
    }
    entry *added = LKS_NEW(entry, 1);
    added->language = (lks_language){.matcher = languages->matcher, .serial = ++languages->serial};
    added->owner = languages;
    added->key = key;
    return added;
}

/* Returns the entry with one more holder. It is compiled, unless the caller is to do that. */
static entry *hold(lks_languages *languages, XXH128_hash_t key) {
    pthread_mutex_lock(&languages->lock);
    entry *one = find(&languages->held, key);
    if (!one) {
        one = find(&languages->idle, key);
        if (one) {
            leave_idle(languages, one);
        } else {
            one = add_entry(languages, key);
        }
        TAILQ_INSERT_HEAD(&languages->held, one, neighbours);
    }
    for (bool first = one->holders++ == 0; !first && !one->compiled;) {
        pthread_cond_wait(&languages->compiled, &languages->lock);
    }
    pthread_mutex_unlock(&languages->lock);
    return one;
}

const lks_language *lks_languages_take(lks_languages *languages, const lks_demand *demand,
                                       size_t *bytes, lks_refusal *refusal) {
    entry *one = hold(languages, key_of(demand));
    if (!one->compiled) {
        one->language.grammar =
            lks_answer_grammar(&one->effort, &languages->api->chat_format, demand);
        *bytes = lks_grammar_bytes(&one->language.grammar);
        pthread_mutex_lock(&languages->lock);
        one->compiled = true;
        pthread_cond_broadcast(&languages->compiled);
        pthread_mutex_unlock(&languages->lock);
    }
    if (one->effort.code) {
        *refusal = (lks_refusal){.code = one->effort.code, .error = one->effort.error};
        lks_language_release(&one->language);
        return NULL;
    }
    return &one->language;
}

void lks_language_release(const lks_language *language) {
    if (!language) {
        return;
    }
    entry *one = (entry *)language;
    lks_languages *languages = one->owner;
    pthread_mutex_lock(&languages->lock);
    if (--one->holders == 0) {
        TAILQ_REMOVE(&languages->held, one, neighbours);
        TAILQ_INSERT_HEAD(&languages->idle, one, neighbours);
        languages->idle_count++;
        languages->idle_bytes += lks_grammar_bytes(&language->grammar);
        trim(languages, MOST_IDLE, MOST_IDLE_BYTES);
    }
    pthread_mutex_unlock(&languages->lock);
}
