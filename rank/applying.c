#include "rank/applying.h"

#include "base/log.h"
#include "kernels/trace/trial.h"

bool lks_applying_start(const lks_world *world, lks_device *device, const lks_settings *settings,
                        lks_candidates *candidates, lks_error *error) {
    if (settings->deterministic) {
        return LKS_FAIL(error, "--apply runs kernels whose sums depend on the shape, which "
                               "--deterministic rules out; give only one of them");
    }
    if (!lks_world_agree(world, lks_candidates_read(settings->apply, candidates, error), error)) {
        return LKS_FAIL_WITHIN(error, "--apply");
    }
    int64_t count = (int64_t)candidates->all.count;
    if (lks_ranks_least(world->all, count) != -lks_ranks_least(world->all, -count)) {
        return LKS_FAIL(error, "--apply: %s is not the same on all ranks", settings->apply);
    }
    lks_dispatcher_start(device);
    return true;
}

static bool is_fast_enough(lks_candidate *candidate, const lks_settings *settings) {
    return settings->apply_if_slower || candidate->seconds < candidate->built_in_seconds ||
           LKS_FAIL(&candidate->reason, "it is slower: %.2f us against the built-in op's %.2f us",
                    1e6 * candidate->seconds, 1e6 * candidate->built_in_seconds);
}

/* Collective. Ranks that repeat each other's work must get the same bits, so all decide alike. */
static bool is_good(const lks_world *world, lks_device *device, const lks_settings *settings,
                    const lks_candidates *candidates, lks_candidate *candidate) {
    lks_error *reason = &candidate->reason;
    const lks_op_call *seen = lks_dispatcher_seen(device, candidate->definition_name);
    if (lks_ranks_least(world->all, !seen)) {
        return LKS_FAIL(reason, "this job does not run its definition, or only fused with a "
                                "collective or with quantisation");
    }
    bool good =
        !seen || (lks_candidate_load(candidates, candidate, &seen->definition, reason) &&
                  lks_trial_run(device, seen, candidate) && is_fast_enough(candidate, settings));
    return lks_world_agree(world, good, reason);
}

static bool is_same_shape(const lks_candidate *a, const lks_candidate *b) {
    return a->tokens == b->tokens && strcmp(a->definition_name, b->definition_name) == 0;
}

/* A line for each solution, since it may have many shapes. */
static void explain(const lks_candidates *candidates) {
    const lks_candidate *all = candidates->all.items, *end = all + candidates->all.count;
    if (candidates->all.count == 0) {
        lks_log("warning: %s has no traces of a solution to apply; flashinfer-bench run makes them",
                candidates->folder);
    }
    for (const lks_candidate *first = all; first < end; first++) {
        int shapes = 0, applied = 0;
        const char *reason = "";
        for (const lks_candidate *other = all; other < end; other++) {
            if (other->solution == first->solution) {
                shapes = other < first || shapes < 0 ? -1 : shapes + 1;
                applied += other->applied;
                reason = *reason ? reason : other->reason.message;
            }
        }
        if (shapes > 0) {
            lks_log("%s is applied to %d of its %d shapes%s%s", first->name, applied, shapes,
                    *reason ? "; " : "", reason);
        }
    }
}

bool lks_applying_choose(const lks_world *world, lks_device *device, const lks_settings *settings,
                         int most_tokens, lks_candidates *candidates, lks_error *error) {
    const lks_candidate *chosen = NULL;
    for (size_t i = 0; i < candidates->all.count; i++) {
        lks_candidate *candidate = &candidates->all.items[i];
        lks_error *reason = &candidate->reason;
        if (!lks_world_agree(world, lks_candidate_suits(candidate, device->kind, reason), reason)) {
            continue;
        }
        if (chosen && is_same_shape(chosen, candidate)) {
            lks_error_set(reason, "%s is faster by its trace", chosen->name);
        } else if (candidate->tokens < 1 || candidate->tokens > most_tokens) {
            lks_error_set(reason, "this job has no step of that shape");
        } else if (is_good(world, device, settings, candidates, candidate)) {
            lks_dispatcher_apply(device, candidate);
            chosen = candidate;
        }
        bool usable = !device->runtime->recover || device->runtime->recover(device, error);
        if (!lks_world_agree(world, usable, error)) {
            return LKS_FAIL_WITHIN(error, "--apply: %s has broken the device; take it out of %s",
                                   candidate->name, candidates->folder);
        }
    }
    if (world->rank == 0) {
        explain(candidates);
    }
    return true;
}

/* A library's message may be in any encoding. */
static json_t *reason_json(const char *text) {
    json_t *string = json_string(text);
    return string ? string : json_string("it failed");
}

json_t *lks_applying_json(const lks_candidates *candidates) {
    json_t *applied = json_array(), *left_out = json_array();
    for (size_t i = 0; i < candidates->all.count; i++) {
        const lks_candidate *candidate = &candidates->all.items[i];
        json_t *entry = json_pack("{s:s, s:i, s:s}", "definition", candidate->definition_name,
                                  "tokens", candidate->tokens, "solution", candidate->name);
        if (candidate->applied) {
            json_object_update_new(
                entry, json_pack("{s:f, s:f, s:I}", "microseconds", 1e6 * candidate->seconds,
                                 "built_in_microseconds", 1e6 * candidate->built_in_seconds,
                                 "calls", (json_int_t)candidate->calls));
        } else {
            json_object_set_new(entry, "reason", reason_json(candidate->reason.message));
        }
        json_array_append_new(candidate->applied ? applied : left_out, entry);
    }
    return json_pack("{s:o, s:o}", "applied", applied, "left_out", left_out);
}
