#include "rank/layout.h"

static bool divides(const char *flag, int size, int ranks, lks_error *error) {
    return ranks % size == 0 ||
           LKS_FAIL(error,
                    "--%s %d does not divide the job's %d rank%s; start it with mpirun -np %d or a "
                    "multiple",
                    flag, size, ranks, ranks == 1 ? "" : "s", size);
}

static bool choose_groups(const lks_settings *settings, int ranks, int *groups, lks_error *error) {
    if (settings->expert_parallel && settings->ep && settings->ep != ranks) {
        return LKS_FAIL(error,
                        "--enable-expert-parallel means --ep %d in this job, but --ep is %d; give "
                        "only one of them",
                        ranks, settings->ep);
    }
    *groups = settings->expert_parallel ? ranks : settings->ep;
    return !*groups || divides("ep", *groups, ranks, error);
}

bool lks_layout_choose(const lks_settings *settings, int ranks, int default_tp, lks_layout *layout,
                       lks_error *error) {
    int tp = settings->tp;
    int dp = settings->dp;
    if (tp && dp && (int64_t)tp * dp != ranks) {
        return LKS_FAIL(error,
                        "--tp %d and --dp %d need %lld ranks but the job has %d; start it with "
                        "mpirun -np %lld",
                        tp, dp, (long long)tp * dp, ranks, (long long)tp * dp);
    }
    int chosen = tp ? tp : dp;
    int ep = 0;
    if ((chosen && !divides(tp ? "tp" : "dp", chosen, ranks, error)) ||
        !choose_groups(settings, ranks, &ep, error)) {
        return false;
    }
    if (!tp) {
        tp = dp ? ranks / dp : default_tp;
    }
    dp = dp ? dp : ranks / tp;
    /* One group in one replica is tensor parallelism, for which no token needs to travel. */
    ep = ep == 1 && dp == 1 ? 0 : ep;
    bool in_tree = settings->deterministic; /* which keeps experts whole, so a group is one rank */
    *layout =
        (lks_layout){.tp = tp, .dp = dp, .ep = ep && in_tree ? ranks : ep, .in_tree = in_tree};
    /* No sum in the tower then depends on the ranks. */
    layout->tower_split = in_tree ? LKS_TOWER_BY_IMAGES : settings->tower_split;
    return true;
}

bool lks_layout_suits(const lks_settings *settings, const lks_architecture *architecture,
                      lks_error *error) {
    bool spreads = settings->expert_parallel || settings->ep;
    return !spreads || lks_architecture_experts(architecture).experts ||
           LKS_FAIL(error,
                    "%s spreads experts over ranks, but this %s model has none; leave it out, and "
                    "split the model with --tp or --dp",
                    settings->ep ? "--ep" : "--enable-expert-parallel", architecture->model_type);
}
