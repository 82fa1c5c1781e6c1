#include "launcher/api/call.h"

#include <string.h>
#include <xxhash.h>

#include "launcher/api/images.h"

const char *lks_route_url(bool chat) {
    return chat ? "/v1/chat/completions" : "/v1/completions";
}

bool lks_route_find(const char *url, lks_route *route, lks_error *error) {
    bool chat = strcmp(url, lks_route_url(true)) == 0;
    if (!chat && strcmp(url, lks_route_url(false)) != 0) {
        return LKS_FAIL(error, "the url \"%.200s\" is not served; use %s or %s", url,
                        lks_route_url(false), lks_route_url(true));
    }
    *route = chat ? LKS_ROUTE_CHAT : LKS_ROUTE_COMPLETIONS;
    return true;
}

bool lks_call_is_chat(const lks_call *call) {
    if (call->route == LKS_ROUTE_BY_FIELDS) {
        return lks_member(call->body, "messages") != NULL;
    }
    return call->route == LKS_ROUTE_CHAT;
}

/* Digests are stored beside results: changing how they are made recomputes every resumed job. */

static lks_call_digest digest_bytes(char kind, const void *bytes, size_t length) {
    XXH128_hash_t hash = XXH3_128bits_withSeed(bytes, length, (XXH64_hash_t)kind);
    return (lks_call_digest){.low = hash.low64, .high = hash.high64};
}

static lks_call_digest digest_pair(lks_call_digest first, lks_call_digest second) {
    lks_call_digest pair[] = {first, second};
    return digest_bytes(',', pair, sizeof pair);
}

static lks_call_digest digest_integer(int64_t value) {
    return digest_bytes('i', &value, sizeof value);
}

static lks_call_digest digest_real(double value) {
    return digest_bytes('r', &value, sizeof value);
}

/* Members are added up, so that their order does not count. */
static void add_member(lks_call_digest *sum, const char *name, lks_call_digest value) {
    lks_call_digest member = digest_pair(digest_bytes(':', name, strlen(name)), value);
    sum->low += member.low;
    sum->high += member.high;
}

static lks_call_digest digest_value(json_t *value, bool with_nulls) {
    int64_t whole = 0;
    if (lks_json_whole(value, &whole)) {
        return digest_integer(whole);
    }
    if (json_is_real(value)) {
        return digest_real(json_real_value(value));
    }
    if (json_is_string(value)) {
        return digest_bytes('s', json_string_value(value), json_string_length(value));
    }
    lks_call_digest digest = digest_bytes('t', &(char){value ? json_typeof(value) : JSON_NULL}, 1);
    for (size_t i = 0; i < json_array_size(value); i++) {
        digest = digest_pair(digest, digest_value(json_array_get(value, i), true));
    }
    const char *name;
    json_t *member;
    json_object_foreach(value, name, member) {
        if (with_nulls || !json_is_null(member)) {
            add_member(&digest, name, digest_value(member, true));
        }
    }
    return digest;
}

lks_call_digest lks_call_summarise(const lks_api *api, const lks_call *call) {
    const json_t *body = call->body;
    bool chat = lks_call_is_chat(call);
    lks_call_digest defaults = digest_integer(chat);
    if (!lks_member(body, "max_tokens") && !lks_member(body, "max_completion_tokens")) {
        add_member(&defaults, "max_tokens", digest_integer(lks_api_default_max_tokens(api, chat)));
    }
    double temperature = api->sampling.temperature;
    if (lks_member(body, "temperature")) {
        temperature = json_number_value(lks_member(body, "temperature"));
    } else {
        add_member(&defaults, "temperature", digest_real(temperature));
    }
    const json_t *seed = lks_member(body, "seed");
    if (temperature != 0 && (!seed || json_number_value(seed) == -1)) {
        add_member(&defaults, "seed", digest_integer((int64_t)api->settings.seed));
    }
    lks_prefix images = lks_images_digest(api, lks_member(body, "messages"));
    if (images.low || images.high) {
        add_member(&defaults, "images", (lks_call_digest){.low = images.low, .high = images.high});
    }
    int adapter = lks_api_find_adapter(api, body);
    if (adapter != 0) {
        uint64_t digest = adapter > 0 ? api->adapters.items[adapter - 1].digest : 0;
        add_member(&defaults, "adapter", digest_integer((int64_t)digest));
    }
    return digest_pair(digest_value(call->body, false), defaults);
}
